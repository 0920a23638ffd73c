//! Times small fused convolutions against a bare loop over cuDNN's plans for them.
//!
//! The bare loop binds its addresses once and reuses one output for each thread. The runtime gives
//! every convolution a new tensor.
#![allow(unsafe_code, reason = "the baseline launches plans itself")]

use std::fmt;

use anyhow::Result;
use gpulanes::ops;
use gpulanes::{DType, Layout, Scope, Tensor, f16};
use gpulanes_device::ops::conv::{BareConv, Conv, Pass, Window};
use gpulanes_device::ops::{Epilogue, Numerics};
use gpulanes_device::{Geometry, TensorDesc};

use crate::bare::Bare;
use crate::{ROUNDS, compare, on_gpu, random_halves, time_per_task};

pub const SHAPES: [Shape; 3] = [
    Shape { channels: 96, side: 28, filters: 128, taps: 3 },
    Shape { channels: 512, side: 14, filters: 128, taps: 1 },
    Shape { channels: 512, side: 7, filters: 512, taps: 3 },
];
/// A convolution that is small for the CPU device, as those of [`SHAPES`] are for a GPU.
pub const TINY: Shape = Shape { channels: 8, side: 8, filters: 8, taps: 3 };
/// A convolution that has blocks for every multiprocessor, and takes the GPU longer than a submit
/// takes the host.
pub const GPU_FILLING: Shape = Shape { channels: 256, side: 56, filters: 256, taps: 3 };
const COUNT: usize = 8000;

#[derive(Clone, Copy)]
pub struct Shape {
    channels: usize,
    side: usize,
    filters: usize,
    taps: usize,
}

impl Shape {
    /// Returns the shape and data of the input, the filter and the bias.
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
        let desc =
            |dims: &[usize]| TensorDesc { geometry: Geometry::channels_last(dims), aligned: true };
        let [x, w, bias] = self.inputs().map(|(shape, _)| desc(&shape));
        let padding = [self.taps / 2, self.taps / 2, 0];
        Conv {
            pass: Pass::Forward,
            dtype: DType::F16,
            x,
            w,
            bias: Some(bias),
            residual: None,
            y: desc(&[1, self.filters, self.side, self.side]),
            window: Window { before: padding, after: padding, ..Window::default() },
            groups: 1,
            prologue: Epilogue::identity(),
            epilogue: Epilogue::relu(),
            accumulate: false,
            in_place: false,
            max_workspace: None,
            numerics: Numerics::default(),
        }
    }

    /// Builds a plan for each lane, with an output of its own.
    fn plans(self, bare: &mut Bare) -> Result<Vec<BareConv>> {
        const WORKSPACE: usize = 4 << 20;
        let (conv, lanes) = (self.describe(), bare.lanes.len());
        let [x, w, bias] = self.inputs().map(|(_, data)| bare.upload(&data));
        let (x, w, bias) = (x?, w?, bias?);
        let plan = |lane: usize| {
            let (y, workspace) = (bare.take(2 * conv.y.geometry.len()), bare.take(WORKSPACE));
            let workspace = workspace..workspace + WORKSPACE;
            Ok(BareConv::new(&conv, &bare.gpu, &bare.lanes[lane], &[x, w, bias, y], workspace)?)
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

fn bare_loop(bare: &mut Bare, plans: &mut [BareConv]) -> Result<f64> {
    // SAFETY: each plan goes with its own lane, and `time` waits for the work.
    bare.time(plans, COUNT, |lane, plan, _| Ok(unsafe { plan.launch(lane) }?))
}

pub fn run() -> Result<()> {
    println!("{:<28}lanes  gpulanes µs  bare µs  ratio", "f16 conv + bias + ReLU");
    for lanes in [1, 8] {
        let (runtime, mut bare) = (on_gpu(lanes).build()?, Bare::new(lanes)?);
        for shape in SHAPES {
            let (inputs, mut plans) = (shape.upload(&runtime)?, shape.plans(&mut bare)?);
            let submit = |_| Ok(shape.on(&runtime, &inputs).submit().map(drop)?);
            let [ours, bare] = compare(
                ROUNDS,
                [&mut || time_per_task(&runtime, COUNT, submit), &mut || {
                    bare_loop(&mut bare, &mut plans)
                }],
            )?;
            println!("{shape:<28}{lanes:>5}  {ours:>11.2}  {bare:>7.2}  {:>5.2}", ours / bare);
        }
        runtime.shutdown(None)?;
    }
    Ok(())
}
