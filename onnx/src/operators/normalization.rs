//! The normalisations. Their statistics are in `f32` at least, whatever the model runs in.

use gpulanes::ops::Lrn;

use super::call::{self, Call};
use super::operator::{Operator, many, one};
use super::reductions::sum_of_squares;
use crate::error::{Result, invalid, require};
use crate::ir::{Function, Reduction, Value};

pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", batch),
    one("GroupNormalization", group),
    one("InstanceNormalization", instance),
    one("LRN", local_response),
    many("LayerNormalization", layer),
    one("LpNormalization", lp),
    one("MeanVarianceNormalization", |c| {
        let (x, axes) = (c.x()?, c.ints("axes")?.unwrap_or(&[0, 2, 3]));
        let Moments { centred, variance, .. } = Moments::of(x, &call::axes(axes, x.rank())?)?;
        Ok((centred / (variance.map(Function::Sqrt) + 1e-9)).typed(x.element()))
    }),
    one("RMSNormalization", |c| {
        let (x, axes) = (c.x()?, Vec::from_iter(c.axis(-1)?..c.x()?.rank()));
        Ok((normalised(c, x, &axes, false)? * c.input(1)?).typed(x.element()))
    }),
];

struct Moments<'a> {
    mean: Value<'a>,
    centred: Value<'a>,
    variance: Value<'a>,
}

impl<'a> Moments<'a> {
    fn of(x: Value<'a>, axes: &[usize]) -> Result<Self> {
        let wide = x.widened();
        let mean = wide.reduce(Reduction::Mean, axes)?;
        // The difference is computed twice on purpose. Each copy is fused into its reader, so neither
        // is kept for the other.
        let deviation = wide - mean;
        let variance = (deviation * deviation).reduce(Reduction::Mean, axes)?;
        Ok(Self { mean, centred: wide - mean, variance })
    }

    fn inverse_deviation(&self, epsilon: f64) -> Value<'a> {
        1.0 / (self.variance + epsilon).map(Function::Sqrt)
    }

    fn normalised(&self, epsilon: f64) -> Value<'a> {
        self.centred * self.inverse_deviation(epsilon)
    }
}

fn epsilon(call: &Call<'_>) -> Result<f64> {
    call.float("epsilon", 1e-5)
}

/// The norm of `x` with the node's epsilon, before any scale and bias.
fn normalised<'a>(
    call: &Call<'a>,
    x: Value<'a>,
    axes: &[usize],
    is_centred: bool,
) -> Result<Value<'a>> {
    let epsilon = epsilon(call)?;
    if epsilon >= 0.0 {
        return x.norm(axes, is_centred, epsilon);
    }
    // The runtime's norms refuse a negative epsilon, which ONNX allows.
    let x = if is_centred { Moments::of(x, axes)?.centred } else { x.widened() };
    Ok(x / ((x * x).reduce(Reduction::Mean, axes)? + epsilon).map(Function::Sqrt))
}

/// An input that has the axes of `x` from its channels on, or only some of those.
fn per_channel<'a>(call: &Call<'a>, index: usize, x: Value<'a>) -> Result<Value<'a>> {
    let (weight, shape) = (call.input(index)?, x.shape());
    require!(
        weight.rank() > 0 && shape[1..].starts_with(&weight.shape()),
        "its input {index} is {:?}, which does not fit the channels of {shape:?}",
        weight.shape()
    );
    weight.widened().trailing(shape.len() - 1 - weight.rank())
}

