//! Runs of element-wise arithmetic, as one task and one kernel.

use std::ops;

use gpulanes_device::ops::map_reduce::{Binary, Formula, Node, Source, Unary};

use super::Compute;
use crate::error::check_at_most;
use crate::shape::{self, Unchecked};
use crate::{DType, Error, Layout, Scope, Tensor};

/// Arithmetic on the elements of tensors, which [`Scope::evaluate`] does in one pass over memory.
///
/// Make one from `&tensor` or a number, and combine them with `+ - * / %` and the methods. A
/// comparison gives one or zero. A part that is used twice is computed once.
#[derive(Clone, Debug)]
#[must_use]
pub struct Expr {
    /// The last is the result. Once there are too many, no more are added.
    nodes: Vec<Node>,
    tensors: Vec<Tensor>,
}

impl Expr {
    /// The most distinct tensors in one expression.
    pub const MOST_TENSORS: usize = Formula::MAX_INPUTS;
    /// The most distinct tensors, numbers and operations in one expression.
    pub const MOST_PARTS: usize = 256;

    /// `yes` where this is not zero, and elsewhere `no`.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::combine(Node::Select([self, yes.into(), no.into()]))
    }

    fn combine(operation: Node<Self>) -> Self {
        let mut whole = Self { nodes: Vec::new(), tensors: Vec::new() };
        let last = operation.map(|argument| whole.absorb(argument));
        if whole.nodes.len() <= Self::MOST_PARTS {
            whole.nodes.push(last);
        }
        whole
    }

    /// Returns the index that `other`'s result has here.
    fn absorb(&mut self, other: Self) -> usize {
        if self.nodes.is_empty() || other.nodes.len() > Self::MOST_PARTS {
            *self = other;
            return self.nodes.len() - 1;
        }
        let mut indices = Vec::new();
        for node in other.nodes {
            if self.nodes.len() > Self::MOST_PARTS {
                return 0;
            }
            let node = match node {
                Node::Input(index) => Node::Input(self.index_of(&other.tensors[index])),
                _ => node.map(|argument| indices[argument]),
            };
            indices.push(node.join(&mut self.nodes));
        }
        indices[indices.len() - 1]
    }

    fn index_of(&mut self, tensor: &Tensor) -> usize {
        let is_it = |known: &Tensor| known.shape() == tensor.shape() && known.is_same_view(tensor);
        self.tensors.iter().position(is_it).unwrap_or_else(|| {
            self.tensors.push(tensor.clone());
            self.tensors.len() - 1
        })
    }

    fn formula(&self, op: &str) -> Result<Formula, Error> {
        let (parts, tensors) = (self.nodes.len(), self.tensors.len());
        if parts > Self::MOST_PARTS {
            let problem = format_args!("the expression has more than {} parts", Self::MOST_PARTS);
            return Err(Error::setting(op, problem));
        }
        check_at_most(op, "the number of tensors", tensors as u128, Self::MOST_TENSORS)?;
        Ok(Formula::of_elements(tensors, self.nodes.clone(), parts - 1))
    }
}

impl From<&Tensor> for Expr {
    fn from(tensor: &Tensor) -> Self {
        Self { nodes: vec![Node::Input(0)], tensors: vec![tensor.clone()] }
    }
}

impl From<f64> for Expr {
    fn from(number: f64) -> Self {
        Self { nodes: vec![Node::Constant(number.to_bits())], tensors: Vec::new() }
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
    min => Least "The lesser of the two, or NaN if either is.",
    max => Greatest "The greater of the two, or NaN if either is.",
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
    Add add => Add, Sub sub => Subtract, Mul mul => Multiply, Div div => Divide, Rem rem => Remainder
);

impl ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        Self::combine(Node::Unary(Unary::Negate, self))
    }
}

impl Scope {
    /// Computes `expression` for each element of an output of this `dtype` and `shape`, to which its
    /// tensors broadcast.
    ///
    /// ```
    /// use gpulanes::{DType, Runtime, ops::Expr};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let x = Expr::from(&rt.upload([-4f32, 0.0, 1.5, 4.0], [4])?);
    /// let hard_swish = (x.clone() + 3.0).max(0.0).min(6.0) * x / 6.0;
    /// let y = rt.evaluate(hard_swish, DType::F32, [4]).submit()?;
    /// assert_eq!(y.read::<f32>().wait()?, [0.0, 0.0, 1.125, 4.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// The tensors may differ in dtype. If one of them or the output is `f64` or `i64`, it computes in
    /// `f64`, and otherwise in `f32` at least. The result is converted as by [`cast`](Self::cast).
    ///
    /// A GPU compiles a kernel for each new expression, numbers included. Put what changes from call
    /// to call into a tensor.
    pub fn evaluate(
        &self,
        expression: impl Into<Expr>,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Compute {
        const OP: &str = "evaluate";
        let (expression, shape) = (expression.into(), Unchecked::from(shape.as_ref()));
        let (formula, tensors) = (expression.formula(OP), expression.tensors);
        Compute::new(self, OP, move |task, target| {
            let formula = formula.as_ref().map_err(Error::clone)?;
            shape::check(OP, &shape)?;
            let mut sources = Vec::<Source>::new();
            for tensor in &tensors {
                let own = tensor.shape();
                if shape::broadcast(OP, own, &shape)?[..] != shape[..] {
                    let problem = format_args!("{own:?} does not broadcast to {shape:?}");
                    return Err(Error::shape(OP, problem));
                }
                sources.push(task.any_input("a tensor of the expression", tensor).into());
            }
            let model = tensors.iter().find(|tensor| tensor.shape() == &shape[..]);
            let layout = model.map_or(Layout::RowMajor, |it| Layout::following(it.geometry()));
            let output = task.output(target, dtype, &shape, layout)?;
            task.passes.map(formula, &shape, &sources, &[Some(output)]);
            Ok(())
        })
    }
}
