//! Operators whose output's size depends on data.
//!
//! The first half of each finds what is selected, and counts it. Once the host has read the count, the second
//! half arranges that many results. So all the searching is in a graph that serves every count.

use gpulanes::ops::Combine;

use super::call::Call;
use super::operator::{Counting, Operator, many, one};
use crate::element::ElementType::{Bool, I64};
use crate::error::{Result, require};
use crate::ir::{Function, Reduction, Value};

/// `Unique` sorts once for each element of a slice.
const MAX_SLICE_LEN: usize = 1024;

pub(super) const OPERATORS: &[Operator] = &[
    one("Compress", |c| {
        along_axis(c, c.input(2)?).and_then(|(x, axis)| x.gather(axis, selected(c)?))
    })
    .after(&Counting { operator: many("", compress).shape_of(0), results: 2 }),
    one("NonMaxSuppression", kept_boxes)
        .shape_of(3)
        .after(&Counting { operator: many("", suppress).host(&[2, 3, 4]), results: 3 }),
    one("NonZero", |c| coordinates(selected(c)?, &c.input(2)?.shape()))
        .shape_of(2)
        .after(&Counting { operator: many("", |c| select(c.x()?.cast(Bool))), results: 2 }),
    many("Unique", distinct_slices)
        .after(&Counting { operator: many("", sort_slices), results: 4 }),
];

/// How many elements of `mask` are true, and the offsets of those followed by the others'.
fn select(mask: Value<'_>) -> Result<Vec<Value<'_>>> {
    let mask = mask.flattened()?;
    Ok(vec![
        mask.typed(I64).reduce(Reduction::Sum, &[0])?,
        mask.sorting_indices(0, mask.len(), true)?,
    ])
}

/// In a second half, the offsets that [`select`] found.
fn selected<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    call.input(1)?.narrow(0, 0, call.extent("count", 0)?)
}

/// The positions of row-major `offsets` in `shape`, with a row for each axis. A scalar counts as a list of one.
fn coordinates<'a>(offsets: Value<'a>, shape: &[usize]) -> Result<Value<'a>> {
    let (builder, shape) = (offsets.builder, if shape.is_empty() { &[1] } else { shape });
    let strides =
        builder.indices(shape.len(), |axis| shape[axis + 1..].iter().product())?.trailing(1)?;
    let extents = builder.indices(shape.len(), |axis| shape[axis])?.trailing(1)?;
    Ok((offsets / strides).zip(Function::Remainder, extents))
}

/// `x` and the node's axis. Without one, `x` is flattened.
fn along_axis<'a>(call: &Call<'a>, x: Value<'a>) -> Result<(Value<'a>, usize)> {
    match call.optional_int("axis")? {
        Some(axis) => Ok((x, super::call::axis(axis, x.rank())?)),
        None => Ok((x.flattened()?, 0)),
    }
}

fn compress<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let ((x, axis), condition) = (along_axis(call, call.x()?)?, call.input(1)?.flattened()?);
    select(condition.narrow(0, 0, condition.len().min(x.shape()[axis]))?.cast(Bool))
}

fn suppress<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let mut boxes = call.image(1)?.widened();
    if call.flag("center_point_box")? {
        let (centres, halves) = (boxes.narrow(2, 0, 2)?, boxes.narrow(2, 2, 2)? / 2.0);
        boxes = Value::concat(&[centres - halves, centres + halves], 2)?;
    }
    let (limit, max_overlap) = (call.scalar_or(2, 0.0)? as usize, call.scalar_or(3, 0.0)?);
    require!(
        (0.0..=1.0).contains(&max_overlap),
        "its iou_threshold is {max_overlap}, but must be from 0 to 1"
    );
    let min_score =
        call.optional(4).map_or(Ok(f64::NEG_INFINITY), |_| call.scalar(4).map(f64::next_up))?;
    let kept = boxes.suppress(call.input(1)?, [max_overlap, min_score], limit)?;
    Ok([select(!kept.less(0.0))?, vec![kept]].concat())
}

fn kept_boxes<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (offsets, kept) = (selected(call)?, call.input(2)?);
    let images_and_classes = coordinates(offsets, &kept.shape())?.narrow(0, 0, 2)?;
    Value::concat(&[images_and_classes, kept.flattened()?.gather(0, offsets)?.with_axis(0)?], 0)?
        .permute(&[1, 0])
}

/// Sorts the slices, and selects each that differs from the one before it. The further results are the indices of the
/// sorted slices, and the number of each one's group of equal slices.
fn sort_slices<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let (x, axis) = along_axis(call, call.x()?)?;
    let count = x.shape()[axis];
    let len = x.len() / count.max(1);
    require!(
        len <= MAX_SLICE_LEN,
        "its slices have {len} elements, and the limit is {MAX_SLICE_LEN}"
    );
    let rows = x.moved(axis, 0)?.reshape(&[count, len])?;
    // The sort is stable, so sorting by the last column first gives the lexicographic order.
    let order = (0..len).rev().try_fold(call.builder.counting(count)?, |order, column| {
        let keys = rows.narrow(1, column, 1)?.flattened()?.gather(0, order)?;
        order.gather(0, keys.sorting_indices(0, count, false)?)
    })?;
    let (sorted, pairs) = (rows.gather(0, order)?, count.saturating_sub(1));
    let differs = !sorted.narrow(0, 1, pairs)?.equals(sorted.narrow(0, 0, pairs)?);
    let is_first =
        differs.reduce(Reduction::Max, &[1])?.flattened()?.pad(&[[count - pairs, 0]], 1.0)?;
    Ok([select(is_first)?, vec![order, is_first.typed(I64).cumsum(0)? - 1.0]].concat())
}

fn distinct_slices<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let (starts, order, (x, axis)) =
        (selected(call)?, call.input(2)?, along_axis(call, call.input(4)?)?);
    let count = starts.len();
    let mut firsts = order.gather(0, starts)?;
    let mut sizes = starts.pad(&[[0, 1]], order.len() as f64)?.narrow(0, 1, count)? - starts;
    let mut groups = order.scatter(0, order, call.input(3)?, Combine::Replace)?;
    if call.int("sorted", 1)? == 0 {
        let by_first = firsts.sorting_indices(0, count, false)?;
        (firsts, sizes) = (firsts.gather(0, by_first)?, sizes.gather(0, by_first)?);
        groups = by_first.sorting_indices(0, count, false)?.gather(0, groups)?;
    }
    Ok(vec![x.gather(axis, firsts)?, firsts, groups, sizes])
}
