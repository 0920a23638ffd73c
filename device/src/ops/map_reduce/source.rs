//! The CUDA C of a pass's kernel.

use super::Source as Input;
use super::loop_nest::{Arithmetic, LoopNest};
use crate::expr::{Accuracy, Tuple};
use crate::kernel::{KernelSpec, Source};
use crate::ops::formula::{Fold, Formula, MAX_OPERANDS, Variable};
use crate::tensor::DType;

/// How a loop nest's kernel accesses one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Memory(DType),
    Constant,
    Position,
    /// An output that the caller did not ask for.
    Absent,
}

/// Everything that a kernel's code depends on. Shapes, strides and numbers are its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Spec {
    LoopNest {
        formula: Formula,
        kinds: [Kind; MAX_OPERANDS],
        arithmetic: Arithmetic,
        along_rows: bool,
        width: usize,
    },
    Pool {
        dtype: DType,
        is_small: bool,
        is_backward: bool,
    },
}

/// Returns the number of elements that a thread processes at once: 16 bytes of the narrowest
/// operand, or 32 in a reduction, whose loads have no stores to overlap with. Bytes count double, since
/// more elements of the other operands would not fit the registers.
pub(super) fn width(nest: &LoopNest) -> usize {
    let narrowest =
        nest.places().flatten().map(|place| place.dtype().size()).fold(8, usize::min).max(2);
    match (nest.formula.reduces(), nest.arithmetic() != Arithmetic::F32) {
        (false, _) => 16 / narrowest,
        (true, false) => 32 / narrowest,
        // More elements would not fit in shared memory.
        (true, true) => 32 / narrowest.max(4),
    }
}

impl Spec {
    pub(super) fn of(nest: &LoopNest) -> Self {
        let mut kinds = [Kind::Absent; MAX_OPERANDS];
        for (index, place) in nest.places().enumerate() {
            kinds[index] = match (place, nest.inputs.get(index)) {
                (Some(place), _) => Kind::Memory(place.dtype()),
                (None, Some(Input::Position(_))) => Kind::Position,
                (None, Some(_)) => Kind::Constant,
                (None, None) => Kind::Absent,
            };
        }
        Self::LoopNest {
            formula: nest.formula.clone(),
            kinds,
            arithmetic: nest.arithmetic(),
            along_rows: nest.is_along_rows(),
            width: width(nest),
        }
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        match *self {
            Self::Pool { dtype, is_small, is_backward } => {
                let index = if is_small { "unsigned" } else { "u64" };
                let direction = if is_backward { "_backward" } else { "" };
                let code = format!(
                    "typedef {dtype} T;\ntypedef {index} Index;\nconstexpr bool IS_BACKWARD = {is_backward};\n{}",
                    include_str!("pooling.cu")
                );
                Source::new(format!("pool{direction}_{dtype}"), &code)
            }
            Self::LoopNest { ref formula, kinds, arithmetic, along_rows, width } => {
                let (real, accuracy) = match arithmetic {
                    Arithmetic::F32 => ("float", Accuracy::Full),
                    Arithmetic::F64 => ("double", Accuracy::Full),
                    Arithmetic::I64 => ("long long", Accuracy::Integers),
                    Arithmetic::U64 => ("u64", Accuracy::Integers),
                };
                let fold = match formula.fold {
                    Fold::Sum => "SUM",
                    Fold::Product => "PRODUCT",
                    Fold::Max => "MAX",
                    Fold::ArgMax => "ARG_MAX",
                };
                let code = format!(
                    "typedef {real} real;\nconstexpr int WIDTH = {width}, OPERANDS = {}, NUMBERS = {};\n\
                     constexpr bool ALONG_ROWS = {along_rows};\n#define TERMS {}\n#define FOLD {fold}\n{}{}",
                    formula.inputs + formula.outputs.len(),
                    formula.numbers,
                    formula.terms.len(),
                    include_str!("template.cu"),
                    functions(formula, &kinds, accuracy),
                );
                let action = if formula.reduces() { "reduce" } else { "map" };
                let dtype = kinds.iter().find_map(|kind| match kind {
                    Kind::Memory(dtype) => Some(format!("_{dtype}")),
                    _ => None,
                });
                Source::new(
                    format!("{action}_{}{}", formula.name, dtype.unwrap_or_default()),
                    &code,
                )
                .tables()
            }
        }
    }
}

/// Generates the two functions that the template declares.
fn functions(formula: &Formula, kinds: &[Kind], accuracy: Accuracy) -> String {
    let terms =
        compute(&formula.terms, kinds, accuracy, |term| Some(format!("results[i].of[{term}]")));
    let wanted = (formula.inputs..formula.inputs + formula.outputs.len())
        .filter(|&operand| kinds[operand] != Kind::Absent);
    let declare = |operand| format!("real y{operand}[WIDTH];\n");
    let store = |operand| {
        format!("{}::store(params, at, {operand}, y{operand});\n", access(kinds[operand]))
    };
    let outputs = compute(&formula.outputs, kinds, accuracy, |output| {
        let operand = formula.inputs + output;
        (kinds[operand] != Kind::Absent).then(|| format!("y{operand}[i]"))
    });
    format!(
        "INLINE void terms(const Params &params, const Cursor &at, Totals (&results)[WIDTH]) {{\n{terms}}}\n\
         INLINE void outputs(const Params &params, const Cursor &at, const Totals (&totals)[WIDTH]) {{\n\
         {}{outputs}{}}}\n",
        String::from_iter(wanted.clone().map(declare)),
        String::from_iter(wanted.map(store)),
    )
}

