//! Small fused convolutions, beside a bare loop over the same cuDNN plans.
//!
//! The bare loop binds its addresses once and reuses one output for each thread. The runtime gives
//! every convolution a new tensor.
#![allow(unsafe_code, reason = "the baseline launches plans itself")]

use anyhow::Result;
use gpulanes::{DType, Layout};
use gpulanes_device::ops::conv::{BareConv, Conv, Window};
use gpulanes_device::ops::{Numerics, PlanKey};
use gpulanes_device::{Footing, Geometry};

use crate::bare::Bare;
use crate::{ROUNDS, contest, on_gpu, queued, random_halves};

/// Channels, side, filters and taps.
const SHAPES: [[usize; 4]; 3] = [[96, 28, 128, 3], [512, 14, 128, 1], [512, 7, 512, 3]];
const COUNT: usize = 8000;

pub fn run() -> Result<()> {
    println!("{:<28}lanes  gpulanes µs  bare µs  ratio", "f16 conv + bias + ReLU");
    for lanes in [1, 8] {
        let (runtime, mut bare) = (on_gpu(lanes).build()?, Bare::new(lanes)?);
        for [channels, side, filters, taps] in SHAPES {
            let shapes =
                [&[1, channels, side, side][..], &[filters, channels, taps, taps], &[filters]];
            let data = shapes.map(|shape| random_halves(shape.iter().product(), 0.1));
            let upload = |index: usize| {
                runtime
                    .prepare_upload(data[index].clone(), shapes[index])
                    .layout(Layout::ChannelsLast)
                    .submit()
            };
            let (x, w, bias) = (upload(0)?, upload(1)?, upload(2)?);
            let submit = |_| {
                runtime.conv(&x, &w).padding([taps / 2; 2]).bias(&bias).relu().submit()?;
                Ok(())
            };

            let conv = describe(shapes, &[1, filters, side, side], taps / 2);
            let scratch = PlanKey::Conv(conv.clone()).plan(&bare.gpu, usize::MAX)?.scratch;
            let [x_at, w_at, bias_at] =
                [bare.upload(&data[0])?, bare.upload(&data[1])?, bare.upload(&data[2])?];
            let mut plans = Vec::new();
            for lane in 0..lanes {
                let (y_at, workspace) = (bare.take(2 * conv.y.geometry.len()), bare.take(scratch));
                let addresses = [x_at, w_at, bias_at, y_at];
                plans.push(BareConv::new(
                    &conv,
                    &bare.gpu,
                    &bare.lanes[lane],
                    &addresses,
                    workspace,
                )?);
            }
            // SAFETY: each plan goes with its own lane, and `time` waits for the work.
            let mut bare_loop =
                || bare.time(&mut plans, COUNT, |lane, plan| Ok(unsafe { plan.launch(lane) }?));

            let [ours, bare] =
                contest(ROUNDS, [&mut || queued(&runtime, COUNT, submit), &mut bare_loop])?;
            let name = format!("{channels}x{side}x{side} * {filters}x{taps}x{taps}");
            println!("{name:<28}{lanes:>5}  {ours:>11.2}  {bare:>7.2}  {:>5.2}", ours / bare);
        }
        runtime.shutdown()?;
    }
    Ok(())
}

fn describe([x, w, bias]: [&[usize]; 3], y: &[usize], padding: usize) -> Conv {
    let footing = |dims| Footing { geometry: Geometry::channels_last(dims), aligned: true };
    Conv {
        dtype: DType::F16,
        x: footing(x),
        w: footing(w),
        bias: Some(footing(bias)),
        residual: None,
        y: footing(y),
        window: Window { padding: [padding, padding, 0], ..Window::default() },
        groups: 1,
        relu: true,
        accumulate: false,
        in_place: false,
        numerics: Numerics::default(),
    }
}
