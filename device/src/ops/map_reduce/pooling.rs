//! Max and average pooling. In the backward pass, each input element gathers from its windows, so
//! the order of each sum is fixed.

use std::iter::StepBy;
use std::ops::Range;

use super::gpu::MAX_BLOCKS;
use super::source::Spec;
use super::{Place, Sink};
use crate::backend::GpuLane;
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::kernel::{Kernel, LaunchConfig, argument};
use crate::ops::elementwise::add;
use crate::tensor::{Geometry, Operand};

/// Blocks are small, so that a small tensor still spreads over the multiprocessors.
pub(super) const THREADS: usize = 128;

/// The value that is computed from each window. `pooling.cu` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// The window's first greatest element, or its last NaN.
    Max,
    /// The window's sum divided by the number of its elements, padding included.
    Average,
    /// The window's sum divided by the number of its elements, padding excluded.
    AverageInside,
}

/// Windows over three spatial axes, of which the outer ones may be neutral. Each window starts
/// before the input's end, but a dilated window may contain no element of the input.
#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    /// The value that is computed from each window.
    pub statistic: Statistic,
    /// The extents of a window.
    pub window: [usize; 3],
    /// The step between windows.
    pub stride: [usize; 3],
    /// The step between the taps of one window.
    pub dilation: [usize; 3],
    /// How far the first window starts before the input.
    pub before: [usize; 3],
    /// How much padding follows the input.
    pub after: [usize; 3],
}

impl Pooling {
    pub(super) fn taps(&self) -> usize {
        self.window.iter().fold(1, |taps, &extent| extent.saturating_mul(taps))
    }

    /// Returns whether a GPU should find each maximum once, rather than again for each element of
    /// its window.
    pub(super) fn needs_argmaxes(&self) -> bool {
        self.statistic == Statistic::Max && self.taps() > 4
    }

    /// Returns the input indices of one window along `axis`, and how many taps count for an
    /// average.
    fn span(&self, axis: usize, output: usize, extent: usize) -> (StepBy<Range<usize>>, usize) {
        let (first, before, step) =
            (output * self.stride[axis], self.before[axis], self.dilation[axis]);
        let taps_below =
            |end: usize| end.saturating_sub(first).div_ceil(step).min(self.window[axis]);
        let index = |tap: usize| (first + tap * step).saturating_sub(before);
        let inside = (index(taps_below(before))..index(taps_below(before + extent))).step_by(step);
        let counted = match self.statistic {
            Statistic::Average => taps_below(before + extent + self.after[axis]),
            _ => inside.len(),
        };
        (inside, counted)
    }
}

pub(super) struct Pool {
    pub(super) pooling: Pooling,
    pub(super) x: Place,
    pub(super) gradient: Option<Place>,
    /// In the backward pass, this holds the address of each window's maximum.
    pub(super) argmaxes: Option<Place>,
    pub(super) output: Sink,
}

/// Returns the extents and strides as `[N, C, depth, height, width]`.
pub(super) fn as_5d(Geometry { dims, strides }: &Geometry) -> [[usize; 5]; 2] {
    [(dims, 1), (strides, 0)].map(|(values, neutral)| {
        let mut as_5d = [values[0], values[1], neutral, neutral, neutral];
        as_5d[7 - values.len()..].copy_from_slice(&values[2..]);
        as_5d
    })
}

/// This has the same values as `Job` in `pooling.cu`.
enum Job {
    Forward,
    Backward,
    FindArgmaxes,
}

/// `Params` in `pooling.cu` has the same layout. The views are those of [`Pool::places`].
#[repr(C)]
struct Params {
    addresses: [usize; 3],
    argmaxes: usize,
    geometries: [[[usize; 5]; 2]; 3],
    window: [[usize; 3]; 5],
    statistic: usize,
    job: usize,
    accumulate: usize,
    is_channels_last: usize,
    count: usize,
}

impl Pool {
    pub(super) fn spec(&self) -> Spec {
        let (dtype, is_backward) = (self.x.dtype(), self.gradient.is_some());
        Spec::Pool { dtype, is_small: self.is_small(), is_backward }
    }

    /// Returns whether every offset, and any sum of a few, fits 32 bits.
    pub(super) fn is_small(&self) -> bool {
        let Pooling { window, stride, dilation, .. } = self.pooling;
        let reach = [0, 1, 2].map(|axis| window[axis] * dilation[axis]);
        let spans = self.places().map(|place| place.geometry().span());
        [spans, reach, stride].as_flattened().iter().all(|&number| number < 1 << 29)
    }

