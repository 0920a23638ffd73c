//! Operators that sample images at positions which come from data.

use gpulanes::ops::RoiPooling;

use super::call::{self, Call};
use super::operator::{Operator, one};
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::Function::{Floor, Round};
use crate::ir::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("AffineGrid", affine_grid).host(&[1]),
    one("GridSample", grid_sample),
    one("RoiAlign", roi_align),
];

#[derive(Clone, Copy, PartialEq)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// One of the pixels that each sample is made of.
#[derive(Clone, Copy)]
struct Tap<'a> {
    offset: Value<'a>,
    weight: Value<'a>,
    is_inside: Value<'a>,
}

fn affine_grid<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (matrices, size) = (call.x()?, call::extents("size", &call.required_list("size", 1)?)?);
    let rank = size.len().saturating_sub(2);
    require!(
        (2..=3).contains(&rank) && matrices.shape() == [size[0], rank, rank + 1],
        "its theta {:?} does not fit the size {size:?}",
        matrices.shape()
    );
    let shape = [&size[..1], &vec![1; rank], &[rank]].concat();
    let column = |index| matrices.narrow(2, index, 1)?.reshape(&shape);
    let margin = f64::from(call.flag("align_corners")?);
    (0..rank).try_fold(column(rank)?, |grid, axis| {
        let extent = size[axis + 2];
        let at =
            |index| (2.0 * index as f64 + 1.0 - margin) / (extent as f64 - margin).max(1.0) - 1.0;
        let positions = call.builder.table(matrices.element(), &[extent], (0..extent).map(at))?;
        Ok(grid + positions.trailing(rank - axis)? * column(rank - 1 - axis)?)
    })
}

/// Lowers `GridSample`. Each tap gathers all channels of its pixels at once.
fn grid_sample<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, grid) = (call.image(1)?, call.input(1)?.widened());
    let (dims, shape, rank) = (x.shape(), grid.shape(), x.rank() - 2);
    require!(
        rank <= 3
            && shape.len() == dims.len()
            && shape[0] == dims[0]
            && shape[rank + 1] == rank
            && !dims[2..].contains(&0),
        "its grid {shape:?} does not fit {dims:?}"
    );
    let mut taps = vec![Tap {
        offset: grid.positions(0)?,
        weight: call.builder.full(grid.element(), &[], 1.0)?,
        is_inside: call.builder.full(ElementType::Bool, &[], 1.0)?,
    }];
    for axis in 0..rank {
        let extent = dims[axis + 2] as f64;
        let own = taps_along(call, grid.narrow(rank + 1, rank - 1 - axis, 1)?, extent)?;
        let joined = |outer: Tap<'a>, inner: &Tap<'a>| Tap {
            offset: outer.offset * extent + inner.offset,
            weight: outer.weight * inner.weight,
            is_inside: outer.is_inside.min(inner.is_inside),
        };
        taps = taps
            .into_iter()
            .flat_map(|outer| own.iter().map(move |inner| joined(outer, inner)))
            .collect();
    }
    let pixels =
        x.moved(1, rank + 1)?.reshape(&[dims[0] * dims[2..].iter().product::<usize>(), dims[1]])?;
    let term = |tap: &Tap<'a>| -> Result<_> {
        let values = pixels.gather(0, tap.offset.reshape(&shape[..=rank])?)?;
        Ok(tap.is_inside.select(values.widened() * tap.weight, 0.0))
    };
    let sum =
        taps[1..].iter().try_fold(term(&taps[0])?, |sum, tap| term(tap).map(|term| sum + term))?;
    sum.typed(x.element()).moved(rank + 1, 1)
}

/// The taps along an axis of this `extent`, for `positions` that run from -1 to 1.
fn taps_along<'a>(call: &Call<'a>, positions: Value<'a>, extent: f64) -> Result<Vec<Tap<'a>>> {
    let modes = [("linear", 2), ("bilinear", 2), ("nearest", 1), ("cubic", 4), ("bicubic", 4)];
    let paddings = [
        ("zeros", Outside::Zeros),
        ("border", Outside::Border),
        ("reflection", Outside::Reflection),
    ];
    let (outside, aligns_corners) =
        (call.choice("padding_mode", &paddings)?, call.flag("align_corners")?);
    let positions = match aligns_corners {
        true => (positions + 1.0) / 2.0 * (extent - 1.0),
        false => ((positions + 1.0) * extent - 1.0) / 2.0,
    };
    let (left, past) = (positions.map(Floor), positions - positions.map(Floor));
    // These are the two parts of the cubic convolution kernel, with its coefficient at -0.75.
    let near = |x: Value<'a>| (x * 1.25 - 2.25) * x * x + 1.0;
    let far = |x: Value<'a>| (((x - 5.0) * x + 8.0) * x - 4.0) * -0.75;
    let pairs = match call.choice("mode", &modes)? {
        1 => vec![(positions.map(Round), call.builder.full(positions.element(), &[], 1.0)?)],
        2 => vec![(left, 1.0 - past), (left + 1.0, past)],
        _ => vec![
            (left - 1.0, far(past + 1.0)),
            (left, near(past)),
            (left + 1.0, near(1.0 - past)),
            (left + 2.0, far(2.0 - past)),
        ],
    };
    let period = if aligns_corners { (2.0 * extent - 2.0).max(1.0) } else { 2.0 * extent };
    let everywhere = call.builder.full(ElementType::Bool, &[], 1.0)?;
    let tap = |(mut index, weight): (Value<'a>, _)| {
        if outside == Outside::Reflection {
            index = index - (index / period).map(Floor) * period;
            index = index.min(period - f64::from(!aligns_corners) - index);
        }
        let clamped = index.max(0.0).min(extent - 1.0);
        let is_inside = if outside == Outside::Zeros { clamped.equals(index) } else { everywhere };
        Tap { offset: clamped.typed(ElementType::I64), weight, is_inside }
    };
    Ok(pairs.into_iter().map(tap).collect())
}

fn roi_align<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, corners) = (call.x()?, call.input(1)?.widened());
    let (&[_, channels, _, _], &[count, 4]) = (&x.shape()[..], &corners.shape()[..]) else {
        return Err(invalid!(
            "its input {:?} and its rois {:?} do not fit",
            x.shape(),
            corners.shape()
        ));
    };
    let mut modes = [("half_pixel", true), ("output_half_pixel", false)];
    modes.rotate_left(usize::from(call.opset < 16));
    let has_half_pixels = call.choice("coordinate_transformation_mode", &modes)?;
    // The corners are rounded before they are subtracted, because a size's last bit can decide the number of samples.
    let corners =
        corners * call.float("spatial_scale", 1.0)? - if has_half_pixels { 0.5 } else { 0.0 };
    let (starts, ends) = (corners.narrow(1, 0, 2)?, corners.narrow(1, 2, 2)?);
    let sizes = if has_half_pixels { ends - starts } else { (ends - starts).max(1.0) };
    let bins = [call.count("output_height", 1)?, call.count("output_width", 1)?];
    let pooling = RoiPooling::new(bins).samples(call.int("sampling_ratio", 0)?.max(0) as usize);
    let pooling = if call.choice("mode", &[("avg", false), ("max", true)])? {
        pooling.max()
    } else {
        pooling
    };
    let regions = [Value::concat(&[starts, sizes], 1)?, call.input(2)?.reshape(&[count])?];
    x.roi_align(regions, pooling, &[count, channels, bins[0], bins[1]])
}
