//! Operators that slice, split, join, gather, tile, mask and pad tensors.

use super::call::{self, Call};
use super::operator::{Operator, many, one};
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::{MAX_HOST_INTEGERS, Value};

/// From here on, `f64` lacks some integers.
const MAX_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

pub(super) const OPERATORS: &[Operator] = &[
    one("CenterCropPad", crop_or_pad).host(&[1]),
    one("Concat", |c| Value::concat(&c.all_inputs()?, c.axis(1)?)),
    one("Gather", |c| c.x()?.gather(c.axis(0)?, c.input(1)?)),
    one("Pad", pad).host(&[1, 3]),
    one("Slice", slice).host(&[1, 2, 3, 4]),
    many("Split", split).host(&[1]),
    one("Tile", tile).host(&[1]),
    one("Trilu", triangle),
];

fn slice<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (starts, ends) = (call.required_list("starts", 1)?, call.required_list("ends", 2)?);
    let axes = call.list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    require!(
        [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len()) && !steps.contains(&0),
        "its starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} do not fit together"
    );
    let mut x = call.x()?;
    for (index, axis) in call::axes(&axes, x.rank())?.into_iter().enumerate() {
        let (extent, step) = (x.shape()[axis] as i64, steps[index].unsigned_abs() as usize);
        let [start, end] =
            [starts[index], ends[index]].map(|it| if it < 0 { it + extent } else { it });
        let count = |distance: i64| (distance.max(0) as usize).div_ceil(step);
        x = if steps[index] > 0 || extent == 0 {
            let (start, end) = (start.clamp(0, extent), end.clamp(0, extent));
            x.slice(axis, start as usize, count(end - start), step)?
        } else {
            let (start, end) = (start.clamp(0, extent - 1), end.clamp(-1, extent - 1));
            x.pick(axis, count(start - end), |index| start as usize - index * step)?
        };
    }
    Ok(x)
}

fn split<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let (x, axis, count) = (call.x()?, call.axis(0)?, call.node.outputs.len());
    let whole = x.shape()[axis];
    let lengths = match call.list("split", 1)?.filter(|given| !given.is_empty()) {
        Some(given) => call::extents("split", &given)?,
        None => {
            let each = whole.div_ceil(count);
            (0..count).map(|part| whole.saturating_sub(part * each).min(each)).collect()
        }
    };
    let total = lengths.iter().fold(0usize, |total, &len| total.saturating_add(len));
    require!(
        total == whole && lengths.len() == count,
        "{lengths:?} are not {count} parts of axis {axis} of {:?}",
        x.shape()
    );
    let part =
        |start: &mut usize, len| Some(x.narrow(axis, std::mem::replace(start, *start + len), len));
    lengths.into_iter().scan(0, part).collect()
}

fn tile<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (mut x, repeats) =
        (call.x()?, call::extents("repeats", &call.required_list("repeats", 1)?)?);
    require!(repeats.len() == x.rank(), "its repeats {repeats:?} do not fit {:?}", x.shape());
    for (axis, times) in repeats.into_iter().enumerate().filter(|&(_, times)| times != 1) {
        let mut shape = x.shape();
        let (outer, inner) = (shape[..axis].iter().product(), shape[axis..].iter().product());
        let repeated = x.reshape(&[outer, 1, inner])?.expand(&[outer, times, inner])?;
        shape[axis] *= times;
        x = repeated.reshape(&shape)?;
    }
    Ok(x)
}

/// Lowers `Trilu`, which keeps one side of a diagonal of each matrix and makes the rest zero.
fn triangle<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = call.x()?;
    let [.., rows, columns] = x.shape()[..] else {
        return Err(invalid!("its input is {:?}, but needs two axes at least", x.shape()));
    };
    let diagonal = call
        .optional(1)
        .map_or(call.builder.full(ElementType::I64, &[], 0.0), |it| it.reshape(&[]))?;
    Ok(one_side([rows, columns], diagonal.as_i64()?, call.int("upper", 1)? != 0)?.select(x, 0.0))
}

