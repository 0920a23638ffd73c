//! Operators and methods with which this crate writes its own expressions.
//!
//! They take references too, so that a formula can use a variable several times.

use std::ops;

use super::{Binary, Expr, Node, Unary};

impl<V: Clone> From<&Expr<V>> for Expr<V> {
    fn from(expression: &Self) -> Self {
        expression.clone()
    }
}

macro_rules! methods {
    ($($unary:ident => $one:ident),*; $($binary:ident => $two:ident),*) => {
        impl<V: Clone + PartialEq> Expr<V> {
            $(pub(crate) fn $unary(&self) -> Self {
                Self::apply(Node::Unary(Unary::$one, self.clone()))
            })*
            $(pub(crate) fn $binary(&self, other: impl Into<Self>) -> Self {
                Self::apply(Node::Binary(Binary::$two, self.clone(), other.into()))
            })*

            /// Returns an expression that is `yes` where this one is not zero, and `no` elsewhere.
            pub(crate) fn select(&self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
                Self::apply(Node::Select([self.clone(), yes.into(), no.into()]))
            }
        }
    };
}
methods!(
    negated => Negate, exp => Exp, exp_m1 => ExpMinusOne, ln => Log, sqrt => Sqrt, tanh => Tanh, cos => Cos;
    pow => Power, min => Min, max => Max, less => Less, equals => Equal
);

macro_rules! operators {
    ($($operator:ident $method:ident => $binary:ident),*) => {$(
        operators!($operator $method $binary for Expr<V>);
        operators!($operator $method $binary for &Expr<V>);
    )*};
    ($operator:ident $method:ident $binary:ident for $expression:ty) => {
        impl<V: Clone + PartialEq, T: Into<Expr<V>>> ops::$operator<T> for $expression {
            type Output = Expr<V>;

            fn $method(self, other: T) -> Expr<V> {
                Expr::apply(Node::Binary(Binary::$binary, self.into(), other.into()))
            }
        }

        impl<V: Clone + PartialEq> ops::$operator<$expression> for f64 {
            type Output = Expr<V>;

            fn $method(self, other: $expression) -> Expr<V> {
                Expr::apply(Node::Binary(Binary::$binary, self.into(), other.into()))
            }
        }
    };
}
operators!(Add add => Add, Sub sub => Subtract, Mul mul => Multiply, Div div => Divide);
