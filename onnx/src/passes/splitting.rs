//! Lets a fused step or a norm work on the axes that a reshape next to it would merge, so that the
//! reshape copies nothing.

use super::editing::{MAX_AXES, Readers, with_rank};
use super::placement::placements;
use super::views::View;
use crate::ir::{Id, Op, Program};

/// Makes each norm of merged axes a norm of those axes. PyTorch exports a group norm as an instance norm
/// that merges the channels of each group with the pixels, which a channels-last image cannot do.
pub(super) fn split_norms(program: &mut Program) {
    for id in 0..program.steps.len() {
        if let Op::Norm(_) = program.steps[id].op {
            split(program, id, View::of(program, program.steps[id].inputs[0]).lengths());
        }
    }
}

/// Moves each copy that a reshape would make into the step that makes its input, or else into the fused
/// step that reads it. That step then writes or reads in the other order.
pub(super) fn absorb_copies(program: &mut Program) {
    let (readers, placements) = (program.readers(), placements(program));
    let (counts, mut splits) = (Readers::of(program), vec![None; readers.len()]);
    for id in
        (0..readers.len()).filter(|&id| placements[id].copies && !program.steps[id].is_constant)
    {
        let view = View::of(program, id);
        if matches!(program.steps[view.base].op, Op::Fused(_) | Op::Norm(_))
            && placements[view.base].inside.is_none()
            && view.regrouping().is_some()
            && counts.is_private(program, program.steps[id].inputs[0], view.base)
        {
            splits[view.base].get_or_insert(view.base_lengths());
        } else if let [Some(reader)] = readers[id][..]
            && matches!(program.steps[reader].op, Op::Fused(_))
            && program.steps[reader].shape == program.steps[id].shape
        {
            splits[reader].get_or_insert(view.lengths());
        }
    }
    for (id, lengths) in splits.into_iter().enumerate() {
        lengths.into_iter().for_each(|lengths| split(program, id, lengths));
    }
}

/// Splits each axis of the step `id`, and of its inputs, into axes of these `lengths`.
fn split(program: &mut Program, id: Id, mut lengths: Vec<Vec<usize>>) {
    lengths.iter_mut().filter(|factors| factors.is_empty()).for_each(|factors| factors.push(1));
    let (mut step, shape) = (program.steps[id].clone(), lengths.concat());
    if shape == step.shape || shape.len() > MAX_AXES {
        return;
    }
    if let Op::Norm(norm) = &mut step.op {
        let first = |axis: usize| lengths[..axis].iter().map(Vec::len).sum::<usize>();
        norm.axes = norm.axes.iter().flat_map(|&axis| first(axis)..first(axis + 1)).collect();
    }
    for input in &mut step.inputs {
        let own = with_rank(&program.steps[*input].shape, lengths.len()).into_iter().zip(&lengths);
        let own = own.flat_map(|(extent, factors)| factors.iter().map(move |&it| it.min(extent)));
        *input = program.reshaped(*input, &Vec::from_iter(own));
    }
    step.shape = shape;
    let split = program.push(step);
    program.replace(id, split);
}
