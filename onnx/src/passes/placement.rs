//! Decides each step's output layout, and whether it writes directly into its part of a concatenation.

use gpulanes::Layout;

use crate::ir::{Id, Op, Program, Step};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    pub(crate) layout: Layout,
    /// The concatenation that the step writes into, and where along its axis this step's part starts.
    pub(crate) inside: Option<(Id, usize)>,
}

pub(crate) fn placements(program: &Program) -> Vec<Placement> {
    let layouts = layouts(program).into_iter();
    let mut placements = Vec::from_iter(layouts.map(|layout| Placement { layout, inside: None }));
    let is_inexact = has_inexact_view(program);
    for (concat, step) in program.steps.iter().enumerate().filter(|(_, step)| !step.is_constant) {
        let (Op::Concat(axis), mut start) = (&step.op, 0) else { continue };
        for &id in &step.inputs {
            let part = &program.steps[id];
            if writes_anywhere(part) && !part.is_constant && !is_inexact[id] {
                placements[id].inside.get_or_insert((concat, start));
            }
            start += part.shape[*axis];
        }
    }
    placements
}

/// Propagates each convolution's layout forwards and backwards through every step that keeps the axes,
/// so that nothing is transposed between two convolutions.
fn layouts(program: &Program) -> Vec<Layout> {
    let mut layouts = vec![None; program.steps.len()];
    let linked = |step: &'_ Step| -> Vec<Id> {
        let keeps_axes = writes_anywhere(step) || matches!(step.op, Op::Slice { .. });
        let has_its_rank = |&id: &Id| program.steps[id].shape.len() == step.shape.len();
        step.inputs.iter().copied().filter(|id| keeps_axes && has_its_rank(id)).collect()
    };
    for (id, step) in program.steps.iter().enumerate() {
        layouts[id] = match step.op {
            Op::Conv(_) => Some(program.settings.conv_layout(step.element)),
            _ => linked(step).into_iter().find_map(|input| layouts[input]),
        };
    }
    for (id, step) in program.steps.iter().enumerate().rev() {
        linked(step).into_iter().for_each(|input| layouts[input] = layouts[input].or(layouts[id]));
    }
    layouts.into_iter().map(Option::unwrap_or_default).collect()
}

/// Whether each step has a view, such as a strided slice, that the runtime may track as the whole
/// range of memory that it spans. Inside a concatenation, that range would include other parts.
fn has_inexact_view(program: &Program) -> Vec<bool> {
    let (mut is_sliced, mut is_inexact) =
        (vec![false; program.steps.len()], vec![false; program.steps.len()]);
    for (id, step) in program.steps.iter().enumerate().rev().filter(|(_, step)| step.is_view()) {
        let (slices, is_inexact_here) = match step.op {
            Op::Slice { step, .. } => (true, step > 1),
            _ => (false, is_sliced[id]),
        };
        is_sliced[step.inputs[0]] |= slices || is_sliced[id];
        is_inexact[step.inputs[0]] |= is_inexact_here || is_inexact[id];
    }
    is_inexact
}

/// Whether the step's task takes an output of any strides.
fn writes_anywhere(step: &Step) -> bool {
    matches!(
        step.op,
        Op::Fused(_)
            | Op::Concat(_)
            | Op::Gather(_)
            | Op::Pad(..)
            | Op::Reduce(..)
            | Op::Softmax { .. }
            | Op::Pool(_)
            | Op::Lrn(_)
            | Op::Conv(_)
    )
}
