//! Estimates the result of an element-wise function from the estimates of its arguments.

use std::cmp::Reverse;
use std::f64::consts::FRAC_PI_2;

use super::estimate::{ACTIVATION_SIZE, Estimate, Form, Role, Stage, UNBOUNDED};
use crate::ir::{Function, Id};

/// `id` is the step that applies the function.
pub(super) fn apply(function: Function, arguments: &[Estimate], id: Id) -> Estimate {
    let x @ Estimate { bounds: [low, high], size, degree, is_whole, .. } = arguments[0];
    let y = arguments[arguments.len() - 1];
    let saturating = |bounds, size| Estimate { role: Role::Elements, ..x.with(bounds, size, 0.0) };
    let result = match function {
        Function::Identity | Function::Convert => Estimate { form: Form::Other, ..x },
        Function::Negate => negated(x),
        Function::Abs => x.with([x.least, x.bound()], size, degree).whole(is_whole),
        Function::Exp => exponential(x, [low.exp(), high.exp()]),
        Function::ExpMinusOne => exponential(x, [low.exp_m1(), high.exp_m1()]),
        Function::Log => logarithm(x, [low.ln(), high.ln()], id),
        Function::LogOnePlus => logarithm(x, [low.ln_1p(), high.ln_1p()], id),
        Function::Sqrt => power(x, 0.5),
        Function::Tanh | Function::Erf => {
            saturating([if low < 0.0 { -1.0 } else { 0.0 }, 1.0], size)
        }
        Function::Atan => saturating([-FRAC_PI_2, FRAC_PI_2], size),
        Function::Sin => saturating([-1.0, 1.0], size),
        Function::Cos => saturating([-1.0, 1.0], 1.0),
        Function::Floor | Function::Round => {
            x.with([low.floor(), high.ceil()], size.ceil(), degree).whole(true)
        }
        Function::Relu => maximum(x, x.with([0.0; 2], 0.0, 0.0).whole(true)),
        Function::Add => sum(x, y),
        Function::Subtract => sum(x, negated(y)),
        Function::Multiply => product(x, y, id),
        Function::Divide => product(x, reciprocal(y), id),
        Function::Remainder => {
            let bounds = [if low < 0.0 { -y.bound() } else { 0.0 }, y.bound()];
            x.with(bounds, size.min(y.size), degree.min(y.degree)).whole(is_whole && y.is_whole)
        }
        Function::Power if y.bounds[0] == y.bounds[1] => power(x, y.bounds[0]),
        Function::Power if low > 0.0 => {
            let logarithm = x.with([low.ln(), high.ln()], f64::INFINITY, 0.0);
            exponential(y, product_bounds(logarithm.bounds, y.bounds).map(f64::exp))
        }
        Function::Power => x.unlimited(UNBOUNDED),
        Function::Min => negated(maximum(negated(x), negated(y))),
        Function::Max => maximum(x, y),
        Function::Less | Function::Equal => saturating([0.0, 1.0], 1.0).whole(true),
        Function::BitAnd
        | Function::BitOr
        | Function::BitXor
        | Function::ShiftLeft
        | Function::ShiftRight => x.unlimited(UNBOUNDED),
        Function::Select => either(arguments[1], y),
    };
    Estimate { stage: stage(function, arguments), ..result }
}

fn stage(function: Function, arguments: &[Estimate]) -> Stage {
    let is_linear = match function {
        Function::Identity | Function::Convert | Function::Negate => true,
        Function::Add | Function::Subtract => true,
        Function::Multiply => arguments.iter().any(Estimate::is_constant),
        Function::Divide => arguments[1].is_constant(),
        _ => false,
    };
    match arguments.iter().map(|it| it.stage).fold(Stage::Constant, Stage::max) {
        Stage::Linear if !is_linear => Stage::Deep,
        stage => stage,
    }
}

/// Puts first the operand whose source and role a result takes. That is the activation rather than its
/// weight, its gate or its mean.
fn by_weight(a: Estimate, b: Estimate) -> [Estimate; 2] {
    let rank = |it: &Estimate| {
        let is_scalar = it.bounds[0] == it.bounds[1];
        let is_elements = it.role == Role::Elements;
        (!it.is_constant(), !is_scalar, it.degree > 0.0, is_elements, Reverse(it.source))
    };
    if rank(&a) >= rank(&b) { [a, b] } else { [b, a] }
}

/// A value whose elements come from `a` or from `b`.
pub(super) fn either(a: Estimate, b: Estimate) -> Estimate {
    let [main, other] = by_weight(a, b);
    main.or(other)
}

fn negated(x: Estimate) -> Estimate {
    Estimate { bounds: [-x.bounds[1], -x.bounds[0]], form: Form::Other, ..x }
}

pub(super) fn sum(a: Estimate, b: Estimate) -> Estimate {
    let bounds = [a.bounds[0] + b.bounds[0], a.bounds[1] + b.bounds[1]];
    let sum = by_weight(a, b)[0].with(bounds, a.size + b.size, a.degree.max(b.degree));
    Estimate {
        has_infinity: a.has_infinity || b.has_infinity,
        hides_probabilities: keeps_probabilities(a, b),
        ..sum.whole(a.is_whole && b.is_whole)
    }
}