/// Whether each element of a matrix is on a `diagonal` or on one side of it. The host has the result where it can,
/// so that a causal mask is recognised.
pub(super) fn one_side(
    shape: [usize; 2],
    diagonal: Value<'_>,
    is_upper: bool,
) -> Result<Value<'_>> {
    let (builder, [rows, columns]) = (diagonal.builder, shape);
    if let Some(diagonal) =
        diagonal.known().filter(|_| rows.saturating_mul(columns) <= MAX_HOST_INTEGERS)
    {
        let (diagonal, side) = (diagonal.numbers()[0], if is_upper { 1.0 } else { -1.0 });
        let is_kept = |index: usize| {
            let offset = (index % columns) as f64 - (index / columns) as f64;
            f64::from(side * (offset - diagonal) >= 0.0)
        };
        return builder.table(ElementType::Bool, &shape, (0..rows * columns).map(is_kept));
    }
    let offsets = builder.counting(columns)? - builder.counting(rows)?.trailing(1)?;
    Ok(!if is_upper { offsets.less(diagonal) } else { offsets.greater(diagonal) })
}

fn crop_or_pad<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (mut x, wanted) = (call.x()?, call::extents("shape", &call.required_list("shape", 1)?)?);
    let (axes, mut widths) =
        (call::axes_or_all(call.ints("axes")?, x.rank())?, vec![[0; 2]; x.rank()]);
    require!(wanted.len() == axes.len(), "its shape {wanted:?} does not fit the axes {axes:?}");
    for (axis, wanted) in axes.into_iter().zip(wanted) {
        let kept = x.shape()[axis].min(wanted);
        x = x.narrow(axis, (x.shape()[axis] - kept) / 2, kept)?;
        widths[axis] = [(wanted - kept) / 2, (wanted - kept).div_ceil(2)];
    }
    x.pad(&widths, 0.0)
}

/// Maps an index outside an axis to the index inside it whose element it repeats, given the axis's
/// extent.
type Border = fn(i64, i64) -> i64;

const BORDERS: [(&str, Option<Border>); 4] = [
    ("constant", None),
    ("edge", Some(|index, extent| index.clamp(0, extent - 1))),
    ("wrap", Some(i64::rem_euclid)),
    (
        "reflect",
        Some(|index, extent| {
            let period = (2 * extent - 2).max(1);
            index.rem_euclid(period).min(period - index.rem_euclid(period))
        }),
    ),
];

/// Lowers `Pad`. A negative width crops the tensor.
fn pad<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (mut x, pads) = (call.x()?, call.required_list("pads", 1)?);
    let axes = call::axes_or_all(call.list("axes", 3)?.as_deref(), x.rank())?;
    require!(pads.len() == 2 * axes.len(), "its pads {pads:?} do not fit the axes {axes:?}");
    let (border, mut widths) = (call.choice("mode", &BORDERS)?, vec![[0; 2]; x.rank()]);
    for (index, &axis) in axes.iter().enumerate() {
        let both = [pads[index], pads[index + axes.len()]];
        let (extent, [start, end]) =
            (x.shape()[axis], both.map(|width| width.min(0).unsigned_abs() as usize));
        let total = extent as i128 + i128::from(both[0]) + i128::from(both[1]);
        require!(total >= 0, "its pads {pads:?} crop more than all of {:?}", x.shape());
        let total = usize::try_from(total).unwrap_or(usize::MAX);
        // One side may crop what the other adds.
        let (kept, before) =
            (extent.saturating_sub(start.saturating_add(end)), total.min(both[0].max(0) as usize));
        let after = total - before - kept;
        x = x.narrow(axis, start, kept)?;
        match border.filter(|_| before + after > 0) {
            None => widths[axis] = [before, after],
            Some(border) => {
                require!(kept > 0, "{:?} has nothing to repeat along axis {axis}", x.shape());
                let source =
                    |index: usize| border(index as i64 - before as i64, kept as i64) as usize;
                x = x.pick(axis, kept.saturating_add(before + after), source)?;
            }
        }
    }
    let Some(value) = call.optional(2).filter(|value| value.len() > 0 && border.is_none()) else {
        return x.pad(&widths, call.float("value", 0.0)?);
    };
    let value = value.reshape(&[])?;
    let number = value.known().map(|it| it.numbers()[0]);
    match number.filter(|it| value.element().is_float() || it.abs() < MAX_EXACT) {
        Some(number) => x.pad(&widths, number),
        None => {
            let is_inside =
                call.builder.full(ElementType::Bool, &x.shape(), 1.0)?.pad(&widths, 0.0)?;
            Ok(is_inside.select(x.pad(&widths, 0.0)?, value))
        }
    }
}
