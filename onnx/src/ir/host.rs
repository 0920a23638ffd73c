//! Evaluates a step whose inputs are all known, as shape computations are.

use std::cell::Cell;

use super::function::Function;
use super::step::{Op, Reduction, Step};
use crate::array::Array;
use crate::element::ElementType;

/// Larger constants are left to the device.
pub(crate) const MAX_HOST_FLOATS: usize = 4096;
/// Integers may be shapes and indices, so the host takes on more of them.
pub(crate) const MAX_HOST_INTEGERS: usize = 1 << 22;
/// Interpreting an expression takes far longer for each element than copying does. So the host does no
/// arithmetic on more elements than a shape input may have, and stops at a total for the program.
const MAX_OPERATIONS_PER_STEP: usize = 1 << 16;
const MAX_OPERATIONS: usize = 1 << 23;
/// A step of at most this many operations may be computing a shape, so the total does not apply to it.
const MAX_SHAPE_OPERATIONS: usize = 8;

/// Evaluates steps, and counts the arithmetic that this takes.
#[derive(Default)]
pub(crate) struct HostEvaluator {
    operations: Cell<usize>,
}

impl HostEvaluator {
    /// The elements of `step`'s inputs, if all are known and they and the result are small enough.
    pub(crate) fn inputs(step: &Step, steps: &[Step]) -> Option<Vec<Array>> {
        let is_small = |step: &Step| match step.element.is_float() {
            true => step.len() <= MAX_HOST_FLOATS,
            false => step.len() <= MAX_HOST_INTEGERS,
        };
        let known = |&input: &usize| steps[input].known().filter(|_| is_small(&steps[input]));
        is_small(step).then(|| step.inputs.iter().map(known).collect())?
    }

    /// Returns `None` if the step is left to the device. `steps` has its inputs, whose elements are `inputs`.
    pub(crate) fn evaluate(&self, step: &Step, steps: &[Step], inputs: &[Array]) -> Option<Array> {
        let operations = match step.op {
            Op::Apply(Function::Identity | Function::Convert) => 0,
            Op::Apply(_) => step.len(),
            Op::Reduce(..) => inputs[0].len(),
            _ => 0,
        };
        let total = self.operations.get() + operations;
        if operations > MAX_OPERATIONS_PER_STEP
            || (operations > MAX_SHAPE_OPERATIONS && total > MAX_OPERATIONS)
        {
            return None;
        }
        self.operations.set(total);
        match step.op {
            Op::Apply(Function::Identity) if inputs[0].element_type() == step.element => {}
            Op::Apply(_) | Op::Reduce(..) if step.is_on_integers(steps) => {
                return evaluate_integers(step, inputs);
            }
            _ => {}
        }
        evaluate(step, inputs)
    }
}

/// Returns `None` for an op that only a device can run.
fn evaluate(step: &Step, inputs: &[Array]) -> Option<Array> {
    let (x, shape) = (inputs.first()?, &step.shape[..]);
    let mut strides = row_major(x.shape());
    Some(match step.op {
        Op::Reshape => Array::checked(step.element, x.shared_bytes(), shape).ok()?,
        Op::Permute(ref order) => {
            let strides = Vec::from_iter(order.iter().map(|&axis| strides[axis]));
            x.picked(offsets(shape, strides), shape)
        }
        Op::Slice { axis, start, step } => {
            let first = start * strides[axis];
            strides[axis] *= step;
            x.picked(offsets(shape, strides).map(|offset| first + offset), shape)
        }
        Op::Apply(Function::Identity) if x.element_type() == step.element => {
            x.picked(broadcast_offsets(x.shape(), shape), shape)
        }
        Op::Apply(Function::Identity | Function::Convert) => {
            let numbers = x.numbers();
            let broadcast = broadcast_offsets(x.shape(), shape).map(|offset| numbers[offset]);
            Array::of_numbers(step.element, broadcast, shape)
        }
        Op::Apply(function) => {
            let column = |input: &Array| {
                let numbers = input.numbers();
                Vec::from_iter(
                    broadcast_offsets(input.shape(), shape).map(|offset| numbers[offset]),
                )
            };
            let columns = Vec::from_iter(inputs.iter().map(column));
            let result = |index| function.evaluate(columns.iter().map(|column| column[index]));
            Array::of_numbers(step.element, (0..step.len()).map(result), shape)
        }
        Op::Concat(_) | Op::Gather(_) if step.len() == 0 => x.picked(0..0, shape),
        Op::Concat(axis) => {
            let (rows, mut bytes) = (shape[..axis].iter().product(), Vec::new());
            for (row, part) in (0..rows).flat_map(|row| inputs.iter().map(move |part| (row, part)))
            {
                let width = part.as_bytes().len() / rows;
                bytes.extend_from_slice(&part.as_bytes()[row * width..][..width]);
            }
            Array::checked(step.element, bytes.into(), shape).ok()?
        }
        Op::Gather(axis) => {
            let (extent, inner, indices) = (x.shape()[axis], strides[axis], inputs[1].numbers());
            let slices = (0..x.len()).step_by(extent * inner).flat_map(|row| {
                let wrapped = move |index: &f64| index.rem_euclid(extent as f64) as usize;
                indices.iter().map(move |index| row + wrapped(index) * inner)
            });
            x.picked(slices.flat_map(|start| start..start + inner), shape)
        }
        Op::Reduce(reduction, _) => reduce(reduction, x, step.element, shape)?,
        _ => return None,
    })
}

