//! Rewrites each chain of reshapes, transposes and slices in one form: split axes, slice, permute,
//! merge axes.
//!
//! Only the merge can need a copy, so a chain copies at most once, and only the elements that it keeps.
//! Views that undo each other vanish, and equal views of one step become the same step.

mod regrouping;
mod view;

use std::collections::HashMap;

pub(crate) use self::regrouping::{Regrouping, Stages};
pub(super) use self::view::View;
use crate::ir::{Id, Op, Program};

/// What tells a view step from the others: its input, its op's settings and its shape.
type Key = (Id, Vec<usize>, Vec<usize>);

pub(super) fn simplify(program: &mut Program) {
    let (mut new_ids, mut known) = (Vec::<Id>::new(), HashMap::<Key, Id>::new());
    for id in 0..program.steps.len() {
        program.steps[id].inputs.iter_mut().for_each(|input| *input = new_ids[*input]);
        if !program.steps[id].is_view() {
            new_ids.push(id);
            continue;
        }
        let (view, first_new) = (View::of(program, id), program.steps.len());
        if view.base == id {
            let input = program.steps[id].inputs[0];
            let changes_nothing = matches!(program.steps[id].op, Op::Reshape)
                && program.steps[input].shape == program.steps[id].shape;
            let same = *known.entry(key(program, id)).or_insert(id);
            new_ids.push(if changes_nothing { input } else { same });
            continue;
        }
        view.build(program);
        let mut last = view.base;
        for new in first_new..program.steps.len() {
            program.steps[new].inputs[0] = last;
            program.steps[new].nodes = Vec::from_iter(program.steps[id].nodes.first().copied());
            last = *known.entry(key(program, new)).or_insert(new);
        }
        new_ids.push(last);
    }
    program.outputs.iter_mut().for_each(|output| *output = new_ids[*output]);
}

fn key(program: &Program, view: Id) -> Key {
    let step = &program.steps[view];
    let settings = match step.op {
        Op::Permute(ref order) => [&[0], &order[..]].concat(),
        Op::Slice { axis, start, step } => vec![1, axis, start, step],
        _ => Vec::new(),
    };
    (step.inputs[0], settings, step.shape.clone())
}
