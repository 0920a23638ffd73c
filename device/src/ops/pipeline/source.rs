//! The CUDA C of a pass's kernel.

use std::fmt::Write;

use super::Source;
use super::expression::{Binary, Expr, Fold, Formula, Node, Unary};
use super::sweep::{MOST_OPERANDS, Sweep};
use crate::view::DType;

const ELEMENTS: &str = include_str!("../elements.cuh");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Memory(DType),
    Constant,
    Position,
    /// An output that nobody wants.
    Absent,
}

/// All that a kernel's code depends on. Shapes and strides are its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Signature {
    Sweep {
        formula: &'static Formula,
        kinds: [Kind; MOST_OPERANDS],
        is_wide: bool,
        along_rows: bool,
        width: usize,
    },
    Pool {
        dtype: DType,
        is_small: bool,
    },
    Gather(DType),
    Increment,
}

/// The elements that a thread takes at once: 16 bytes of the narrowest operand, or 32 in a reduction,
/// whose loads have no stores to overlap with.
pub(super) fn width(sweep: &Sweep) -> usize {
    let narrowest = sweep.places().flatten().map(|place| place.dtype().size()).fold(8, usize::min);
    match (sweep.formula.terms.is_empty(), sweep.is_wide()) {
        (true, _) => 16 / narrowest,
        (false, false) => 32 / narrowest,
        // More would not fit in shared memory.
        (false, true) => 32 / narrowest.max(4),
    }
}

impl Signature {
    pub(super) fn of(sweep: &Sweep) -> Self {
        let mut kinds = [Kind::Absent; MOST_OPERANDS];
        for (index, place) in sweep.places().enumerate() {
            kinds[index] = match (place, sweep.inputs.get(index)) {
                (Some(place), _) => Kind::Memory(place.dtype()),
                (None, Some(Source::Position(_))) => Kind::Position,
                (None, Some(_)) => Kind::Constant,
                (None, None) => Kind::Absent,
            };
        }
        Self::Sweep {
            formula: sweep.formula,
            kinds,
            is_wide: sweep.is_wide(),
            along_rows: sweep.is_along_rows(),
            width: width(sweep),
        }
    }

    /// Its kernel is called `run`.
    pub(super) fn source(&self) -> String {
        match *self {
            Self::Pool { dtype, is_small } => {
                let index = if is_small { "unsigned" } else { "u64" };
                format!(
                    "{ELEMENTS}typedef {dtype} T;\ntypedef {index} Index;\n{}",
                    include_str!("pooling.cu")
                )
            }
            Self::Increment => {
                r#"extern "C" __global__ void run(unsigned long long *count) { ++*count; }"#.into()
            }
            Self::Gather(dtype) => {
                format!("{ELEMENTS}typedef {dtype} T;\n{}", include_str!("gather.cu"))
            }
            Self::Sweep { formula, kinds, is_wide, along_rows, width } => {
                let (inputs, outputs) = (formula.inputs, formula.outputs.len());
                let fold = match formula.fold {
                    Fold::Sum => "SUM",
                    Fold::Greatest => "GREATEST",
                    Fold::Best => "BEST",
                };
                format!(
                    "{ELEMENTS}typedef {} real;\nconstexpr int WIDTH = {width}, OPERANDS = {}, TERMS = {};\n\
                     constexpr bool ALONG_ROWS = {along_rows};\n#define FOLD {fold}\n{}{}",
                    if is_wide { "double" } else { "float" },
                    inputs + outputs,
                    formula.terms.len(),
                    include_str!("template.cu"),
                    functions(formula, &kinds).expect("a string takes anything"),
                )
            }
        }
    }
}

