//! Operators that give, change or fill a shape.

use super::attributes::MAX_LIST_LEN;
use super::call::{self, Call};
use super::operator::{Operator, one};
use crate::array::element_count;
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::{Value, broadcast};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConstantOfShape", constant_of_shape).host(&[0]),
    one("DepthToSpace", depth_to_space),
    one("Expand", |c| {
        let (x, requested) = (c.x()?, call::extents("shape", &c.required_list("shape", 1)?)?);
        x.expand(&broadcast(&x.shape(), &requested)?)
    })
    .host(&[1]),
    one("EyeLike", eye).shape_of(0),
    one("Flatten", flatten),
    one("Identity", |c| c.x()),
    one("Range", range).host(&[0, 1, 2]),
    one("Reshape", reshape).host(&[1]),
    one("Shape", shape).shape_of(0),
    one("Size", |c| c.builder.table(ElementType::I64, &[], [c.x()?.len() as f64])).shape_of(0),
    one("SpaceToDepth", space_to_depth),
    one("Squeeze", squeeze).host(&[1]),
    one("Transpose", |c| match c.ints("perm")? {
        Some(order) => c.x()?.permute(&call::axes(order, c.x()?.rank())?),
        None => c.x()?.permute(&Vec::from_iter((0..c.x()?.rank()).rev())),
    }),
    one("Unsqueeze", unsqueeze).host(&[1]),
];

/// Converts a position between two axes, where a negative one counts from the end.
fn boundary(given: i64, rank: usize) -> usize {
    (if given < 0 { given + rank as i64 } else { given }).clamp(0, rank as i64) as usize
}

fn shape<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let shape = call.x()?.shape();
    let start = boundary(call.int("start", 0)?, shape.len());
    let part = &shape[start..boundary(call.int("end", i64::MAX)?, shape.len()).max(start)];
    call.builder.indices(part.len(), |axis| part[axis])
}

fn constant_of_shape<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let shape = call::extents("shape", &call.required_list("shape", 0)?)?;
    match call.tensor("value") {
        Some(value) => call.builder.known(value.clone()).reshape(&[])?.expand(&shape),
        None => call.builder.full(ElementType::F32, &shape, 0.0),
    }
}

fn eye<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = call.x()?;
    require!(x.rank() == 2, "its input is {:?}, but needs two axes", x.shape());
    let is_on_diagonal = (x.positions(1)? - x.positions(0)?).equals(call.int("k", 0)? as f64);
    Ok(is_on_diagonal.typed(call.element("dtype")?.unwrap_or(x.element())))
}

fn range<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let ([start, limit, step], element) =
        ([call.scalar(0)?, call.scalar(1)?, call.scalar(2)?], call.x()?.element());
    let mut len = ((limit - start) / step).ceil();
    require!(len.is_finite(), "there is no range from {start} to {limit} in steps of {step}");
    let wide = if element.is_float() { ElementType::F64 } else { ElementType::I64 };
    if !element.is_float() {
        let exact = |index| -> Result<_> {
            Ok(call.array(index)?.map_or(0, |it| it.cast(wide).integers()[0]))
        };
        let (distance, step) = (exact(1)? - exact(0)?, exact(2)?);
        len = (distance + step - step.signum()).checked_div(step).unwrap_or(0) as f64;
    }
    let len = element_count(&[len as usize])?;
    // The host leaves arithmetic on this many floats to the device, and a range is more useful if it is known.
    if element.is_float() && len <= MAX_LIST_LEN {
        return call.builder.table(
            element,
            &[len],
            (0..len).map(|index| start + index as f64 * step),
        );
    }
    let [start, step] =
        [0, 2].map(|index| call.input(index)?.reshape(&[]).map(|it| it.typed(wide)));
    Ok((call.builder.counting(len)?.typed(wide) * step? + start?).typed(element))
}

fn flatten<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (shape, axis) = (call.x()?.shape(), call.int("axis", 1)?);
    require!(axis.unsigned_abs() <= shape.len() as u64, "{shape:?} has no axis {axis}");
    let (outer, inner) = shape.split_at(boundary(axis, shape.len()));
    call.x()?.reshape(&[outer, inner].map(|part| part.iter().product()))
}

/// Lowers `Reshape`. An extent of -1 is inferred, and one of zero keeps the input's unless `allowzero`
/// is set.
fn reshape<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, requested) = (call.x()?, call.required_list("shape", 1)?);
    let (dims, keeps_zero) = (x.shape(), call.flag("allowzero")?);
    let error = || invalid!("{dims:?} cannot be reshaped to {requested:?}");
    let inferred = requested.iter().position(|&extent| extent == -1);
    let extent = |(axis, &extent): (usize, &i64)| match extent {
        _ if Some(axis) == inferred => Some(1),
        0 if !keeps_zero => dims.get(axis).copied(),
        _ => extent.try_into().ok(),
    };
    let shape: Option<Vec<_>> = requested.iter().enumerate().map(extent).collect();
    let mut shape = shape.ok_or_else(error)?;
    if let Some(inferred) = inferred {
        let others = element_count(&shape)?;
        require!(others > 0 && x.len().is_multiple_of(others), "{}", error().into_text());
        shape[inferred] = x.len() / others;
    }
    x.reshape(&shape)
}

fn squeeze<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let shape = call.x()?.shape();
    let axes = match call.list("axes", 1)?.filter(|given| !given.is_empty()) {
        Some(given) => call::axes(&given, shape.len())?,
        None => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
    };
    require!(
        axes.iter().all(|&axis| shape[axis] == 1),
        "the axes {axes:?} of {shape:?} do not all have an extent of 1"
    );
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
    call.x()?.reshape(&Vec::from_iter(kept.map(|axis| shape[axis])))
}

fn unsqueeze<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (mut shape, given) = (call.x()?.shape(), call.required_list("axes", 1)?);
    element_count(&[&shape[..], &vec![1; given.len()]].concat())?;
    let mut axes = call::axes(&given, shape.len() + given.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    call.x()?.reshape(&shape)
}

/// The input's four extents, and the side of a block.
fn blocks(call: &Call<'_>) -> Result<([usize; 4], usize)> {
    let shape = call.x()?.shape().try_into();
    let shape = shape.map_err(|shape| invalid!("its input is {shape:?}, but needs four axes"))?;
    Ok((shape, call.count("blocksize", None)?))
}

fn depth_to_space<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let ([n, channels, h, w], side) = blocks(call)?;
    let c = channels / (side * side);
    let (split, order) = match call.choice("mode", &[("DCR", false), ("CRD", true)])? {
        false => ([n, side, side, c, h, w], [0, 3, 4, 1, 5, 2]),
        true => ([n, c, side, side, h, w], [0, 1, 4, 2, 5, 3]),
    };
    call.x()?.reshape(&split)?.permute(&order)?.reshape(&[n, c, h * side, w * side])
}

fn space_to_depth<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let ([n, c, h, w], side) = blocks(call)?;
    let split = call.x()?.reshape(&[n, c, h / side, side, w / side, side])?;
    split.permute(&[0, 3, 5, 1, 2, 4])?.reshape(&[n, c * side * side, h / side, w / side])
}
