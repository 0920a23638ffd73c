//! The notation in which the built-in formulas are written.

use std::ops;

use super::formula::{Binary, Node, Unary};

/// Those formulas are made once and kept for good, so their nodes are leaked and can be copied freely.
#[derive(Clone, Copy, Debug)]
pub(super) struct Expr(&'static Node<Expr>);

impl From<Node<Expr>> for Expr {
    fn from(node: Node<Self>) -> Self {
        Self(Box::leak(Box::new(node)))
    }
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Node::Constant(value.to_bits()).into()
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

    /// Adds its nodes to a formula's, and returns the index of its own.
    pub(super) fn join(self, nodes: &mut Vec<Node>) -> usize {
        self.0.map(|argument| argument.join(nodes)).join(nodes)
    }
}
