//! Convolution forward, with bias, residual and ReLU.

mod cpu;
mod gpu;
mod graph;

use std::sync::Arc;

pub use gpu::BareConv;

use super::key::listed;
use super::{Candidate, Numerics, Planned, Problem};
use crate::backend::{Op, Progress};
use crate::cpu::Host;
use crate::cuda::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::view::{Access, DType, Footing, Operand};

/// The most elements that an operand may span. cuDNN's engines index with 32 bits.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;

/// How the filter moves. Each array has an entry for each spatial axis, and is neutral beyond them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Zeros on both sides of the input.
    pub padding: [usize; 3],
    /// The step between outputs.
    pub stride: [usize; 3],
    /// The step between taps.
    pub dilation: [usize; 3],
}

impl Default for Window {
    fn default() -> Self {
        Self { padding: [0; 3], stride: [1; 3], dilation: [1; 3] }
    }
}

/// `y = relu(x ⋆ w + residual + bias)`, summed in `f32`.
///
/// The operands are `x`, `w`, the bias and the residual if there are any, `y`, and scratch memory if
/// the plan asks for it. `y` may be the very same view as the residual, and overlaps nothing else.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// The type of all operands.
    pub dtype: DType,
    /// `[N, C, spatial…]`, with one to three spatial axes.
    pub x: Footing,
    /// `[K, C / groups, spatial…]`.
    pub w: Footing,
    /// `[K]`.
    pub bias: Option<Footing>,
    /// Shaped like `y`.
    pub residual: Option<Footing>,
    /// `[N, K, spatial…]`.
    pub y: Footing,
    /// How the filter moves.
    pub window: Window,
    /// Divides both `C` and `K`.
    pub groups: usize,
    /// Negative results become zero.
    pub relu: bool,
    /// The result is added to `y`.
    pub accumulate: bool,
    /// `y` is the residual.
    pub in_place: bool,
    /// What engines are acceptable.
    pub numerics: Numerics,
}

/// Where each optional operand is among a task's.
struct Positions {
    bias: Option<usize>,
    residual: Option<usize>,
    y: usize,
}

impl Problem for Conv {
    fn plan(&self, gpu: Option<&GpuDevice>, memory_limit: usize) -> Result<Planned, DeviceError> {
        Ok(self.planned(gpu.map(|gpu| gpu::Route::choose(self, gpu, memory_limit)).transpose()?))
    }

    fn candidates(
        &self,
        gpu: &GpuDevice,
        memory_limit: usize,
        only: Option<&str>,
    ) -> Result<Vec<Candidate>, DeviceError> {
        let routes = gpu::Route::choose(self, gpu, memory_limit)?.by_engine(
            gpu,
            self.workspace_limit(memory_limit),
            only,
        )?;
        Ok(routes
            .into_iter()
            .map(|(name, route)| Candidate {
                name,
                needs_graph: false,
                planned: self.planned(Some(route)),
            })
            .collect())
    }

    fn operands(&self) -> (DType, Vec<(Footing, Access)>) {
        let inputs = [Some(self.x), Some(self.w), self.bias, self.residual].into_iter().flatten();
        (
            self.dtype,
            inputs.map(|input| (input, Access::Read)).chain([(self.y, Access::Update)]).collect(),
        )
    }

    fn numerics(&self) -> Numerics {
        self.numerics
    }

    fn settings(&self, memory_limit: usize) -> String {
        let Window { padding, stride, dilation } = &self.window;
        let [padding, stride, dilation] =
            [padding, stride, dilation].map(|numbers| listed(numbers));
        let flags = super::flags([
            (self.bias.is_some(), "bias"),
            (self.residual.is_some(), "residual"),
            (self.relu, "relu"),
            (self.accumulate, "accumulate"),
            (self.in_place, "in-place"),
        ]);
        let (groups, workspace) = (self.groups, self.workspace_limit(memory_limit));
        format!(
            "conv pad {padding} stride {stride} dilation {dilation} groups {groups}{flags} workspace {workspace}"
        )
    }
}

impl Conv {
    fn planned(&self, route: Option<gpu::Route>) -> Planned {
        let [x, w, y] = [&self.x, &self.w, &self.y].map(|operand| operand.geometry.len());
        let flops = 2.0 * y as f64 * (w / self.w.geometry.dims[0].max(1)) as f64;
        Planned {
            scratch: route.as_ref().map_or(0, gpu::Route::scratch),
            cost: super::estimate(flops, (x + w + y) * self.dtype.size(), self.dtype),
            exclusive: false,
            launch_bound: false,
            for_graphs: None,
            op: Arc::new(PlannedConv { conv: self.clone(), route }),
        }
    }

    fn workspace_limit(&self, memory_limit: usize) -> usize {
        self.numerics.workspace_limit(128 << 20, memory_limit)
    }

    fn positions(&self) -> Positions {
        let after_bias = 2 + usize::from(self.bias.is_some());
        Positions {
            bias: self.bias.as_ref().map(|_| 2),
            residual: self.residual.as_ref().map(|_| after_bias),
            y: after_bias + usize::from(self.residual.is_some()),
        }
    }
}

/// Aligned so that it shares no cache line with its `Arc`'s count, which every submit changes.
#[repr(align(128))]
struct PlannedConv {
    conv: Conv,
    route: Option<gpu::Route>,
}

impl Op for PlannedConv {
    fn name(&self) -> &str {
        "conv"
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        cpu::run(&self.conv, &mut host);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let route = self.route.as_ref().expect("a GPU's planner gives a route");
        // SAFETY: the caller's promise.
        unsafe { route.issue(&self.conv, lane, operands) }?;
        Ok(Progress::Issued)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::PlanKey;
    use crate::view::Geometry;

    #[test]
    fn its_description_keeps_the_words_that_tuning_caches_have_stored() {
        let numerics = Numerics { tf32: true, deterministic: false };
        let footing = |dims: &[usize]| Footing {
            geometry: Geometry::channels_last(dims),
            aligned: dims[0] != 3,
        };
        let conv = Conv {
            dtype: DType::F16,
            x: footing(&[1, 2, 5]),
            w: footing(&[4, 2, 1]),
            bias: Some(footing(&[4])),
            residual: None,
            y: footing(&[1, 4, 5]),
            window: Window::default(),
            groups: 1,
            relu: true,
            accumulate: false,
            in_place: false,
            numerics,
        };
        assert_eq!(
            PlanKey::Conv(conv).describe(1 << 20),
            "conv pad 0,0,0 stride 1,1,1 dilation 1,1,1 groups 1 bias relu workspace 131072; f16; \
             1,2,5 by 10,1,2; 4,2,1 by 2,1,2; 4 by 1; 1,4,5 by 20,1,4"
        );
    }
}
