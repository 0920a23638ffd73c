//! `MaxUnpool`, which puts each maximum back where it came from.

use gpulanes::ops::Combine;

use super::call::{self, Call};
use super::operator::{Operator, one};
use super::reductions::minimum;
use super::window::per_axis;
use crate::array::element_count;
use crate::error::{Result, require};
use crate::ir::{Function, Value, Window};

pub(super) const OPERATORS: &[Operator] = &[one("MaxUnpool", max_unpool).host(&[2])];

/// The indices are offsets in the tensor that was pooled. For ONNX Runtime, that has the `output_shape`. ONNX's own
/// tests take it to have the shape that the windows span, and pad the result. So that shape serves if it alone puts
/// every index inside its window.
fn max_unpool<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, indices) = (call.image(1)?, call.input(1)?.as_i64()?);
    let (mut spanned, rank) = (x.shape(), x.rank() - 2);
    require!(
        indices.shape() == spanned,
        "its indices are {:?}, but its input is {spanned:?}",
        indices.shape()
    );
    let (window, kernel) = (Window::of(call, rank)?, per_axis(call, "kernel_shape", rank, 1)?);
    for (axis, extent) in spanned[2..].iter_mut().enumerate() {
        let padded = extent
            .saturating_sub(1)
            .saturating_mul(window.stride[axis])
            .saturating_add(kernel[axis]);
        *extent = padded.saturating_sub(window.before[axis] + window.after[axis]);
    }
    let wanted = call
        .list("output_shape", 2)?
        .map_or(Ok(spanned.clone()), |it| call::extents("output_shape", &it))?;
    require!(wanted.len() == spanned.len(), "its output_shape {wanted:?} does not fit {spanned:?}");
    let (len, mut offsets) = (element_count(&wanted)?, indices);
    if wanted != spanned && wanted.iter().zip(&spanned).all(|(wanted, spanned)| wanted >= spanned) {
        let are_in_windows = |shape: &[usize]| {
            let is_inside = |axis: usize| {
                let start = indices.positions(axis + 2)? * window.stride[axis] as f64
                    - window.before[axis] as f64;
                let tap = position(indices, shape, axis + 2) - start;
                minimum((!tap.less(0.0)).min(tap.less(kernel[axis] as f64)).flattened()?, &[0])
            };
            (1..rank).try_fold(is_inside(0)?, |all, axis| is_inside(axis).map(|it| all.min(it)))
        };
        let step = |offset: Value<'a>, axis: usize| {
            offset * wanted[axis] as f64 + position(indices, &spanned, axis)
        };
        let padded = (1..wanted.len()).fold(position(indices, &spanned, 0), step);
        offsets = are_in_windows(&spanned)?.min(!are_in_windows(&wanted)?).select(padded, indices);
    }
    let zeros = call.builder.full(x.element(), &[len], 0.0)?;
    zeros.scatter(0, offsets.flattened()?, x.flattened()?, Combine::Replace)?.reshape(&wanted)
}

/// The position along `axis` of row-major `offsets` in `shape`.
fn position<'a>(offsets: Value<'a>, shape: &[usize], axis: usize) -> Value<'a> {
    (offsets / shape[axis + 1..].iter().product::<usize>() as f64)
        .zip(Function::Remainder, shape[axis] as f64)
}
