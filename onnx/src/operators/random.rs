//! Random numbers. They depend on the node's seed, and on a counter that advances with every run.

use super::call::{self, Call};
use super::operator::{Operator, one};
use crate::element::ElementType;
use crate::error::{Result, invalid};
use crate::ir::{Reduction, Value};

pub(super) const OPERATORS: &[Operator] = &[
    one("Bernoulli", |c| typed(c, draw(c, false, &c.x()?.shape())?.less(c.x()?))).random(),
    one("Multinomial", multinomial).random(),
    one("RandomNormal", normal).random(),
    one("RandomNormalLike", normal).random().shape_of(0),
    one("RandomUniform", uniform).random(),
    one("RandomUniformLike", uniform).random().shape_of(0),
];

fn draw<'a>(call: &Call<'a>, is_normal: bool, shape: &[usize]) -> Result<Value<'a>> {
    let seed = call.floats("seed")?.and_then(<[f32]>::first).map_or(0, |seed| seed.to_bits());
    Value::concat(&[call.builder.indices(1, |_| seed as usize)?, call.input(1)?], 0)?
        .random(is_normal, shape)
}

fn shape(call: &Call<'_>) -> Result<Vec<usize>> {
    match call.optional(0) {
        Some(like) => Ok(like.shape()),
        None => {
            call::extents("shape", call.ints("shape")?.ok_or_else(|| invalid!("it has no shape"))?)
        }
    }
}

fn typed<'a>(call: &Call<'a>, y: Value<'a>) -> Result<Value<'a>> {
    let like = call.optional(0).map(Value::element);
    Ok(y.typed(call.element("dtype")?.or(like).unwrap_or(ElementType::F32)))
}

fn normal<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    typed(
        call,
        draw(call, true, &shape(call)?)? * call.float("scale", 1.0)? + call.float("mean", 0.0)?,
    )
}

fn uniform<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (low, high) = (call.float("low", 0.0)?, call.float("high", 1.0)?);
    typed(call, draw(call, false, &shape(call)?)? * (high - low) + low)
}

/// Each sample is the first class at which the running sum of the probabilities exceeds a uniform number.
fn multinomial<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (logits, samples) = (call.x()?, call.count("sample_size", 1)?);
    let [batch, classes @ (1..)] = logits.shape()[..] else {
        return Err(invalid!("its input is {:?}, but [batch, classes] is needed", logits.shape()));
    };
    let sums = logits.typed(ElementType::F64).softmax(1, false)?.cumsum(1)?.with_axis(1)?;
    let levels = sums.narrow(2, classes - 1, 1)?
        * draw(call, false, &[batch, samples, 1])?.typed(sums.element());
    let picked =
        sums.greater(levels).reduce(Reduction::ArgMax, &[2])?.reshape(&[batch, samples])?;
    Ok(picked.typed(call.element("dtype")?.unwrap_or(ElementType::I32)))
}
