//! Folds into a layer what every algorithm can do without another kernel. For a convolution or a linear
//! layer that is scales and shifts for each channel, which is all that a batch norm leaves. A convolution
//! then also takes a residual, and then a ReLU.
//!
//! Scales and shifts become part of the weight and the bias, also across reshapes and transposes.
//! `epilogues` later attaches the rest.

use super::editing::{Readers, at_least_f32};
use super::views::View;
use crate::element::ElementType;
use crate::ir::{Conv, Formula, Function, Id, Op, Program, Step};

const FILTER: usize = 1;
const BIAS: usize = 2;

pub(super) fn fold(program: &mut Program) {
    let (readers, mut depths) = (Readers::of(program), Vec::<usize>::new());
    for id in 0..program.steps.len() {
        let Step { op, inputs, .. } = program.steps[id].clone();
        let deepest = inputs.iter().map(|&input| depths[input]).max().unwrap_or(0);
        depths.push(deepest + usize::from(is_layer(&op)));
        let Op::Apply(function) = op else { continue };
        let commutes = matches!(function, Function::Add | Function::Multiply);
        // If both terms are convolutions, the deeper one takes the sum as its residual. The other can
        // then run in parallel with that branch.
        let mut sides = if commutes { vec![0, 1] } else { vec![0] };
        sides.sort_by_key(|&side| std::cmp::Reverse(depths[inputs[side]]));
        for side in sides {
            let (view, other) = (View::of(program, inputs[side]), inputs.get(1 - side).copied());
            let [input, result] = [inputs[side], id].map(|id| &program.steps[id]);
            if !is_layer(&program.steps[view.base].op)
                || !readers.is_private(program, inputs[side], view.base)
                || !is_alike(input, result)
                || input.is_constant != result.is_constant
            {
                continue;
            }
            // The list of nodes is moved, because copying it at each link of a chain is quadratic.
            let mut nodes = std::mem::take(&mut program.steps[view.base].nodes);
            let Some(step) = extended(program, id, &view, function, other) else {
                program.steps[view.base].nodes = nodes;
                continue;
            };
            nodes.extend(&program.steps[id].nodes);
            let layer = program.push(Step { nodes, ..step });
            let result = view.of_other(layer).build(program);
            program.replace(id, result);
            break;
        }
    }
}

fn is_layer(op: &Op) -> bool {
    matches!(op, Op::Conv(_) | Op::Linear { .. })
}

fn is_alike(a: &Step, b: &Step) -> bool {
    a.shape == b.shape && a.element == b.element
}

/// The layer that `view` shows, followed by `function`. Together they are to replace the step `id`.
fn extended(
    program: &mut Program,
    id: Id,
    view: &View,
    function: Function,
    other: Option<Id>,
) -> Option<Step> {
    let (mut step, back) = (program.steps[view.base].clone(), view.regrouping()?.inverse());
    if step.epilogue.is_some() {
        return None;
    }
    let per_channel = other.filter(|&other| {
        let stages = back.stages(&program.steps[other].shape);
        stages.is_some_and(|stages| is_per_channel(&stages.merged, &step.shape))
    });
    if let Some(term) = per_channel
        && !matches!(step.op, Op::Conv(Conv { has_residual: true, .. }))
        && may_fold(program, &step, function, term)
    {
        let term = back.apply(program, term);
        fold_per_channel(program, id, &mut step, function, term);
        return Some(step);
    }
    let may_be_residual = other.is_some_and(|other| is_alike(&program.steps[other], &step));
    let Op::Conv(conv @ Conv { output_padding: None, .. }) = &mut step.op else { return None };
    match function {
        _ if !back.is_identity() => return None,
        Function::Relu => step.epilogue = Some(Formula::epilogue(function)),
        Function::Add if may_be_residual && !conv.has_residual => {
            step.inputs.extend(other);
            conv.has_residual = true;
        }
        _ => return None,
    }
    Some(step)
}

/// Whether `layer`, which has no residual, can apply `function` with a `term` for each channel.
fn may_fold(program: &Program, layer: &Step, function: Function, term: Id) -> bool {
    let are_constant = |first: usize| {
        layer.inputs[first..].iter().chain([&term]).all(|&it| program.steps[it].is_constant)
    };
    // Infinite weights of both signs would sum to NaN.
    let is_infinite =
        |&it: &f64| if function == Function::Divide { it == 0.0 } else { it.is_infinite() };
    match (function, layer.inputs.len() > BIAS) {
        // In a linear layer, any other term is better left to an epilogue, which needs no copy of it.
        (Function::Add, false) => matches!(layer.op, Op::Conv(_)) || are_constant(BIAS),
        (Function::Add | Function::Subtract, true) => are_constant(BIAS),
        (Function::Multiply | Function::Divide, _) => {
            !matches!(layer.op, Op::Conv(Conv { output_padding: Some(_), groups: 2.., .. }))
                && are_constant(FILTER)
                && !program.steps[term]
                    .known()
                    .is_some_and(|it| it.numbers().iter().any(is_infinite))
        }
        _ => false,
    }
}

fn fold_per_channel(program: &mut Program, id: Id, layer: &mut Step, function: Function, term: Id) {
    let vector = as_vector(program, term, (layer.shape[1], layer.element));
    if matches!(function, Function::Multiply | Function::Divide) {
        let is_transposed = matches!(layer.op, Op::Conv(Conv { output_padding: Some(_), .. }));
        let mut shape = vec![1; layer.shape.len()];
        shape[usize::from(is_transposed)] = layer.shape[1];
        let per_filter =
            program.add(id, Op::Reshape, &[vector], program.steps[vector].element, &shape);
        layer.inputs[FILTER] = scaled_filter(program, function, layer.inputs[FILTER], per_filter);
    }
    match &mut layer.op {
        Op::Conv(Conv { has_bias: true, .. }) | Op::Linear { has_bias: true } => {
            layer.inputs[BIAS] = applied(program, function, layer.inputs[BIAS], vector);
        }
        Op::Conv(Conv { has_bias, .. }) | Op::Linear { has_bias } if function == Function::Add => {
            layer.inputs.push(vector);
            *has_bias = true;
        }
        _ => {}
    }
}

/// Whether a tensor of the shape `term` has one value for each channel of `shape`, or one for all.
fn is_per_channel(term: &[usize], shape: &[usize]) -> bool {
    let mut axes = (0..shape.len()).rev().zip(term.iter().rev());
    axes.all(|(axis, &extent)| extent == 1 || axis == 1)
}

/// Turns a term with one value for each channel, or one for all, into a vector for a layer with
/// this many `channels` and this `element` type.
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
