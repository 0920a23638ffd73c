//! Fuses each run of element-wise steps into one, which is then a single kernel.

use std::collections::{BTreeSet, HashMap};

use gpulanes::ops::Expr;

use crate::element::ElementType;
use crate::ir::{Conv, Formula, Function, Id, Op, Program, Step, Term};

/// The most terms in a formula. One term can be two parts of its expression.
pub(super) const MAX_TERMS: usize = Expr::MOST_PARTS - 20;
/// The most steps in one group. Each adds itself and up to three numbers to the terms of its tensors.
const MAX_MEMBERS: usize = (MAX_TERMS - Expr::MOST_TENSORS) / 4;

#[derive(Default)]
struct Group {
    /// The steps, from the last to the first.
    members: Vec<Id>,
    /// The tensors that the members read.
    operands: BTreeSet<Id>,
    /// What the members' kernel must compute in, once one of them has a need.
    domain: Option<Domain>,
}

/// What a kernel computes in. Even more digits than a step asks for can change a result, as in the floor of
/// `10 · 0.7`, so no kernel mixes these.
#[derive(Clone, Copy, PartialEq)]
enum Domain {
    F32,
    F64,
    Integers,
}

/// Logic on booleans has no domain, and neither has a comparison of integers that `f32` holds exactly.
fn domain(program: &Program, step: &Step) -> Option<Domain> {
    let is_wide = is_wide(step) || reads_wide_tensors(program, step);
    match step.is_on_integers(&program.steps) {
        false => Some(if is_wide { Domain::F64 } else { Domain::F32 }),
        true => (is_wide || step.element.is_integer()).then_some(Domain::Integers),
    }
}

pub(super) fn reads_wide_tensors(program: &Program, step: &Step) -> bool {
    let mut inputs = step.inputs.iter().map(|&input| &program.steps[input]);
    inputs.any(|input| is_wide(input) && !matches!(input.op, Op::Number(_)))
}

pub(super) fn fuse(program: &mut Program) {
    let (readers, follows_layer) = (program.readers(), follows_layer(program));
    let (mut roots, mut groups) = (vec![None; readers.len()], HashMap::<Id, Group>::new());
    for (id, step) in program.steps.iter().enumerate().rev() {
        if !matches!(step.op, Op::Apply(_)) {
            continue;
        }
        let tensors = || {
            let inputs = step.inputs.iter().copied();
            inputs.filter(|&input| as_number(&program.steps[input]).is_none())
        };
        let root_for = |reader: &Option<Id>| {
            reader
                .filter(|&it| may_stay_in_registers(program, step, &program.steps[it]))
                .and_then(|it| roots[it])
        };
        let own_domain = domain(program, step);
        let shared = root_for(&readers[id][0]).filter(|&root| {
            let Group { members, operands, domain } = &groups[&root];
            let new = tensors().filter(|tensor| !operands.contains(tensor)).count();
            readers[id].iter().all(|reader| root_for(reader) == Some(root))
                && !(follows_layer[id] && step.len() < program.steps[root].len())
                && own_domain.zip(*domain).is_none_or(|(own, other)| own == other)
                && members.len() < MAX_MEMBERS
                && operands.len() - 1 + new <= Expr::MOST_TENSORS
        });
        let group = groups.entry(*roots[id].insert(shared.unwrap_or(id))).or_default();
        group.members.push(id);
        group.domain = group.domain.or(own_domain);
        group.operands.remove(&id);
        group.operands.extend(tensors());
    }
    for (root, group) in groups {
        let (formula, inputs) = formula(program, &group);
        let nodes = group.members.iter().flat_map(|&id| &program.steps[id].nodes);
        program.steps[root].nodes = nodes.copied().collect();
        (program.steps[root].op, program.steps[root].inputs) = (Op::Fused(formula), inputs);
    }
}

