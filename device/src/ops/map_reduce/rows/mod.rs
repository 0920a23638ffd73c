//! Statistics along axes, and the normalisations that use them.
//!
//! A *row* is the set of elements that share one statistic, wherever they lie in memory. On a GPU, a
//! team of threads handles each row in a single kernel. Rows that are too long or too few for that,
//! `f64`, and the CPU take one pass for each statistic and one for the result.

mod launch;
mod passes;
mod teams;

pub(super) use self::launch::RowsLaunch;
use super::{Place, Sink};
use crate::ops::Epilogue;
use crate::tensor::Dims;

/// What is computed from each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowFunction {
    /// The sum. The output has one element for each row.
    Sum,
    /// The sum of the squares. The output has one element for each row, and may have a wider dtype.
    SumOfSquares,
    /// The mean. The output has one element for each row.
    Mean,
    /// The greatest element, or NaN. The output has one element for each row.
    Max,
    /// `(x - mean) / sqrt(variance + epsilon)`.
    LayerNorm,
    /// `x / sqrt(mean of x² + epsilon)`.
    RmsNorm,
    /// `eˣ` divided by its sum.
    Softmax,
    /// The logarithm of the softmax.
    LogSoftmax,
}

/// An expression with the places of its tensors, which broadcast to the input's shape.
pub type Pointwise = (Epilogue, Vec<Place>);

/// `output = epilogue(function(prologue(x)))`. Only the two norms have a prologue or an epilogue, and
/// those read at most [`Epilogue::MAX_TENSORS`] tensors together.
pub struct Rows {
    /// What is computed.
    pub function: RowFunction,
    /// The input.
    pub x: Place,
    /// The distinct axes that a row extends along.
    pub axes: Dims,
    /// What a norm adds to the variance.
    pub epsilon: f64,
    /// The function that is applied to the input.
    pub prologue: Pointwise,
    /// The function that is applied to the result.
    pub epilogue: Pointwise,
    /// The output.
    pub output: Sink,
}

impl Rows {
    /// Returns `function` without a prologue or an epilogue.
    pub fn plain(function: RowFunction, x: Place, axes: &[usize], output: Sink) -> Self {
        let (axes, identity) =
            (crate::tensor::dims_of(axes), || (Epilogue::identity(), Vec::new()));
        Self { function, x, axes, epsilon: 0.0, prologue: identity(), epilogue: identity(), output }
    }

    fn dims(&self) -> &[usize] {
        &self.x.geometry().dims
    }

    /// Returns the number of elements in a row.
    fn row_len(&self) -> usize {
        self.axes.iter().map(|&axis| self.dims()[axis]).product()
    }

    /// Returns the tensors of the prologue, and then those of the epilogue.
    fn tensors(&self) -> impl Iterator<Item = &Place> {
        self.prologue.1.iter().chain(&self.epilogue.1)
    }
}

impl RowFunction {
    fn is_reduction(self) -> bool {
        matches!(self, Self::Sum | Self::SumOfSquares | Self::Mean | Self::Max)
    }
}
