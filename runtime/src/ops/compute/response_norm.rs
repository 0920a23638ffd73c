//! Local response normalisation across channels.

use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Formula, Place, Source};
use gpulanes_device::{MAX_RANK, dims_of};

use super::Compute;
use super::assembly::{Assembly, dims};
use super::reductions::Channels;
use crate::error::check_at_most;
use crate::{Error, Scope, Tensor};

/// The settings of [`Scope::lrn`], with PyTorch's meanings and defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Lrn {
    size: usize,
    alpha: f64,
    beta: f64,
    k: f64,
}

impl Lrn {
    /// Normalises over a window of `size` channels, of which `size / 2` come before an element's
    /// own.
    pub fn new(size: usize) -> Self {
        Self { size, alpha: 1e-4, beta: 0.75, k: 1.0 }
    }

    /// Sets the factor for the mean of the squares. The default is 1e-4.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the exponent. The default is 0.75.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Sets the number that is added to the scaled mean. The default is 1.
    pub fn k(self, k: f64) -> Self {
        Self { k, ..self }
    }

    fn factor(&self) -> Source {
        (self.alpha / self.size as f64).into()
    }

    /// Declares the input, and computes `k + alpha·mean(x²)` at each of its elements.
    fn base(&self, task: &mut Assembly<'_>, x: &Tensor) -> Result<[Place; 2], Error> {
        Channels::of(task.op, x)?;
        check_at_most(task.op, "the input's rank", x.shape().len() as u128, MAX_RANK - 1)?;
        task.check_within("the size", self.size as f64, 1.0..=65536.0)?;
        let x = task.input("the input", x)?;
        let squares =
            self.neighbours(task, self.size / 2, &f::MULTIPLY, &[x.into(), x.into()], &x)?;
        let (base, last) = (task.temporary(&x, dims(&x))?, dims(&x).len());
        let inputs = [squares.into(), self.k.into(), self.factor()];
        task.passes.reduce(
            &f::RESPONSE_BASE,
            dims(&squares),
            &[last],
            &inputs,
            &[Some(base.with_axis(last).sink())],
        );
        Ok([x, base])
    }

    /// Computes `formula` at each element of `x`, and returns a view with an extra last axis over
    /// the window of channels that starts `before` channels earlier. Outside the tensor's channels
    /// the view is zero.
    fn neighbours(
        &self,
        task: &mut Assembly<'_>,
        before: usize,
        formula: &'static Formula,
        inputs: &[Source],
        x: &Place,
    ) -> Result<Place, Error> {
        let mut shape = dims_of(dims(x));
        shape[1] += self.size - 1;
        let padded = task.temporary(x, &shape)?;
        task.passes.map(&f::CONVERT, &shape, &[0.0.into()], &[Some(padded.sink())]);
        task.passes.map(
            formula,
            dims(x),
            inputs,
            &[Some(padded.narrow(1, before, dims(x)[1]).sink())],
        );
        Ok(padded.windows(1, self.size))
    }
}

impl Scope {
    /// `x / (k + alpha·mean(x²))^beta`, with the mean over neighbouring channels. `x` is `[N, C, …]`.
    pub fn lrn(&self, x: &Tensor, settings: Lrn) -> Compute {
        let x = x.clone();
        Compute::new(self, "lrn", move |task, target| {
            let [x, base] = settings.base(task, &x)?;
            let y = task.output_like(target, &x)?;
            task.passes.map(
                &f::RESPONSE,
                dims(&x),
                &[x.into(), base.into(), settings.beta.into()],
                &[Some(y)],
            );
            Ok(())
        })
    }

    /// The gradient of [`lrn`](Self::lrn)'s input `x`, from that of its output.
    pub fn lrn_backward(&self, x: &Tensor, gradient: &Tensor, settings: Lrn) -> Compute {
        let (x, gradient) = (x.clone(), gradient.clone());
        Compute::new(self, "lrn_backward", move |task, target| {
            let [x, base] = settings.base(task, &x)?;
            let (dy, mut dx) =
                (task.input_like("the gradient", &gradient, &x)?, task.output_like(target, &x)?);
            let (beta, last) = (settings.beta.into(), dims(&x).len());
            let inputs = [x.into(), dy.into(), base.into(), beta];
            let shares = settings.neighbours(
                task,
                (settings.size - 1) / 2,
                &f::RESPONSE_SHARE,
                &inputs,
                &x,
            )?;
            let [x, dy, base] = [x, dy, base].map(|place| place.with_axis(last).into());
            dx.place = dx.place.with_axis(last);
            task.passes.reduce(
                &f::RESPONSE_BACKWARD,
                dims(&shares),
                &[last],
                &[shares.into(), x, dy, base, beta, settings.factor()],
                &[Some(dx)],
            );
            Ok(())
        })
    }
}
