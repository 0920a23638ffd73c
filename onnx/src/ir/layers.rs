//! The steps other than arithmetic and views. Callers have checked that the axes they pass exist.

use gpulanes::ops::{Lrn, Pooling, RnnSpec};

use super::builder::Value;
use super::step::{Conv, Norm, Op, Reduction, Window};
use super::value::common_type;
use crate::array::element_count;
use crate::element::ElementType;
use crate::error::{Result, invalid, require, unsupported};

/// The most elements that are resampled in one step. The runtime's limit is twice this, but it applies
/// to the span of an operand, which may be part of a larger tensor.
pub(crate) const MAX_RESAMPLED: usize = 1 << 30;

impl<'a> Value<'a> {
    pub(crate) fn concat(parts: &[Self], axis: usize) -> Result<Self> {
        let (element, mut shape) = (common_type(parts)?, parts[0].shape());
        shape[axis] = 0;
        for dims in parts.iter().map(|part| part.shape()) {
            let agree = |other: usize| other == axis || dims[other] == shape[other];
            require!(
                dims.len() == shape.len() && (0..dims.len()).all(agree),
                "{:?} and {dims:?} cannot be joined along axis {axis}",
                parts[0].shape()
            );
            shape[axis] = shape[axis].saturating_add(dims[axis]);
        }
        let filled = parts.iter().filter(|part| part.shape()[axis] > 0);
        match &Vec::from_iter(filled.map(|part| part.typed(element)))[..] {
            [] => Ok(parts[0].typed(element)),
            [only] => Ok(*only),
            filled => filled[0].builder.add(Op::Concat(axis), filled, element, &shape),
        }
    }

    pub(crate) fn gather(self, axis: usize, indices: Self) -> Result<Self> {
        let (dims, kind) = (self.shape(), indices.element());
        require!(kind.is_integer(), "its indices are {kind}, but must be integers");
        let (extent, shape) =
            (dims[axis] as f64, [&dims[..axis], &indices.shape(), &dims[axis + 1..]].concat());
        if let Some(known) = indices.known() {
            self.builder.count_host_work(known.len())?;
            let known = known.numbers();
            if let Some(index) = known.iter().find(|index| !(-extent..extent).contains(index)) {
                return Err(invalid!("{dims:?} has no index {index} along axis {axis}"));
            }
            if let [index] = known[..] {
                return self.narrow(axis, index.rem_euclid(extent) as usize, 1)?.reshape(&shape);
            }
        }
        self.builder.add(Op::Gather(axis), &[self, indices.as_indices()?], self.element(), &shape)
    }

    /// Gathers `len` slices along `axis`, each from the index that `source` gives.
    pub(crate) fn pick(
        self,
        axis: usize,
        len: usize,
        source: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        self.gather(axis, self.builder.indices(len, source)?)
    }

    pub(crate) fn reversed(self, axis: usize) -> Result<Self> {
        let extent = self.shape()[axis];
        self.pick(axis, extent, |index| extent - 1 - index)
    }

    /// Pads with `value`. `widths` has the amounts before and after each axis.
    pub(crate) fn pad(self, widths: &[[usize; 2]], value: f64) -> Result<Self> {
        let padded = |(extent, [before, after]): (usize, &[usize; 2])| {
            extent.saturating_add(*before).saturating_add(*after)
        };
        let shape = Vec::from_iter(self.shape().into_iter().zip(widths).map(padded));
        match shape == self.shape() {
            true => Ok(self),
            false => {
                self.builder.add(Op::Pad(widths.into(), value), &[self], self.element(), &shape)
            }
        }
    }

    /// Reduces over distinct axes, which stay with an extent of one.
    pub(crate) fn reduce(self, reduction: Reduction, axes: &[usize]) -> Result<Self> {
        let mut shape = self.shape();
        let count: usize =
            axes.iter().map(|&axis| std::mem::replace(&mut shape[axis], 1)).product();
        let op = Op::Reduce(reduction, axes.into());
        match reduction {
            Reduction::ArgMax => {
                require!(count > 0, "{:?} has no elements along {axes:?}", self.shape());
                self.builder.add(op, &[self], ElementType::I64, &shape)
            }
            Reduction::Max if count == 0 => {
                self.builder.full(self.element(), &shape, self.element().range()[0])
            }
            _ if count == 1 => Ok(self),
            Reduction::Max => self.builder.add(op, &[self], self.element(), &shape),
            _ if self.element() == ElementType::Bool => {
                Err(invalid!("it cannot add or multiply booleans"))
            }
            _ => self.builder.add(op, &[self], self.element(), &shape),
        }
    }

    pub(crate) fn softmax(self, axis: usize, log: bool) -> Result<Self> {
        self.through_floats(Op::Softmax { axis, log }, &self.shape())
    }

    /// Divides by the root of the mean square over `axes` plus `epsilon`. If it `is_centred`, the mean
    /// is subtracted first.
    pub(crate) fn norm(self, axes: &[usize], is_centred: bool, epsilon: f64) -> Result<Self> {
        let (x, norm) = (self.as_floats(), Norm { axes: axes.into(), is_centred, epsilon });
        self.builder.add(Op::Norm(norm), &[x], x.element(), &x.shape())
    }

