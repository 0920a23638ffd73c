//! Element-wise functions, with operands that broadcast as in NumPy.

use gpulanes_device::ops::map_reduce::Formula;
use gpulanes_device::ops::map_reduce::formulas as f;

use super::assembly::{DTypeCheck, dims};
use super::{Compute, Term};
use crate::error::{check_float, check_number};
use crate::{DType, Layout, Scope, Tensor};

impl Scope {
    pub(in crate::ops) fn apply<const N: usize>(
        &self,
        op: &'static str,
        check: DTypeCheck,
        formula: &'static Formula,
        terms: [(&'static str, Term); N],
    ) -> Compute {
        Compute::new(self, op, move |task, target| {
            let (sources, y) = task.broadcast(check, &terms, target)?;
            task.passes.map(formula, dims(&y.place), &sources, &[Some(y)]);
            Ok(())
        })
    }

    /// Clamps each element between `low` and `high`. Where `low` exceeds `high`, the result is
    /// `high`.
    pub fn clip(&self, x: &Tensor, low: impl Into<Term>, high: impl Into<Term>) -> Compute {
        self.apply(
            "clip",
            check_number,
            &f::CLIP,
            [
                ("the input", x.into()),
                ("the lower bound", low.into()),
                ("the upper bound", high.into()),
            ],
        )
    }

    /// Converts to `dtype`. Conversion to a float rounds to the nearest value, perhaps by way of
    /// `f32`. A float becomes an integer by truncating towards zero and saturating, and NaN becomes zero. An
    /// integer that does not fit another integer type wraps. Whatever is not zero becomes true.
    pub fn cast(&self, x: &Tensor, dtype: DType) -> Compute {
        let x = x.clone();
        Compute::new(self, "cast", move |task, target| {
            let from = task.any_input("the input", &x);
            let to = task.output(target, dtype, x.shape(), Layout::following(x.geometry()))?;
            match x.dtype() == dtype {
                true => task.passes.copy(from, to),
                false => task.passes.map(&f::CONVERT, x.shape(), &[from.into()], &[Some(to)]),
            }
            Ok(())
        })
    }
}

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident => $formula:ident, $check:ident;)*) => {
        impl Scope {$(
            $(#[$doc])*
            pub fn $name(&self, x: &Tensor) -> Compute {
                self.apply(stringify!($name), $check, &f::$formula, [("the input", x.into())])
            }
        )*}
    };
}

unary! {
    /// `-x`.
    neg => NEGATE, check_number;
    /// `eˣ`.
    exp => EXP, check_float;
    /// The natural logarithm.
    log => LOG, check_float;
    /// The square root.
    sqrt => SQRT, check_float;
    /// Turns negative elements into zero. NaN stays.
    relu => RELU, check_number;
    /// `1 / (1 + e⁻ˣ)`.
    sigmoid => SIGMOID, check_float;
    /// The hyperbolic tangent.
    tanh => TANH, check_float;
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident => $formula:ident;)*) => {
        impl Scope {$(
            $(#[$doc])*
            pub fn $name(&self, a: impl Into<Term>, b: impl Into<Term>) -> Compute {
                let terms = [("the first operand", a.into()), ("the second operand", b.into())];
                self.apply(stringify!($name), check_number, &f::$formula, terms)
            }
        )*}
    };
}

binary! {
    /// `a - b`.
    sub => SUBTRACT;
    /// `a · b`, element by element.
    mul => MULTIPLY;
    /// `a / b`. A quotient of integers is truncated towards zero.
    div => DIVIDE;
    /// `a` to the power of `b`.
    pow => POWER;
    /// The lesser of the two, or NaN if either is.
    minimum => LEAST;
    /// The greater of the two, or NaN if either is.
    maximum => GREATEST;
}
