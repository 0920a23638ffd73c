//! Decides the order of each step's axes in memory, and which steps write straight into their part of
//! a concatenation.
//!
//! A convolution or a product has an order of its own. Any other step keeps the order of its input,
//! unless a reader would then need a copy. The strides of all views follow from those choices, so the
//! passes can ask whether a rewrite would cost a copy.

mod parts;
mod preferences;

use std::collections::BTreeSet;

use gpulanes::Layout;

pub(crate) use self::parts::Part;
use self::preferences::{Preference, preferences};
use super::strides::{dense, is_same_order, layout_order, order_of, permuted, reshaped};
use crate::ir::{Id, Op, Program, Step};

#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// The axes from the outermost in memory to the innermost.
    pub(crate) order: Vec<usize>,
    pub(super) strides: Vec<usize>,
    /// Where the step writes, if that is inside a concatenation.
    pub(crate) inside: Option<Part>,
    /// Whether the step is a reshape that cannot be a view.
    pub(super) copies: bool,
    /// For a concatenation, the positions of the parts that are written in place.
    pub(crate) written_parts: BTreeSet<usize>,
    /// What the step's readers prefer.
    preference: Option<Preference>,
}

impl Placement {
    /// The runtime's name for the order, if it has one.
    pub(crate) fn layout(&self, shape: &[usize]) -> Option<Layout> {
        let layouts = [Layout::RowMajor, Layout::ChannelsLast].into_iter();
        let mut orders = layouts.map(|layout| (layout, layout_order(layout, shape.len())));
        let exact = orders.clone().find(|(_, order)| *order == self.order);
        Some(exact.or_else(|| orders.find(|(_, it)| is_same_order(shape, it, &self.order)))?.0)
    }

    /// Whether a reshape can copy its input, of the shape `from`, straight into this order.
    pub(crate) fn can_copy_from(&self, shape: &[usize], from: &[usize]) -> bool {
        self.inside.is_some() || reshaped(shape, &dense(shape, &self.order), from).is_some()
    }

    /// Whether the step could have these `strides` instead, without making a reader copy it.
    pub(super) fn allows(&self, shape: &[usize], strides: &[usize]) -> bool {
        let order = order_of(shape, strides);
        is_same_order(shape, &order, &self.order)
            || (self.inside.is_none()
                && self.preference.as_ref().is_none_or(|it| it.is_met_by(shape, &order)))
    }
}

pub(crate) fn placements(program: &Program) -> Vec<Placement> {
    let mut placements = Vec::<Placement>::new();
    for (step, preference) in program.steps.iter().zip(preferences(program)) {
        let view = view_strides(program, step, &placements);
        let order = match &view {
            Some(strides) => order_of(&step.shape, strides),
            None => choose_order(program, step, preference.as_ref(), &placements),
        };
        let copies = step.is_view() && view.is_none();
        let strides = view.unwrap_or_else(|| dense(&step.shape, &order));
        let (inside, written_parts) = Default::default();
        placements.push(Placement { order, strides, inside, copies, written_parts, preference });
    }
    parts::place(program, &mut placements);
    // A part has the strides of its concatenation, which changes its views too.
    for (id, step) in program.steps.iter().enumerate().filter(|(_, step)| step.is_view()) {
        if placements[id].inside.is_none() {
            let view = view_strides(program, step, &placements);
            let placement = &mut placements[id];
            placement.copies = view.is_none();
            placement.strides = view.unwrap_or_else(|| dense(&step.shape, &placement.order));
        }
    }
    placements
}

/// The strides of a step that is a view and needs no copy.
fn view_strides(program: &Program, step: &Step, earlier: &[Placement]) -> Option<Vec<usize>> {
    let input = *step.inputs.first()?;
    let strides = &earlier[input].strides;
    match step.op {
        Op::Reshape => reshaped(&program.steps[input].shape, strides, &step.shape),
        Op::Permute(ref order) => Some(permuted(strides, order)),
        Op::Slice { axis, step, .. } => {
            let mut strides = strides.clone();
            strides[axis] *= step;
            Some(strides)
        }
        _ => None,
    }
}

/// The order of a step that cannot write as fast in any other.
pub(super) fn fixed_order(program: &Program, step: &Step) -> Option<Vec<usize>> {
    let layout = match step.op {
        Op::Conv(_) => program.settings.conv_layout(step.element),
        Op::Product { .. }
        | Op::Linear { .. }
        | Op::Rnn { .. }
        | Op::FinalState(_)
        | Op::TopK { .. } => Layout::RowMajor,
        _ => return None,
    };
    Some(layout_order(layout, step.shape.len()))
}

fn choose_order(
    program: &Program,
    step: &Step,
    preference: Option<&Preference>,
    earlier: &[Placement],
) -> Vec<usize> {
    if let Some(order) = fixed_order(program, step) {
        return order;
    }
    let (shape, preferred) = (&step.shape, preference.map(|it| it.order.clone()));
    let row_major = layout_order(Layout::RowMajor, shape.len());
    if step.inputs.is_empty() {
        // An input or an upload can have only the runtime's two layouts.
        let channels_last = layout_order(Layout::ChannelsLast, shape.len());
        return preferred.filter(|order| *order == channels_last).unwrap_or(row_major);
    }
    if step.is_view() {
        let from = &program.steps[step.inputs[0]].shape;
        let can_copy = |order: &Vec<usize>| reshaped(shape, &dense(shape, order), from).is_some();
        return preferred.filter(can_copy).unwrap_or(row_major);
    }
    // An input that is broadcast says nothing about the order of the axes that it lacks.
    let has_all_axes = |&input: &Id| {
        let own = &program.steps[input];
        own.shape.len() == shape.len()
            && own.shape.iter().zip(shape).all(|(&own, &extent)| own > 1 || extent <= 1)
            && !own.is_constant
    };
    let mut models = step.inputs.iter().copied().filter(has_all_axes);
    if matches!(step.op, Op::Concat(_))
        && let Some(part) = models.clone().find(|&part| parts::has_fixed_order(program, part))
    {
        return earlier[part].order.clone();
    }
    match (models.next().map(|input| &earlier[input].order), preference) {
        (Some(order), None) => order.clone(),
        (Some(order), Some(it))
            if it.is_met_by(shape, order) && !is_same_order(shape, order, &it.order) =>
        {
            order.clone()
        }
        _ => preferred.unwrap_or(row_major),
    }
}