/// A probability stays one under a constant or a mask, but not once it gates an activation.
fn keeps_probabilities(a: Estimate, b: Estimate) -> bool {
    [(a, b), (b, a)].iter().any(|(x, other)| x.has_probabilities() && other.stage < Stage::Linear)
}

/// A bound such as the `-3e38` of a `Clip` is never the result, so each sign is estimated by itself.
fn maximum(a: Estimate, b: Estimate) -> Estimate {
    let above_zero = |it: Estimate| it.size.max(it.bounds[0]).min(it.bounds[1].max(0.0));
    // Where one operand really is minus infinity, the other is the result.
    let below_zero = |it: Estimate| match it.has_infinity && it.bounds[0].is_infinite() {
        true if a.has_infinity != b.has_infinity => f64::INFINITY,
        _ => above_zero(negated(it)),
    };
    let size = above_zero(a).max(above_zero(b)).max(below_zero(a).min(below_zero(b)));
    let bounds = [a.bounds[0].max(b.bounds[0]), a.bounds[1].max(b.bounds[1])];
    by_weight(a, b)[0].with(bounds, size, a.degree.max(b.degree)).whole(a.is_whole && b.is_whole)
}

fn exponential(x: Estimate, bounds: [f64; 2]) -> Estimate {
    Estimate { role: Role::Elements, ..x.unlimited(bounds) }
}

/// The logarithm of any `f32` is about as large as an activation, and goes on as one.
fn logarithm(x: Estimate, bounds: [f64; 2], id: Id) -> Estimate {
    let degree = if x.is_constant() { 0.0 } else { 1.0 };
    Estimate { source: id, hides_probabilities: false, ..x.with(bounds, ACTIVATION_SIZE, degree) }
}

/// Zero times an infinite bound is zero, because the elements themselves are finite.
pub(super) fn times(a: f64, b: f64) -> f64 {
    if a == 0.0 || b == 0.0 { 0.0 } else { a * b }
}

fn product_bounds(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
    let corners = [times(a[0], b[0]), times(a[0], b[1]), times(a[1], b[0]), times(a[1], b[1])];
    [f64::min, f64::max].map(|pick| corners.into_iter().fold(corners[0], pick))
}

pub(super) fn product(a: Estimate, b: Estimate, id: Id) -> Estimate {
    let bounds = product_bounds(a.bounds, b.bounds);
    if let Some(x) = normalised(a, b).or_else(|| normalised(b, a)) {
        let (size, degree) = if x.is_constant() { (1.0, 0.0) } else { (ACTIVATION_SIZE, 1.0) };
        return Estimate { source: id, form: Form::Normalisation, ..x.with(bounds, size, degree) };
    }
    let (mut size, mut degree) = (times(a.size, b.size), a.degree + b.degree);
    let both_grow = a.degree > 0.0 && b.degree > 0.0;
    let is_square = a.source == b.source && (both_grow || a.bounds == b.bounds) && !a.is_constant();
    // Two unrelated activations rarely peak together, so a gated unit is an activation like any other.
    if both_grow && !is_square && !a.is_superlinear() && !b.is_superlinear() {
        (size, degree) = (size / ACTIVATION_SIZE, a.degree.max(b.degree));
    }
    let product = by_weight(a, b)[0].with(bounds, size, degree).whole(a.is_whole && b.is_whole);
    Estimate {
        form: if is_square { Form::Square } else { Form::Other },
        has_infinity: a.has_infinity || b.has_infinity,
        hides_probabilities: keeps_probabilities(a, b),
        ..product
    }
}

/// Returns `x` if `factor` divides it by its own statistic, or if that makes a ratio of two sums.
fn normalised(x: Estimate, factor: Estimate) -> Option<Estimate> {
    let Role::InverseStatistic(degree) = factor.role else { return None };
    let is_related = x.source == factor.source || x.role == Role::Statistic;
    (is_related && (!x.is_superlinear() || x.degree <= degree)).then_some(x)
}

fn reciprocal(x: Estimate) -> Estimate {
    let [low, high] = x.bounds;
    let bounds = match (low >= 0.0, high < 0.0) {
        (true, _) => [1.0 / high.abs(), 1.0 / low.abs()],
        (_, true) => [1.0 / high, 1.0 / low],
        _ => [-1.0 / x.least, 1.0 / x.least],
    };
    let role = match x.role {
        Role::Elements => Role::Elements,
        Role::Statistic => Role::InverseStatistic(x.degree),
        Role::InverseStatistic(_) => Role::Statistic,
    };
    let degree = if x.least > 0.0 { 0.0 } else { f64::INFINITY };
    Estimate { role, ..x.with(bounds, f64::INFINITY, degree) }
}

fn power(x: Estimate, exponent: f64) -> Estimate {
    if exponent < 0.0 {
        return reciprocal(power(x, -exponent));
    }
    let [least, bound] = [x.least, x.bound()].map(|it| it.powf(exponent));
    let may_be_negative = !x.is_non_negative() && exponent % 2.0 == 1.0;
    let bounds = [if may_be_negative { -bound } else { least }, bound];
    let role = match x.role {
        Role::InverseStatistic(degree) => Role::InverseStatistic(times(degree, exponent)),
        role => role,
    };
    let power = x.with(bounds, x.size.powf(exponent), times(x.degree, exponent));
    let form = if exponent > 1.0 { Form::Square } else { Form::Other };
    Estimate { role, form, ..power.whole(x.is_whole && exponent.fract() == 0.0) }
}
