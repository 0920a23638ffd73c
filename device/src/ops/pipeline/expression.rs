//! Arithmetic on one element of each input, as data that can be interpreted or compiled.

use std::hash::{Hash, Hasher};
use std::ops;

#[derive(Clone, Copy, Debug)]
pub(super) enum Unary {
    Negate,
    Exp,
    ExpMinusOne,
    Log,
    Sqrt,
    Tanh,
    Cos,
}

/// A comparison gives one or zero. The least and the greatest are NaN if either term is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    Least,
    Greatest,
    Less,
    Equal,
}

#[derive(Debug)]
pub(super) enum Node {
    Input(usize),
    /// What the term with this index was folded to.
    Total(usize),
    Constant(f64),
    /// One of two independent multiples of 2⁻²⁴ below one. Inputs 0 and 1 are a generator's
    /// seed and counter, and input 2 is each element's position.
    Uniform(u32),
    Unary(Unary, Expr),
    Binary(Binary, Expr, Expr),
    /// The second if the first is not zero, and otherwise the third.
    Select([Expr; 3]),
}

/// Formulas are made once and kept for good, so their nodes are leaked and can be copied freely.
#[derive(Clone, Copy, Debug)]
pub(super) struct Expr(pub(super) &'static Node);

impl From<Node> for Expr {
    fn from(node: Node) -> Self {
        Self(Box::leak(Box::new(node)))
    }
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Node::Constant(value).into()
    }
}

macro_rules! functions {
    ($($unary:ident => $one:ident),*; $($binary:ident => $two:ident),*) => {
        impl Expr {
            $(pub(super) fn $unary(self) -> Self {
                Node::Unary(Unary::$one, self).into()
            })*
            $(pub(super) fn $binary(self, other: impl Into<Self>) -> Self {
                Node::Binary(Binary::$two, self, other.into()).into()
            })*
        }
    };
}
functions!(
    negated => Negate, exp => Exp, exp_m1 => ExpMinusOne, ln => Log, sqrt => Sqrt, tanh => Tanh, cos => Cos;
    pow => Power, min => Least, max => Greatest, lt => Less, equals => Equal
);

macro_rules! operators {
    ($($operator:ident $method:ident => $binary:ident),*) => {$(
        impl<T: Into<Expr>> ops::$operator<T> for Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                Node::Binary(Binary::$binary, self, other.into()).into()
            }
        }

        impl ops::$operator<Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Node::Binary(Binary::$binary, self.into(), other).into()
            }
        }
    )*};
}
operators!(Add add => Add, Sub sub => Subtract, Mul mul => Multiply, Div div => Divide);

impl Expr {
    pub(super) fn then(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Node::Select([self, yes.into(), no.into()]).into()
    }

    /// Whether it loads the input with this index.
    pub(super) fn reads(self, input: usize) -> bool {
        self.has(&|node| matches!(node, Node::Input(index) if *index == input))
    }

    fn has(self, test: &dyn Fn(&Node) -> bool) -> bool {
        test(self.0)
            || match *self.0 {
                Node::Input(_) | Node::Total(_) | Node::Constant(_) | Node::Uniform(_) => false,
                Node::Unary(_, a) => a.has(test),
                Node::Binary(_, a, b) => a.has(test) || b.has(test),
                Node::Select(parts) => parts.iter().any(|part| part.has(test)),
            }
    }
}

/// How the terms of a reduction are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fold {
    Sum,
    Greatest,
    /// Of two terms, the pair whose first is greatest or NaN, and among those whose second is least.
    Best,
}

/// Outputs from inputs, perhaps by way of a reduction. [`formulas`](super::formulas) has them all.
#[derive(Debug)]
pub struct Formula {
    pub(super) name: &'static str,
    pub(super) inputs: usize,
    pub(super) fold: Fold,
    /// Empty if nothing is reduced.
    pub(super) terms: Vec<Expr>,
    pub(super) outputs: Vec<Expr>,
}

impl Formula {
    /// Whether it uses random numbers.
    pub(super) fn draws(&self) -> bool {
        self.outputs.iter().any(|output| output.has(&|node| matches!(node, Node::Uniform(_))))
    }
}

/// Each has a name of its own.
impl PartialEq for Formula {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Formula {}

impl Hash for Formula {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.name.hash(hasher);
    }
}
