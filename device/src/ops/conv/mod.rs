//! Convolution with a bias, a residual and an epilogue, and its gradients.

mod cpu;
mod cudnn;
mod filter_copy;
mod layer;
mod pass;
mod planned;
mod window;

use std::hash::{Hash, Hasher};

pub use cudnn::BareConv;
pub use filter_copy::FilterCopy;
pub use pass::Pass;
pub use window::Window;

use super::prologue::SeparatePrologue;
use super::{Epilogue, Numerics, tiled};
use crate::plan::{Algorithm, Plan, Problem, TrialOperand, comma_separated};
use crate::tensor::{Access, DType, Operand, TensorDesc};

/// The maximum number of elements that an operand may span. cuDNN's engines index with 32 bits.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;
/// The largest batch of a filter gradient, and of any one call: some of cuDNN's engines silently leave
/// out the images beyond 16 bits. The other passes make several calls.
pub const MAX_BATCH: usize = u16::MAX as usize;

/// `result = epilogue(product + residual + bias)`, computed in `f32` at least, where the product is one
/// [`Pass`] of `y = prologue(x) ⋆ w`.
///
/// The operands are the two factors, the bias and the residual if there are any, the prologue's tensors,
/// the epilogue's tensors, the result, optionally a [`FilterCopy`], and scratch memory if the plan asks
/// for it. The result may be the very same view as the residual or as a tensor of the epilogue, and
/// overlaps nothing else. A filter gradient has no bias and no residual, and its epilogue is the identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conv {
    /// What is computed.
    pub pass: Pass,
    /// The type of all operands.
    pub dtype: DType,
    /// The input, which is `[N, C, spatial…]` with one to three spatial axes.
    pub x: TensorDesc,
    /// The filter, which is `[K, C / groups, spatial…]`.
    pub w: TensorDesc,
    /// One value for each channel of the result.
    pub bias: Option<TensorDesc>,
    /// A tensor of the result's shape, which is added to the product.
    pub residual: Option<TensorDesc>,
    /// The output, which is `[N, K, spatial…]`.
    pub y: TensorDesc,
    /// How the filter moves.
    pub window: Window,
    /// The number of groups, which divides both `C` and `K`.
    pub groups: usize,
    /// The function that is applied to `x` before it is padded. Only the forward pass has one.
    pub prologue: Epilogue,
    /// The function that is applied to each sum.
    pub epilogue: Epilogue,
    /// The result is added to what its operand holds.
    pub accumulate: bool,
    /// The result is the residual, or a tensor of the epilogue.
    pub in_place: bool,
    /// The largest workspace that an engine may ask for, or `None` for the default.
    pub max_workspace: Option<usize>,
    /// The requirements on precision and determinism, which limit the choice of engines.
    pub numerics: Numerics,
}

/// The index of each optional operand among a task's operands.
struct Positions {
    bias: Option<usize>,
    residual: Option<usize>,
    /// The first of the prologue's tensors.
    prologue: usize,
    /// The first of the epilogue's tensors.
    tensors: usize,
    result: usize,
}

impl Positions {
    fn filter_copy(&self, operands: &[Operand]) -> Option<usize> {
        let next = self.result + 1;
        operands.get(next).is_some_and(|operand| operand.access == Access::Read).then_some(next)
    }
}

/// Every submit hashes its convolution to look up the plan. Few convolutions share their pass and
/// shapes, so only those are hashed, and equality compares the rest.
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
    const ALGORITHMS: &'static [&'static dyn Algorithm<Self>] =
        &[&tiled::DIRECT, &tiled::MMA, &tiled::WGMMA, &SeparatePrologue, &cudnn::Cudnn];
    const LIBRARY: &'static str = "cuDNN";

    fn on_cpu(&self) -> Plan {
        self.cpu_plan(cpu::filter_copy(self))
    }

    fn operands(&self) -> Vec<TrialOperand> {
        let operand = |desc, access| TrialOperand { dtype: self.dtype, desc, access };
        let [&first, &second, &result] = self.in_task_order();
        let inputs = [Some(first), Some(second), self.bias, self.residual].into_iter().flatten();
        let inputs = inputs.map(|desc| operand(desc, Access::Read));
        let tensors = self.prologue.operands().chain(self.epilogue.operands());
        inputs.chain(tensors).chain([operand(result, Access::Update)]).collect()
    }

    fn is_tunable(&self) -> bool {
        !self.numerics.deterministic
    }

    fn settings(&self, memory_limit: usize) -> String {
        let Window { before, after, stride, dilation, flipped } = &self.window;
        let padding = match before == after {
            true => comma_separated(before),
            false => format!("{} and {}", comma_separated(before), comma_separated(after)),
        };
        let (name, stride, dilation) =
            (self.pass.name(), comma_separated(stride), comma_separated(dilation));
        let terms = super::flags([
            (*flipped, "flipped"),
            (self.bias.is_some(), "bias"),
            (self.residual.is_some(), "residual"),
        ]);
        let output = super::flags([(self.accumulate, "accumulate"), (self.in_place, "in-place")]);
        format!(
            "{name} pad {padding} stride {stride} dilation {dilation} groups {}{terms}{}{}{output} \
             workspace {}; {}",
            self.groups,
            self.prologue.describe_prologue(),
            self.epilogue.describe(),
            self.workspace_limit(memory_limit),
            self.numerics.describe(self.dtype),
        )
    }
}

impl Conv {
    fn flops(&self) -> f64 {
        let (w, y) = (&self.w.geometry, &self.y.geometry);
        2.0 * y.len() as f64 * (w.len() / w.dims[0].max(1)) as f64
    }

    fn workspace_limit(&self, memory_limit: usize) -> usize {
        self.numerics.workspace_limit(self.max_workspace.unwrap_or(128 << 20), memory_limit)
    }

    fn in_task_order(&self) -> [&TensorDesc; 3] {
        self.pass.task_order([&self.x, &self.w, &self.y])
    }

    /// Returns whether there is anything to multiply.
    fn has_product(&self) -> bool {
        self.in_task_order().iter().all(|operand| !operand.geometry.is_empty())
    }

    fn positions(&self) -> Positions {
        let after_bias = 2 + usize::from(self.bias.is_some());
        let prologue = after_bias + usize::from(self.residual.is_some());
        let tensors = prologue + self.prologue.tensors.len();
        Positions {
            bias: self.bias.as_ref().map(|_| 2),
            residual: self.residual.as_ref().map(|_| after_bias),
            prologue,
            tensors,
            result: tensors + self.epilogue.tensors.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::describe;
    use crate::tensor::Geometry;

    #[test]
    fn the_description_matches_what_tuning_caches_have_stored() {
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
            prologue: Epilogue::identity(),
            epilogue: Epilogue::relu(),
            accumulate: false,
            in_place: false,
            max_workspace: None,
            numerics,
        };
        assert_eq!(
            describe(&conv, 1 << 20),
            "conv pad 0,0,0 stride 1,1,1 dilation 1,1,1 groups 1 bias relu workspace 131072; f16; \
             1,2,5 by 10,1,2; 4,2,1 by 2,1,2; 4 by 1; 1,4,5 by 20,1,4"
        );
        let window = Window { before: [1, 0, 0], flipped: true, ..conv.window };
        let epilogue = Epilogue::identity();
        let gradient = Conv { pass: Pass::BackwardFilter, window, bias: None, epilogue, ..conv };
        assert_eq!(
            gradient.settings(1 << 20),
            "conv_backward_filter pad 1,0,0 and 0,0,0 stride 1,1,1 dilation 1,1,1 groups 1 flipped \
             workspace 131072; f16"
        );
    }
}
