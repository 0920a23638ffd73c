//! Merges convolutions that slide over one input in the same way, as at the start of an Inception
//! block. One launch then does the work of several, and each result is a slice of its channels.

use std::collections::BTreeMap;

use gpulanes::Layout;

use crate::plan::{Conv, Id, Op, Plan, Step};

/// A slice of channels is used where it lies only if it starts and ends at such a multiple of bytes.
const ALIGNMENT: usize = 16;
/// Bounds the search among one input's readers.
const MAX_READERS: usize = 64;

pub(super) fn merge(plan: &mut Plan) {
    let readers = plan.readers();
    for of_one_input in readers.iter().filter(|readers| readers.len() <= MAX_READERS) {
        let mut families = BTreeMap::<Id, Vec<Id>>::new();
        for &id in of_one_input.iter().flatten().filter(|&&id| may_merge(plan, id)) {
            let eldest = families.keys().copied().find(|&other| are_siblings(plan, other, id));
            families.entry(eldest.unwrap_or(id)).or_default().push(id);
        }
        for mut family in families.into_values().filter(|family| family.len() > 1) {
            family.sort_by_key(|&id| concat_led_by(plan, id, &readers).is_some());
            let concat = concat_led_by(plan, family[family.len() - 1], &readers);
            let merged = merged(plan, &family);
            concat.into_iter().for_each(|concat| widen(plan, concat, merged));
        }
    }
}

fn may_merge(plan: &Plan, id: Id) -> bool {
    let step = &plan.steps[id];
    matches!(step.op, Op::Conv(Conv { groups: 1, output_padding: None, has_residual: false, .. }))
        && plan.settings.conv_layout(step.element) == Layout::ChannelsLast
        && (step.shape[1] * step.element.size()).is_multiple_of(ALIGNMENT)
        && !step.is_constant
        && step.inputs[1..].iter().all(|&weight| plan.steps[weight].is_constant)
}

fn are_siblings(plan: &Plan, a: Id, b: Id) -> bool {
    let [a, b] = [a, b].map(|id| &plan.steps[id]);
    let are_alike = |(&a, &b): (&Id, &Id)| {
        let [a, b] = [a, b].map(|id| &plan.steps[id]);
        a.element == b.element && a.shape[1..] == b.shape[1..]
    };
    matches!((&a.op, &b.op), (Op::Conv(one), Op::Conv(other)) if one == other)
        && a.inputs[0] == b.inputs[0]
        && a.inputs.iter().zip(&b.inputs).all(are_alike)
}

/// A concatenation of channels that starts with the step `id`.
fn concat_led_by(plan: &Plan, id: Id, readers: &[Vec<Option<Id>>]) -> Option<Id> {
    let is_led = |step: &Step| matches!(step.op, Op::Concat(1)) && step.inputs[0] == id;
    readers[id].iter().flatten().copied().find(|&reader| is_led(&plan.steps[reader]))
}

/// Adds the one convolution, and makes each of `family` a slice of it.
fn merged(plan: &mut Plan, family: &[Id]) -> Id {
    let Step { op, mut inputs, element, mut shape, .. } = plan.steps[family[0]].clone();
    shape[1] = family.iter().map(|&id| plan.steps[id].shape[1]).sum();
    for (index, weight) in inputs.iter_mut().enumerate().skip(1) {
        let parts = Vec::from_iter(family.iter().map(|&id| plan.steps[id].inputs[index]));
        let stacked = [&shape[1..2], &plan.steps[*weight].shape[1..]].concat();
        *weight = plan.add(*weight, Op::Concat(0), &parts, plan.steps[*weight].element, &stacked);
    }
    let (merged, mut start) = (plan.add(family[0], op, &inputs, element, &shape), 0);
    for &id in family {
        become_slice(&mut plan.steps[id], merged, start);
        start += plan.steps[id].shape[1];
    }
    merged
}

/// The first part of `concat` is the end of `merged`. Joining all of `merged` instead lets that be
/// written in place, and the old result is the end of the new one.
fn widen(plan: &mut Plan, concat: Id, merged: Id) {
    let Step { op, mut inputs, element, mut shape, .. } = plan.steps[concat].clone();
    let extra = plan.steps[merged].shape[1] - plan.steps[inputs[0]].shape[1];
    (inputs[0], shape[1]) = (merged, shape[1] + extra);
    let wider = plan.add(concat, op, &inputs, element, &shape);
    become_slice(&mut plan.steps[concat], wider, extra);
}

fn become_slice(step: &mut Step, whole: Id, start: usize) {
    (step.op, step.inputs) = (Op::Slice { axis: 1, start, step: 1 }, vec![whole]);
}
