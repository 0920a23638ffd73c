//! Lets steps write straight into their part of a concatenation.

use super::{Placement, fixed_order};
use crate::ir::{Id, Op, Program, Step};
use crate::passes::strides::{follows, reshaped};
use crate::passes::views::{Stages, View};

/// The part of a concatenation that a step writes.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) concat: Id,
    /// Where the part starts along the concatenation's axis, and its extent.
    pub(crate) start: usize,
    pub(crate) len: usize,
    /// If the concatenation joins a view of the step, the way back from that view to the step.
    pub(crate) back: Option<Stages>,
}

/// How views read a step's result.
#[derive(Clone, Copy, Default)]
struct Slicing {
    is_sliced: bool,
    /// Whether it has a view, such as a strided slice, that the runtime may track as the whole range
    /// of memory that it spans. Inside a concatenation, that range would include other parts.
    is_inexact: bool,
}

pub(super) fn place(program: &Program, placements: &mut [Placement]) {
    let slicings = slicings(program);
    // The last concatenation comes first, because its parts may be concatenations too.
    for (concat, step) in program.steps.iter().enumerate().rev() {
        let (&Op::Concat(axis), false) = (&step.op, step.is_constant) else { continue };
        let (strides, mut start) = (placements[concat].strides.clone(), 0);
        for (position, &id) in step.inputs.iter().enumerate() {
            let part = Part { concat, start, len: program.steps[id].shape[axis], back: None };
            start += part.len;
            let direct = (!slicings[id].is_inexact).then(|| (id, strides.clone(), None));
            let writers = through_view(program, id, &strides, &slicings).into_iter().chain(direct);
            for (writer, strides, back) in writers {
                if placements[writer].inside.is_none()
                    && can_write(program, writer, &placements[writer], &strides, back.is_some())
                {
                    placements[writer].strides = strides;
                    placements[writer].inside = Some(Part { back, ..part });
                    placements[concat].written_parts.insert(position);
                    break;
                }
            }
        }
    }
}

/// The step of which `part` is a view, with the strides that it would have if `part` had `strides`.
fn through_view(
    program: &Program,
    part: Id,
    strides: &[usize],
    slicings: &[Slicing],
) -> Option<(Id, Vec<usize>, Option<Stages>)> {
    let (view, shape) = (View::of(program, part), &program.steps[part].shape);
    // A slice of the step, or a part of it, would be a slice of a reshaped view, and so inexact.
    if view.base == part
        || slicings[view.base].is_sliced
        || matches!(program.steps[view.base].op, Op::Concat(_))
    {
        return None;
    }
    let back = view.regrouping()?.inverse();
    Some((view.base, back.strides(shape, strides)?, Some(back.stages(shape)?)))
}

fn can_write(
    program: &Program,
    id: Id,
    placement: &Placement,
    strides: &[usize],
    is_through_view: bool,
) -> bool {
    let step @ Step { shape, .. } = &program.steps[id];
    match step.op {
        _ if step.is_constant => false,
        _ if step.is_view() => {
            placement.copies
                && reshaped(shape, strides, &program.steps[step.inputs[0]].shape).is_some()
        }
        Op::Input(_) | Op::Rnn { .. } | Op::FinalState(_) | Op::TopK { .. } => false,
        Op::Product { .. } | Op::Linear { .. } => {
            strides[shape.len() - 1] == 1 && follows(shape, strides, &placement.order)
        }
        // The step's other readers count on its order.
        _ => !is_through_view || follows(shape, strides, &placement.order),
    }
}

/// Whether the part is written by a step that has an order of its own.
pub(super) fn has_fixed_order(program: &Program, part: Id) -> bool {
    let view = View::of(program, part);
    view.regrouping().is_some() && fixed_order(program, &program.steps[view.base]).is_some()
}

fn slicings(program: &Program) -> Vec<Slicing> {
    let mut slicings = vec![Slicing::default(); program.steps.len()];
    for (id, step) in program.steps.iter().enumerate().rev().filter(|(_, step)| step.is_view()) {
        let own = slicings[id];
        let (slices, is_inexact_here) = match step.op {
            Op::Slice { step, .. } => (true, step > 1),
            _ => (false, own.is_sliced),
        };
        let input = &mut slicings[step.inputs[0]];
        input.is_sliced |= slices || own.is_sliced;
        input.is_inexact |= is_inexact_here || own.is_inexact;
    }
    slicings
}
