//! The gradients of activations, and softmax.

use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Formula, RowFunction, Rows, Source};

use super::Compute;
use super::assembly::dims;
use crate::{Scope, Tensor};

impl Scope {
    /// The gradient of [`relu`](Self::relu)'s input, from its output `y` and the `gradient` of `y`.
    pub fn relu_backward(&self, y: &Tensor, gradient: &Tensor) -> Compute {
        self.activation_backward("relu_backward", &f::RELU_BACKWARD, y, gradient)
    }

    /// The gradient of [`sigmoid`](Self::sigmoid)'s input, from its output `y` and the `gradient`
    /// of `y`.
    pub fn sigmoid_backward(&self, y: &Tensor, gradient: &Tensor) -> Compute {
        self.activation_backward("sigmoid_backward", &f::SIGMOID_BACKWARD, y, gradient)
    }

    /// The gradient of [`tanh`](Self::tanh)'s input, from its output `y` and the `gradient` of `y`.
    pub fn tanh_backward(&self, y: &Tensor, gradient: &Tensor) -> Compute {
        self.activation_backward("tanh_backward", &f::TANH_BACKWARD, y, gradient)
    }

    /// Divides `eˣ` by its sum along `axis`. Large inputs do not overflow.
    pub fn softmax(&self, x: &Tensor, axis: usize) -> Compute {
        self.normalize_exp("softmax", RowFunction::Softmax, x, axis)
    }

    /// The logarithm of [`softmax`](Self::softmax).
    pub fn log_softmax(&self, x: &Tensor, axis: usize) -> Compute {
        self.normalize_exp("log_softmax", RowFunction::LogSoftmax, x, axis)
    }

    /// The gradient of [`softmax`](Self::softmax)'s input, from its output `y` and the `gradient`
    /// of `y`.
    pub fn softmax_backward(&self, y: &Tensor, gradient: &Tensor, axis: usize) -> Compute {
        self.normalize_exp_backward("softmax_backward", false, [y, gradient], axis)
    }

    /// The gradient of [`log_softmax`](Self::log_softmax)'s input, from its output `y` and the
    /// `gradient` of `y`.
    pub fn log_softmax_backward(&self, y: &Tensor, gradient: &Tensor, axis: usize) -> Compute {
        self.normalize_exp_backward("log_softmax_backward", true, [y, gradient], axis)
    }

    fn activation_backward(
        &self,
        op: &'static str,
        formula: &'static Formula,
        y: &Tensor,
        gradient: &Tensor,
    ) -> Compute {
        let (y, gradient) = (y.clone(), gradient.clone());
        Compute::new(self, op, move |task, target| {
            let y = task.input("the forward output", &y)?;
            let (dy, dx) =
                (task.input_like("the gradient", &gradient, &y)?, task.output_like(target, &y)?);
            task.passes.map(formula, dims(&y), &[y.into(), dy.into()], &[Some(dx)]);
            Ok(())
        })
    }

    fn normalize_exp(
        &self,
        op: &'static str,
        function: RowFunction,
        x: &Tensor,
        axis: usize,
    ) -> Compute {
        let x = x.clone();
        Compute::new(self, op, move |task, target| {
            let x = task.input("the input", &x)?;
            let y = task.output_like(target, &x)?;
            task.reduced(&x, &[axis])?;
            task.passes.rows(&Rows::plain(function, x, &[axis], y));
            Ok(())
        })
    }

    fn normalize_exp_backward(
        &self,
        op: &'static str,
        is_log: bool,
        tensors: [&Tensor; 2],
        axis: usize,
    ) -> Compute {
        let [y, gradient] = tensors.map(Tensor::clone);
        Compute::new(self, op, move |task, target| {
            let y = task.input("the forward output", &y)?;
            let (dy, dx) =
                (task.input_like("the gradient", &gradient, &y)?, task.output_like(target, &y)?);
            let sum = task.temporary(&y, &task.reduced(&y, &[axis])?)?;
            let (weight, formula) = match is_log {
                true => (Source::Constant(1.0), &f::LOG_SOFTMAX_BACKWARD),
                false => (y.into(), &f::SOFTMAX_BACKWARD),
            };
            task.passes.reduce(
                &f::DOT,
                dims(&y),
                &[axis],
                &[dy.into(), weight],
                &[Some(sum.sink())],
            );
            task.passes.map(formula, dims(&y), &[y.into(), dy.into(), sum.into()], &[Some(dx)]);
            Ok(())
        })
    }
}
