//! Moves element-wise work from a concatenation to its parts, where each part's task can do it.
//!
//! A batch norm after the branches of a MixNet thus joins their epilogues, and the halves that a rotary
//! embedding swaps are no longer copied first.

use super::editing::{Readers, with_rank};
use super::fusion::{is_wide, takes_epilogue};
use super::views::View;
use crate::ir::{Id, Op, Program, Step};

/// Each part gets its own slice of every operand, so a longer concatenation is left alone.
const MAX_PARTS: usize = 8;

pub(super) fn distribute(program: &mut Program) {
    let readers = Readers::of(program);
    for id in 0..program.steps.len() {
        let step = &program.steps[id];
        if !matches!(step.op, Op::Fused(_)) || step.is_constant || is_wide(step) {
            continue;
        }
        let found = step.inputs.iter().enumerate().find_map(|(position, &input)| {
            let concat = &program.steps[input];
            let Op::Concat(axis) = concat.op else { return None };
            let fits = readers.has_one(input)
                && (concat.element, &concat.shape) == (step.element, &step.shape)
                && concat.inputs.len() <= MAX_PARTS
                && concat.inputs.iter().all(|&part| can_take_work(program, &readers, part));
            fits.then_some((position, axis))
        });
        found.into_iter().for_each(|(position, axis)| split(program, id, position, axis));
    }
}

/// Whether a task makes `part` for the concatenation alone. For a slice, that is the copy.
fn can_take_work(program: &Program, readers: &Readers, part: Id) -> bool {
    let (step, view) = (&program.steps[part], View::of(program, part));
    let has_task = takes_epilogue(step) || matches!(step.op, Op::Fused(_));
    !step.is_constant
        && step.len() > 0
        && (view.regrouping().is_none() || (has_task && readers.has_one(part)))
}

/// Replaces the step `id` by a concatenation of its work on each part of its input at `position`.
fn split(program: &mut Program, id: Id, position: usize, axis: usize) {
    let whole = program.steps[id].clone();
    let (mut results, mut start) = (Vec::new(), 0);
    for part in program.steps[whole.inputs[position]].inputs.clone() {
        let (shape, mut inputs) = (program.steps[part].shape.clone(), whole.inputs.clone());
        for (index, input) in inputs.iter_mut().enumerate() {
            let own = with_rank(&program.steps[*input].shape, shape.len());
            if index == position {
                *input = part;
            } else if own[axis] > 1 {
                let with_all_axes = program.reshaped(*input, &own);
                *input = program.sliced(with_all_axes, axis, [start, shape[axis], 1]);
            }
        }
        start += shape[axis];
        results.push(program.push(Step { inputs, shape, ..whole.clone() }));
    }
    let nodes = program.steps[whole.inputs[position]].nodes.clone();
    program.steps[id] = Step { op: Op::Concat(axis), inputs: results, nodes, ..whole };
}
