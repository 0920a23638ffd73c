//! Matrix products, with a bias and an epilogue.

mod cpu;
mod cublas;
mod layer;
mod matrices;
mod planned;

use std::hash::{Hash, Hasher};

pub use self::matrices::{MAX_EXTENT, is_blas_layout};
pub(super) use self::planned::is_builtin;
pub use self::planned::scale;
use super::prologue::SeparatePrologue;
use super::{Epilogue, Numerics, tiled};
use crate::plan::{Algorithm, Plan, Problem, TrialOperand};
use crate::tensor::{Access, DType, Geometry, TensorDesc};

/// `c = epilogue(prologue(a)·b + bias)`, computed in `f32` at least. [`scale`] gives its plan two more factors.
///
/// The operands are `a`, `b`, the bias if there is one, the prologue's tensors, the epilogue's tensors,
/// `c`, and scratch memory if the plan asks for it. `c` may be the very same view as a tensor of the
/// epilogue, and overlaps nothing else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Product {
    /// The op's name in errors and traces.
    pub name: &'static str,
    /// The type of all operands but the epilogue's.
    pub dtype: DType,
    /// The layouts of `a`, `b` and `c`. Each is a row, a matrix or a batch of matrices for which
    /// [`is_blas_layout`] holds. A batch of one serves every product.
    pub operands: [TensorDesc; 3],
    /// A value for each column, which is added to every row.
    pub bias: Option<TensorDesc>,
    /// The function that is applied to `a`.
    pub prologue: Epilogue,
    /// The function that is applied to each sum.
    pub epilogue: Epilogue,
    /// `c` is a tensor of the epilogue.
    pub in_place: bool,
    /// The requirements on precision and determinism.
    pub numerics: Numerics,
}

/// Every submit hashes its product to look up the plan. Few products share their shapes, so only
/// those are hashed, and equality compares the rest.
impl Hash for Product {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.operands[..2].iter().for_each(|operand| operand.geometry.dims.hash(hasher));
    }
}

impl Problem for Product {
    const ALGORITHMS: &'static [&'static dyn Algorithm<Self>] =
        &[&tiled::MMA, &tiled::WGMMA, &SeparatePrologue, &cublas::PADDED, &cublas::DIRECT];
    const LIBRARY: &'static str = "cuBLAS";

    fn on_cpu(&self) -> Plan {
        self.cpu_plan()
    }

    fn operands(&self) -> Vec<TrialOperand> {
        let operand = |desc, access| TrialOperand { dtype: self.dtype, desc, access };
        let [a, b, c] = self.operands;
        let inputs = [a, b].into_iter().chain(self.bias).map(|desc| operand(desc, Access::Read));
        let tensors = self.prologue.operands().chain(self.epilogue.operands());
        inputs.chain(tensors).chain([operand(c, Access::Update)]).collect()
    }

    fn is_tunable(&self) -> bool {
        !self.numerics.deterministic
    }

    fn settings(&self, memory_limit: usize) -> String {
        format!(
            "gemm{}{}{} workspace {}; {}",
            super::flags([(self.bias.is_some(), "bias")]),
            self.prologue.describe_prologue(),
            self.epilogue.describe(),
            self.workspace_limit(memory_limit),
            self.numerics.describe(self.dtype),
        )
    }
}

impl Product {
    /// Describes dense matrices that share `b` as one tall matrix, which fills whole tiles. A task's
    /// operands keep their shapes. A prologue or an epilogue may depend on the batch, and so
    /// prevents this.
    pub fn merge_batch(&mut self) {
        let [a, b, c] = self.operands.each_mut().map(|operand| &mut operand.geometry);
        if [&*a, b, c].map(|it| it.dims.len()) == [3, 2, 3]
            && [&*a, c].iter().all(|it| it.is_contiguous() && (1..=MAX_EXTENT).contains(&it.len()))
            && self.prologue.is_identity()
            && self.epilogue.is_identity()
        {
            for geometry in [a, c] {
                *geometry =
                    Geometry::contiguous(&[geometry.dims[0] * geometry.dims[1], geometry.dims[2]]);
            }
        }
    }

    fn flops(&self) -> f64 {
        let [a, _, c] = self.operands.each_ref().map(|operand| &operand.geometry);
        2.0 * c.len() as f64 * a.dims[a.dims.len() - 1] as f64
    }

    fn workspace_limit(&self, memory_limit: usize) -> usize {
        self.numerics.workspace_limit(32 << 20, memory_limit)
    }

    /// The position of the prologue's first tensor among the operands.
    fn first_prologue_tensor(&self) -> usize {
        2 + usize::from(self.bias.is_some())
    }

    /// The position of the epilogue's first tensor among the operands.
    fn first_tensor(&self) -> usize {
        self.first_prologue_tensor() + self.prologue.tensors.len()
    }

    /// The position of `c` among the operands.
    fn output(&self) -> usize {
        self.first_tensor() + self.epilogue.tensors.len()
    }
}

/// The factors of `c = alpha·a·b + beta·c`.
#[derive(Clone, Copy, PartialEq)]
struct Factors {
    alpha: f64,
    beta: f64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::describe;

    #[test]
    fn the_description_matches_what_tuning_caches_have_stored() {
        let numerics = Numerics { tf32: true, deterministic: false };
        let desc = |dims: &[usize]| TensorDesc {
            geometry: Geometry::channels_last(dims),
            aligned: dims[0] != 3,
        };
        let product = Product {
            name: "gemm",
            dtype: DType::F32,
            operands: [[2, 3], [3, 4], [2, 4]].map(|dims| desc(&dims)),
            bias: None,
            prologue: Epilogue::identity(),
            epilogue: Epilogue::identity(),
            in_place: false,
            numerics,
        };
        assert_eq!(
            describe(&product, 1 << 20),
            "gemm workspace 131072; f32 tf32; 2,3 by 3,1; 3,4 by 4,1 unaligned; 2,4 by 4,1"
        );
    }
}
