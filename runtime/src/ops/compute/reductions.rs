//! Sums, means, products and maxima over axes.

use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Place, RowFunction, Rows, Sink, Source};
use gpulanes_device::{Access, Dims};

use super::Compute;
use super::assembly::{dims, position};
use crate::error::{check_float, check_number};
use crate::shape::Unchecked;
use crate::{DType, Error, Layout, Scope, Tensor};

#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    Sum,
    SumOfSquares,
    Mean,
    Product,
    Max,
    ArgMax,
}

impl Scope {
    /// Sums over `axes`, which stay with an extent of one. The order of the sum depends only on the
    /// shape, the strides and the kind of device.
    pub fn sum(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Compute {
        self.reduce("sum", Reduction::Sum, x, axes.as_ref())
    }

    /// Sums the squares over `axes`, which stay with an extent of one. For an input in 16 bits the
    /// result is in `f32`, since it would soon overflow `f16`.
    pub fn sum_of_squares(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Compute {
        self.reduce("sum_of_squares", Reduction::SumOfSquares, x, axes.as_ref())
    }

    /// The mean over `axes`, which stay with an extent of one. The mean of no floats is NaN, and that of integers
    /// is truncated.
    pub fn mean(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Compute {
        self.reduce("mean", Reduction::Mean, x, axes.as_ref())
    }

    /// The product over `axes`, which stay with an extent of one.
    pub fn product(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Compute {
        self.reduce("product", Reduction::Product, x, axes.as_ref())
    }

    /// The greatest element over `axes`, which stay with an extent of one. It is NaN if any element
    /// is.
    pub fn max(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Compute {
        self.reduce("max", Reduction::Max, x, axes.as_ref())
    }

    /// The index of the first [`max`](Self::max), in `i64`. Several axes count as one, flattened in
    /// row-major order.
    pub fn argmax(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Compute {
        self.reduce("argmax", Reduction::ArgMax, x, axes.as_ref())
    }

    /// The running sums along `axis`: each element plus all before it. Floats are added in `f64`, and integers
    /// wrap. The output may be `x`, and cannot accumulate.
    pub fn cumsum(&self, x: &Tensor, axis: usize) -> Compute {
        let x = x.clone();
        Compute::new(self, "cumsum", move |task, target| {
            check_number(task.op, "the input", x.dtype())?;
            let (axis, from) = (x.checked_axis(task.op, axis)?, task.any_input("the input", &x));
            let layout = Layout::following(x.geometry());
            let to = task.plain_output(target, x.dtype(), x.shape(), layout)?;
            task.passes.cumsum(from, axis, to);
            Ok(())
        })
    }

    /// The gradient of a convolution's or a linear layer's bias: `gradient`, which is `[N, K, …]`,
    /// summed to `[K]`.
    pub fn conv_backward_bias(&self, gradient: &Tensor) -> Compute {
        let gradient = gradient.clone();
        Compute::new(self, "conv_backward_bias", move |task, target| {
            let channels = Channels::of(task.op, &gradient)?;
            let dy = task.input("the gradient", &gradient)?;
            let sums = channels.sink(task.output(
                target,
                dy.dtype(),
                &[channels.count],
                Layout::RowMajor,
            )?);
            task.passes.reduce(
                &f::SUM,
                dims(&dy),
                &channels.other_axes,
                &[dy.into(), 1.0.into()],
                &[Some(sums)],
            );
            Ok(())
        })
    }

    fn reduce(
        &self,
        op: &'static str,
        reduction: Reduction,
        x: &Tensor,
        axes: &[usize],
    ) -> Compute {
        let (x, axes) = (x.clone(), Unchecked::from(axes));
        Compute::new(self, op, move |task, target| {
            match reduction {
                Reduction::SumOfSquares => check_float(op, "the input", x.dtype())?,
                Reduction::Max | Reduction::ArgMax => {}
                _ => check_number(op, "the input", x.dtype())?,
            }
            let from = task.disjoint("the input", &x, Access::Read);
            let shape = task.reduced(&from, &axes)?;
            let count: usize = axes.iter().map(|&axis| x.shape()[axis]).product();
            if count == 0 && matches!(reduction, Reduction::Max | Reduction::ArgMax) {
                return Err(Error::shape(
                    op,
                    format_args!("{:?} has no elements along {axes:?}", x.shape()),
                ));
            }
            let dtype = match reduction {
                Reduction::ArgMax => DType::I64,
                Reduction::SumOfSquares if x.dtype().size() == 2 => DType::F32,
                _ => x.dtype(),
            };
            let to = task.output(target, dtype, &shape, Layout::following(x.geometry()))?;
            let (from, rows) =
                (Source::from(from), |function| Rows::plain(function, from, &axes, to));
            match reduction {
                Reduction::Sum => task.passes.rows(&rows(RowFunction::Sum)),
                Reduction::SumOfSquares => task.passes.rows(&rows(RowFunction::SumOfSquares)),
                Reduction::Mean => task.passes.rows(&rows(RowFunction::Mean)),
                Reduction::Max => task.passes.rows(&rows(RowFunction::Max)),
                Reduction::Product => {
                    task.passes.reduce(&f::PRODUCT, x.shape(), &axes, &[from], &[Some(to)])
                }
                Reduction::ArgMax => {
                    let inputs = [from, position(x.shape(), &axes)];
                    task.passes.reduce(&f::ARGMAX, x.shape(), &axes, &inputs, &[Some(to)]);
                }
            }
            Ok(())
        })
    }
}

/// The extent of a tensor's channel axis, which is axis 1, and the list of its other axes.
pub(super) struct Channels {
    pub(super) count: usize,
    pub(super) other_axes: Dims,
}

impl Channels {
    pub(super) fn of(op: &str, x: &Tensor) -> Result<Self, Error> {
        match x.shape() {
            [_, count, ..] => Ok(Self {
                count: *count,
                other_axes: (0..x.shape().len()).filter(|&axis| axis != 1).collect(),
            }),
            shape => Err(Error::shape(
                op,
                format_args!("{shape:?} has no channels; [N, C, …] is needed"),
            )),
        }
    }

    /// Reshapes a vector with a value for each channel so that it broadcasts.
    pub(super) fn spread(&self, vector: Place) -> Place {
        (1..self.other_axes.len()).fold(vector, |place, _| place.with_axis(1))
    }

    pub(super) fn sink(&self, vector: Sink) -> Sink {
        Sink { place: self.spread(vector.place), ..vector }
    }
}
