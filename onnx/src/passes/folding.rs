//! Folds into a convolution what every algorithm can do without another kernel: scales and shifts
//! for each channel, which is all that a batch norm leaves, then a residual, then a ReLU.
//!
//! Scales and shifts become part of the filter and the bias. `epilogues` later attaches the rest.

use crate::element::ElementType;
use crate::ir::{Formula, Function, Id, Op, Program, Step};

const FILTER: usize = 1;
const BIAS: usize = 2;

pub(super) fn fold(program: &mut Program) {
    let (readers, mut depths) = (program.readers(), Vec::<usize>::new());
    for id in 0..readers.len() {
        let Step { op, inputs, .. } = program.steps[id].clone();
        let deepest = inputs.iter().map(|&input| depths[input]).max().unwrap_or(0);
        depths.push(deepest + usize::from(matches!(op, Op::Conv(_))));
        let Op::Apply(function) = op else { continue };
        let commutes = matches!(function, Function::Add | Function::Multiply);
        // If both terms are convolutions, the deeper one takes the sum as its residual. The other can
        // then run in parallel with that branch.
        let mut sides = if commutes { vec![0, 1] } else { vec![0] };
        sides.sort_by_key(|&side| std::cmp::Reverse(depths[inputs[side]]));
        let mut absorb = |side: usize| {
            let (conv, other) = (inputs[side], inputs.get(1 - side).copied());
            if readers[conv].len() != 1 {
                return None;
            }
            // The list of nodes is moved, because copying it at each link of a chain is quadratic.
            let nodes = std::mem::take(&mut program.steps[conv].nodes);
            let Some(step) = extended(program, id, conv, function, other) else {
                program.steps[conv].nodes = nodes;
                return None;
            };
            Some(Step { nodes, ..step })
        };
        if let Some(mut step) = sides.into_iter().find_map(&mut absorb) {
            step.nodes.append(&mut program.steps[id].nodes);
            program.steps[id] = step;
        }
    }
}

/// The step `conv` followed by `function`, which together are to replace the step `id`.
fn extended(
    program: &mut Program,
    id: Id,
    conv: Id,
    function: Function,
    other: Option<Id>,
) -> Option<Step> {
    let (mut step, result) = (program.steps[conv].clone(), &program.steps[id]);
    let is_alike = |other: &Step| other.shape == result.shape && other.element == result.element;
    if !is_alike(&step) || step.is_constant != result.is_constant {
        return None;
    }
    let may_be_residual = other.is_some_and(|other| is_alike(&program.steps[other]));
    let (Op::Conv(settings), None) = (&mut step.op, &step.epilogue) else { return None };
    let (is_plain, inputs) = (settings.output_padding.is_none(), &mut step.inputs);
    let per_channel = other.filter(|&other| is_per_channel(&program.steps[other], &step.shape));
    let is_constant = |id: &Id| program.steps[*id].is_constant;
    let vector = (step.shape[1], step.element);
    match (function, per_channel) {
        (Function::Relu, _) if is_plain => step.epilogue = Some(Formula::epilogue(function)),
        _ if settings.has_residual => return None,
        (Function::Add, Some(shift)) if !settings.has_bias => {
            inputs.push(as_vector(program, shift, vector));
            settings.has_bias = true;
        }
        (Function::Add | Function::Subtract, Some(shift))
            if settings.has_bias && [shift, inputs[BIAS]].iter().all(is_constant) =>
        {
            let shift = as_vector(program, shift, vector);
            inputs[BIAS] = applied(program, function, inputs[BIAS], shift);
        }
        (Function::Multiply | Function::Divide, Some(scale))
            if (is_plain || settings.groups == 1)
                && inputs[FILTER..].iter().chain([&scale]).all(is_constant) =>
        {
            let scale = as_vector(program, scale, vector);
            let mut shape = vec![1; step.shape.len()];
            shape[usize::from(!is_plain)] = step.shape[1];
            let per_filter =
                program.add(id, Op::Reshape, &[scale], program.steps[scale].element, &shape);
            inputs[FILTER] = scaled_filter(program, function, inputs[FILTER], per_filter);
            if settings.has_bias {
                inputs[BIAS] = applied(program, function, inputs[BIAS], scale);
            }
        }
        (Function::Add, _) if is_plain && may_be_residual => {
            inputs.extend(other);
            settings.has_residual = true;
        }
        _ => return None,
    }
    Some(step)
}

/// Whether `term` has one value for each channel of `shape`, or one for all.
fn is_per_channel(term: &Step, shape: &[usize]) -> bool {
    let mut axes = (0..shape.len()).rev().zip(term.shape.iter().rev());
    axes.all(|(axis, &extent)| extent == 1 || axis == 1)
}

/// Turns a term with one value for each channel, or one for all, into a vector for a convolution
/// with this many `channels` and this `element` type.
fn as_vector(program: &mut Program, term: Id, (channels, element): (usize, ElementType)) -> Id {
    let (step, copy) = (&program.steps[term], Op::Apply(Function::Identity));
    if matches!(step.op, Op::Number(_)) {
        return program.add(term, copy, &[term], at_least_f32(element), &[channels]);
    }
    let (len, element) = (step.len(), step.element);
    let flat = program.add(term, Op::Reshape, &[term], element, &[len]);
    if len == channels { flat } else { program.add(term, copy, &[flat], element, &[channels]) }
}

/// Multiplies or divides `filter` by `scale`. If the filter is already a product with such a scale,
/// the two scales are combined, so that one kernel prepares the filters of all layers.
fn scaled_filter(program: &mut Program, function: Function, filter: Id, scale: Id) -> Id {
    let Step { op, inputs, shape, .. } = &program.steps[filter];
    if let (Op::Apply(Function::Multiply), &[unscaled, earlier]) = (op, &inputs[..])
        && program.steps[unscaled].shape == *shape
        && program.steps[earlier].shape == program.steps[scale].shape
    {
        let scale = applied(program, function, earlier, scale);
        return applied(program, Function::Multiply, unscaled, scale);
    }
    applied(program, function, filter, scale)
}

/// Applies `function` to a weight in `f32` at least, so that a weight is rounded only once.
fn applied(program: &mut Program, function: Function, weight: Id, other: Id) -> Id {
    let Step { element, shape, .. } = program.steps[weight].clone();
    program.add(weight, Op::Apply(function), &[weight, other], at_least_f32(element), &shape)
}

fn at_least_f32(element: ElementType) -> ElementType {
    if element.size() < 4 { ElementType::F32 } else { element }
}
