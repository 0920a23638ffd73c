//! Operators that read or write at indices which may come from data.

use gpulanes::ops::Combine;

use super::call::{self, Call};
use super::operator::{Operator, many, one};
use crate::array::element_count;
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::{Function, Value, Window};

pub(super) const OPERATORS: &[Operator] = &[
    one("Col2Im", columns_to_image).host(&[1, 2]),
    one("GatherElements", |c| c.x()?.gather_elements(c.axis(0)?, c.input(1)?)),
    one("GatherND", gather_slices),
    one("OneHot", one_hot).host(&[1]),
    one("ReverseSequence", reverse_sequences),
    one("Scatter", scatter_elements),
    one("ScatterElements", scatter_elements),
    one("ScatterND", scatter_slices),
    one("TensorScatter", update_cache),
    many("TopK", top_k).host(&[1]),
];

fn combine(call: &Call<'_>) -> Result<Combine> {
    use Combine::{Add, Max, Min, Multiply, Replace};
    call.choice(
        "reduction",
        &[("none", Replace), ("add", Add), ("mul", Multiply), ("min", Min), ("max", Max)],
    )
}

fn scatter_elements<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    call.x()?.scatter(call.axis(0)?, call.input(1)?, call.input(2)?, combine(call)?)
}

/// For `GatherND` and `ScatterND`, views the data as a list of slices. Returns that, the position in it of each slice
/// that the indices name, and the shape of those slices together. The first `shared` axes are the indices' own too.
fn slices<'a>(call: &Call<'a>, shared: usize) -> Result<(Value<'a>, Value<'a>, Vec<usize>)> {
    let (x, indices) = (call.x()?, call.input(1)?);
    let (dims, shape) = (x.shape(), indices.shape());
    let mismatch =
        || invalid!("its indices {shape:?} do not fit {dims:?} with {shared} batch axes");
    let (&depth, outer) = shape.split_last().ok_or_else(mismatch)?;
    let fits =
        shared <= outer.len() && shared + depth <= dims.len() && dims[..shared] == shape[..shared];
    let (indexed, inner) = fits.then(|| dims.split_at(shared + depth)).ok_or_else(mismatch)?;
    let along = |axis: usize| match axis.checked_sub(shared) {
        None => indices.positions(axis),
        Some(at) => indices.narrow(outer.len(), at, 1),
    };
    let along = (0..indexed.len()).map(along).collect::<Result<Vec<_>>>()?;
    let offsets = if along.is_empty() {
        x.builder.indices(1, |_| 0)?
    } else {
        Value::offsets(&along, indexed)?
    };
    let list = x.reshape(&[indexed, inner].map(|part| part.iter().product()))?;
    Ok((list, offsets.expand(&[outer, &[1]].concat())?.flattened()?, [outer, inner].concat()))
}

fn gather_slices<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (list, offsets, shape) =
        slices(call, call::extents("batch_dims", &[call.int("batch_dims", 0)?])?[0])?;
    list.gather(0, offsets)?.reshape(&shape)
}

fn scatter_slices<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let ((list, offsets, shape), updates) = (slices(call, 0)?, call.input(2)?);
    require!(
        updates.shape() == shape,
        "its updates are {:?}, but {shape:?} is needed",
        updates.shape()
    );
    let updates = updates.reshape(&[offsets.len(), list.shape()[1]])?;
    list.scatter(0, offsets.trailing(1)?, updates, combine(call)?)?.reshape(&call.x()?.shape())
}

/// Lowers `TensorScatter`, which writes each sequence's update from that sequence's own position on.
fn update_cache<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (cache, update, axis) = (call.x()?, call.input(1)?, call.axis(-2)?);
    require!(
        update.rank() == cache.rank(),
        "its update {:?} does not fit {:?}",
        update.shape(),
        cache.shape()
    );
    let starts = call.optional(2).map_or(call.builder.indices(1, |_| 0), Value::as_i64)?;
    let mut indices = starts.flattened()?.trailing(cache.rank() - 1)? + update.positions(axis)?;
    if call.choice("mode", &[("linear", false), ("circular", true)])? {
        indices = indices.zip(Function::Remainder, cache.shape()[axis] as f64);
    }
    cache.scatter(axis, indices, update, Combine::Replace)
}

