//! Computes expressions on the host, in `f64`, for many elements at a time.

use super::{Binary, Expr, Node, Tuple, Unary};

impl<V: PartialEq> Expr<V> {
    /// Returns the expression's value, unless it has a variable or is too large.
    pub fn to_number(&self) -> Option<f64> {
        let is_constant = !self.is_too_large() && self.variables().next().is_none();
        is_constant.then(|| evaluate(&self.nodes, 1, true, |_| Vec::new())[self.nodes.len() - 1][0])
    }
}

impl<V> Tuple<V> {
    /// Returns the `len` values of each expression. `load` returns the `len` values of a variable.
    ///
    /// Unless the computation `is_wide`, numbers are rounded to `f32` as they are on a GPU, so that a
    /// comparison with a number comes out the same on both devices.
    pub(crate) fn evaluate(
        &self,
        len: usize,
        is_wide: bool,
        load: impl FnMut(&V) -> Vec<f64>,
    ) -> Vec<Vec<f64>> {
        let mut values = evaluate(&self.nodes, len, is_wide, load);
        let result = |(index, node): (usize, &usize)| match self.results[index + 1..].contains(node)
        {
            true => values[*node].clone(),
            false => std::mem::take(&mut values[*node]),
        };
        self.results.iter().enumerate().map(result).collect()
    }
}

/// Rounds `number` to `f32`, unless the computation `is_wide`, which means that it is in `f64`.
pub(crate) fn rounded(number: f64, is_wide: bool) -> f64 {
    if is_wide { number } else { (number as f32).into() }
}

/// Returns the greater of two numbers, or NaN if either is NaN.
pub(crate) fn maximum(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

/// Returns the values of every node.
fn evaluate<V>(
    nodes: &[Node<V>],
    len: usize,
    is_wide: bool,
    mut load: impl FnMut(&V) -> Vec<f64>,
) -> Vec<Vec<f64>> {
    let mut values = Vec::<Vec<f64>>::with_capacity(nodes.len());
    for node in nodes {
        values.push(match *node {
            Node::Variable(ref variable) => load(variable),
            Node::Number(bits) => vec![rounded(f64::from_bits(bits), is_wide); len],
            Node::Unary(function, a) => values[a].iter().copied().map(unary(function)).collect(),
            Node::Binary(function, a, b) => binary(function, &values[a], &values[b]),
            Node::Select([test, yes, no]) => {
                (values[test].iter().zip(&values[yes]).zip(&values[no]))
                    .map(|((&test, &yes), &no)| if test != 0.0 { yes } else { no })
                    .collect()
            }
        });
    }
    values
}

fn unary(function: Unary) -> fn(f64) -> f64 {
    match function {
        Unary::Negate => |a| -a,
        Unary::Abs => f64::abs,
        Unary::Exp => f64::exp,
        Unary::ExpMinusOne => f64::exp_m1,
        Unary::Log => f64::ln,
        Unary::LogOnePlus => f64::ln_1p,
        Unary::Sqrt => f64::sqrt,
        Unary::Tanh => f64::tanh,
        Unary::Sin => f64::sin,
        Unary::Cos => f64::cos,
        Unary::Atan => f64::atan,
        Unary::Erf => libm::erf,
        Unary::Floor => f64::floor,
        Unary::RoundToEven => f64::round_ties_even,
    }
}

fn binary(function: Binary, a: &[f64], b: &[f64]) -> Vec<f64> {
    /// Each function gets a loop of its own, so that the simple ones are vectorised.
    fn each(a: &[f64], b: &[f64], function: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        a.iter().zip(b).map(|(&a, &b)| function(a, b)).collect()
    }
    match function {
        Binary::Add => each(a, b, |a, b| a + b),
        Binary::Subtract => each(a, b, |a, b| a - b),
        Binary::Multiply => each(a, b, |a, b| a * b),
        Binary::Divide => each(a, b, |a, b| a / b),
        Binary::Remainder => each(a, b, |a, b| a % b),
        Binary::Power => each(a, b, f64::powf),
        Binary::Min => each(a, b, |a, b| -maximum(-a, -b)),
        Binary::Max => each(a, b, maximum),
        Binary::Less => each(a, b, |a, b| (a < b).into()),
        Binary::Equal => each(a, b, |a, b| (a == b).into()),
    }
}
