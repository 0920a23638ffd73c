//! Convolution, plain and transposed.

use super::call::{self, Call};
use super::operator::{Operator, one};
use super::window::{Padding, per_axis};
use crate::error::{Result, invalid, require, unsupported};
use crate::ir::{Value, Window};

pub(super) const OPERATORS: &[Operator] = &[one("Conv", conv), one("ConvTranspose", transposed)];

pub(super) fn conv<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, w, groups) = shapes(call)?;
    require!(
        w[1].checked_mul(groups) == Some(x[1]),
        "the input {x:?} does not have the channels of the filter {w:?} in {groups} group(s)"
    );
    let (window, output_dims) = Window::sliding(call, &x[2..], &w[2..], false)?;
    let shape = [&[x[0], w[0]], &output_dims[..]].concat();
    with_bias(call, call.x()?.conv(call.input(1)?, (window, groups, None), &shape)?)
}

fn transposed<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, w, groups) = shapes(call)?;
    require!(w[0] == x[1], "the input {x:?} does not have the channels of the filter {w:?}");
    let (rank, padding) = (x.len() - 2, Padding::of(call)?);
    let (mut window, mut extra) =
        (Window::of(call, rank)?, per_axis(call, "output_padding", rank, 0)?);
    let requested =
        call.ints("output_shape")?.map(|it| call::extents("output_shape", it)).transpose()?;
    require!(requested.as_ref().is_none_or(|it| it.len() >= rank), "its output_shape is too short");
    let (mut shape, mut zeros) = (vec![x[0], w[1].saturating_mul(groups)], vec![[0; 2]; rank + 2]);
    for axis in 0..rank {
        let (extent, stride) = (x[axis + 2], window.stride[axis]);
        require!((1..1 << 31).contains(&extent), "the input {x:?} is empty or too long");
        let full_len = (extent - 1) * stride + window.span(axis, w[axis + 2])?;
        let wanted = match (&requested, padding) {
            (Some(requested), _) => Some(requested[requested.len() - rank + axis]),
            (None, Padding::Same { .. }) => Some(extent * stride),
            _ => None,
        };
        if let Some(wanted) = wanted {
            // The padding is negative if the output is longer than the taps reach.
            let before = padding.before((full_len + extra[axis]) as i128 - wanted as i128);
            (window.before[axis], zeros[axis + 2][0]) =
                (before.max(0) as usize, (-before).max(0) as usize);
        }
        let wanted = wanted.map(|wanted| wanted - zeros[axis + 2][0]);
        let before = window.before[axis];
        let length = wanted.or((full_len + extra[axis]).checked_sub(before + window.after[axis]));
        let length = length.ok_or_else(|| {
            invalid!("its pads remove more than the output's {full_len} elements")
        })?;
        // The runtime's output padding must be less than the stride. No tap reaches beyond that, so any
        // further elements are padded with zeros.
        let end = before.saturating_add(length);
        window.after[axis] = full_len.saturating_sub(end);
        extra[axis] = end.saturating_sub(full_len).min(stride - 1);
        zeros[axis + 2][1] = end.saturating_sub(full_len + extra[axis]).min(length);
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
        return Err(unsupported!("more than three spatial axes are not supported"));
    }
    Ok((x, w, call.count("group", 1)?))
}

/// Adds the node's bias, if it has one. The folding pass later moves the addition into the convolution.
fn with_bias<'a>(call: &Call<'a>, y: Value<'a>) -> Result<Value<'a>> {
    let Some(bias) = call.optional(2) else { return Ok(y) };
    let channels = y.shape()[1];
    require!(bias.shape() == [channels], "the bias is {:?} for {channels} channels", bias.shape());
    Ok(y + bias.trailing(y.rank() - 2)?)
}
