//! Computes expressions on the host, for many elements at a time.

use super::node::feeds_a_step;
use super::{Binary, Expr, Node, Tuple, Unary};

/// A type that expressions are computed in.
pub(crate) trait Number: Copy + PartialOrd + Default {
    /// No value is below the first, or above the second.
    const RANGE: [Self; 2];

    fn of(number: f64) -> Self;

    /// Rounds a float to `f32`.
    fn narrowed(self) -> Self {
        self
    }

    fn unary(function: Unary) -> fn(Self) -> Self;

    fn binary(function: Binary, a: Self, b: Self) -> Self;

    fn binary_each(function: Binary, a: &[Self], b: &[Self]) -> Vec<Self> {
        a.iter().zip(b).map(|(&a, &b)| Self::binary(function, a, b)).collect()
    }
}

impl<V: PartialEq> Expr<V> {
    /// Returns the expression's value, unless it has a variable or is too large.
    pub fn to_number(&self) -> Option<f64> {
        let is_constant = !self.is_too_large() && self.variables().next().is_none();
        is_constant.then(|| {
            evaluate::<_, f64>(&self.nodes, 1, true, |_| Vec::new())[self.nodes.len() - 1][0]
        })
    }
}

impl<V> Tuple<V> {
    /// Returns the `len` values of each expression. `load` returns the `len` values of a variable.
    ///
    /// Unless the computation `is_wide`, numbers are rounded to `f32` as they are on a GPU, and so is whatever a
    /// comparison or a floor depends on. Those then come out the same on both devices.
    pub(crate) fn evaluate<N: Number>(
        &self,
        len: usize,
        is_wide: bool,
        load: impl FnMut(&V) -> Vec<N>,
    ) -> Vec<Vec<N>> {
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
fn evaluate<V, N: Number>(
    nodes: &[Node<V>],
    len: usize,
    is_wide: bool,
    mut load: impl FnMut(&V) -> Vec<N>,
) -> Vec<Vec<N>> {
    let mut values = Vec::<Vec<N>>::with_capacity(nodes.len());
    for (node, is_decisive) in nodes.iter().zip(feeds_a_step(nodes)) {
        values.push(match *node {
            Node::Variable(ref variable) => load(variable),
            Node::Number(bits) => vec![N::of(rounded(f64::from_bits(bits), is_wide)); len],
            Node::Unary(function, a) => values[a].iter().copied().map(N::unary(function)).collect(),
            Node::Binary(function, a, b) => N::binary_each(function, &values[a], &values[b]),
            Node::Select([test, yes, no]) => {
                (values[test].iter().zip(&values[yes]).zip(&values[no]))
                    .map(|((&test, &yes), &no)| if test != N::default() { yes } else { no })
                    .collect()
            }
        });
        if is_decisive && !is_wide {
            values.last_mut().into_iter().flatten().for_each(|value| *value = value.narrowed());
        }
    }
    values
}

impl Number for f64 {
    const RANGE: [Self; 2] = [f64::NEG_INFINITY, f64::INFINITY];

    fn of(number: f64) -> Self {
        number
    }

    fn narrowed(self) -> Self {
        rounded(self, false)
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

    #[inline(always)]
    fn binary(function: Binary, a: f64, b: f64) -> f64 {
        match function {
            Binary::Add => a + b,
            Binary::Subtract => a - b,
            Binary::Multiply => a * b,
            Binary::Divide => a / b,
            Binary::Remainder => a % b,
            Binary::Power => a.powf(b),
            Binary::Min => -maximum(-a, -b),
            Binary::Max => maximum(a, b),
            Binary::Less => (a < b).into(),
            Binary::Equal => (a == b).into(),
            Binary::BitAnd
            | Binary::BitOr
            | Binary::BitXor
            | Binary::ShiftLeft
            | Binary::ShiftRight => i64::binary(function, a as i64, b as i64) as f64,
        }
    }

    /// Each simple function gets a loop of its own, so that it is vectorised.
    fn binary_each(function: Binary, a: &[f64], b: &[f64]) -> Vec<f64> {
        let pairs = a.iter().zip(b);
        macro_rules! loops {
            ($($name:ident)*) => {
                match function {
                    $(Binary::$name => pairs.map(|(&a, &b)| Self::binary(Binary::$name, a, b)).collect(),)*
                    _ => pairs.map(|(&a, &b)| Self::binary(function, a, b)).collect(),
                }
            };
        }
        loops!(Add Subtract Multiply Divide Min Max Less Equal)
    }
}
