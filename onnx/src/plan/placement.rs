//! Where each step writes: in which layout, and whether straight into its part of a concatenation.

use gpulanes::Layout;

use super::{Id, Op, Plan, Step};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Placement {
    pub(super) layout: Layout,
    /// The concatenation, and where along its axis this step's part starts.
    pub(super) inside: Option<(Id, usize)>,
}

impl Plan {
    pub(super) fn placements(&self) -> Vec<Placement> {
        let layouts = self.layouts().into_iter();
        let mut placements =
            Vec::from_iter(layouts.map(|layout| Placement { layout, inside: None }));
        let is_blurred = self.blurred();
        for (concat, step) in self.steps.iter().enumerate().filter(|(_, step)| !step.is_constant) {
            let (Op::Concat(axis), mut start) = (&step.op, 0) else { continue };
            for &id in &step.inputs {
                let part = &self.steps[id];
                if writes_anywhere(part) && !part.is_constant && !is_blurred[id] {
                    placements[id].inside.get_or_insert((concat, start));
                }
                start += part.shape[*axis];
            }
        }
        placements
    }

    /// A convolution's layout spreads both ways, through every step that keeps the axes. So nothing is
    /// transposed between two convolutions.
    fn layouts(&self) -> Vec<Layout> {
        let mut layouts = vec![None; self.steps.len()];
        let linked = |step: &'_ Step| -> Vec<Id> {
            let keeps_axes = writes_anywhere(step) || matches!(step.op, Op::Slice { .. });
            let has_its_rank = |&id: &Id| self.steps[id].shape.len() == step.shape.len();
            step.inputs.iter().copied().filter(|id| keeps_axes && has_its_rank(id)).collect()
        };
        for (id, step) in self.steps.iter().enumerate() {
            layouts[id] = match step.op {
                Op::Conv(_) => Some(self.settings.conv_layout(step.element)),
                _ => linked(step).into_iter().find_map(|input| layouts[input]),
            };
        }
        for (id, step) in self.steps.iter().enumerate().rev() {
            linked(step)
                .into_iter()
                .for_each(|input| layouts[input] = layouts[input].or(layouts[id]));
        }
        layouts.into_iter().map(Option::unwrap_or_default).collect()
    }

    /// Whether each step has a view that the runtime might count as all the memory that it spans. Inside
    /// a concatenation, that would take in other parts.
    fn blurred(&self) -> Vec<bool> {
        let (mut is_sliced, mut is_blurred) =
            (vec![false; self.steps.len()], vec![false; self.steps.len()]);
        for (id, step) in self.steps.iter().enumerate().rev().filter(|(_, step)| step.is_view()) {
            let (slices, blurs) = match step.op {
                Op::Slice { step, .. } => (true, step > 1),
                _ => (false, is_sliced[id]),
            };
            is_sliced[step.inputs[0]] |= slices || is_sliced[id];
            is_blurred[step.inputs[0]] |= blurs || is_blurred[id];
        }
        is_blurred
    }
}

/// Whether its task takes an output of any strides.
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
