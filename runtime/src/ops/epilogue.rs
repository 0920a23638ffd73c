//! What a convolution or a matrix product does to each result before it writes it. A prologue,
//! which is applied to an input, has the same type.

use std::sync::Arc;

use gpulanes_device::ops as device;

use super::expression::{Expr, check_broadcast};
use crate::error::check_at_most;
use crate::submit::TaskSpec;
use crate::{Error, Tensor};

/// A builder's epilogue. The commonest have variants of their own, which allocate nothing.
#[derive(Clone, Debug, Default)]
pub(super) enum Epilogue {
    #[default]
    Identity,
    Relu,
    Custom(Arc<Expr>),
}

/// An epilogue that has been checked against an output.
pub(super) struct Checked {
    pub(super) for_device: device::Epilogue,
    pub(super) tensors: Vec<Tensor>,
}

impl Epilogue {
    /// This one followed by `function`.
    pub(super) fn then(&self, function: impl FnOnce(Expr) -> Expr) -> Self {
        Self::Custom(Arc::new(function(self.expression())))
    }

    /// This one followed by a ReLU.
    pub(super) fn then_relu(&self) -> Self {
        match self {
            Self::Identity | Self::Relu => Self::Relu,
            Self::Custom(_) => self.then(|result| result.max(0.0)),
        }
    }

    pub(super) fn is_identity(&self) -> bool {
        matches!(self, Self::Identity)
    }

    /// Checks it against an output of this `shape`.
    #[inline]
    pub(super) fn check(&self, op: &str, shape: &[usize]) -> Result<Checked, Error> {
        let for_device = match self {
            Self::Identity => device::Epilogue::identity(),
            Self::Relu => device::Epilogue::relu(),
            Self::Custom(expression) => return check(op, expression, shape, 0),
        };
        Ok(Checked { for_device, tensors: Vec::new() })
    }

    /// Checks it against `output`, and makes it add `beta` times what that holds.
    pub(super) fn check_accumulating(
        &self,
        op: &str,
        output: &Tensor,
        beta: f64,
    ) -> Result<Checked, Error> {
        self.check(op, output.shape())?;
        check(op, &(self.expression() + beta * Expr::from(output)), output.shape(), 1)
    }

    fn expression(&self) -> Expr {
        match self {
            Self::Identity => Expr::result(),
            Self::Relu => Expr::result().max(0.0),
            Self::Custom(expression) => Expr::clone(expression),
        }
    }
}

/// The limit on the number of tensors does not count `own_tensors` of them, which the op has added.
fn check(
    op: &str,
    expression: &Expr,
    shape: &[usize],
    own_tensors: usize,
) -> Result<Checked, Error> {
    let (numbered, tensors) = expression.numbered(op, 1, usize::MAX)?;
    let count = tensors.len().saturating_sub(own_tensors) as u128;
    check_at_most(
        op,
        "the number of the epilogue's tensors",
        count,
        device::Epilogue::MAX_TENSORS,
    )?;
    tensors.iter().try_for_each(|tensor| check_broadcast(op, tensor, shape))?;
    let layouts = tensors.iter().map(|tensor| (tensor.dtype(), tensor.0.view.desc())).collect();
    Ok(Checked { for_device: device::Epilogue::new(numbered, layouts), tensors })
}

impl Checked {
    /// Declares its tensors, which come just before the output.
    pub(super) fn declare<'a>(&'a self, spec: &mut TaskSpec<'a>) {
        self.tensors.iter().for_each(|it| spec.reads_in_place("a tensor of the epilogue", it));
    }

    /// Declares the tensors of a prologue, which come before those of the epilogue.
    pub(super) fn declare_prologue<'a>(&'a self, spec: &mut TaskSpec<'a>) {
        self.tensors.iter().for_each(|tensor| spec.reads("a tensor of the prologue", tensor));
    }

    /// Whether one of its tensors is the given `output`.
    pub(super) fn reads(&self, output: Option<&Tensor>) -> bool {
        output.is_some_and(|output| self.tensors.iter().any(|tensor| tensor.is_same_view(output)))
    }
}
