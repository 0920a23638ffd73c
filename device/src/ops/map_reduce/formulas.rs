//! The formulas of the built-in ops. The names in brackets are a formula's inputs, in order, and
//! those after a fold are its totals.
//!
//! `LoopNest::arithmetic` says which type they are computed in.

use std::array::from_fn;
use std::f64::consts::TAU;
use std::sync::LazyLock;

use crate::expr::Tuple;
use crate::ops::formula::{Fold, Formula, Parts, Variable};

type Expr = crate::expr::Expr<Variable>;

macro_rules! formulas {
    ($(
        $(#[$doc:meta])*
        $name:ident [$($input:pat),*] $($fold:ident [$($total:ident = $term:expr),*])? => $outputs:expr;
    )*) => {
        $(
            $(#[$doc])*
            #[doc = concat!("`", stringify!([$($input),*] $($fold [$($total = $term),*])? => $outputs), "`")]
            pub static $name: LazyLock<Formula> = LazyLock::new(|| {
                let inputs @ [$($input),*] = &from_fn(|index| Expr::variable(Variable::Input(index)));
                let fold = [$(Fold::$fold,)? Fold::Sum][0];
                let terms = vec![$($(Expr::from($term)),*)?];
                $(let [$($total),*] = &from_fn(|index| Expr::variable(Variable::Total(index)));)?
                formula(stringify!($name), inputs.len(), fold, terms, $outputs.map(Expr::from).into())
            });
        )*

        #[cfg(test)]
        pub(super) fn all() -> Vec<&'static Formula> {
            vec![$(&*$name),*]
        }
    };
}

fn formula(name: &str, inputs: usize, fold: Fold, terms: Vec<Expr>, outputs: Vec<Expr>) -> Formula {
    let (name, terms, outputs) = (name.to_lowercase(), Tuple::new(terms), Tuple::new(outputs));
    Formula::new(Parts {
        name,
        inputs,
        numbers: 0,
        fold,
        terms,
        outputs,
        reads_large_integers: false,
    })
}

fn uniform(which: u32) -> Expr {
    Expr::variable(Variable::Uniform(which))
}

fn median(a: &Expr, b: &Expr, c: &Expr) -> Expr {
    a.min(b).max(a.max(b).min(c))
}

formulas! {
    CONVERT [x] => [x];
    NEGATE [x] => [x.negated()];
    EXP [x] => [x.exp()];
    LOG [x] => [x.ln()];
    SQRT [x] => [x.sqrt()];
    CLIP [x, low, high] => [x.max(low).min(high)];
    WRAP_INDEX [index, extent] => [index.less(0.0).select(index + extent, index)];
    ADD [a, b] => [a + b];
    ADD_RELU [a, b] => [(a + b).max(0.0)];
    SUBTRACT [a, b] => [a - b];
    MULTIPLY [a, b] => [a * b];
    DIVIDE [a, b] => [a / b];
    POWER [a, b] => [a.pow(b)];
    LEAST [a, b] => [a.min(b)];
    GREATEST [a, b] => [a.max(b)];

    RELU [x] => [x.less(0.0).select(0.0, x)];
    RELU_BACKWARD [y, dy] => [y.max(0.0).equals(0.0).select(0.0, dy)];
    SIGMOID [x] => [1.0 / (1.0 + x.negated().exp())];
    SIGMOID_BACKWARD [y, dy] => [dy * y * (1.0 - y)];
    TANH [x] => [x.tanh()];
    TANH_BACKWARD [y, dy] => [dy * (1.0 - y * y)];

    SUM [x, divisor] Sum [sum = x] => [sum / divisor];
    PRODUCT [x] Product [product = x] => [product];
    MAX [x] Max [max = x] => [max];
    ARGMAX [x, position] ArgMax [_max = x, at = position] => [at];
    DOT [a, b] Sum [sum = a * b] => [sum];

    SUM_OF_EXP [x, max] Sum [sum = (x - max).exp()] => [sum];
    SOFTMAX [x, max, sum] => [(x - max).exp() / sum];
    LOG_SOFTMAX [x, max, sum] => [x - max - sum.ln()];
    SOFTMAX_BACKWARD [y, dy, dot] => [y * (dy - dot)];
    LOG_SOFTMAX_BACKWARD [y, dy, sum] => [dy - y.exp() * sum];
    /// A label that is out of range makes the loss and the sum NaN, unless it is ignored.
    CROSS_ENTROPY [x, max, class, label, classes, ignored]
        Sum [sum = (x - max).exp(), picked = class.equals(label).select(x - max, 0.0)]
        => [sum.ln() - picked, sum.clone()]
            .map(|value| label.less(0.0).select(0.0, label.less(classes)).select(value, f64::NAN))
            .map(|value| label.equals(ignored).select(0.0, value));
    CROSS_ENTROPY_BACKWARD [x, max, sum, class, label, gradient, rows, ignored]
        => [label.equals(ignored).select(0.0, ((x - max).exp() / sum - class.equals(label)) * gradient / rows)];
    COUNT_UNEQUAL [x, other] Sum [count = 1.0 - x.equals(other)] => [count];

    /// The sums are taken around the median of three of the values, so that a large mean does not
    /// cause cancellation, and neither does a single outlier.
    BATCH_STATISTICS [x, a, b, c, count, epsilon, momentum, running_mean, running_variance]
        Sum [sum = x - median(a, b, c), squares = (x - median(a, b, c)) * (x - median(a, b, c))]
        => {
            let mean = &(median(a, b, c) + sum / count);
            let spread = &(squares - sum * sum / count).max(0.0);
            let inverse_deviation = &(1.0 / (spread / count + epsilon).sqrt());
            let blend = |old: &Expr, new: &Expr| (1.0 - momentum) * old + momentum * new;
            let running = [blend(running_mean, mean), blend(running_variance, &(spread / (count - 1.0)))];
            [mean, inverse_deviation, mean, inverse_deviation, &running[0], &running[1]].map(Expr::clone)
        };
    NORMALIZE [x, mean, inverse_deviation, scale, bias, floor]
        => [((x - mean) * inverse_deviation * scale + bias).max(floor)];
    NORMALIZE_BY_VARIANCE [x, mean, variance, scale, bias, epsilon]
        => [(x - mean) * (scale / (variance + epsilon).sqrt()) + bias];
    NORMALIZE_SUMS [x, dy, mean, inverse_deviation]
        Sum [scale = dy * (x - mean) * inverse_deviation, bias = dy] => [scale, bias, scale, bias];
    NORMALIZE_BACKWARD [x, dy, mean, inverse_deviation, scale, of_scale, of_bias, count]
        => [(dy - (of_bias + (x - mean) * inverse_deviation * of_scale) / count) * inverse_deviation * scale];

    RESPONSE_BASE [squares, k, factor] Sum [sum = squares] => [k + factor * sum];
    RESPONSE [x, base, beta] => [x * base.pow(beta.negated())];
    RESPONSE_SHARE [x, dy, base, beta] => [dy * x * base.pow(beta.negated() - 1.0)];
    RESPONSE_BACKWARD [shares, x, dy, base, beta, factor]
        Sum [sum = shares] => [dy * base.pow(beta.negated()) - 2.0 * factor * beta * x * sum];

    NORMAL [_, _, _, mean, deviation]
        => [mean + deviation * (-2.0 * (1.0 - uniform(0)).ln()).sqrt() * (TAU * uniform(1)).cos()];
    UNIFORM [_, _, _, low, width] => [low + width * uniform(0)];
    BERNOULLI [_, _, _, probability] => [uniform(0).less(probability)];
    DROPOUT [_, _, _, x, probability, scale] => {
        let mask = 1.0 - uniform(0).less(probability);
        [x * &mask * scale, mask]
    };
    DROPOUT_BACKWARD [mask, dy, scale] => [dy * mask * scale];

    SGD [weight, gradient, rate, decay, velocity, momentum] => {
        let velocity = momentum * velocity + gradient + decay.select(decay * weight, 0.0);
        [weight - rate * &velocity, velocity]
    };
    CLIP_BY_NORM [gradient, squares, limit] => [gradient * (limit / (squares.sqrt() + 1e-6)).min(1.0)];
    /// The inputs include `1 - beta` and `ln(beta)` for each beta, since a beta in `f32` has too
    /// few digits.
    ADAM [weight, gradient, rate, decay, mean, square, step, rest_1, rest_2, log_1, log_2, epsilon, decoupled] => {
        let gradient = &(gradient + decay.select(decay * weight, 0.0));
        let (mean, square) = (mean + rest_1 * (gradient - mean), square + rest_2 * (gradient * gradient - square));
        let unbiased = |moment: &Expr, log: &Expr| moment / (step * log).exp_m1().negated();
        let weight = weight - decoupled.select(rate * decoupled * weight, 0.0);
        [weight - rate * unbiased(&mean, log_1) / (unbiased(&square, log_2).sqrt() + epsilon), mean, square]
    };
}