fn top_k<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let (x, axis) = (call.x()?, call.axis(-1)?);
    let &[count] = &call::extents("k", &call.required_list("k", 1)?)?[..] else {
        return Err(invalid!("its k must be a single value"));
    };
    let indices = x.sorting_indices(axis, count, call.int("largest", 1)? != 0)?;
    Ok(vec![x.gather_elements(axis, indices)?, indices])
}

fn one_hot<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (indices, depth, values) =
        (call.x()?, call.extent("depth", 1)?, call.input(2)?.reshape(&[2])?);
    let axis = call::axis(call.int("axis", -1)?, indices.rank() + 1)?;
    let indices = indices.cast(ElementType::I64).with_axis(axis)?;
    let classes =
        call.builder.counting(element_count(&[depth])?)?.trailing(indices.rank() - axis - 1)?;
    let is_on = indices.less(0.0).select(indices + depth as f64, indices).equals(classes);
    Ok(is_on.select(values.narrow(0, 1, 1)?, values.narrow(0, 0, 1)?))
}

fn reverse_sequences<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, lengths) = (call.image(0)?, call.input(1)?.as_i64()?);
    let axes = call::axes(&[call.int("time_axis", 0)?, call.int("batch_axis", 1)?], 2)?;
    let (shape, time, batch) = (x.shape(), axes[0], axes[1]);
    require!(
        lengths.shape() == [shape[batch]],
        "its lengths {:?} do not fit {shape:?}",
        lengths.shape()
    );
    lengths.check_lengths(shape[time])?;
    let along = |axis: usize| call.builder.counting(shape[axis])?.trailing(1 - axis);
    let (lengths, step) = (lengths.trailing(1 - batch)?, along(time)?);
    let mut sources = [along(batch)?; 2];
    sources[time] = step.less(lengths).select(lengths - 1.0 - step, step);
    x.reshape(&[&[shape[0] * shape[1]], &shape[2..]].concat())?
        .gather(0, Value::offsets(&sources, &shape[..2])?)
}

/// Lowers `Col2Im`, which adds up overlapping blocks. They are added into the padded image, which is then cropped.
fn columns_to_image<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let [image, block] = [("image_shape", 1), ("block_shape", 2)]
        .map(|(name, index)| call::extents(name, &call.required_list(name, index)?));
    let (x, image, block) = (call.x()?, image?, block?);
    require!(
        image.len() == block.len() && image.len() <= 4,
        "its blocks {block:?} do not fit the image {image:?}"
    );
    element_count(&image)?;
    let ((window, places), rank) = (Window::sliding(call, &image, &block, false)?, image.len());
    let (mut offsets, mut padded) = (call.builder.indices(1, |_| 0)?, Vec::new());
    for axis in 0..rank {
        let taps = call.builder.counting(block[axis])?.trailing(2 * rank - axis - 1)?;
        let starts = call.builder.counting(places[axis])?.trailing(rank - axis - 1)?;
        padded.push(window.before[axis] + image[axis] + window.after[axis]);
        offsets = offsets * padded[axis] as f64
            + taps * window.dilation[axis] as f64
            + starts * window.stride[axis] as f64;
    }
    let (taps, count, area) =
        (element_count(&block)?, element_count(&places)?, element_count(&padded)?);
    let dims = x.shape();
    require!(
        dims.len() == 3 && dims[1].is_multiple_of(taps) && dims[2] == count,
        "its input {dims:?} is not {count} block(s) of {block:?}"
    );
    let (planes, flat) = ([dims[0], dims[1] / taps], offsets.reshape(&[1, 1, offsets.len()])?);
    let zeros = call.builder.full(x.element(), &[planes[0], planes[1], area], 0.0)?;
    let sums =
        zeros.scatter(2, flat, x.reshape(&[planes[0], planes[1], flat.len()])?, Combine::Add)?;
    let whole = sums.reshape(&[&planes[..], &padded].concat())?;
    (0..rank).try_fold(whole, |y, axis| y.narrow(axis + 2, window.before[axis], image[axis]))
}
