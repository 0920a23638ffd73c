//! Small fused convolutions, beside a bare loop over the same cuDNN plans.
//!
//! The bare loop binds its addresses once and reuses one output for each thread. The runtime gives
//! every convolution a new tensor.
#![allow(unsafe_code, reason = "the baseline launches plans itself")]

use std::cell::RefCell;
use std::fmt;

use anyhow::Result;
use gpulanes::ops;
use gpulanes::{DType, Layout, Scope, Tensor, f16};
use gpulanes_device::ops::conv::{BareConv, Conv, Pass, Window};
use gpulanes_device::ops::{Numerics, PlanKey};
use gpulanes_device::{Footing, Geometry, Stream};

use crate::bare::Bare;
use crate::{ROUNDS, contest, on_gpu, queued, random_halves};

pub const SHAPES: [Shape; 3] = [
    Shape { channels: 96, side: 28, filters: 128, taps: 3 },
    Shape { channels: 512, side: 14, filters: 128, taps: 1 },
    Shape { channels: 512, side: 7, filters: 512, taps: 3 },
];
/// One that is as small for the CPU device.
pub const TINY: Shape = Shape { channels: 8, side: 8, filters: 8, taps: 3 };
/// One that has blocks for every multiprocessor, and takes the GPU longer than a submit takes the host.
pub const CARD_FILLING: Shape = Shape { channels: 256, side: 56, filters: 256, taps: 3 };
const COUNT: usize = 8000;

#[derive(Clone, Copy)]
pub struct Shape {
    channels: usize,
    side: usize,
    filters: usize,
    taps: usize,
}

impl Shape {
    /// The input, the filter and the bias.
    fn inputs(self) -> [(Vec<usize>, Vec<f16>); 3] {
        let Self { channels, side, filters, taps } = self;
        [vec![1, channels, side, side], vec![filters, channels, taps, taps], vec![filters]].map(
            |shape| {
                let data = random_halves(shape.iter().product(), 0.1);
                (shape, data)
            },
        )
    }

    pub fn upload(self, scope: &Scope) -> Result<[Tensor; 3]> {
        let [x, w, bias] = self.inputs().map(|(shape, data)| {
            scope.prepare_upload(data, shape).layout(Layout::ChannelsLast).submit()
        });
        Ok([x?, w?, bias?])
    }

    pub fn on(self, scope: &Scope, [x, w, bias]: &[Tensor; 3]) -> ops::Conv {
        scope.conv(x, w).padding([self.taps / 2; 2]).bias(bias).relu()
    }

    pub fn describe(self) -> Conv {
        let footing =
            |dims: &[usize]| Footing { geometry: Geometry::channels_last(dims), aligned: true };
        let [x, w, bias] = self.inputs().map(|(shape, _)| footing(&shape));
        let padding = [self.taps / 2, self.taps / 2, 0];
        Conv {
            pass: Pass::Forward,
            dtype: DType::F16,
            x,
            w,
            bias: Some(bias),
            residual: None,
            y: footing(&[1, self.filters, self.side, self.side]),
            window: Window { before: padding, after: padding, ..Window::default() },
            groups: 1,
            relu: true,
            accumulate: false,
            in_place: false,
            most_workspace: None,
            numerics: Numerics::default(),
        }
    }

    /// A plan for each lane, bound to this many outputs.
    fn plans(self, bare: &mut Bare, outputs: usize) -> Result<Vec<BareConv>> {
        let (conv, lanes) = (self.describe(), bare.lanes.len());
        let scratch = PlanKey::Conv(conv.clone()).plan(&bare.gpu, usize::MAX)?.scratch;
        let [x, w, bias] = self.inputs().map(|(_, data)| bare.upload(&data));
        let (x, w, bias) = (x?, w?, bias?);
        let plan = |lane: usize| {
            let mut plan = BareConv::new(&conv, &bare.gpu, &bare.lanes[lane])?;
            let workspace = bare.take(scratch);
            for _ in 0..outputs {
                let y = bare.take(2 * conv.y.geometry.len());
                plan.bind(&bare.lanes[lane], &[x, w, bias, y], workspace)?;
            }
            Ok(plan)
        };
        (0..lanes).map(plan).collect()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { channels, side, filters, taps } = self;
        f.pad(&format!("{channels}x{side}x{side} * {filters}x{taps}x{taps}"))
    }
}

/// Launches go to the first `outputs` bindings in turn, and an event follows each `batch` of them.
fn bare_loop(bare: &mut Bare, plans: &mut [BareConv], outputs: usize, batch: usize) -> Result<f64> {
    bare.time(plans, COUNT, |lane, plan, index| {
        // SAFETY: each plan goes with its own lane, and `time` waits for the work.
        unsafe { plan.launch(lane, index % outputs) }?;
        if (index + 1) % batch == 0 {
            lane.record(0)?;
            lane.is_finished(0)?;
        }
        Ok(())
    })
}

pub fn run() -> Result<()> {
    println!("{:<28}lanes  gpulanes µs  bare µs  ratio", "f16 conv + bias + ReLU");
    for lanes in [1, 8] {
        let (runtime, mut bare) = (on_gpu(lanes).build()?, Bare::new(lanes)?);
        for shape in SHAPES {
            let (inputs, mut plans) = (shape.upload(&runtime)?, shape.plans(&mut bare, 1)?);
            let submit = |_| Ok(shape.on(&runtime, &inputs).submit().map(drop)?);
            let [ours, bare] = contest(
                ROUNDS,
                [&mut || queued(&runtime, COUNT, submit), &mut || {
                    bare_loop(&mut bare, &mut plans, 1, usize::MAX)
                }],
            )?;
            println!("{shape:<28}{lanes:>5}  {ours:>11.2}  {bare:>7.2}  {:>5.2}", ours / bare);
        }
        runtime.shutdown(None)?;
    }
    Ok(())
}

/// Goes from the bare loop to the runtime on one lane, a difference at a time.
pub fn profile() -> Result<()> {
    const QUEUE: usize = 1024;
    let (runtime, bare) = (on_gpu(1).build()?, RefCell::new(Bare::new(1)?));
    println!("{:<28}   bare  + new outputs  + events  one output  gpulanes", "µs on one lane");
    for shape in SHAPES {
        let plans = RefCell::new(shape.plans(&mut bare.borrow_mut(), QUEUE)?);
        let bare = |outputs, batch| {
            bare_loop(&mut bare.borrow_mut(), &mut plans.borrow_mut(), outputs, batch)
        };
        let inputs = shape.upload(&runtime)?;
        let conv = || shape.on(&runtime, &inputs);
        let output = conv().submit()?;
        let [plain, outputs, events, one, ours] = contest(
            ROUNDS,
            [
                &mut || bare(1, usize::MAX),
                &mut || bare(QUEUE, usize::MAX),
                &mut || bare(QUEUE, 16),
                &mut || {
                    queued(&runtime, COUNT, |_| Ok(conv().overwrite(&output).submit().map(drop)?))
                },
                &mut || queued(&runtime, COUNT, |_| Ok(conv().submit().map(drop)?)),
            ],
        )?;
        println!("{shape:<28}{plain:>7.2}{outputs:>15.2}{events:>10.2}{one:>12.2}{ours:>10.2}");
    }

    Ok(runtime.shutdown(None)?)
}
