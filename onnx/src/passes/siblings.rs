//! Merges convolutions that slide over one input in the same way, as at the start of an Inception
//! block, and linear layers of one input, such as those for queries, keys and values. One launch then
//! does the work of several, and each result is a slice of its channels.

use std::collections::BTreeMap;

use gpulanes::Layout;

use super::editing::at_least_f32;
use crate::ir::{Conv, Function, Id, Op, Program, Step};

/// A kernel can use a slice of channels without a copy only if it starts and ends at a multiple of this
/// many bytes.
const ALIGNMENT: usize = 16;
/// An input with more readers than this is skipped, because the search for siblings is quadratic.
const MAX_READERS: usize = 64;

pub(super) fn merge(program: &mut Program) {
    let readers = program.readers();
    for of_one_input in readers.iter().filter(|readers| readers.len() <= MAX_READERS) {
        let mut groups = BTreeMap::<Id, Vec<Id>>::new();
        for &id in of_one_input.iter().flatten().filter(|&&id| may_merge(program, id)) {
            let first = groups.keys().copied().find(|&other| are_siblings(program, other, id));
            groups.entry(first.unwrap_or(id)).or_default().push(id);
        }
        for mut group in groups.into_values().filter(|group| group.len() > 1) {
            group.sort_by_key(|&id| concat_starting_with(program, id, &readers).is_some());
            let concat = concat_starting_with(program, group[group.len() - 1], &readers);
            let merged = merged(program, &group);
            concat.into_iter().for_each(|concat| widen(program, concat, merged));
        }
    }
}

fn may_merge(program: &Program, id: Id) -> bool {
    let step = &program.steps[id];
    let has_channels_innermost = match step.op {
        Op::Conv(Conv { groups: 1, output_padding: None, has_residual: false, .. }) => {
            program.settings.conv_layout(step.element) == Layout::ChannelsLast
        }
        _ => matches!(step.op, Op::Linear { .. }),
    };
    has_channels_innermost
        && step.len() > 0
        && (step.shape[1] * step.element.size()).is_multiple_of(ALIGNMENT)
        && !step.is_constant
        && step.inputs[1..].iter().all(|&weight| program.steps[weight].is_constant)
}

fn are_siblings(program: &Program, a: Id, b: Id) -> bool {
    let [a, b] = [a, b].map(|id| &program.steps[id]);
    let move_alike = match (&a.op, &b.op) {
        (Op::Conv(one), Op::Conv(other)) => one.window == other.window,
        ops => matches!(ops, (Op::Linear { .. }, Op::Linear { .. })),
    };
    let [a_taps, b_taps] = [a, b].map(|step| &program.steps[step.inputs[1]].shape[1..]);
    move_alike && a.epilogue == b.epilogue && a.inputs[0] == b.inputs[0] && a_taps == b_taps
}

/// A concatenation of channels that starts with the step `id`.
fn concat_starting_with(program: &Program, id: Id, readers: &[Vec<Option<Id>>]) -> Option<Id> {
    let starts_with_it = |step: &Step| matches!(step.op, Op::Concat(1)) && step.inputs[0] == id;
    readers[id].iter().flatten().copied().find(|&reader| starts_with_it(&program.steps[reader]))
}

/// Adds the merged layer, and turns each member of `group` into a slice of it.
fn merged(program: &mut Program, group: &[Id]) -> Id {
    // If any member has a bias, the merged layer has one.
    let model = group.iter().copied().max_by_key(|&id| program.steps[id].inputs.len());
    let Step { op, mut inputs, element, mut shape, epilogue, .. } =
        program.steps[model.unwrap_or(group[0])].clone();
    shape[1] = group.iter().map(|&id| program.steps[id].shape[1]).sum();
    for (position, weight) in inputs.iter_mut().enumerate().skip(1) {
        *weight = stacked(program, group, position);
    }
    let (merged, mut start) = (program.add(group[0], op, &inputs, element, &shape), 0);
    let nodes = group.iter().flat_map(|&id| &program.steps[id].nodes).copied().collect();
    (program.steps[merged].epilogue, program.steps[merged].nodes) = (epilogue, nodes);
    for &id in group {
        become_slice(&mut program.steps[id], merged, start);
        start += program.steps[id].shape[1];
    }
    merged
}

/// Joins the inputs at `position` of the members of `group`, with zeros for a missing bias.
fn stacked(program: &mut Program, group: &[Id], position: usize) -> Id {
    let given =
        Vec::from_iter(group.iter().map(|&id| program.steps[id].inputs.get(position).copied()));
    let elements = given.iter().flatten().map(|&weight| program.steps[weight].element);
    let element = elements.reduce(|a, b| if a == b { a } else { at_least_f32(a) });
    let element = element.expect("a member has this input");
    let part = |(&id, weight): (&Id, Option<Id>)| match weight {
        Some(weight) => program.converted(weight, element),
        None => {
            let (zero, channels) = (program.number(id, 0.0), program.steps[id].shape[1]);
            program.add(id, Op::Apply(Function::Identity), &[zero], element, &[channels])
        }
    };
    let parts = Vec::from_iter(group.iter().zip(given).map(part));
    let mut shape = program.steps[parts[0]].shape.clone();
    shape[0] = parts.iter().map(|&part| program.steps[part].shape[0]).sum();
    program.add(parts[0], Op::Concat(0), &parts, element, &shape)
}

/// Makes `concat`, whose first part is the last slice of `merged`, join all of `merged` instead. The
/// layer can then write in place, and the old result becomes a slice of the new one.
fn widen(program: &mut Program, concat: Id, merged: Id) {
    let Step { op, mut inputs, element, mut shape, .. } = program.steps[concat].clone();
    let extra = program.steps[merged].shape[1] - program.steps[inputs[0]].shape[1];
    (inputs[0], shape[1]) = (merged, shape[1] + extra);
    let wider = program.add(concat, op, &inputs, element, &shape);
    become_slice(&mut program.steps[concat], wider, extra);
}

fn become_slice(step: &mut Step, whole: Id, start: usize) {
    (step.op, step.inputs) = (Op::Slice { axis: 1, start, step: 1 }, vec![whole]);
    step.epilogue = None;
}