/// The two functions that the template declares.
fn functions(formula: &Formula, kinds: &[Kind]) -> Result<String, std::fmt::Error> {
    let access = |operand: usize| match kinds[operand] {
        Kind::Memory(dtype) => format!("Access<{dtype}>"),
        other => format!("Access<{other:?}>"),
    };
    let loads = |users: &[Expr]| -> String {
        let used = (0..formula.inputs).filter(|&input| users.iter().any(|user| user.reads(input)));
        used.map(|input| {
            format!(
                "real x{input}[WIDTH]; {}::load(frame, at, {input}, x{input});\n",
                access(input)
            )
        })
        .collect()
    };
    let mut code = String::from(
        "INLINE void terms(const Frame &frame, const Cursor &at, Totals (&results)[WIDTH]) {\n",
    );
    code += &loads(&formula.terms);
    for (index, &term) in formula.terms.iter().enumerate() {
        writeln!(code, "EACH(i) results[i].of[{index}] = {};", text(term))?;
    }
    code += "}\nINLINE void outputs(const Frame &frame, const Cursor &at, const Totals (&totals)[WIDTH]) {\n";
    let wanted = (formula.inputs..)
        .zip(formula.outputs.iter().copied())
        .filter(|&(operand, _)| kinds[operand] != Kind::Absent);
    let (operands, outputs): (Vec<_>, Vec<_>) = wanted.unzip();
    code += &loads(&outputs);
    for (operand, output) in operands.iter().zip(outputs) {
        writeln!(code, "real y{operand}[WIDTH]; EACH(i) y{operand}[i] = {};", text(output))?;
    }
    for operand in operands {
        writeln!(code, "{}::store(frame, at, {operand}, y{operand});", access(operand))?;
    }
    Ok(code + "}\n")
}

/// For element `i` of the packet.
fn text(expr: Expr) -> String {
    match *expr.0 {
        Node::Input(index) => format!("x{index}[i]"),
        Node::Total(index) => format!("totals[i].of[{index}]"),
        Node::Constant(value) => format!("(real)__longlong_as_double({:#x}ull)", value.to_bits()),
        Node::Uniform(which) => format!("uniform(frame, at, i, {which})"),
        Node::Unary(function, a) => {
            let name = match function {
                Unary::Negate => "-",
                Unary::Exp => "exp",
                Unary::ExpMinusOne => "expm1",
                Unary::Log => "log",
                Unary::Sqrt => "sqrt",
                Unary::Tanh => "tanh",
                Unary::Cos => "cos",
            };
            format!("{name}({})", text(a))
        }
        Node::Binary(function, a, b) => {
            let (a, b) = (text(a), text(b));
            match function {
                Binary::Add => format!("({a} + {b})"),
                Binary::Subtract => format!("({a} - {b})"),
                Binary::Multiply => format!("({a} * {b})"),
                Binary::Divide => format!("({a} / {b})"),
                Binary::Power => format!("pow({a}, {b})"),
                Binary::Least => format!("-greatest(-({a}), -({b}))"),
                Binary::Greatest => format!("greatest({a}, {b})"),
                Binary::Less => format!("(real)({a} < {b})"),
                Binary::Equal => format!("(real)({a} == {b})"),
            }
        }
        Node::Select([test, yes, no]) => {
            format!("({} != 0 ? {} : {})", text(test), text(yes), text(no))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::formulas;
    use super::*;
    use crate::cuda::compile_or_skip;

    #[test]
    fn every_kernel_compiles() {
        let settings = [(DType::F16, false, 16), (DType::F32, false, 8), (DType::F64, true, 4)]
            .into_iter()
            .cycle();
        let sweeps =
            formulas::all().into_iter().zip(settings).map(|(formula, (dtype, is_wide, width))| {
                assert!(
                    formula.inputs + formula.outputs.len() <= MOST_OPERANDS
                        && formula.terms.len() <= 2
                );
                Signature::Sweep {
                    formula,
                    kinds: [Kind::Memory(dtype); MOST_OPERANDS],
                    is_wide,
                    along_rows: !is_wide,
                    width,
                }
            });
        for signature in sweeps.chain([
            Signature::Pool { dtype: DType::BF16, is_small: true },
            Signature::Pool { dtype: DType::F64, is_small: false },
            Signature::Gather(DType::I64),
            Signature::Increment,
        ]) {
            match compile_or_skip(&signature.source(), (7, 5)) {
                Some(outcome) => {
                    assert!(outcome.is_ok(), "{signature:?}: {}", outcome.unwrap_err())
                }
                None => return,
            }
        }
    }
}