    /// Returns the input, a tensor that has the pooled shape, and the tensor that is written.
    pub(super) fn places(&self) -> [Place; 3] {
        [self.x, self.gradient.unwrap_or(self.output.place), self.output.place]
    }

    /// Runs the pass on the CPU. `host` must have [`Pool::places`] as its operands.
    pub(super) fn run(&self, mut host: Host<'_>) {
        let [input, pooled] = [0, 1].map(|index| as_5d(&host.operands()[index].geometry)[0]);
        let [input_len, pooled_len] =
            [input, pooled].map(|dims| dims[2..].iter().product::<usize>());
        let len = if self.gradient.is_some() { input_len } else { pooled_len };
        for plane in 0..input[0] * input[1] {
            let x = host.load::<f64>(0, plane * input_len, input_len);
            let gradient =
                self.gradient.map(|_| host.load::<f64>(1, plane * pooled_len, pooled_len));
            // Adding to negative zero keeps the sign of a greatest element that is zero.
            let mut results = vec![if gradient.is_some() { 0.0 } else { -0.0 }; len];
            for index in 0..pooled_len {
                let position = [
                    index / pooled[4] / pooled[3],
                    index / pooled[4] % pooled[3],
                    index % pooled[4],
                ];
                let [(depths, a), (heights, b), (widths, c)] =
                    [0, 1, 2].map(|axis| self.pooling.span(axis, position[axis], input[2 + axis]));
                let rows = depths.flat_map(|depth| {
                    heights.clone().map(move |height| (depth * input[3] + height) * input[4])
                });
                let taps = rows.flat_map(|row| widths.clone().map(move |width| row + width));
                if gradient.is_none() && taps.clone().next().is_none() {
                    results[index] = match self.pooling.statistic {
                        Statistic::Max => f64::NEG_INFINITY,
                        Statistic::Average => 0.0,
                        Statistic::AverageInside => f64::NAN,
                    };
                }
                let mut add_tap = |tap: usize, share: f64| match &gradient {
                    Some(gradient) => results[tap] += gradient[index] * share,
                    None => results[index] += x[tap] * share,
                };
                match self.pooling.statistic {
                    Statistic::Max => taps
                        .reduce(
                            |best, tap| {
                                if x[tap] > x[best] || x[tap].is_nan() { tap } else { best }
                            },
                        )
                        .into_iter()
                        .for_each(|tap| add_tap(tap, 1.0)),
                    _ => taps.for_each(|tap| add_tap(tap, 1.0 / (a as f64 * b as f64 * c as f64))),
                }
            }
            if self.output.accumulate {
                add(&mut results, &host.load(2, plane * len, len));
            }
            host.write(2, plane * len, &results);
        }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and `kernel` is for its dtype.
    pub(super) unsafe fn issue(
        &self,
        kernel: &Kernel,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let (views, Pooling { statistic, window, stride, dilation, before, after }) =
            (self.places().map(|place| place.locate(operands)), self.pooling);
        let mut params = Params {
            argmaxes: self.argmaxes.map_or(0, |argmaxes| argmaxes.locate(operands).address),
            addresses: views.map(|view| view.address),
            geometries: views.map(|view| as_5d(&view.geometry)),
            window: [window, stride, dilation, before, after],
            statistic: statistic as usize,
            job: 0,
            accumulate: self.output.accumulate.into(),
            is_channels_last: views[2].geometry.has_innermost_channels().into(),
            count: 0,
        };
        let mut launch = |job: Job, count: usize| {
            (params.job, params.count) = (job as usize, count);
            let config =
                LaunchConfig::linear(params.count.div_ceil(THREADS).min(MAX_BLOCKS), THREADS);
            // SAFETY: the caller meets this function's contract, and the parameters describe the
            // places.
            unsafe { kernel.launch(lane, config.dependent(), &[argument(&params)]) }
        };
        let [_, pooled, written] = views.map(|view| view.geometry.len());
        if self.argmaxes.is_some() {
            launch(Job::FindArgmaxes, pooled)?;
        }
        match self.gradient {
            Some(_) => launch(Job::Backward, written),
            None => launch(Job::Forward, written),
        }
    }
}
