//! Convolution with bias, residual and ReLU, and its gradients.

mod batches;
mod cpu;
mod gpu;
mod graph;
mod lane_plan;
mod mma;
mod pass;
mod patches;
mod staging;
mod window;

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use lane_plan::BareConv;
pub(crate) use mma::TiledKernels;
pub use mma::Tiling;
pub use pass::Pass;
pub use window::Window;

use super::key::listed;
use super::{Candidate, Numerics, Planned, Problem};
use crate::backend::{Op, Progress};
use crate::cpu::Host;
use crate::cuda::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::tensor::{Access, DType, Geometry, Operand, TensorDesc};

/// The most elements that an operand may span. cuDNN's engines index with 32 bits.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;
/// The largest batch of a filter gradient, and of any one call: some of cuDNN's engines silently leave
/// out the images beyond 16 bits. The other passes make several calls.
pub const MAX_BATCH: usize = u16::MAX as usize;

/// `result = relu(product + residual + bias)`, summed in `f32` at least, where the product is one
/// [`Pass`] of `y = x ⋆ w`.
///
/// The operands are the two factors, the bias and the residual if there are any, the result,
/// optionally a [`FilterCopy`], and scratch memory if the plan asks for it. The result may be the very
/// same view as the residual, and overlaps nothing else. A filter gradient has no bias, residual or ReLU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conv {
    /// What is computed.
    pub pass: Pass,
    /// The type of all operands.
    pub dtype: DType,
    /// `[N, C, spatial…]`, with one to three spatial axes.
    pub x: TensorDesc,
    /// `[K, C / groups, spatial…]`.
    pub w: TensorDesc,
    /// One value for each channel of the result.
    pub bias: Option<TensorDesc>,
    /// Shaped like the result.
    pub residual: Option<TensorDesc>,
    /// `[N, K, spatial…]`.
    pub y: TensorDesc,
    /// How the filter moves.
    pub window: Window,
    /// Divides both `C` and `K`.
    pub groups: usize,
    /// Negative results become zero.
    pub relu: bool,
    /// The result is added to what its operand holds.
    pub accumulate: bool,
    /// The result is the residual.
    pub in_place: bool,
    /// The most workspace that an engine may ask for, if not the usual amount.
    pub most_workspace: Option<usize>,
    /// What engines are acceptable.
    pub numerics: Numerics,
}

/// Where each optional operand is among a task's.
struct Positions {
    bias: Option<usize>,
    residual: Option<usize>,
    result: usize,
}

impl Positions {
    fn filter_copy(&self, operands: &[Operand]) -> Option<usize> {
        let next = self.result + 1;
        operands.get(next).is_some_and(|operand| operand.access == Access::Read).then_some(next)
    }
}

/// The filter's values in the layout that a plan would otherwise copy them to in every task.
#[derive(Clone, Copy, Debug)]
pub struct FilterCopy {
    /// Its layout, from an aligned address.
    pub geometry: Geometry,
    /// What a task that reads one needs in place of [`Planned::scratch`].
    pub scratch: usize,
}

impl FilterCopy {
    /// What the plan of a [`Conv`] could use. `None` if it uses the filter where it is.
    pub fn wanted_by(planned: &Planned) -> Option<Self> {
        let planned: &PlannedConv =
            (&*planned.op as &dyn Any).downcast_ref().expect("it is a convolution's plan");
        planned.filter_copy
    }
}

/// Every warm submit hashes one. Few share their pass and shapes, so the rest is left to equality.
impl Hash for Conv {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let extents =
            [&self.x, &self.w, &self.y].into_iter().flat_map(|operand| &operand.geometry.dims);
        hasher.write_usize(extents.fold(self.pass as usize, |hash, &extent| {
            hash.wrapping_mul(0x9e37_79b9).wrapping_add(extent)
        }));
    }
}

impl Problem for Conv {
    fn plan(&self, gpu: Option<&GpuDevice>, memory_limit: usize) -> Result<Planned, DeviceError> {
        let Some(gpu) = gpu else { return Ok(self.planned(Way::Cpu)) };
        Ok(self.planned(match mma::likely_best(self, gpu) {
            Some(tiling) => Way::Tiled(mma::Launch::new(self, gpu, tiling)?),
            None => Way::Cudnn(gpu::Route::choose(self, gpu, memory_limit)?),
        }))
    }

    fn candidates(
        &self,
        gpu: &GpuDevice,
        memory_limit: usize,
        only: Option<&str>,
    ) -> Result<Vec<Candidate>, DeviceError> {
        let mut ways = Vec::new();
        for tiling in mma::tilings(self, gpu) {
            let name = tiling.to_string();
            if only.is_none_or(|only| only == name) {
                ways.push((name, Way::Tiled(mma::Launch::new(self, gpu, tiling)?)));
            }
        }
        if only.is_none() || ways.is_empty() {
            let route = gpu::Route::choose(self, gpu, memory_limit)?;
            let routes = route.by_engine(gpu, self.workspace_limit(memory_limit), only)?;
            ways.extend(routes.into_iter().map(|(name, route)| (name, Way::Cudnn(route))));
        }
        let candidate =
            |(name, way)| Candidate { name, needs_graph: false, planned: self.planned(way) };
        Ok(ways.into_iter().map(candidate).collect())
    }

    fn operands(&self) -> (DType, Vec<(TensorDesc, Access)>) {
        let [first, second, &result] = self.in_task_order();
        let inputs = [Some(*first), Some(*second), self.bias, self.residual].into_iter().flatten();
        (
            self.dtype,
            inputs.map(|input| (input, Access::Read)).chain([(result, Access::Update)]).collect(),
        )
    }

