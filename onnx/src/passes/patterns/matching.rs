//! Questions about arithmetic that do not depend on how an exporter wrote it.

use std::collections::HashSet;

use crate::ir::{Function, Id, Op, Program, Reduction};
use crate::passes::views::View;

/// How many steps deep two values are compared, and how many conversions are looked through.
const MAX_DEPTH: usize = 4;
/// A product is taken apart into at most this many factors.
const MAX_FACTORS: usize = 8;
/// The most steps whose nodes are attributed to one pattern.
const MAX_STEPS: usize = 64;

/// The float that `id` converts or broadcasts, or else `id` itself.
pub(super) fn source(program: &Program, mut id: Id) -> Id {
    for _ in 0..MAX_DEPTH {
        match (&program.steps[id].op, &program.steps[id].inputs[..]) {
            (Op::Apply(Function::Identity), &[input])
                if [id, input].iter().all(|&it| program.steps[it].element.is_float()) =>
            {
                id = input;
            }
            _ => break,
        }
    }
    id
}

/// The arguments of `id`, if it applies `function`.
pub(super) fn call<const N: usize>(
    program: &Program,
    id: Id,
    function: Function,
) -> Option<[Id; N]> {
    let step = &program.steps[source(program, id)];
    let applies_it = matches!(step.op, Op::Apply(own) if own == function);
    step.inputs[..].try_into().ok().filter(|_| applies_it)
}

/// The two arguments of `id` in both orders, if it applies `function`.
pub(super) fn either_way(
    program: &Program,
    id: Id,
    function: Function,
) -> impl Iterator<Item = [Id; 2]> + use<> {
    call(program, id, function).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
}

/// The value of a number, or of a known tensor with one element.
pub(super) fn scalar(program: &Program, id: Id) -> Option<f64> {
    let array = program.steps[source(program, id)].known().filter(|array| array.len() == 1)?;
    Some(array.numbers()[0])
}

/// If `id` multiplies or divides a step by a number, that step and what it is multiplied by.
pub(super) fn scaling(program: &Program, id: Id) -> Option<(Id, f64)> {
    match call(program, id, Function::Divide) {
        Some([x, divisor]) => Some((x, scalar(program, divisor)?.recip())),
        None => either_way(program, id, Function::Multiply)
            .find_map(|[x, factor]| Some((x, scalar(program, factor)?))),
    }
}

/// The same view as `id` but of a step that has not been scaled, and the scale.
pub(super) fn unscaled(program: &mut Program, mut id: Id) -> (Id, f64) {
    let mut scale = 1.0;
    for _ in 0..MAX_DEPTH {
        let view = View::of(program, id);
        let is_alike = |&(input, _): &(Id, f64)| {
            let [input, base] = [input, view.base].map(|it| &program.steps[it]);
            (&input.shape, input.element) == (&base.shape, base.element) && !input.is_constant
        };
        let Some((input, factor)) = scaling(program, view.base).filter(is_alike) else { break };
        (id, scale) = (view.of_other(input).build(program), scale * factor);
    }
    (id, scale)
}

/// Whether two steps compute the same values in the same way.
pub(super) fn is_same(program: &Program, a: Id, b: Id) -> bool {
    fn within(program: &Program, a: Id, b: Id, depth: usize) -> bool {
        let [a, b] = [a, b].map(|id| source(program, id));
        if a == b || scalar(program, a).is_some_and(|it| scalar(program, b) == Some(it)) {
            return true;
        }
        let [a, b] = [a, b].map(|id| &program.steps[id]);
        let is_same_op = match (&a.op, &b.op) {
            (Op::Apply(a), Op::Apply(b)) => a == b,
            (Op::Reduce(a, _), Op::Reduce(b, _)) => a == b,
            _ => false,
        };
        is_same_op
            && depth > 0
            && (a.element, &a.shape) == (b.element, &b.shape)
            && a.inputs.iter().zip(&b.inputs).all(|(&a, &b)| within(program, a, b, depth - 1))
    }
    within(program, a, b, MAX_DEPTH)
}

/// The step that `square` multiplies by itself.
pub(super) fn root(program: &Program, square: Id) -> Option<Id> {
    let [a, b] = call(program, square, Function::Multiply)?;
    (is_same(program, a, b) && program.steps[a].shape == program.steps[square].shape).then_some(a)
}

/// A reduction of the step `of`, times a number.
pub(super) struct Statistic {
    pub(super) of: Id,
    /// The reduced axes, in order and without those of extent one.
    pub(super) axes: Vec<usize>,
    pub(super) factor: f64,
}

impl Statistic {
    pub(super) fn exactly(program: &Program, id: Id, reduction: Reduction) -> Option<Self> {
        let step = &program.steps[source(program, id)];
        let of = *step
            .inputs
            .first()
            .filter(|_| matches!(step.op, Op::Reduce(it, _) if it == reduction))?;
        let is_reduced = |&axis: &usize| step.shape[axis] != program.steps[of].shape[axis];
        Some(Self { of, axes: (0..step.shape.len()).filter(is_reduced).collect(), factor: 1.0 })
    }

    /// `id` as a multiple of a mean, which a sum is too.
    pub(super) fn mean(program: &Program, mut id: Id) -> Option<Self> {
        let mut factor = 1.0;
        for _ in 0..MAX_DEPTH {
            let Some((unscaled, scale)) = scaling(program, id) else { break };
            (id, factor) = (unscaled, factor * scale);
        }
        if let Some(sum) = Self::exactly(program, id, Reduction::Sum) {
            let count: usize = sum.axes.iter().map(|&it| program.steps[sum.of].shape[it]).product();
            return Some(Self { factor: factor * count as f64, ..sum });
        }
        Some(Self { factor, ..Self::exactly(program, id, Reduction::Mean)? })
    }

    /// Whether the factor is one, but for the rounding of a reciprocal to `f32`.
    pub(super) fn is_unscaled(&self) -> bool {
        (self.factor - 1.0).abs() <= f32::EPSILON.into()
    }
}

/// One factor of a product.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    pub(super) id: Id,
    pub(super) divides: bool,
}

/// Takes apart the multiplications and divisions that end in `id`. Factors of one are left out.
pub(super) fn factors(program: &Program, id: Id) -> Vec<Factor> {
    let (mut factors, mut index) = (vec![Factor { id, divides: false }], 0);
    while index < factors.len() && factors.len() < MAX_FACTORS {
        let Factor { id, divides } = factors[index];
        let product = call(program, id, Function::Multiply).map(|both| (both, divides));
        match product.or_else(|| Some((call(program, id, Function::Divide)?, !divides))) {
            Some(([first, id], divides)) => {
                factors[index].id = first;
                factors.push(Factor { id, divides });
            }
            None => index += 1,
        }
    }
    factors.retain(|factor| scalar(program, factor.id) != Some(1.0));
    factors
}

/// Attributes to the step `found` the nodes of the steps from `last` back to any of `inputs`.
pub(super) fn attribute(program: &mut Program, found: Id, last: Id, inputs: &[Id]) {
    let mut seen =
        HashSet::<Id>::from_iter(inputs.iter().flat_map(|&it| [it, source(program, it)]));
    let (mut stack, mut nodes) = (vec![last], Vec::new());
    while let Some(id) = stack.pop().filter(|_| seen.len() < MAX_STEPS) {
        let step = &program.steps[id];
        if !step.is_constant && seen.insert(id) {
            nodes.extend(step.nodes.first());
            stack.extend(step.inputs.iter().take(MAX_FACTORS));
        }
    }
    program.steps[found].nodes = nodes;
}
