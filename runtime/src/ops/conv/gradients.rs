//! The gradients of a convolution's input and filter.

use gpulanes_device::ops::conv::{Pass, Window};
use gpulanes_device::plan::PlanSlot;

use super::settings::{Settings, settings_methods};
use super::task::{Extras, Task};
use crate::ops::target::{Target, target_methods};
use crate::shape::{self, Unchecked};
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{Error, Scope, Tensor};

/// The gradient of a convolution's input. See [`Scope::conv_backward_data`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct ConvBackwardData {
    scope: Scope,
    factors: [Tensor; 2],
    shape: Unchecked,
    settings: Settings,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Computes the gradient of the input of [`conv`](Self::conv), from the gradient of its output
    /// before any ReLU. Give it the same settings as that convolution.
    ///
    /// `input_shape` is needed because, with a stride, several input shapes give the same output
    /// shape. A new tensor has the layout of `output_gradient`.
    pub fn conv_backward_data(
        &self,
        output_gradient: &Tensor,
        filter: &Tensor,
        input_shape: impl AsRef<[usize]>,
    ) -> ConvBackwardData {
        ConvBackwardData {
            scope: self.clone(),
            factors: [output_gradient.clone(), filter.clone()],
            shape: input_shape.as_ref().into(),
            settings: Settings::default(),
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl ConvBackwardData {
    settings_methods!();
    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for ConvBackwardData {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let pass = Pass::BackwardData;
        let [dy, filter] = &self.factors;
        shape::check(pass.name(), &self.shape)?;
        let window = check(pass, &self.settings, &self.shape, filter.shape(), dy)?;
        let Self { scope, factors, settings, target, plan, shape } = self;
        Task { scope, pass, factors, extras: Extras::NONE, settings, window, shape, target }
            .admit(plan, caller)
    }
}

/// The gradient of a convolution's filter. See [`Scope::conv_backward_filter`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct ConvBackwardFilter {
    scope: Scope,
    factors: [Tensor; 2],
    shape: Unchecked,
    settings: Settings,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Computes the gradient of the filter of [`conv`](Self::conv), from the gradient of its output
    /// before any ReLU. Give it the same settings as that convolution.
    ///
    /// The gradient is a sum over the batch, and so is zero for an empty batch. A batch may have up
    /// to 65,535 images; accumulate a larger one in parts. A new tensor has the layout of `input`.
    pub fn conv_backward_filter(
        &self,
        input: &Tensor,
        output_gradient: &Tensor,
        filter_shape: impl AsRef<[usize]>,
    ) -> ConvBackwardFilter {
        ConvBackwardFilter {
            scope: self.clone(),
            factors: [input.clone(), output_gradient.clone()],
            shape: filter_shape.as_ref().into(),
            settings: Settings::default(),
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl ConvBackwardFilter {
    settings_methods!();
    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for ConvBackwardFilter {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let pass = Pass::BackwardFilter;
        let [input, dy] = &self.factors;
        shape::check(pass.name(), &self.shape)?;
        let window = check(pass, &self.settings, input.shape(), &self.shape, dy)?;
        let Self { scope, factors, settings, target, plan, shape } = self;
        Task { scope, pass, factors, extras: Extras::NONE, settings, window, shape, target }
            .admit(plan, caller)
    }
}

/// Refuses a `dy` that is not shaped like the convolution of `x` by `w`.
fn check(
    pass: Pass,
    settings: &Settings,
    x: &[usize],
    w: &[usize],
    dy: &Tensor,
) -> Result<Window, Error> {
    let (window, y) = settings.convolve(pass.name(), x, w)?;
    if dy.shape() != &y[..] {
        let problem = format_args!(
            "the output's gradient is {:?}, but input {x:?} and filter {w:?} give {y:?} with these \
             settings",
            dy.shape()
        );
        return Err(Error::shape(pass.name(), problem));
    }
    Ok(window)
}
