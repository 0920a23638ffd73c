//! Transposed convolution.

use gpulanes_device::ops::conv::{MAX_ELEMENTS, Pass, Window};
use gpulanes_device::plan::PlanSlot;
use gpulanes_device::{Dims, dims_of};

use super::settings::{Settings, per_axis, settings_methods};
use super::task::{Extras, Task};
use crate::error::check_at_most;
use crate::ops::target::{Target, target_methods};
use crate::shape::Unchecked;
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{Error, Scope, Tensor};

/// A transposed convolution. See [`Scope::conv_transpose`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct ConvTranspose {
    scope: Scope,
    factors: [Tensor; 2],
    extras: Extras,
    output_padding: Option<Unchecked>,
    settings: Settings,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Spreads each element of `input` over the output through `filter`, as PyTorch's
    /// `conv_transpose1d` to `3d` do.
    ///
    /// `input` is `[N, C, spatial…]`, and `filter` is `[C, K / groups, spatial…]`. The settings are
    /// those of the convolution that leads from the output back to the input, so a stride enlarges the
    /// output and padding crops it. A new output has the input's layout.
    pub fn conv_transpose(&self, input: &Tensor, filter: &Tensor) -> ConvTranspose {
        ConvTranspose {
            scope: self.clone(),
            factors: [input.clone(), filter.clone()],
            extras: Extras::default(),
            output_padding: None,
            settings: Settings::default(),
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl ConvTranspose {
    /// Adds one value to each channel of the output.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.extras.bias = Some(bias.clone());
        self
    }

    /// Lengthens each spatial axis of the output at its end, by less than the stride. The default is 0.
    pub fn output_padding(mut self, padding: impl AsRef<[usize]>) -> Self {
        self.output_padding = Some(padding.as_ref().into());
        self
    }

    settings_methods!();
    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);

    /// Checks the shapes and settings, and returns the filter's window and the output's shape.
    fn check(&self, op: &str) -> Result<(Window, Dims), Error> {
        let [x, w] = self.factors.each_ref().map(Tensor::shape);
        let rule = "the input's channels must be the filter's first extent";
        let window = self.settings.window(op, x, w, (w.first().copied(), rule))?;
        let rank = x.len() - 2;
        let extra = per_axis(op, "output padding", &self.output_padding, rank, 0)?;
        if extra.iter().zip(&window.stride).any(|(extra, stride)| extra >= stride) {
            let (extra, stride) = (&extra[..rank], &window.stride[..rank]);
            let problem = format_args!(
                "the output padding is {extra:?}, but must be less than the stride {stride:?}"
            );
            return Err(Error::setting(op, problem));
        }
        let mut shape = dims_of(&[x[0], w[1].saturating_mul(self.settings.groups)]);
        for (axis, (&extent, &taps)) in x[2..].iter().zip(&w[2..]).enumerate() {
            let Some(steps) = extent.checked_sub(1) else {
                shape.push(0);
                continue;
            };
            let spread = steps as u128 * window.stride[axis] as u128
                + window.dilated_extent(axis, taps) as u128
                + extra[axis] as u128;
            let cropped = window.before[axis] + window.after[axis];
            let Some(extent) = spread.checked_sub(cropped as u128) else {
                let problem = format_args!(
                    "along axis {}, input {x:?} and filter {w:?} give {spread} elements, but the \
                     padding takes {cropped} away",
                    axis + 2
                );
                return Err(Error::shape(op, problem));
            };
            let what = format_args!("the output's extent along axis {}", axis + 2);
            check_at_most(op, what, extent, MAX_ELEMENTS)?;
            shape.push(extent as usize);
        }
        Ok((window, shape))
    }
}

impl Work for ConvTranspose {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let pass = Pass::Transposed;
        let (window, shape) = self.check(pass.name())?;
        let Self { scope, factors, extras, settings, target, plan, .. } = self;
        Task { scope, pass, factors, extras, settings, window, shape: &shape, target }
            .admit(plan, caller)
    }
}
