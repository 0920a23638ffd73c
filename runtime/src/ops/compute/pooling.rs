//! Max and average pooling.

use gpulanes_device::ops::pipeline::{self, Statistic};
use gpulanes_device::{Access, Dims, dims_of};

use super::Compute;
use crate::error::check_float;
use crate::shape::Unchecked;
use crate::{Error, Layout, Scope, Tensor};

const MOST: usize = i32::MAX as usize;

/// The windows of [`Scope::pool`], over one to three spatial axes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pooling {
    statistic: Statistic,
    window: Unchecked,
    stride: Unchecked,
    padding: Unchecked,
    rounds_up: bool,
}

impl Pooling {
    /// The greatest element of each window, or NaN if it has one.
    pub fn max(window: impl AsRef<[usize]>) -> Self {
        Self::new(Statistic::Max, window.as_ref())
    }

    /// The mean of each window, with the padding counted as zeros.
    pub fn average(window: impl AsRef<[usize]>) -> Self {
        Self::new(Statistic::Average, window.as_ref())
    }

    /// The mean of those elements of each window that are no padding.
    pub fn average_inside(window: impl AsRef<[usize]>) -> Self {
        Self::new(Statistic::AverageInside, window.as_ref())
    }

    /// The step between windows. The default is their extent.
    pub fn stride(mut self, stride: impl AsRef<[usize]>) -> Self {
        self.stride = stride.as_ref().into();
        self
    }

    /// How far windows reach over both ends of each axis: less than their extent. The default is none.
    pub fn padding(mut self, padding: impl AsRef<[usize]>) -> Self {
        self.padding = padding.as_ref().into();
        self
    }

    /// Keeps a last window that starts inside the input but reaches past the padding, as PyTorch's
    /// `ceil_mode` does.
    pub fn round_up(mut self) -> Self {
        self.rounds_up = true;
        self
    }

    fn new(statistic: Statistic, window: &[usize]) -> Self {
        Self {
            statistic,
            window: window.into(),
            stride: window.into(),
            padding: window.iter().map(|_| 0).collect(),
            rounds_up: false,
        }
    }

    /// The windows, and the shape that `x` is pooled to.
    fn resolve(&self, op: &str, x: &Tensor) -> Result<(pipeline::Pooling, Dims), Error> {
        check_float(op, "the input", x.dtype())?;
        let (shape, Self { statistic, window, stride, padding, .. }) = (x.shape(), self);
        let refuse = |problem| {
            Err(Error::shape(
                op,
                format_args!(
                    "input {shape:?}, window {window:?}, stride {stride:?} and padding {padding:?}: {problem}"
                ),
            ))
        };
        if !(3..=5).contains(&shape.len())
            || [window, stride, padding].iter().any(|values| values.len() + 2 != shape.len())
        {
            return refuse("each needs the same one to three spatial axes");
        }
        let (mut lifted, mut pooled) = (
            pipeline::Pooling {
                statistic: *statistic,
                window: [1; 3],
                stride: [1; 3],
                padding: [0; 3],
            },
            dims_of(shape),
        );
        for (axis, &extent) in shape[2..].iter().enumerate() {
            let (window, stride, padding) = (window[axis], stride[axis], padding[axis]);
            if !(padding < window && window <= MOST && (1..=MOST).contains(&stride)) {
                return refuse(
                    "the window must exceed the padding, and it and the stride be between 1 and 2147483647",
                );
            }
            let spare = if self.rounds_up { stride - 1 } else { 0 };
            let Some(room) =
                (extent + 2 * padding + spare).checked_sub(window).filter(|_| extent > 0)
            else {
                return refuse("the input is too small");
            };
            pooled[2 + axis] = (room / stride + 1).min((extent + padding).div_ceil(stride));
            let at = axis + 5 - shape.len();
            (lifted.window[at], lifted.stride[at], lifted.padding[at]) = (window, stride, padding);
        }
        Ok((lifted, pooled))
    }
}

impl Scope {
    /// Pools `x`, which is `[N, C, spatial…]`. The output cannot be the input.
    pub fn pool(&self, x: &Tensor, pooling: &Pooling) -> Compute {
        let (x, pooling) = (x.clone(), pooling.clone());
        Compute::new(self, "pool", move |task, target| {
            let (pooling, shape) = pooling.resolve(task.op, &x)?;
            let (from, to) = (
                task.apart("the input", &x, Access::Read),
                task.output(target, x.dtype(), &shape, Layout::following(x.geometry()))?,
            );
            task.passes.pool(pooling, from, None, to);
            Ok(())
        })
    }

    /// The gradient of [`pool`](Self::pool)'s input `x`, from that of its output. Of equal maxima, the
    /// first gets it. The output can be neither input.
    pub fn pool_backward(&self, x: &Tensor, gradient: &Tensor, pooling: &Pooling) -> Compute {
        let (x, gradient, pooling) = (x.clone(), gradient.clone(), pooling.clone());
        Compute::new(self, "pool_backward", move |task, target| {
            let (pooling, shape) = pooling.resolve(task.op, &x)?;
            gradient.expect(task.op, "the gradient", x.dtype(), &shape)?;
            let (x, dy) = (
                task.apart("the input", &x, Access::Read),
                task.apart("the gradient", &gradient, Access::Read),
            );
            let dx = task.output_like(target, &x)?;
            task.passes.pool(pooling, x, Some(dy), dx);
            Ok(())
        })
    }
}