/// Lowers `BatchNormalization`. For inference that is one multiplication and one addition, which can be
/// folded into a preceding convolution.
fn batch<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let shape = call.x()?.shape();
    let x = if shape.len() == 1 { call.x()?.trailing(1)? } else { call.image(0)? };
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|index| per_channel(call, index, x));
    let (scale, bias, mean, variance) = (scale?, bias?, mean?, variance?);
    // Before opset 14, only its outputs say that a node is training.
    let is_training =
        if call.opset < 14 { call.node.named_outputs > 1 } else { call.flag("training_mode")? };
    if !is_training {
        let factor = scale / (variance + epsilon(call)?).map(Function::Sqrt);
        return Ok(vec![(x * factor + (bias - mean * factor)).typed(x.element()).reshape(&shape)?]);
    }
    let moments = Moments::of(x, &Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)))?;
    let momentum = call.float("momentum", 0.9)?;
    let blend =
        |old: Value<'a>, new| (old * momentum + (1.0 - momentum) * new).reshape(&[old.len()]);
    let y = (moments.normalised(epsilon(call)?) * scale + bias).typed(x.element());
    let running = [blend(mean, moments.mean)?, blend(variance, moments.variance)?];
    Ok(vec![
        y.reshape(&shape)?,
        running[0],
        running[1],
        moments.mean.flattened()?,
        moments.variance.flattened()?,
    ])
}

/// PyTorch exports a group norm as this operator with a scale of ones and a bias of zeros, which a
/// kernel need not read.
fn instance<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = call.image(0)?;
    let (scale, bias) = (per_channel(call, 1, x)?, per_channel(call, 2, x)?);
    let is_all = |weight: Value<'a>, number: f64| {
        weight.known().is_some_and(|array| array.numbers().iter().all(|&it| it == number))
    };
    let y = normalised(call, x, &Vec::from_iter(2..x.rank()), true)?;
    Ok(if is_all(scale, 1.0) && is_all(bias, 0.0) { y } else { y * scale + bias }
        .typed(x.element()))
}

/// Before opset 21, the scale and the bias have a value for each group.
fn group<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, groups) = (call.image(0)?, call.count("num_groups", None)?);
    let shape = x.shape();
    require!(
        shape[1].is_multiple_of(groups),
        "{groups} groups do not divide the channels of {shape:?}"
    );
    let grouped = x.reshape(&[&[shape[0], groups, shape[1] / groups], &shape[2..]].concat())?;
    let normalised = normalised(call, grouped, &Vec::from_iter(2..grouped.rank()), true)?;
    let weight = |index| match call.opset < 21 {
        true => per_channel(call, index, grouped),
        false => per_channel(call, index, x)?
            .reshape(&[groups, shape[1] / groups])?
            .trailing(shape.len() - 2),
    };
    (normalised * weight(1)? + weight(2)?).typed(x.element()).reshape(&shape)
}

fn layer<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let (x, epsilon) = (call.x()?, epsilon(call)?);
    let axes = Vec::from_iter(call.axis(-1)?..x.rank());
    let (moments, scaled) =
        (Moments::of(x, &axes)?, normalised(call, x, &axes, true)? * call.input(1)?);
    let y = call.optional(2).map_or(scaled, |bias| scaled + bias).typed(x.element());
    Ok(vec![y, moments.mean, moments.inverse_deviation(epsilon)])
}

fn lp<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, axes) = (call.x()?, [call.axis(-1)?]);
    let norm = match call.count("p", 2)? {
        1 => x.widened().map(Function::Abs).reduce(Reduction::Sum, &axes)?,
        2 => sum_of_squares(x, &axes)?.map(Function::Sqrt),
        p => return Err(invalid!("its p is {p}, but must be 1 or 2")),
    };
    Ok(norm.equals(0.0).select(0.0, x.widened() / norm).typed(x.element()))
}

fn local_response<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, size) = (call.image(0)?, call.count("size", None)?);
    let settings = Lrn::new(size).alpha(call.float("alpha", 1e-4)?);
    let settings = settings.beta(call.float("beta", 0.75)?).k(call.float("bias", 1.0)?);
    // ONNX centres a window of even size towards later channels, and the runtime towards earlier ones.
    if size % 2 == 1 { x.lrn(settings) } else { x.reversed(1)?.lrn(settings)?.reversed(1) }
}
