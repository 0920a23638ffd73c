//! Convolution forward.

use gpulanes_device::ops::PlanSlot;
use gpulanes_device::ops::conv::Pass;

use super::settings::{Settings, settings_methods};
use super::task::{Epilogue, Task};
use crate::ops::target::{Target, target_methods};
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{Scope, Tensor};

/// A convolution. See [`Scope::conv`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Conv {
    scope: Scope,
    factors: [Tensor; 2],
    epilogue: Epilogue,
    settings: Settings,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Computes `relu(input ⋆ filter + residual + bias)`: the cross-correlation that neural networks
    /// call convolution, and whichever of the rest is asked for.
    ///
    /// `input` is `[N, C, spatial…]` with one to three spatial axes, and `filter` is
    /// `[K, C / groups, spatial…]`. A new output has the input's layout. Any views work, and those
    /// are fastest that are dense, start at a multiple of 16 bytes and share one layout.
    pub fn conv(&self, input: &Tensor, filter: &Tensor) -> Conv {
        Conv {
            scope: self.clone(),
            factors: [input.clone(), filter.clone()],
            epilogue: Epilogue::default(),
            settings: Settings::default(),
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl Conv {
    /// Adds one value to each channel of the output.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.epilogue.bias = Some(bias.clone());
        self
    }

    /// Adds a tensor of the output's shape, which may be the output itself.
    pub fn residual(mut self, residual: &Tensor) -> Self {
        self.epilogue.residual = Some(residual.clone());
        self
    }

    /// Turns negative results into zero, after the bias and the residual.
    pub fn relu(mut self) -> Self {
        self.epilogue.relu = true;
        self
    }

    settings_methods!();
    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for Conv {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let pass = Pass::Forward;
        let [input, filter] = &self.factors;
        let (window, shape) = self.settings.convolve(pass.name(), input.shape(), filter.shape())?;
        let Self { scope, factors, epilogue, settings, target, plan } = self;
        Task { scope, pass, factors, epilogue, settings, window, shape: &shape, target }
            .admit(plan, caller)
    }
}
