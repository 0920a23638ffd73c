//! Rewrites rearrangements by constant indices, such as a nearest-neighbour resize, a reflecting pad or
//! a roll, so that they take one task for two axes, or none.

use super::editing::Readers;
use crate::array::Array;
use crate::element::ElementType;
use crate::ir::{Id, MAX_RESAMPLED, Op, Program, Step};

/// The longest axis for which the pass makes a table of indices, and the most entries in all tables.
const MAX_INDICES: usize = 1 << 16;
const MAX_TOTAL: usize = 1 << 24;

pub(super) fn from_concats(program: &mut Program) {
    let mut total = 0;
    for id in 0..program.steps.len() {
        let step = &program.steps[id];
        let (&Op::Concat(axis), false) = (&step.op, step.is_constant) else { continue };
        let Some(&whole) = program.steps[step.inputs[0]].inputs.first() else { continue };
        let indices_of = |&part: &Id| match program.steps[part] {
            Step { op: Op::Slice { axis: own, start, step }, ref inputs, ref shape, .. } => {
                (own == axis && inputs[0] == whole)
                    .then(|| (start..).step_by(step).take(shape[axis]))
            }
            _ => None,
        };
        if step.shape[axis] <= MAX_INDICES
            && total < MAX_TOTAL
            && let Some(ranges) = step.inputs.iter().map(indices_of).collect::<Option<Vec<_>>>()
        {
            let len = step.shape[axis];
            let indices =
                table(program, id, ElementType::I64, ranges.into_iter().flatten(), &[len]);
            (program.steps[id].op, program.steps[id].inputs) =
                (Op::Gather(axis), vec![whole, indices]);
            total += len;
        }
    }
}

pub(super) fn simplify(program: &mut Program) {
    let readers = Readers::of(program);
    for id in 0..program.steps.len() {
        let Some((axis, indices)) = known_indices(program, id) else { continue };
        let x = program.steps[id].inputs[0];
        if indices.iter().copied().eq(0..program.steps[x].shape[axis]) {
            program.replace(id, x);
        } else if let Some(earlier) = known_indices(program, x).filter(|_| readers.has_one(x))
            && earlier.0 != axis
            && [id, x].iter().all(|&it| can_resample(program, it))
        {
            let mut inputs = vec![program.steps[x].inputs[0]];
            for indices in [earlier.1, indices] {
                let shape = [1, indices.len()];
                inputs.push(table(program, id, ElementType::I64, indices, &shape));
                inputs.push(table(program, id, ElementType::F32, vec![1; shape[1]], &shape));
            }
            let nodes = program.steps[x].nodes.clone();
            let step = &mut program.steps[id];
            (step.op, step.inputs) = (Op::Resample(vec![earlier.0, axis]), inputs);
            step.nodes.extend(nodes);
        }
    }
}

/// The axis and the indices of a gather that runs in the graph, if the host has those.
fn known_indices(program: &Program, id: Id) -> Option<(usize, Vec<usize>)> {
    let step = &program.steps[id];
    let (&Op::Gather(axis), false) = (&step.op, step.is_constant) else { return None };
    let indices = program.steps[step.inputs[1]].known().filter(|it| it.len() <= MAX_INDICES)?;
    let extent = program.steps[step.inputs[0]].shape[axis] as f64;
    let wrapped = indices.numbers().into_iter().map(|index| index.rem_euclid(extent) as usize);
    (step.len() > 0).then(|| (axis, wrapped.collect()))
}

fn can_resample(program: &Program, gather: Id) -> bool {
    let step = &program.steps[gather];
    step.element.is_float()
        && program.steps[step.inputs[1]].shape.len() == 1
        && step.len().max(program.steps[step.inputs[0]].len()) <= MAX_RESAMPLED
}

fn table(
    program: &mut Program,
    like: Id,
    element: ElementType,
    numbers: impl IntoIterator<Item = usize>,
    shape: &[usize],
) -> Id {
    let array = Array::of_numbers(element, numbers.into_iter().map(|it| it as f64), shape);
    program.add(like, Op::Known(array, None), &[], element, shape)
}
