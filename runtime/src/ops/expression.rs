//! Element-wise arithmetic that users write, for [`Scope::evaluate`](crate::Scope::evaluate) and for
//! epilogues.

use std::ops;

use gpulanes_device::expr::{self, Binary, MAX_NODES, Node, Unary};
use gpulanes_device::ops::map_reduce::Formula;

use crate::error::check_at_most;
use crate::{Error, Tensor, shape};

/// Arithmetic on the elements of tensors, which [`Scope::evaluate`](crate::Scope::evaluate) does in
/// one pass over memory. It also serves as the [epilogue](super::Conv::epilogue) of another op.
///
/// Make one from `&tensor` or a number, and combine them with `+ - * / %` and the methods. A
/// comparison gives one or zero. A part that is used twice is computed once. `& | ^ << >>` work on
/// integers of 64 bits, and a shift by 64 or more shifts every bit out.
#[derive(Clone, Debug)]
#[must_use]
pub struct Expr(expr::Expr<Variable>);

#[derive(Clone, Debug)]
enum Variable {
    Tensor(Tensor),
    /// The value that an epilogue is applied to.
    Result,
}

impl PartialEq for Variable {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) => a.is_same_view(b),
            _ => matches!((self, other), (Self::Result, Self::Result)),
        }
    }
}

impl Expr {
    /// The most distinct tensors in one expression.
    pub const MOST_TENSORS: usize = Formula::MAX_INPUTS;
    /// The most distinct tensors, numbers and operations in one expression.
    pub const MOST_PARTS: usize = MAX_NODES;

    /// `yes` where this is not zero, and elsewhere `no`.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::combine(Node::Select([self, yes.into(), no.into()]))
    }

    /// Its value, computed in `f64`, if it consists of numbers alone.
    pub fn to_number(&self) -> Option<f64> {
        self.0.to_number()
    }

    /// The value that an epilogue is applied to.
    pub(super) fn result() -> Self {
        Self(expr::Expr::variable(Variable::Result))
    }

    pub(super) fn reads_result(&self) -> bool {
        self.0.variables().any(|variable| *variable == Variable::Result)
    }

    /// The expression over indices, and its distinct tensors. Those are numbered from `first` on, and an
    /// epilogue's result is 0. It fails if there are too many parts, or more than `max_tensors`.
    pub(super) fn numbered(
        &self,
        op: &str,
        first: usize,
        max_tensors: usize,
    ) -> Result<(expr::Expr<usize>, Vec<Tensor>), Error> {
        if self.0.is_too_large() {
            let problem = format_args!("the expression has more than {MAX_NODES} parts");
            return Err(Error::setting(op, problem));
        }
        let mut tensors = Vec::new();
        let numbered = self.0.substitute(|variable| match variable {
            Variable::Result => expr::Expr::variable(0),
            // Each variable occurs once, because equal parts are shared.
            Variable::Tensor(tensor) => {
                tensors.push(tensor.clone());
                expr::Expr::variable(first + tensors.len() - 1)
            }
        });
        check_at_most(op, "the number of tensors", tensors.len() as u128, max_tensors)?;
        Ok((numbered, tensors))
    }

    fn combine(operation: Node<Variable, Self>) -> Self {
        Self(expr::Expr::apply(operation.map_arguments(|argument| argument.0)))
    }
}

/// Fails unless a tensor of an expression broadcasts to the `shape` of the output.
pub(super) fn check_broadcast(op: &str, tensor: &Tensor, shape: &[usize]) -> Result<(), Error> {
    let own = tensor.shape();
    match shape::broadcast(op, own, shape)?[..] == *shape {
        true => Ok(()),
        false => Err(Error::shape(op, format_args!("{own:?} does not broadcast to {shape:?}"))),
    }
}

impl From<&Tensor> for Expr {
    fn from(tensor: &Tensor) -> Self {
        Self(expr::Expr::variable(Variable::Tensor(tensor.clone())))
    }
}

impl From<f64> for Expr {
    fn from(number: f64) -> Self {
        Self(number.into())
    }
}

impl From<&Expr> for Expr {
    fn from(expression: &Expr) -> Self {
        expression.clone()
    }
}

macro_rules! methods {
    ($($unary:ident => $one:ident $about_one:literal),*;
     $($binary:ident => $two:ident $about_two:literal),*) => {
        impl Expr {
            $(#[doc = $about_one]
            pub fn $unary(self) -> Self {
                Self::combine(Node::Unary(Unary::$one, self))
            })*
            $(#[doc = $about_two]
            pub fn $binary(self, other: impl Into<Self>) -> Self {
                Self::combine(Node::Binary(Binary::$two, self, other.into()))
            })*
        }
    };
}

methods!(
    abs => Abs "The magnitude.",
    exp => Exp "`eˣ`.",
    exp_m1 => ExpMinusOne "`eˣ - 1`, accurate near zero.",
    ln => Log "The natural logarithm.",
    ln_1p => LogOnePlus "`ln(1 + x)`, accurate near zero.",
    sqrt => Sqrt "The square root.",
    tanh => Tanh "The hyperbolic tangent.",
    sin => Sin "The sine.",
    cos => Cos "The cosine.",
    atan => Atan "The arctangent.",
    erf => Erf "The error function.",
    floor => Floor "The greatest whole number that is not above it.",
    round_ties_even => RoundToEven "The nearest whole number, and of two the even one.";
    pow => Power "To the power of `other`.",
    min => Min "The lesser of the two, or NaN if either is.",
    max => Max "The greater of the two, or NaN if either is.",
    less => Less "Whether it is below `other`.",
    equals => Equal "Whether it equals `other`, which NaN never does."
);

macro_rules! operators {
    ($($operator:ident $method:ident => $binary:ident),*) => {$(
        impl<T: Into<Expr>> ops::$operator<T> for Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                Expr::combine(Node::Binary(Binary::$binary, self, other.into()))
            }
        }

        impl ops::$operator<Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Expr::combine(Node::Binary(Binary::$binary, self.into(), other))
            }
        }
    )*};
}

operators!(
    Add add => Add, Sub sub => Subtract, Mul mul => Multiply, Div div => Divide, Rem rem => Remainder,
    BitAnd bitand => BitAnd, BitOr bitor => BitOr, BitXor bitxor => BitXor, Shl shl => ShiftLeft, Shr shr => ShiftRight
);

impl ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        Self::combine(Node::Unary(Unary::Negate, self))
    }
}
