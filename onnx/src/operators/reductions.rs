//! Reductions over axes.

use super::call::{self, Call};
use super::operator::{Operator, one};
use crate::element::ElementType;
use crate::error::Result;
use crate::ir::Function::{Abs, BitXor, Exp, Log, Sqrt};
use crate::ir::Reduction::{ArgMax, Max, Mean, Product, Sum};
use crate::ir::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("ArgMax", |c| arg_max(c, c.x()?)),
    one("ArgMin", |c| arg_max(c, in_reverse_order(c.x()?))),
    one("CumProd", |c| cumulative(c, 1.0, running_products)).host(&[1]),
    one("CumSum", |c| cumulative(c, 0.0, Value::cumsum)).host(&[1]),
    one("ReduceL1", |c| reduce(c, |x, axes| x.map(Abs).reduce(Sum, axes))).host(&[1]),
    one("ReduceL2", |c| reduce(c, |x, axes| Ok(sum_of_squares(x, axes)?.map(Sqrt)))).host(&[1]),
    one("ReduceLogSum", |c| reduce(c, |x, axes| Ok(x.widened().reduce(Sum, axes)?.map(Log))))
        .host(&[1]),
    one("ReduceLogSumExp", |c| reduce(c, log_sum_exp)).host(&[1]),
    one("ReduceMax", |c| reduce(c, |x, axes| x.reduce(Max, axes))).host(&[1]),
    one("ReduceMean", |c| reduce(c, |x, axes| x.reduce(Mean, axes))).host(&[1]),
    one("ReduceMin", |c| reduce(c, minimum)).host(&[1]),
    one("ReduceProd", |c| reduce(c, |x, axes| x.reduce(Product, axes))).host(&[1]),
    one("ReduceSum", |c| reduce(c, |x, axes| x.reduce(Sum, axes))).host(&[1]),
    one("ReduceSumSquare", |c| match c.x()?.element().is_float() {
        true => reduce(c, sum_of_squares),
        false => reduce(c, |x, axes| (x * x).reduce(Sum, axes)),
    })
    .host(&[1]),
];

fn reduce<'a>(
    call: &Call<'a>,
    function: fn(Value<'a>, &[usize]) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    let (x, given) = (call.x()?, call.list("axes", 1)?.unwrap_or_default());
    let means_all = given.is_empty() && !call.flag("noop_with_empty_axes")?;
    let axes = call::axes_or_all((!means_all).then_some(&given), x.rank())?;
    without_axes(call, function(x, &axes)?.typed(x.element()), &axes)
}

/// Removes the reduced axes, unless `keepdims` keeps them.
fn without_axes<'a>(call: &Call<'a>, y: Value<'a>, axes: &[usize]) -> Result<Value<'a>> {
    let keeps = call.int("keepdims", 1)? != 0;
    let kept = y.shape().into_iter().enumerate().filter(|(axis, _)| keeps || !axes.contains(axis));
    y.reshape(&Vec::from_iter(kept.map(|(_, extent)| extent)))
}

pub(super) fn sum_of_squares<'a>(x: Value<'a>, axes: &[usize]) -> Result<Value<'a>> {
    (x.widened() * x.widened()).reduce(Sum, axes)
}

/// Maps the greatest values to the least, exactly. It is its own inverse.
fn in_reverse_order(x: Value<'_>) -> Value<'_> {
    match x.element() {
        ElementType::Bool => !x,
        element if element.is_float() => -x,
        _ => x.zip(BitXor, -1.0),
    }
}

pub(super) fn minimum<'a>(x: Value<'a>, axes: &[usize]) -> Result<Value<'a>> {
    in_reverse_order(x).reduce(Max, axes).map(in_reverse_order)
}

/// Lowers `CumSum` and `CumProd`. An exclusive result starts with `neutral`.
fn cumulative<'a>(
    call: &Call<'a>,
    neutral: f64,
    function: fn(Value<'a>, usize) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    let (axis, is_reversed) =
        (call::axis(call.scalar(1)? as i64, call.x()?.rank())?, call.flag("reverse")?);
    let turned = |x: Value<'a>| if is_reversed { x.reversed(axis) } else { Ok(x) };
    turned(function(
        delayed(turned(call.x()?)?, axis, call.flag("exclusive")?.into(), neutral)?,
        axis,
    )?)
}

/// Moves the elements along `axis` on by `gap`, and fills the start with `neutral`.
fn delayed(x: Value<'_>, axis: usize, gap: usize, neutral: f64) -> Result<Value<'_>> {
    let (extent, mut widths) = (x.shape()[axis], vec![[0; 2]; x.rank()]);
    widths[axis][0] = gap.min(extent);
    x.narrow(axis, 0, extent.saturating_sub(gap))?.pad(&widths, neutral)
}

/// Each round doubles the number of factors that every element has.
fn running_products(x: Value<'_>, axis: usize) -> Result<Value<'_>> {
    let mut gaps =
        (0..usize::BITS).map(|round| 1 << round).take_while(|&gap| gap < x.shape()[axis]);
    gaps.try_fold(x, |x, gap| Ok(x * delayed(x, axis, gap, 1.0)?))
}

fn log_sum_exp<'a>(x: Value<'a>, axes: &[usize]) -> Result<Value<'a>> {
    let max = x.reduce(Max, axes)?.widened();
    let shift = max.map(Abs).less(f64::INFINITY).select(max, 0.0);
    Ok((x.widened() - shift).map(Exp).reduce(Sum, axes)?.map(Log) + shift)
}

fn arg_max<'a>(call: &Call<'a>, x: Value<'a>) -> Result<Value<'a>> {
    let axis = call.axis(0)?;
    let index = match call.flag("select_last_index")? {
        false => x.reduce(ArgMax, &[axis])?,
        true => x.shape()[axis] as f64 - 1.0 - x.reversed(axis)?.reduce(ArgMax, &[axis])?,
    };
    without_axes(call, index, &[axis])
}
