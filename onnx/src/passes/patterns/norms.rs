//! Recognises layer and RMS norms over any axes, which also covers instance and group norms.

use super::matching::{
    Factor, Statistic, attribute, call, either_way, factors, is_same, root, scalar,
};
use crate::ir::{Function, Id, Norm, Op, Program, Step};

/// The root of a variance or of a mean square, as `√(factor · (statistic + epsilon))`.
struct Deviation {
    /// The tensor whose deviation it is.
    x: Id,
    norm: Norm,
    factor: f64,
}

/// Adds the steps that compute `id`, if that is `(x - mean) / deviation` times any other factors.
pub(super) fn of_product(program: &mut Program, id: Id) -> Option<Id> {
    let mut factors = factors(program, id);
    let deviation = take_deviation(program, &mut factors)?;
    let is_numerator = |factor: &Factor| match deviation.norm.is_centred {
        _ if factor.divides => false,
        false => is_same(program, factor.id, deviation.x),
        true => centred(program, factor.id, &deviation.norm.axes)
            .is_some_and(|x| is_same(program, x, deviation.x)),
    };
    factors.remove(factors.iter().position(is_numerator)?);
    add_norm(program, id, deviation, &factors, None)
}

/// Adds the steps that compute `id`, if that is `x · f + (bias - mean · f)` and `f` divides by the
/// deviation. Keras writes a layer norm in this way.
pub(super) fn of_sum(program: &mut Program, id: Id) -> Option<Id> {
    let matches = |[scaled, shift]: [Id; 2]| {
        let [bias, scaled_mean] = call(program, shift, Function::Subtract)?;
        either_way(program, scaled, Function::Multiply).find_map(|[x, factor]| {
            let mut others = factors(program, factor);
            let deviation = take_deviation(program, &mut others)?;
            let is_mean = |[mean, same]: [Id; 2]| {
                is_same(program, same, factor) && is_mean(program, mean, x, &deviation.norm.axes)
            };
            let fits = deviation.norm.is_centred
                && is_same(program, x, deviation.x)
                && either_way(program, scaled_mean, Function::Multiply).any(is_mean);
            fits.then_some((deviation, others, bias))
        })
    };
    let (deviation, factors, bias) = either_way(program, id, Function::Add).find_map(matches)?;
    add_norm(program, id, deviation, &factors, Some(bias))
}

/// Removes a factor that divides by a deviation.
fn take_deviation(program: &Program, factors: &mut Vec<Factor>) -> Option<Deviation> {
    let radicand = |&Factor { id, divides }: &Factor| match call(program, id, Function::Power) {
        Some([base, exponent]) => {
            (scalar(program, exponent)? == if divides { 0.5 } else { -0.5 }).then_some(base)
        }
        None => call(program, id, Function::Sqrt).filter(|_| divides).map(|[it]| it),
    };
    let (index, deviation) = (factors.iter().enumerate())
        .find_map(|(index, factor)| Some((index, deviation(program, radicand(factor)?)?)))?;
    factors.remove(index);
    Some(deviation)
}

/// The deviation that is the root of `radicand`.
fn deviation(program: &Program, radicand: Id) -> Option<Deviation> {
    let (variance, epsilon) = either_way(program, radicand, Function::Add)
        .find_map(|[variance, epsilon]| Some((variance, scalar(program, epsilon)?)))
        .unwrap_or((radicand, 0.0));
    // Flax guards against a difference that rounds to below zero.
    let variance = either_way(program, variance, Function::Max)
        .find(|&[_, floor]| scalar(program, floor) == Some(0.0))
        .map_or(variance, |[variance, _]| variance);
    let (Statistic { of: x, axes, factor }, is_centred) =
        match call(program, variance, Function::Subtract) {
            Some([first, second]) => {
                let (squares, mean) = (mean_square(program, first)?, root(program, second)?);
                let is_variance =
                    squares.is_unscaled() && is_mean(program, mean, squares.of, &squares.axes);
                (is_variance.then_some(squares)?, true)
            }
            None => {
                let squares = mean_square(program, variance)?;
                let x = centred(program, squares.of, &squares.axes);
                (Statistic { of: x.unwrap_or(squares.of), ..squares }, x.is_some())
            }
        };
    let norm = Norm { axes, is_centred, epsilon: epsilon / factor };
    let is_valid =
        factor > 0.0 && factor.is_finite() && (0.0..f64::INFINITY).contains(&norm.epsilon);
    is_valid.then_some(Deviation { x, norm, factor })
}

/// `id` as a multiple of the mean square of a step.
fn mean_square(program: &Program, id: Id) -> Option<Statistic> {
    let mean = Statistic::mean(program, id)?;
    Some(Statistic { of: root(program, mean.of)?, ..mean })
}

fn is_mean(program: &Program, id: Id, x: Id, axes: &[usize]) -> bool {
    Statistic::mean(program, id).is_some_and(|mean| {
        mean.is_unscaled()
            && mean.axes == axes
            && program.steps[mean.of].shape == program.steps[x].shape
            && is_same(program, mean.of, x)
    })
}

/// The step from which `id` subtracts its mean over `axes`.
fn centred(program: &Program, id: Id, axes: &[usize]) -> Option<Id> {
    let [x, mean] = call(program, id, Function::Subtract)?;
    (is_mean(program, mean, x, axes) && program.steps[x].shape == program.steps[id].shape)
        .then_some(x)
}

/// Adds the norm with its other `factors` and its `bias`, to replace the step `id`.
fn add_norm(
    program: &mut Program,
    id: Id,
    Deviation { x, norm, factor }: Deviation,
    factors: &[Factor],
    bias: Option<Id>,
) -> Option<Id> {
    let Step { element, shape, .. } = program.steps[id].clone();
    if program.steps[x].shape != shape {
        return None;
    }
    let input = program.converted(x, element);
    let mut result = program.add(id, Op::Norm(norm), &[input], element, &shape);
    let others = factors.iter().map(|factor| factor.id).chain(bias).chain([x]);
    attribute(program, result, id, &Vec::from_iter(others));
    if (factor - 1.0).abs() > f32::EPSILON.into() {
        let root = program.number(id, factor.sqrt());
        result = program.applied(id, Function::Divide, &[result, root], element);
    }
    for &Factor { id: other, divides } in factors {
        let function = if divides { Function::Divide } else { Function::Multiply };
        result = program.applied(id, function, &[result, other], element);
    }
    Some(bias.map_or(result, |bias| program.applied(id, Function::Add, &[result, bias], element)))
}
