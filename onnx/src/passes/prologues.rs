//! Makes a fused step that only a layer reads the prologue of that layer.
//!
//! This pass follows `epilogues`, because an epilogue computes each element once, while a prologue may
//! compute it for every window and tile that reads it. The runtime runs a prologue as a kernel of its
//! own where that is faster.

use super::editing::Readers;
use super::epilogues::{MAX_TENSORS, can_regroup};
use super::fusion::is_wide;
use super::placement::{Placement, fixed_order, placements};
use super::strides::follows;
use super::views::{Regrouping, View};
use crate::ir::{Conv, Formula, Function, Id, Op, Program, Term};

pub(super) fn attach(program: &mut Program) {
    let (readers, placements) = (Readers::of(program), placements(program));
    for id in 0..program.steps.len() {
        let layer = &program.steps[id];
        if !matches!(
            layer.op,
            Op::Conv(Conv { output_padding: None, .. }) | Op::Linear { .. } | Op::Norm(_)
        ) {
            continue;
        }
        let view = View::of(program, layer.inputs[0]);
        if let Some(forth) = view.regrouping()
            && readers.is_private(program, layer.inputs[0], view.base)
            && let Some(position) = new_input(program, id, view.base, &forth, &placements)
        {
            absorb(program, id, view.base, position, &forth);
        }
    }
}

/// If `layer` can take over the step `fused`, the position of the operand that becomes its input.
fn new_input(
    program: &Program,
    layer: Id,
    fused: Id,
    forth: &Regrouping,
    placements: &[Placement],
) -> Option<usize> {
    let (layer, fused) = (&program.steps[layer], &program.steps[fused]);
    let Op::Fused(Formula { terms }) = &fused.op else { return None };
    let may_read = |&operand: &Id| {
        let step = &program.steps[operand];
        (is_wide(layer) || !is_wide(step)) && can_regroup(step, &placements[operand], forth)
    };
    // A norm's limit applies to the tensors of its prologue and its epilogue together.
    let shared = if matches!(layer.op, Op::Norm(_)) { layer.inputs.len() - 1 } else { 0 };
    // The model's own cast rounds only if its result is stored.
    let fits = !matches!(terms.last(), Some(Term::Call(Function::Convert, _)))
        && !fused.is_constant
        && fused.len() > 0
        && fused.inputs.len() + shared <= 1 + MAX_TENSORS
        && fused.inputs.iter().all(may_read);
    let (shape, order) = (&program.steps[layer.inputs[0]].shape, fixed_order(program, layer));
    let may_be_input = |&operand: &Id| {
        let step = &program.steps[operand];
        step.element == layer.element
            && step.shape == fused.shape
            && forth.strides(&step.shape, &placements[operand].strides).is_some_and(|strides| {
                order.as_ref().is_none_or(|order| follows(shape, &strides, order))
            })
    };
    fused.inputs.iter().position(may_be_input).filter(|_| fits)
}

fn absorb(program: &mut Program, id: Id, fused: Id, position: usize, forth: &Regrouping) {
    let (fused, mut layer) = (program.steps[fused].clone(), program.steps[id].clone());
    let Op::Fused(mut formula) = fused.op else { unreachable!("only fused steps are absorbed") };
    for term in &mut formula.terms {
        let Term::Operand(index) = *term else { continue };
        let operand = forth.apply(program, fused.inputs[index]);
        if index == position {
            (layer.inputs[0], *term) = (operand, Term::Accumulator);
        } else {
            *term = Term::Operand(layer.inputs.len());
            layer.inputs.push(operand);
        }
    }
    layer.nodes.extend(fused.nodes);
    layer.prologue = Some(formula);
    program.steps[id] = layer;
}
