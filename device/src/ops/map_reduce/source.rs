//! The CUDA C of a pass's kernel.

use std::fmt::Write;

use super::Source;
use super::formula::{Binary, Fold, Formula, Node, Unary};
use super::sweep::{MAX_OPERANDS, Sweep};
use crate::tensor::DType;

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
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Signature {
    Sweep {
        formula: Formula,
        kinds: [Kind; MAX_OPERANDS],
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
        let mut kinds = [Kind::Absent; MAX_OPERANDS];
        for (index, place) in sweep.places().enumerate() {
            kinds[index] = match (place, sweep.inputs.get(index)) {
                (Some(place), _) => Kind::Memory(place.dtype()),
                (None, Some(Source::Position(_))) => Kind::Position,
                (None, Some(_)) => Kind::Constant,
                (None, None) => Kind::Absent,
            };
        }
        Self::Sweep {
            formula: sweep.formula.clone(),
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
            Self::Sweep { ref formula, kinds, is_wide, along_rows, width } => {
                let (inputs, outputs) = (formula.inputs, formula.outputs.len());
                let fold = match formula.fold {
                    Fold::Sum => "SUM",
                    Fold::Product => "PRODUCT",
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
    // Loads the inputs, and for each element sets each place to its node.
    let compute = |results: &[(String, usize)]| -> Result<String, std::fmt::Error> {
        let (mut loads, mut body) = (String::new(), String::new());
        for (index, node) in formula.needed_for(results.iter().map(|result| result.1)) {
            if let Node::Input(input) = node {
                let access = access(input);
                writeln!(loads, "real x{input}[WIDTH];")?;
                writeln!(loads, "{access}::load(frame, at, {input}, x{input});")?;
            }
            writeln!(body, "real n{index} = {};", text(node))?;
        }
        results.iter().try_for_each(|(place, node)| writeln!(body, "{place} = n{node};"))?;
        Ok(format!("{loads}EACH(i, WIDTH) {{\n{body}}}\n"))
    };
    let mut code = String::from(
        "INLINE void terms(const Frame &frame, const Cursor &at, Totals (&results)[WIDTH]) {\n",
    );
    let term = |(index, &node)| (format!("results[i].of[{index}]"), node);
    code += &compute(&Vec::from_iter(formula.terms.iter().enumerate().map(term)))?;
    code += "}\nINLINE void outputs(const Frame &frame, const Cursor &at, ";
    code += "const Totals (&totals)[WIDTH]) {\n";
    let wanted = (formula.inputs..)
        .zip(formula.outputs.iter().copied())
        .filter(|&(operand, _)| kinds[operand] != Kind::Absent);
    for (operand, _) in wanted.clone() {
        writeln!(code, "real y{operand}[WIDTH];")?;
    }
    let output = |(operand, node)| (format!("y{operand}[i]"), node);
    code += &compute(&Vec::from_iter(wanted.clone().map(output)))?;
    for (operand, _) in wanted {
        writeln!(code, "{}::store(frame, at, {operand}, y{operand});", access(operand))?;
    }
    Ok(code + "}\n")
}

/// For element `i` of the packet.
fn text(node: Node) -> String {
    match node {
        Node::Input(index) => format!("x{index}[i]"),
        Node::Total(index) => format!("totals[i].of[{index}]"),
        Node::Constant(bits) => format!("__longlong_as_double({bits:#x}ull)"),
        Node::Uniform(which) => format!("uniform(frame, at, i, {which})"),
        Node::Unary(function, a) => {
            let name = match function {
                Unary::Negate => "-",
                Unary::Abs => "fabs",
                Unary::Exp => "exp",
                Unary::ExpMinusOne => "expm1",
                Unary::Log => "log",
                Unary::LogOnePlus => "log1p",
                Unary::Sqrt => "sqrt",
                Unary::Tanh => "tanh",
                Unary::Sin => "sin",
                Unary::Cos => "cos",
                Unary::Atan => "atan",
                Unary::Erf => "erf",
                Unary::Floor => "floor",
                Unary::RoundToEven => "rint",
            };
            format!("{name}(n{a})")
        }
        Node::Binary(function, a, b) => match function {
            Binary::Add => format!("n{a} + n{b}"),
            Binary::Subtract => format!("n{a} - n{b}"),
            Binary::Multiply => format!("n{a} * n{b}"),
            Binary::Divide => format!("n{a} / n{b}"),
            Binary::Remainder => format!("fmod(n{a}, n{b})"),
            Binary::Power => format!("pow(n{a}, n{b})"),
            Binary::Least => format!("-greatest(-n{a}, -n{b})"),
            Binary::Greatest => format!("greatest(n{a}, n{b})"),
            Binary::Less => format!("n{a} < n{b}"),
            Binary::Equal => format!("n{a} == n{b}"),
        },
        Node::Select([test, yes, no]) => format!("n{test} != 0 ? n{yes} : n{no}"),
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
        let functions = [
            Unary::Abs,
            Unary::LogOnePlus,
            Unary::Sin,
            Unary::Atan,
            Unary::Erf,
            Unary::Floor,
            Unary::RoundToEven,
        ];
        let mut nodes = vec![Node::Input(0), Node::Binary(Binary::Remainder, 0, 0)];
        nodes.extend((1..).zip(functions).map(|(last, function)| Node::Unary(function, last)));
        let others = Formula::of_elements(1, nodes, functions.len() + 1);
        let sweeps = [&others; 3].into_iter().chain(formulas::all()).zip(settings).map(
            |(formula, (dtype, is_wide, width))| {
                assert!(
                    formula.inputs + formula.outputs.len() <= MAX_OPERANDS
                        && formula.terms.len() <= 2
                );
                Signature::Sweep {
                    formula: formula.clone(),
                    kinds: [Kind::Memory(dtype); MAX_OPERANDS],
                    is_wide,
                    along_rows: !is_wide,
                    width,
                }
            },
        );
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