    /// Along each axis in turn, sums the elements at some indices with their weights. Both tables are
    /// `[taps, len]`.
    pub(crate) fn resample(self, axes: &[(usize, Self, Self)]) -> Result<Self> {
        let (mut shape, mut largest) = (self.shape(), self.len());
        for (axis, indices, _) in axes {
            shape[*axis] = indices.shape()[1];
            largest = largest.max(element_count(&shape)?);
        }
        // The runtime's weights are `f32`, which is too coarse for `f64` and for integers.
        if self.element() == ElementType::F64 || largest > MAX_RESAMPLED {
            return axes.iter().try_fold(self, |x, &(axis, indices, weights)| {
                let terms = x.gather(axis, indices.reshape(&[indices.len()])?)?;
                let (weights, len) = (weights.trailing(x.rank() - axis - 1)?, indices.shape()[1]);
                let term = |tap| -> Result<_> {
                    let own = weights.narrow(0, tap, 1)?.reshape(&weights.shape()[1..])?;
                    Ok(terms.narrow(axis, tap * len, len)? * own)
                };
                (1..indices.shape()[0]).try_fold(term(0)?, |sum, tap| Ok(sum + term(tap)?))
            });
        }
        axes.chunks(2).try_fold(self, |x, pair| {
            let (mut inputs, mut shape) = (vec![x], x.shape());
            for &(axis, indices, weights) in pair {
                inputs.extend([indices, weights]);
                shape[axis] = indices.shape()[1];
            }
            let op = Op::Resample(pair.iter().map(|&(axis, ..)| axis).collect());
            self.builder.add(op, &inputs, x.element(), &shape)
        })
    }

    pub(crate) fn pool(self, pooling: Pooling, shape: &[usize]) -> Result<Self> {
        self.through_floats(Op::Pool(pooling), shape)
    }

    pub(crate) fn lrn(self, settings: Lrn) -> Result<Self> {
        self.through_floats(Op::Lrn(settings), &self.shape())
    }

    /// A convolution, transposed if it has an `output_padding`. A later pass converts the filter.
    pub(crate) fn conv(
        self,
        filter: Self,
        (window, groups, output_padding): (Window, usize, Option<Vec<usize>>),
        shape: &[usize],
    ) -> Result<Self> {
        let x = self.typed(Self::layer_type(&[self, filter])?);
        let conv = Conv { window, groups, output_padding, has_bias: false, has_residual: false };
        self.builder.add(Op::Conv(conv), &[x, filter], x.element(), shape)
    }

    /// The product of two matrices, or of two batches of which one may have a single matrix.
    pub(crate) fn product(self, other: Self, alpha: f64) -> Result<Self> {
        let (a, b) = (self.shape(), other.shape());
        let shape = match (&a[..], &b[..]) {
            (&[m, k], &[inner, n]) if k == inner => vec![m, n],
            (&[p, m, k], &[q, inner, n]) if k == inner => vec![if p == 1 { q } else { p }, m, n],
            _ => return Err(invalid!("{a:?} cannot be multiplied by {b:?}")),
        };
        if !self.element().is_integer() {
            return Self::layer(Op::Product { alpha }, &[self, other], &shape);
        }
        // No library multiplies wide integers exactly, so all terms are formed and then summed.
        let terms = self.trailing(1)? * other.with_axis(b.len() - 2)?;
        self.builder.check()?;
        Ok(terms.reduce(Reduction::Sum, &[a.len() - 1])?.reshape(&shape)? * alpha)
    }

    /// Computes `self · weightᵀ + bias`.
    pub(crate) fn linear(self, weight: Self, bias: Self) -> Result<Self> {
        let (x, w) = (self.shape(), weight.shape());
        require!(
            x.len() == 2 && w.len() == 2 && x[1] == w[1] && bias.shape() == w[..1],
            "{x:?} cannot be multiplied by the transpose of {w:?}"
        );
        Self::layer(Op::Linear { has_bias: true }, &[self, weight, bias], &[x[0], w[0]])
    }

    /// Runs a recurrent layer. Returns its output, of this `shape`, and a final state for each of the
    /// `initial` ones.
    pub(crate) fn rnn(
        self,
        (spec, weights): (RnnSpec, Self),
        initial: &[Self],
        lengths: Option<Self>,
        shape: &[usize],
    ) -> Result<(Self, Vec<Self>)> {
        let inputs = [&[self, weights], initial].concat();
        let element = Self::layer_type(&inputs)?;
        let inputs = Vec::from_iter(inputs.iter().map(|input| input.typed(element)).chain(lengths));
        let op = Op::Rnn { spec, has_lengths: lengths.is_some() };
        let output = self.builder.add(op, &inputs, element, shape)?;
        let last = |(index, state): (usize, &Self)| {
            self.builder.add(Op::FinalState(index), &[output], output.element(), &state.shape())
        };
        Ok((output, initial.iter().enumerate().map(last).collect::<Result<_>>()?))
    }

    fn layer_type(inputs: &[Self]) -> Result<ElementType> {
        match common_type(inputs)? {
            element if element.is_float() => Ok(element),
            element => Err(unsupported!("operands of the type {element} are not supported")),
        }
    }

    fn layer(op: Op, inputs: &[Self], shape: &[usize]) -> Result<Self> {
        let element = Self::layer_type(inputs)?;
        let inputs = Vec::from_iter(inputs.iter().map(|input| input.typed(element)));
        inputs[0].builder.add(op, &inputs, element, shape)
    }

    pub(crate) fn as_floats(self) -> Self {
        if self.element().is_float() { self } else { self.widened() }
    }

    /// Adds `op` with conversions to and from floats, because the runtime's pools and softmax take no integers.
    fn through_floats(self, op: Op, shape: &[usize]) -> Result<Self> {
        let x = self.as_floats();
        Ok(self.builder.add(op, &[x], x.element(), shape)?.typed(self.element()))
    }
}
