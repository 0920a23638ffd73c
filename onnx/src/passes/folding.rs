//! Folds what follows a convolution into it: scales and shifts for each channel, which is all that
//! a batch norm leaves, then a residual, then a ReLU.

use crate::element::ElementType;
use crate::ir::{Conv, Function, Id, Op, Program, Step};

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
        // Of two convolutions, the later one takes the sum, and the other then overlaps with its branch.
        let mut sides = if commutes { vec![0, 1] } else { vec![0] };
        sides.sort_by_key(|&side| std::cmp::Reverse(depths[inputs[side]]));
        let mut absorb = |side: usize| {
            let (conv, other) = (inputs[side], inputs.get(1 - side).copied());
            (readers[conv].len() == 1).then(|| extended(program, id, conv, function, other))?
        };
        if let Some(step) = sides.into_iter().find_map(&mut absorb) {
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
    let Op::Conv(settings @ Conv { relu: false, .. }) = &mut step.op else { return None };
    let (is_plain, inputs) = (settings.output_padding.is_none(), &mut step.inputs);
    let per_channel = other.filter(|&other| is_per_channel(&program.steps[other], &step.shape));
    let is_constant = |id: &Id| program.steps[*id].is_constant;
    match (function, per_channel) {
        (Function::Relu, _) if is_plain => settings.relu = true,
        _ if settings.has_residual => return None,
        (Function::Add, Some(shift)) if !settings.has_bias => {
            inputs.push(as_vector(program, shift, step.shape[1]));
            settings.has_bias = true;
        }
        (Function::Add | Function::Subtract, Some(shift))
            if settings.has_bias && [shift, inputs[BIAS]].iter().all(is_constant) =>
        {
            let shift = as_vector(program, shift, step.shape[1]);
            inputs[BIAS] = applied(program, function, inputs[BIAS], shift);
        }
        (Function::Multiply | Function::Divide, Some(scale))
            if (is_plain || settings.groups == 1)
                && inputs[FILTER..].iter().chain([&scale]).all(is_constant) =>
        {
            let scale = as_vector(program, scale, step.shape[1]);
            let mut shape = vec![1; step.shape.len()];
            shape[usize::from(!is_plain)] = step.shape[1];
            let spread =
                program.add(id, Op::Reshape, &[scale], program.steps[scale].element, &shape);
            for (operand, scale) in inputs[FILTER..].iter_mut().zip([spread, scale]) {
                *operand = applied(program, function, *operand, scale);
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

/// Turns a term with one value for each channel, or one for all, into a vector of `channels`.
fn as_vector(program: &mut Program, term: Id, channels: usize) -> Id {
    let Step { element, ref op, .. } = program.steps[term];
    let (len, is_number) = (program.steps[term].len(), matches!(op, Op::Number(_)));
    let flat =
        if is_number { term } else { program.add(term, Op::Reshape, &[term], element, &[len]) };
    match len == channels && !is_number {
        true => flat,
        false => program.add(term, Op::Apply(Function::Identity), &[flat], element, &[channels]),
    }
}

/// Applies `function` to a weight in `f32` at least, so that a weight is rounded only once.
fn applied(program: &mut Program, function: Function, weight: Id, other: Id) -> Id {
    let Step { element, shape, .. } = program.steps[weight].clone();
    let element = if element.size() < 4 { ElementType::F32 } else { element };
    program.add(weight, Op::Apply(function), &[weight, other], element, &shape)
}