fn evaluate_integers(step: &Step, inputs: &[Array]) -> Option<Array> {
    let integers = |input: &Array| match input.element_type().is_float() {
        true => input.cast(ElementType::I64).integers(),
        false => input.integers(),
    };
    let results = match step.op {
        Op::Apply(function) => {
            let column = |input: &Array| {
                let all = integers(input);
                Vec::from_iter(
                    broadcast_offsets(input.shape(), &step.shape).map(|offset| all[offset]),
                )
            };
            let columns = Vec::from_iter(inputs.iter().map(column));
            let arguments =
                |index| [0, 1, 2].map(|at| columns.get(at).map_or(0, |it: &Vec<_>| it[index]));
            (0..step.len())
                .map(|index| function.evaluate_integers(&arguments(index)))
                .collect::<Option<_>>()?
        }
        Op::Reduce(reduction, _) => {
            let (function, neutral) = match reduction {
                Reduction::Sum => (Function::Add, 0),
                Reduction::Product => (Function::Multiply, 1),
                Reduction::Max => (Function::Max, i128::MIN),
                _ => return None,
            };
            let mut totals = vec![neutral; step.len()];
            let targets = broadcast_offsets(&step.shape, inputs[0].shape());
            for (integer, at) in integers(&inputs[0]).into_iter().zip(targets) {
                totals[at] = function.evaluate_integers(&[totals[at], integer])?;
            }
            totals
        }
        _ => return None,
    };
    Some(Array::of_integers(step.element, results, &step.shape))
}

fn reduce(reduction: Reduction, x: &Array, element: ElementType, shape: &[usize]) -> Option<Array> {
    let (function, neutral) = match reduction {
        Reduction::Sum | Reduction::Mean => (Function::Add, 0.0),
        Reduction::Product => (Function::Multiply, 1.0),
        Reduction::Max => (Function::Max, f64::NEG_INFINITY),
        Reduction::ArgMax | Reduction::SumOfSquares => return None,
    };
    let mut totals = vec![neutral; shape.iter().product()];
    for (number, total) in x.numbers().into_iter().zip(broadcast_offsets(shape, x.shape())) {
        totals[total] = function.evaluate([totals[total], number]);
    }
    if reduction == Reduction::Mean {
        let count = x.len() as f64 / totals.len() as f64;
        totals.iter_mut().for_each(|total| *total = Function::Divide.evaluate([*total, count]));
    }
    Some(Array::of_numbers(element, totals, shape))
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The offset of each element of `shape`, in row-major order.
fn offsets(shape: &[usize], strides: Vec<usize>) -> impl Iterator<Item = usize> {
    (0..shape.iter().product()).map(move |mut index: usize| {
        let mut along = |(extent, stride): (&usize, &usize)| {
            let position = index % extent;
            index /= extent;
            position * stride
        };
        shape.iter().zip(&strides).rev().map(&mut along).sum()
    })
}

/// The offset in a dense tensor of the shape `from` of each element of the shape that it broadcasts to.
fn broadcast_offsets<'a>(from: &[usize], to: &'a [usize]) -> impl Iterator<Item = usize> + use<'a> {
    let mut strides = vec![0; to.len() - from.len()];
    strides
        .extend(from.iter().zip(row_major(from)).map(|(&n, stride)| stride * usize::from(n != 1)));
    offsets(to, strides)
}
