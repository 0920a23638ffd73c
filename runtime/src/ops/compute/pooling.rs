//! Max and average pooling.

use gpulanes_device::ops::map_reduce::{self, Statistic};
use gpulanes_device::{Access, Dims, dims_of};

use super::Compute;
use crate::error::check_float;
use crate::shape::Unchecked;
use crate::{Error, Layout, Scope, Tensor};

const MAX_EXTENT: usize = i32::MAX as usize;

/// The windows of [`Scope::pool`], over one to three spatial axes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pooling {
    statistic: Statistic,
    window: Unchecked,
    stride: Unchecked,
    dilation: Unchecked,
    before: Unchecked,
    after: Unchecked,
    rounds_up: bool,
}

impl Pooling {
    /// Takes the greatest element of each window, or NaN if the window holds one.
    pub fn max(window: impl AsRef<[usize]>) -> Self {
        Self::new(Statistic::Max, window.as_ref())
    }

    /// Takes the mean of each window, with the padding counted as zeros.
    pub fn average(window: impl AsRef<[usize]>) -> Self {
        Self::new(Statistic::Average, window.as_ref())
    }

    /// Takes the mean of each window, without counting the padding.
    pub fn average_inside(window: impl AsRef<[usize]>) -> Self {
        Self::new(Statistic::AverageInside, window.as_ref())
    }

    /// Sets the step between windows. The default is the window's extent.
    pub fn stride(mut self, stride: impl AsRef<[usize]>) -> Self {
        self.stride = stride.as_ref().into();
        self
    }

    /// Sets the step between the taps of a window. The default is 1. A window whose taps are all
    /// padding has a maximum of minus infinity.
    pub fn dilation(mut self, dilation: impl AsRef<[usize]>) -> Self {
        self.dilation = dilation.as_ref().into();
        self
    }

    /// Sets the padding at both ends of each axis, which must be less than a window spans. The
    /// default is none.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        self.uneven_padding(&padding, &padding)
    }

    /// Like [`padding`](Self::padding), with one count for the start of each axis and another for its end.
    pub fn uneven_padding(
        mut self,
        before: impl AsRef<[usize]>,
        after: impl AsRef<[usize]>,
    ) -> Self {
        (self.before, self.after) = (before.as_ref().into(), after.as_ref().into());
        self
    }

    /// Keeps a last window that starts inside the input but reaches past the padding, as PyTorch's
    /// `ceil_mode` does.
    pub fn round_up(mut self) -> Self {
        self.rounds_up = true;
        self
    }

    fn new(statistic: Statistic, window: &[usize]) -> Self {
        let all = |value| Unchecked::from_elem(value, window.len());
        Self {
            statistic,
            window: window.into(),
            stride: window.into(),
            dilation: all(1),
            before: all(0),
            after: all(0),
            rounds_up: false,
        }
    }

    /// Checks the settings against `x`, and returns the windows and the output's shape.
    fn resolve(&self, op: &str, x: &Tensor) -> Result<(map_reduce::Pooling, Dims), Error> {
        check_float(op, "the input", x.dtype())?;
        let (shape, Self { statistic, window, stride, dilation, before, after, .. }) =
            (x.shape(), self);
        let refuse = |problem| {
            let problem = format_args!(
                "input {shape:?}, window {window:?}, stride {stride:?}, dilation {dilation:?} and \
                 padding {before:?} and {after:?}: {problem}"
            );
            Err(Error::shape(op, problem))
        };
        let settings = [window, stride, dilation, before, after];
        if !(3..=5).contains(&shape.len()) || settings.iter().any(|it| it.len() + 2 != shape.len())
        {
            return refuse("each needs the same one to three spatial axes");
        }
        let mut pooled = dims_of(shape);
        for (axis, &extent) in shape[2..].iter().enumerate() {
            let [window, stride, dilation, before, after] = settings.map(|values| values[axis]);
            let span = window.saturating_sub(1).saturating_mul(dilation).saturating_add(1);
            if ![window, stride, dilation, span]
                .iter()
                .all(|value| (1..=MAX_EXTENT).contains(value))
            {
                return refuse("the window's span and the steps must be between 1 and 2147483647");
            }
            if before.max(after) >= span {
                return refuse("the window must exceed the padding");
            }
            let spare = if self.rounds_up { stride - 1 } else { 0 };
            let Some(room) =
                (before + extent + after + spare).checked_sub(span).filter(|_| extent > 0)
            else {
                return refuse("the input is too small");
            };
            pooled[2 + axis] = (room / stride + 1).min((extent + before).div_ceil(stride));
        }
        let lifted = |values: &[usize], neutral| {
            let mut lifted = [neutral; 3];
            lifted[3 - values.len()..].copy_from_slice(values);
            lifted
        };
        let pooling = map_reduce::Pooling {
            statistic: *statistic,
            window: lifted(window, 1),
            stride: lifted(stride, 1),
            dilation: lifted(dilation, 1),
            before: lifted(before, 0),
            after: lifted(after, 0),
        };
        Ok((pooling, pooled))
    }
}

impl Scope {
    /// Pools `x`, which is `[N, C, spatial…]`. The output cannot be the input.
    pub fn pool(&self, x: &Tensor, pooling: &Pooling) -> Compute {
        let (x, pooling) = (x.clone(), pooling.clone());
        Compute::new(self, "pool", move |task, target| {
            let (pooling, shape) = pooling.resolve(task.op, &x)?;
            let (from, to) = (
                task.disjoint("the input", &x, Access::Read),
                task.output(target, x.dtype(), &shape, Layout::following(x.geometry()))?,
            );
            task.passes.pool(pooling, from, None, to);
            Ok(())
        })
    }

    /// The gradient of [`pool`](Self::pool)'s input `x`, from the gradient of its output. If a
    /// window has several equal maxima, the first gets the gradient. The output cannot be either
    /// input.
    pub fn pool_backward(&self, x: &Tensor, gradient: &Tensor, pooling: &Pooling) -> Compute {
        let (x, gradient, pooling) = (x.clone(), gradient.clone(), pooling.clone());
        Compute::new(self, "pool_backward", move |task, target| {
            let (pooling, shape) = pooling.resolve(task.op, &x)?;
            gradient.expect(task.op, "the gradient", x.dtype(), &shape)?;
            let (x, dy) = (
                task.disjoint("the input", &x, Access::Read),
                task.disjoint("the gradient", &gradient, Access::Read),
            );
            let dx = task.output_like(target, &x)?;
            task.passes.pool(pooling, x, Some(dy), dx);
            Ok(())
        })
    }
}
