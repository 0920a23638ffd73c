//! The losses of classifiers, which some models return as scores.

use super::call::Call;
use super::operator::{Operator, many, one};
use crate::error::{Result, require};
use crate::ir::{Reduction, Value};

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", |c| loss(c, c.image(0)?)),
    many("SoftmaxCrossEntropyLoss", |c| {
        let logarithms = c.image(0)?.softmax(1, true)?;
        Ok(vec![loss(c, logarithms)?, logarithms])
    }),
];

fn loss<'a>(call: &Call<'a>, logarithms: Value<'a>) -> Result<Value<'a>> {
    let labels = call.input(1)?.as_i64()?;
    require!(labels.rank() > 0, "its labels are a scalar, but need a batch axis");
    let is_ignored =
        labels.equals(call.optional_int("ignore_index")?.map_or(f64::NAN, |it| it as f64));
    let labels = is_ignored.select(0.0, labels);
    let weights = match call.optional(2) {
        Some(weights) => weights.flattened()?.gather(0, labels)?,
        None => call.builder.full(logarithms.element(), &[], 1.0)?,
    };
    let picked = logarithms.gather_elements(1, labels.with_axis(1)?)?.reshape(&labels.shape())?;
    let (losses, weights) =
        (is_ignored.select(0.0, -picked * weights), is_ignored.select(0.0, weights));
    let total = |x: Value<'a>| x.widened().flattened()?.reduce(Reduction::Sum, &[0])?.reshape(&[]);
    let result = match call
        .choice("reduction", &[("mean", Some(true)), ("sum", Some(false)), ("none", None)])?
    {
        Some(true) => total(losses)? / total(weights)?,
        Some(false) => total(losses)?,
        None => losses,
    };
    Ok(result.typed(logarithms.element()))
}
