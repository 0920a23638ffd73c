//! Evaluates a step whose inputs are all known, as shape computations are.

use super::function::Function;
use super::step::{Op, Reduction, Step};
use crate::array::Array;
use crate::element::ElementType;

/// Returns `None` for an op that only a device can run.
pub(super) fn evaluate(step: &Step, inputs: &[Array]) -> Option<Array> {
    let (x, shape) = (inputs.first()?, &step.shape[..]);
    let mut strides = row_major(x.shape());
    Some(match step.op {
        Op::Reshape => x.picked(0..x.len(), shape),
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
        Op::Apply(function) => {
            let column = |input: &Array| {
                let numbers = input.numbers();
                Vec::from_iter(
                    broadcast_offsets(input.shape(), shape).map(|offset| numbers[offset]),
                )
            };
            let columns = Vec::from_iter(inputs.iter().map(column));
            let result = |index| function.of_numbers(columns.iter().map(|column| column[index]));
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

fn reduce(reduction: Reduction, x: &Array, element: ElementType, shape: &[usize]) -> Option<Array> {
    let (function, neutral) = match reduction {
        Reduction::Sum | Reduction::Mean => (Function::Add, 0.0),
        Reduction::Product => (Function::Multiply, 1.0),
        Reduction::Max => (Function::Max, f64::NEG_INFINITY),
        Reduction::ArgMax => return None,
    };
    let mut totals = vec![neutral; shape.iter().product()];
    for (number, total) in x.numbers().into_iter().zip(broadcast_offsets(shape, x.shape())) {
        totals[total] = function.of_numbers([totals[total], number].into_iter());
    }
    let count =
        if reduction == Reduction::Mean { x.len() as f64 / totals.len() as f64 } else { 1.0 };
    Some(Array::of_numbers(element, totals.into_iter().map(|total| total / count), shape))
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

/// The offset in a dense tensor of the shape `own` of each element of the shape that it broadcasts to.
fn broadcast_offsets<'a>(own: &[usize], to: &'a [usize]) -> impl Iterator<Item = usize> + use<'a> {
    let mut strides = vec![0; to.len() - own.len()];
    strides.extend(own.iter().zip(row_major(own)).map(|(&n, stride)| stride * usize::from(n != 1)));
    offsets(to, strides)
}
