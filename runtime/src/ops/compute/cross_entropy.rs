//! The cross-entropy loss and its gradient.

use gpulanes_device::Access;
use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Place, Source};

use super::assembly::{Assembly, dims, position};
use super::{Compute, Term};
use crate::error::check_at_most;
use crate::{Error, Layout, Scope, Tensor};

/// Labels are compared in `f32`, which holds integers exactly only up to this.
const MAX_CLASSES: usize = 1 << 24;

impl Scope {
    /// The cross-entropy loss: the mean over the rows of `logits` of the negative log-softmax at
    /// each row's label. `logits` is `[N, classes]`, `labels` is `[N]` in `i64` or `i32`, and the result has
    /// no axes.
    ///
    /// A label that is out of range makes the loss NaN. There may be up to 2²⁴ classes.
    pub fn cross_entropy(&self, logits: &Tensor, labels: &Tensor) -> Compute {
        Rows::new(logits, labels, None).loss(self)
    }

    /// The gradient of [`cross_entropy`](Self::cross_entropy)'s logits. `gradient` is that of the loss:
    /// usually `1.0`, or a tensor of one element.
    pub fn cross_entropy_backward(
        &self,
        logits: &Tensor,
        labels: &Tensor,
        gradient: impl Into<Term>,
    ) -> Compute {
        Rows::new(logits, labels, None).gradient(self, gradient.into())
    }

    /// Works like [`cross_entropy`](Self::cross_entropy), but takes the mean only over the rows whose
    /// label is not `ignore_index`. The other rows may hold anything. If no row is left, the loss is NaN.
    ///
    /// `ignore_index` may be a class, or any other number whose magnitude is below 2²⁴.
    pub fn cross_entropy_ignoring(
        &self,
        logits: &Tensor,
        labels: &Tensor,
        ignore_index: i64,
    ) -> Compute {
        Rows::new(logits, labels, Some(ignore_index)).loss(self)
    }

    /// The gradient of [`cross_entropy_ignoring`](Self::cross_entropy_ignoring)'s logits, which is zero
    /// in the rows that are ignored.
    pub fn cross_entropy_ignoring_backward(
        &self,
        logits: &Tensor,
        labels: &Tensor,
        ignore_index: i64,
        gradient: impl Into<Term>,
    ) -> Compute {
        Rows::new(logits, labels, Some(ignore_index)).gradient(self, gradient.into())
    }
}

/// The arguments that the loss and its gradient share.
struct Rows {
    logits: Tensor,
    labels: Tensor,
    ignore_index: Option<i64>,
}

/// The values that the passes of both need.
#[derive(Clone, Copy)]
struct Prepared {
    x: Place,
    max: Place,
    class: Source,
    label: Place,
    ignored: Source,
    /// The number of rows that are not ignored.
    count: Source,
}

impl Rows {
    fn new(logits: &Tensor, labels: &Tensor, ignore_index: Option<i64>) -> Self {
        Self { logits: logits.clone(), labels: labels.clone(), ignore_index }
    }

    fn loss(self, scope: &Scope) -> Compute {
        Compute::new(scope, "cross_entropy", move |task, target| {
            let rows = self.prepare(task)?;
            let loss = task.output(target, rows.x.dtype(), &[], Layout::RowMajor)?;
            let losses = rows.reduce(task, 0)?;
            task.passes.reduce(
                &f::SUM,
                dims(&losses),
                &[0],
                &[losses.into(), rows.count],
                &[Some(loss)],
            );
            Ok(())
        })
    }

    fn gradient(self, scope: &Scope, gradient: Term) -> Compute {
        Compute::new(scope, "cross_entropy_backward", move |task, target| {
            let rows @ Prepared { x, max, class, label, ignored, count } = self.prepare(task)?;
            let (gradient, dx) =
                (task.scalar("the gradient", &gradient)?, task.output_like(target, &x)?);
            let sum = rows.reduce(task, 1)?;
            let inputs =
                [x.into(), max.into(), sum.into(), class, label.into(), gradient, count, ignored];
            task.passes.map(&f::CROSS_ENTROPY_BACKWARD, dims(&x), &inputs, &[Some(dx)]);
            Ok(())
        })
    }

    fn prepare(&self, task: &mut Assembly<'_>) -> Result<Prepared, Error> {
        let Self { logits, labels, ignore_index } = self;
        let &[rows, classes] = logits.shape() else {
            return Err(Error::shape(
                task.op,
                format_args!("the logits are {:?}, but [rows, classes] is needed", logits.shape()),
            ));
        };
        check_at_most(task.op, "the number of classes", classes as u128, MAX_CLASSES)?;
        let magnitude = ignore_index.map_or(0, i64::unsigned_abs).into();
        check_at_most(task.op, "the magnitude of the ignored label", magnitude, MAX_CLASSES - 1)?;
        labels.expect_integers(task.op, "the tensor of labels", &[rows])?;
        let x = task.input("the tensor of logits", logits)?;
        let label = task.disjoint("the tensor of labels", labels, Access::Read);

        let max = task.temporary(&x, &[rows, 1])?;
        task.passes.reduce(&f::MAX, dims(&x), &[1], &[x.into()], &[Some(max.sink())]);
        // No label equals NaN.
        let ignored = Source::Constant(ignore_index.map_or(f64::NAN, |index| index as f64));
        let mut count = Source::Constant(rows as f64);
        if ignore_index.is_some() {
            let counted = task.temporary(&x, &[])?;
            let inputs = [label.into(), ignored];
            task.passes.reduce(&f::COUNT_UNEQUAL, &[rows], &[0], &inputs, &[Some(counted.sink())]);
            count = counted.into();
        }
        let class = position(logits.shape(), &[1]);
        Ok(Prepared { x, max, class, label: label.with_axis(1), ignored, count })
    }
}

impl Prepared {
    /// The output of [`f::CROSS_ENTROPY`] that has this index, for each row.
    fn reduce(&self, task: &mut Assembly<'_>, output: usize) -> Result<Place, Error> {
        let Self { x, max, class, label, ignored, .. } = *self;
        let (result, classes) = (task.temporary(&x, dims(&max))?, dims(&x)[1] as f64);
        let inputs = [x.into(), max.into(), class, label.into(), classes.into(), ignored];
        let outputs = [0, 1].map(|index| (index == output).then(|| result.sink()));
        task.passes.reduce(&f::CROSS_ENTROPY, dims(&x), &[1], &inputs, &outputs);
        Ok(result)
    }
}