/// Whether the runtime lets the step have an epilogue.
pub(super) fn takes_epilogue(step: &Step) -> bool {
    matches!(
        step.op,
        Op::Conv(Conv { output_padding: None, .. })
            | Op::Product { .. }
            | Op::Linear { .. }
            | Op::Norm(_)
    )
}

/// Whether each step is a layer in 16 bits, or work on the result of one that its epilogue could do.
/// There a squeeze-and-excite gate costs nothing, while the step that scales a whole image by it would
/// compute it again for every pixel.
fn follows_layer(program: &Program) -> Vec<bool> {
    let mut follows = Vec::<bool>::new();
    for step in &program.steps {
        let is_source = |&input: &Id| follows[input] && program.steps[input].len() == step.len();
        follows.push(match step.is_view() || matches!(step.op, Op::Apply(_)) {
            true => step.element.is_half() && step.inputs.iter().any(is_source),
            false => step.element.is_half() && takes_epilogue(step) && !step.is_constant,
        });
    }
    follows
}

/// The value of a number, or of a known float with one element, such as a bound of `Clip`. As a
/// number, that is a kernel's parameter and needs no upload. Wider types stay tensors, because a
/// tensor's type decides whether the kernel computes in `f64`.
fn as_number(step: &Step) -> Option<f64> {
    match &step.op {
        Op::Number(number) => Some(*number),
        Op::Known(array, _) if array.len() == 1 && !is_wide(step) && step.element.is_float() => {
            Some(array.numbers()[0])
        }
        _ => None,
    }
}

/// Whether a kernel that reads or writes this step computes in 64 bits.
pub(super) fn is_wide(step: &Step) -> bool {
    step.element == ElementType::F64 || (step.element.is_integer() && step.element.size() >= 4)
}

/// Whether `reader` computes the same result if `step` is not first stored in its own type.
fn may_stay_in_registers(program: &Program, step: &Step, reader: &Step) -> bool {
    let source = program.steps[step.inputs[0]].element;
    let rounds = matches!(step.op, Op::Apply(Function::Convert))
        && step.element.is_float()
        && source != ElementType::Bool
        && source.size() >= step.element.size();
    // The runtime computes exactly only if a quotient or a power is the last operation.
    let is_on_integers = step.is_on_integers(&program.steps);
    let truncates =
        is_on_integers && matches!(step.op, Op::Apply(Function::Divide | Function::Power));
    // One `uint64` makes all integers of its kernel unsigned.
    let reads_unsigned =
        |step: &Step| step.inputs.iter().any(|&it| program.steps[it].element == ElementType::U64);
    let fits = match step.element {
        _ if reads_unsigned(step) || reads_unsigned(reader) => false,
        ElementType::I64 => is_on_integers,
        element if element.is_integer() => false,
        _ => !is_wide(step) || (is_wide(reader) && !reader.is_on_integers(&program.steps)),
    };
    step.is_constant == reader.is_constant && !rounds && !truncates && fits
}

/// The group's formula and operands in the order of their first use, so that groups which are alike
/// share a kernel.
fn formula(program: &Program, group: &Group) -> (Formula, Vec<Id>) {
    let (mut terms, mut operands, mut indices) = (Vec::new(), Vec::new(), HashMap::new());
    for &member in group.members.iter().rev() {
        let Step { op: Op::Apply(function), inputs, .. } = &program.steps[member] else {
            unreachable!("only such steps are grouped, each once");
        };
        let mut index_of = |&input: &Id| {
            *indices.entry(input).or_insert_with(|| {
                terms.push(match as_number(&program.steps[input]) {
                    Some(number) => Term::Number(number),
                    None => {
                        operands.push(input);
                        Term::Operand(operands.len() - 1)
                    }
                });
                terms.len() - 1
            })
        };
        let arguments = inputs.iter().map(&mut index_of).collect();
        indices.insert(member, terms.len());
        terms.push(Term::Call(*function, arguments));
    }
    (Formula { terms }, operands)
}
