//! Activation functions, which the recurrent operators share.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::call::Call;
use super::operator::{Operator, many, one};
use crate::element::ElementType;
use crate::error::{Result, unsupported};
use crate::ir::{Function, Reduction, Value};

pub(super) const OPERATORS: &[Operator] = &[
    one("Celu", |c| {
        let (x, alpha) = (c.x()?, c.float("alpha", 1.0)?);
        Ok(x.max(0.0) + (alpha * (x / alpha).map(Function::ExpMinusOne)).min(0.0))
    }),
    one("Clip", clip),
    many("Dropout", dropout).host(&[1, 2]),
    one("Elu", |c| Ok(elu(c.x()?, c.float("alpha", 1.0)?))),
    one("Gelu", gelu),
    one("HardSigmoid", |c| Ok(hard_sigmoid(c.x()?, c.float("alpha", 0.2)?, c.float("beta", 0.5)?))),
    one("HardSwish", |c| Ok(c.x()? * hard_sigmoid(c.x()?, 1.0 / 6.0, 0.5))),
    one("Hardmax", |c| along_axis(c, hardmax)),
    one("LeakyRelu", |c| Ok(leaky_relu(c.x()?, c.float("alpha", 0.01)?))),
    one("LogSoftmax", |c| along_axis(c, |x, axis| x.softmax(axis, true))),
    one("Mish", |c| Ok(c.x()? * softplus(c.x()?).map(Function::Tanh))),
    one("PRelu", prelu),
    one("Relu", |c| Ok(c.x()?.map(Function::Relu))),
    one("Selu", |c| Ok(c.float("gamma", 1.050_701)? * elu(c.x()?, c.float("alpha", 1.673_263_2)?))),
    one("Shrink", |c| {
        let (x, bias, bound) = (c.x()?, c.float("bias", 0.0)?, c.float("lambd", 0.5)?);
        Ok(x.less(-bound).select(x + bias, x.greater(bound).select(x - bias, 0.0)))
    }),
    one("Sigmoid", |c| Ok(sigmoid(c.x()?))),
    one("Softmax", |c| along_axis(c, |x, axis| x.softmax(axis, false))),
    one("Softplus", |c| Ok(softplus(c.x()?))),
    one("Softsign", |c| Ok(softsign(c.x()?))),
    one("Swish", |c| Ok(c.x()? * sigmoid(c.x()? * c.float("alpha", 1.0)?))),
    one("Tanh", |c| Ok(c.x()?.map(Function::Tanh))),
    one("ThresholdedRelu", |c| Ok(thresholded_relu(c.x()?, c.float("alpha", 1.0)?))),
];

pub(super) fn sigmoid(x: Value<'_>) -> Value<'_> {
    1.0 / (1.0 + (-x).map(Function::Exp))
}

pub(super) fn hard_sigmoid(x: Value<'_>, alpha: f64, beta: f64) -> Value<'_> {
    (x * alpha + beta).max(0.0).min(1.0)
}

pub(super) fn elu(x: Value<'_>, alpha: f64) -> Value<'_> {
    x.less(0.0).select(alpha * x.map(Function::ExpMinusOne), x)
}

pub(super) fn leaky_relu(x: Value<'_>, alpha: f64) -> Value<'_> {
    x.less(0.0).select(x * alpha, x)
}

pub(super) fn thresholded_relu(x: Value<'_>, alpha: f64) -> Value<'_> {
    x.greater(alpha).select(x, 0.0)
}

/// This form of `ln(1 + eˣ)` cannot overflow.
pub(super) fn softplus(x: Value<'_>) -> Value<'_> {
    x.max(0.0) + (-x.map(Function::Abs)).map(Function::Exp).map(Function::LogOnePlus)
}

pub(super) fn softsign(x: Value<'_>) -> Value<'_> {
    x / (1.0 + x.map(Function::Abs))
}

fn gelu<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = call.x()?;
    let gate = match call.choice("approximate", &[("none", false), ("tanh", true)])? {
        false => (x * FRAC_1_SQRT_2).map(Function::Erf),
        true => (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).map(Function::Tanh),
    };
    Ok(0.5 * x * (1.0 + gate))
}

fn clip<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = call.x()?;
    if call.opset < 11 {
        return Ok(x.max(call.float("min", f32::MIN)?).min(call.float("max", f32::MAX)?));
    }
    let raised = call.optional(1).map_or(x, |low| x.max(low));
    Ok(call.optional(2).map_or(raised, |high| raised.min(high)))
}

fn prelu<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, mut slope) = (call.x()?, call.input(1)?);
    if call.opset < 7 && slope.rank() == 1 {
        slope = slope.trailing(x.rank().saturating_sub(2))?;
    }
    Ok(x.less(0.0).select(x * slope, x))
}

fn dropout<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let is_training = call.optional(2).is_some() && call.scalar(2)? != 0.0;
    if is_training && (call.optional(1).is_none() || call.scalar(1)? != 0.0) {
        return Err(unsupported!("training mode is not supported"));
    }
    let x = call.x()?;
    Ok(vec![x, call.builder.full(ElementType::Bool, &x.shape(), 1.0)?])
}

/// Applies an operator such as `Softmax` along its axis. Before opset 13, all axes from `axis` on count
/// as one.
pub(super) fn along_axis<'a>(
    call: &Call<'a>,
    function: fn(Value<'a>, usize) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    let (x, shape) = (call.x()?, call.x()?.shape());
    if call.opset >= 13 {
        return function(x, call.axis(-1)?);
    }
    let (outer, inner) = shape.split_at(call.axis(1)?);
    function(x.reshape(&[outer, &[inner.iter().product()]].concat())?, outer.len())?.reshape(&shape)
}

fn hardmax(x: Value<'_>, axis: usize) -> Result<Value<'_>> {
    if x.len() == 0 {
        return Ok(x);
    }
    Ok(x.reduce(Reduction::ArgMax, &[axis])?.equals(x.positions(axis)?).typed(x.element()))
}