    fn numerics(&self) -> Numerics {
        self.numerics
    }

    fn settings(&self, memory_limit: usize) -> String {
        let Window { before, after, stride, dilation, flipped } = &self.window;
        let padding = match before == after {
            true => listed(before),
            false => format!("{} and {}", listed(before), listed(after)),
        };
        let (name, stride, dilation) = (self.pass.name(), listed(stride), listed(dilation));
        let flags = super::flags([
            (*flipped, "flipped"),
            (self.bias.is_some(), "bias"),
            (self.residual.is_some(), "residual"),
            (self.relu, "relu"),
            (self.accumulate, "accumulate"),
            (self.in_place, "in-place"),
        ]);
        let (groups, workspace) = (self.groups, self.workspace_limit(memory_limit));
        format!(
            "{name} pad {padding} stride {stride} dilation {dilation} groups {groups}{flags} workspace {workspace}"
        )
    }
}

impl Conv {
    fn planned(&self, way: Way) -> Planned {
        let [x, w, y] = [&self.x, &self.w, &self.y].map(|operand| operand.geometry.len());
        let (filter_copy, scratch) = match &way {
            Way::Cpu => (cpu::filter_copy(self), 0),
            Way::Cudnn(route) => (route.filter_copy(), route.scratch()),
            Way::Tiled(_) => (None, 0),
        };
        Planned {
            scratch,
            cost: super::estimate(self.flops(), (x + w + y) * self.dtype.size(), self.dtype),
            exclusive: false,
            launch_bound: false,
            for_graphs: None,
            op: Arc::new(PlannedConv { conv: self.clone(), way, filter_copy }),
        }
    }

    fn flops(&self) -> f64 {
        let (w, y) = (&self.w.geometry, &self.y.geometry);
        2.0 * y.len() as f64 * (w.len() / w.dims[0].max(1)) as f64
    }

    fn workspace_limit(&self, memory_limit: usize) -> usize {
        self.numerics.workspace_limit(self.most_workspace.unwrap_or(128 << 20), memory_limit)
    }

    fn in_task_order(&self) -> [&TensorDesc; 3] {
        self.pass.task_order([&self.x, &self.w, &self.y])
    }

    /// Whether there is anything to multiply.
    fn has_product(&self) -> bool {
        self.in_task_order().iter().all(|operand| !operand.geometry.is_empty())
    }

    fn positions(&self) -> Positions {
        let after_bias = 2 + usize::from(self.bias.is_some());
        Positions {
            bias: self.bias.as_ref().map(|_| 2),
            residual: self.residual.as_ref().map(|_| after_bias),
            result: after_bias + usize::from(self.residual.is_some()),
        }
    }
}

#[allow(clippy::large_enum_variant, reason = "a plan has one, behind its `Arc`")]
enum Way {
    Cpu,
    Cudnn(gpu::Route),
    Tiled(mma::Launch),
}

/// Aligned so that it shares no cache line with its `Arc`'s count, which every submit changes.
#[repr(align(128))]
struct PlannedConv {
    conv: Conv,
    way: Way,
    filter_copy: Option<FilterCopy>,
}

impl Op for PlannedConv {
    fn keeps_to_its_stream(&self) -> bool {
        // cuDNN spreads groups and gradients over streams of its own.
        self.conv.pass == Pass::Forward && self.conv.groups == 1
    }

    fn is_inert(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        self.conv.pass.name()
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        match self.conv.dtype {
            DType::F64 => cpu::run::<f64>(&self.conv, &mut host),
            _ => cpu::run::<f32>(&self.conv, &mut host),
        }
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.way {
                Way::Cpu => unreachable!("a GPU's planner chooses another way"),
                Way::Cudnn(route) => route.issue(&self.conv, lane, operands),
                Way::Tiled(launch) => launch.issue(&self.conv, lane, operands),
            }
        }?;
        Ok(Progress::Issued)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::PlanKey;

    #[test]
    fn its_description_keeps_the_words_that_tuning_caches_have_stored() {
        let numerics = Numerics { tf32: true, deterministic: false };
        let desc = |dims: &[usize]| TensorDesc {
            geometry: Geometry::channels_last(dims),
            aligned: dims[0] != 3,
        };
        let conv = Conv {
            pass: Pass::Forward,
            dtype: DType::F16,
            x: desc(&[1, 2, 5]),
            w: desc(&[4, 2, 1]),
            bias: Some(desc(&[4])),
            residual: None,
            y: desc(&[1, 4, 5]),
            window: Window::default(),
            groups: 1,
            relu: true,
            accumulate: false,
            in_place: false,
            most_workspace: None,
            numerics,
        };
        assert_eq!(
            PlanKey::Conv(conv.clone()).describe(1 << 20),
            "conv pad 0,0,0 stride 1,1,1 dilation 1,1,1 groups 1 bias relu workspace 131072; f16; \
             1,2,5 by 10,1,2; 4,2,1 by 2,1,2; 4 by 1; 1,4,5 by 20,1,4"
        );
        let window = Window { before: [1, 0, 0], flipped: true, ..conv.window };
        let gradient = Conv { pass: Pass::BackwardFilter, window, bias: None, relu: false, ..conv };
        assert_eq!(
            gradient.settings(1 << 20),
            "conv_backward_filter pad 1,0,0 and 0,0,0 stride 1,1,1 dilation 1,1,1 groups 1 flipped \
             workspace 131072"
        );
    }
}
