//! Recognises `exp(x) / sum(exp(x))`, with or without the maximum subtracted first.

use super::matching::{Statistic, attribute, call, factors, is_same};
use crate::ir::{Function, Id, Op, Program, Reduction, Step};

/// Adds the softmax that the step `id` is.
pub(super) fn of_quotient(program: &mut Program, id: Id) -> Option<Id> {
    let mut factors = factors(program, id);
    factors.sort_by_key(|factor| factor.divides);
    let [power, total] = factors[..].try_into().ok()?;
    let sum = Statistic::exactly(program, total.id, Reduction::Sum)?;
    let ([exponent], &[axis]) = (call(program, power.id, Function::Exp)?, &sum.axes[..]) else {
        return None;
    };
    let is_maximum = |&[x, shift]: &[Id; 2]| {
        let max = Statistic::exactly(program, shift, Reduction::Max);
        max.is_some_and(|max| max.axes == sum.axes && is_same(program, max.of, x))
    };
    let x =
        call(program, exponent, Function::Subtract).filter(is_maximum).map_or(exponent, |it| it[0]);
    let Step { element, shape, .. } = program.steps[id].clone();
    if power.divides
        || !total.divides
        || !is_same(program, sum.of, power.id)
        || [x, sum.of].iter().any(|&it| program.steps[it].shape != shape)
    {
        return None;
    }
    let input = program.converted(x, element);
    let softmax = program.add(id, Op::Softmax { axis, log: false }, &[input], element, &shape);
    attribute(program, softmax, id, &[x]);
    Some(softmax)
}
