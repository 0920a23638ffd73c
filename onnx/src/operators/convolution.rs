//! Convolution, plain and transposed.

use super::call::{self, Call};
use super::operator::{Operator, one};
use super::window::{Padding, per_axis};
use crate::error::{Result, invalid, require, unsupported};
use crate::ir::{Value, Window};

pub(super) const OPERATORS: &[Operator] = &[one("Conv", conv), one("ConvTranspose", transposed)];

fn conv<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, w, groups) = shapes(call)?;
    require!(
        w[1].checked_mul(groups) == Some(x[1]),
        "the input {x:?} does not have the channels of the filter {w:?} in {groups} group(s)"
    );
    let (window, places) = Window::sliding(call, &x[2..], &w[2..])?;
    let shape = [&[x[0], w[0]], &places[..]].concat();
    with_bias(call, call.x()?.conv(call.input(1)?, (window, groups, None), &shape)?)
}

fn transposed<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, w, groups) = shapes(call)?;
    require!(w[0] == x[1], "the input {x:?} does not have the channels of the filter {w:?}");
    let (rank, padding) = (x.len() - 2, Padding::of(call)?);
    let (mut window, mut extra) =
        (Window::of(call, rank)?, per_axis(call, "output_padding", rank, 0)?);
    let asked =
        call.ints("output_shape")?.map(|it| call::extents("output_shape", it)).transpose()?;
    require!(asked.as_ref().is_none_or(|it| it.len() >= rank), "its output_shape is too short");
    let (mut shape, mut zeros) = (vec![x[0], w[1].saturating_mul(groups)], vec![[0; 2]; rank + 2]);
    for axis in 0..rank {
        let (extent, stride) = (x[axis + 2], window.stride[axis]);
        require!((1..1 << 31).contains(&extent), "the input {x:?} is empty or too long");
        let spread = (extent - 1) * stride + window.span(axis, w[axis + 2])?;
        let wanted = match (&asked, padding) {
            (Some(asked), _) => Some(asked[asked.len() - rank + axis]),
            (None, Padding::Same { .. }) => Some(extent * stride),
            _ => None,
        };
        if let Some(wanted) = wanted {
            window.before[axis] = padding.before((spread + extra[axis]).saturating_sub(wanted));
        }
        let before = window.before[axis];
        let length = wanted.or((spread + extra[axis]).checked_sub(before + window.after[axis]));
        let length =
            length.ok_or_else(|| invalid!("its pads leave nothing of {spread} elements"))?;
        // The runtime can lengthen the end by less than a stride. No tap reaches further.
        let end = before.saturating_add(length);
        window.after[axis] = spread.saturating_sub(end);
        extra[axis] = end.saturating_sub(spread).min(stride - 1);
        zeros[axis + 2][1] = end.saturating_sub(spread + extra[axis]).min(length);
        shape.push(length - zeros[axis + 2][1]);
    }
    let y = call.x()?.conv(call.input(1)?, (window, groups, Some(extra)), &shape)?;
    with_bias(call, y.pad(&zeros, 0.0)?)
}

/// The shapes of the input and the filter, and the number of groups.
fn shapes(call: &Call<'_>) -> Result<(Vec<usize>, Vec<usize>, usize)> {
    let (x, w) = (call.image(1)?.shape(), call.input(1)?.shape());
    require!(x.len() == w.len(), "the input {x:?} and the filter {w:?} differ in their rank");
    if x.len() > 5 {
        return Err(unsupported!("more than three spatial axes"));
    }
    Ok((x, w, call.count("group", 1)?))
}

/// A later pass moves the sum into the convolution.
fn with_bias<'a>(call: &Call<'a>, y: Value<'a>) -> Result<Value<'a>> {
    let Some(bias) = call.optional(2) else { return Ok(y) };
    let channels = y.shape()[1];
    require!(bias.shape() == [channels], "the bias is {:?} for {channels} channels", bias.shape());
    Ok(y + bias.trailing(y.rank() - 2)?)
}