/// Loads a packet of each input, and computes the `expressions` for each element `i` of the packet.
fn compute(
    expressions: &Tuple<Variable>,
    kinds: &[Kind],
    accuracy: Accuracy,
    destination: impl Fn(usize) -> Option<String>,
) -> String {
    let inputs = Vec::from_iter(expressions.variables().filter_map(|variable| match *variable {
        Variable::Input(input) => Some(input),
        _ => None,
    }));
    let fetches = inputs.iter().map(|&input| {
        format!("{} p{input};\np{input}.fetch(params, at, {input});\n", access(kinds[input]))
    });
    let unpacks = (inputs.iter()).map(|input| {
        format!("real x{input}[WIDTH];\np{input}.unpack(params, at, {input}, x{input});\n")
    });
    let variable = |variable: &Variable| match *variable {
        Variable::Input(index) => format!("x{index}[i]"),
        Variable::Number(index) => format!("params.numbers[{index}].as<real>()"),
        Variable::Total(index) => format!("totals[i].of[{index}]"),
        Variable::Uniform(which) => format!("uniform(params, at, i, {which})"),
    };
    let body = expressions.to_cuda(accuracy, variable, destination);
    format!("{}EACH(i, WIDTH) {{\n{body}}}\n", String::from_iter(fetches.chain(unpacks)))
}

fn access(kind: Kind) -> String {
    match kind {
        Kind::Memory(dtype) => format!("Access<{}>", dtype.in_cuda()),
        other => format!("Access<{other:?}>"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::formulas;
    use super::*;
    use crate::expr::{Binary, Expr, Node, Unary};
    use crate::kernel::testing::assert_compiles;

    /// Returns a formula with a number, and with the functions that no built-in formula has.
    fn other_functions() -> Formula {
        use Unary::{Abs, Atan, Erf, Floor, LogOnePlus, RoundToEven, Sin};
        let remainder = Expr::apply(Node::Binary(Binary::Remainder, Expr::variable(0), 3.0.into()));
        let expression = [Abs, LogOnePlus, Sin, Atan, Erf, Floor, RoundToEven]
            .into_iter()
            .fold(remainder, |argument, function| Expr::apply(Node::Unary(function, argument)));
        Formula::of_expression(1, &expression).0
    }

    #[test]
    fn kernels_on_integers_compile() {
        use Binary::*;
        let binary = |a, function| Expr::apply(Node::Binary(function, a, Expr::variable(0)));
        let start = Expr::apply(Node::Unary(Unary::Abs, (Expr::variable(0) * 3.0 - 1.0).negated()));
        let functions = [
            Add, Remainder, Min, Max, Less, BitAnd, BitOr, BitXor, ShiftLeft, ShiftRight, Divide,
            Power,
        ];
        let all = Formula::of_expression(1, &functions.into_iter().fold(start, binary)).0;
        let cases = [
            (&all, DType::I8, Arithmetic::I64),
            (&all, DType::U64, Arithmetic::U64),
            (&all, DType::Bool, Arithmetic::F32),
            (&all, DType::U32, Arithmetic::F64),
            (&formulas::SUM, DType::I16, Arithmetic::I64),
            (&formulas::PRODUCT, DType::I32, Arithmetic::I64),
            (&formulas::MAX, DType::U64, Arithmetic::U64),
            (&formulas::ARGMAX, DType::U8, Arithmetic::I64),
        ];
        assert_compiles(cases.map(|(formula, dtype, arithmetic)| {
            let (formula, kinds) = (formula.clone(), [Kind::Memory(dtype); MAX_OPERANDS]);
            (Spec::LoopNest { formula, kinds, arithmetic, along_rows: true, width: 8 }, (7, 5))
        }));
    }

    #[test]
    fn every_kernel_compiles() {
        let settings = [(DType::F16, false, 8), (DType::F32, false, 4), (DType::F64, true, 2)];
        let others = other_functions();
        let formulas = [&others; 3].into_iter().chain(formulas::all());
        let nest = |(formula, (dtype, is_wide, width)): (&Formula, _)| {
            assert!(formula.inputs + formula.outputs.len() <= MAX_OPERANDS);
            assert!(formula.terms.len() <= 2);
            Spec::LoopNest {
                formula: formula.clone(),
                kinds: [Kind::Memory(dtype); MAX_OPERANDS],
                arithmetic: if is_wide { Arithmetic::F64 } else { Arithmetic::F32 },
                along_rows: !is_wide,
                width: if formula.reduces() { 2 * width } else { width },
            }
        };
        let specs = formulas.zip(settings.into_iter().cycle()).map(nest).chain([
            Spec::Pool { dtype: DType::BF16, is_small: true, is_backward: false },
            Spec::Pool { dtype: DType::F64, is_small: false, is_backward: true },
        ]);
        assert_compiles(specs.map(|spec| (spec, (7, 5))));
    }
}
