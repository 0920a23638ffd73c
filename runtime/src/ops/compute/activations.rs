//! The gradients of activations, softmax, and cross-entropy.

use gpulanes_device::Access;
use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Formula, Place, RowFunction, Rows, Source};

use super::assembly::{Assembly, dims, position};
use super::{Compute, Term};
use crate::error::check_at_most;
use crate::{DType, Error, Layout, Scope, Tensor};

/// Labels are compared in `f32`, which holds integers exactly only up to this.
const MAX_CLASSES: usize = 1 << 24;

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

    /// The cross-entropy loss: the mean over the rows of `logits` of the negative log-softmax at
    /// each row's label. `logits` is `[N, classes]`, `labels` is `[N]` in `i64`, and the result has
    /// no axes.
    ///
    /// A label that is out of range makes the loss NaN. There may be up to 2²⁴ classes.
    pub fn cross_entropy(&self, logits: &Tensor, labels: &Tensor) -> Compute {
        let (logits, labels) = (logits.clone(), labels.clone());
        Compute::new(self, "cross_entropy", move |task, target| {
            let rows = Logits::new(task, &logits, &labels)?;
            let loss = task.output(target, logits.dtype(), &[], Layout::RowMajor)?;
            let losses = rows.reduce(task, 0)?;
            task.passes.reduce(
                &f::SUM,
                dims(&losses),
                &[0],
                &[losses.into(), rows.count()],
                &[Some(loss)],
            );
            Ok(())
        })
    }

    /// The gradient of [`cross_entropy`](Self::cross_entropy)'s logits. `gradient` is that of the loss:
    /// usually `1.0`, or a tensor of one element.
    pub fn cross_entropy_backward(
        &self,
        logits: &Tensor,
        labels: &Tensor,
        gradient: impl Into<Term>,
    ) -> Compute {
        let (logits, labels, gradient) = (logits.clone(), labels.clone(), gradient.into());
        Compute::new(self, "cross_entropy_backward", move |task, target| {
            let rows @ Logits { x, max, class, label } = Logits::new(task, &logits, &labels)?;
            let (gradient, dx) =
                (task.scalar("the gradient", &gradient)?, task.output_like(target, &x)?);
            let sum = rows.reduce(task, 1)?;
            let inputs =
                [x.into(), max.into(), sum.into(), class, label.into(), gradient, rows.count()];
            task.passes.map(&f::CROSS_ENTROPY_BACKWARD, dims(&x), &inputs, &[Some(dx)]);
            Ok(())
        })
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

fn max_along(task: &mut Assembly<'_>, x: &Place, axis: usize) -> Result<Place, Error> {
    let max = task.temporary(x, &task.reduced(x, &[axis])?)?;
    task.passes.reduce(&f::MAX, dims(x), &[axis], &[(*x).into()], &[Some(max.sink())]);
    Ok(max)
}

/// The values that the forward and backward passes of cross-entropy both need.
#[derive(Clone, Copy)]
struct Logits {
    x: Place,
    max: Place,
    class: Source,
    label: Place,
}

impl Logits {
    fn new(task: &mut Assembly<'_>, logits: &Tensor, labels: &Tensor) -> Result<Self, Error> {
        let &[rows, classes] = logits.shape() else {
            return Err(Error::shape(
                task.op,
                format_args!("the logits are {:?}, but [rows, classes] is needed", logits.shape()),
            ));
        };
        check_at_most(task.op, "the number of classes", classes as u128, MAX_CLASSES)?;
        labels.expect(task.op, "the tensor of labels", DType::I64, &[rows])?;
        let (x, label) = (
            task.input("the tensor of logits", logits)?,
            task.disjoint("the tensor of labels", labels, Access::Read),
        );
        Ok(Self {
            x,
            max: max_along(task, &x, 1)?,
            class: position(logits.shape(), &[1]),
            label: label.with_axis(1),
        })
    }

    fn count(&self) -> Source {
        Source::Constant(dims(&self.x)[0] as f64)
    }

    /// The output of [`f::CROSS_ENTROPY`] that has this index, for each row.
    fn reduce(&self, task: &mut Assembly<'_>, output: usize) -> Result<Place, Error> {
        let (result, classes) =
            (task.temporary(&self.x, dims(&self.max))?, dims(&self.x)[1] as f64);
        let inputs =
            [self.x.into(), self.max.into(), self.class, self.label.into(), classes.into()];
        let outputs = [0, 1].map(|index| (index == output).then(|| result.sink()));
        task.passes.reduce(&f::CROSS_ENTROPY, dims(&self.x), &[1], &inputs, &outputs);
        Ok(result)
    }
}
