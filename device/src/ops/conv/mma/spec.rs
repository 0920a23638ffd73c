//! What the kernel's code depends on: a tiling, a dtype and the formula of an epilogue.

use super::tiling::Tiling;
use crate::expr::Expr;
use crate::kernel::{KernelSpec, Source};
use crate::ops::Epilogue;
use crate::ops::conv::Conv;
use crate::ops::map_reduce::{Formula, Variable};
use crate::tensor::DType;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Spec {
    tiling: Tiling,
    dtype: DType,
    formula: Formula,
    /// The dtype of each of the epilogue's tensors.
    tensors: Vec<DType>,
}

impl Spec {
    pub(super) fn new(conv: &Conv, tiling: Tiling) -> Self {
        Self::with_epilogue(tiling, conv.dtype, &conv.epilogue)
    }

    fn with_epilogue(tiling: Tiling, dtype: DType, epilogue: &Epilogue) -> Self {
        let tensors = epilogue.tensors.iter().map(|&(dtype, _)| dtype).collect();
        Self { tiling, dtype, formula: formula(epilogue).0, tensors }
    }
}

/// Returns the formula that the kernel applies, and its numbers. The identity and ReLU are both a
/// maximum with a number, so that they share their kernels.
pub(super) fn formula(epilogue: &Epilogue) -> (Formula, Vec<f64>) {
    match epilogue.as_floor() {
        Some(floor) => {
            let (formula, _) = Formula::of_expression(1, &Expr::variable(0).max(f64::NEG_INFINITY));
            (formula, vec![floor])
        }
        None => (epilogue.formula.clone(), epilogue.numbers.clone()),
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let Self { tiling, dtype, formula, tensors } = self;
        let variable = |variable: &Variable| match *variable {
            Variable::Input(0) => "value".into(),
            Variable::Input(input) => format!("tensor_{}.get(i)", input - 1),
            Variable::Number(index) => format!("epilogue.numbers[{index}].as<real>()"),
            Variable::Total(_) | Variable::Uniform(_) => {
                unreachable!("an epilogue has no totals or random numbers")
            }
        };
        let statements = formula
            .outputs
            .to_cuda(crate::expr::Accuracy::Full, variable, |_| Some("value".into()));
        let each_tensor =
            tensors.iter().enumerate().map(|(at, dtype)| format!(" DO({at}, {dtype})"));
        let code = format!(
            "typedef {dtype} T;\n#define MMA \"{dtype}\"\n{}\
             constexpr int TENSORS = {}, NUMBERS = {};\n#define EACH_TENSOR(DO){}\n#define EPILOGUE {}\n{}",
            tiling.constants(),
            tensors.len(),
            formula.numbers,
            String::from_iter(each_tensor),
            statements.replace('\n', " "),
            include_str!("kernel.cu"),
        );
        Source::new(format!("conv_mma_{}_{}_{dtype}", tiling.identifier(), formula.name), &code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;
    use crate::tensor::{Geometry, TensorDesc};

    #[test]
    fn every_tiling_compiles() {
        let [sum, scale, shift] = [0, 1, 2].map(Expr::variable);
        let desc = TensorDesc { geometry: Geometry::contiguous(&[8, 1, 1]), aligned: true };
        let tensors = vec![(DType::F32, desc), (DType::F16, desc)];
        let epilogues = [Epilogue::relu(), Epilogue::new((sum * scale + shift).min(6.0), tensors)];
        assert_compiles(Tiling::ALL.iter().enumerate().map(|(index, &tiling)| {
            let dtype = [DType::F16, DType::BF16][index % 2];
            let spec = Spec::with_epilogue(tiling, dtype, &epilogues[usize::from(index % 3 == 1)]);
            (spec, tiling.min_capability())
        }));
    }
}
