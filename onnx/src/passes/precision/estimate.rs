//! What is known about a value's elements before the model runs.
//!
//! No useful bound can be proved for a layer's result. The analysis therefore assumes that an
//! activation fits 16 bits, as it does in trained networks, and follows what the model then does to it.

use super::summary::Summary;
use crate::array::Array;
use crate::element::ElementType;
use crate::ir::Id;

/// The largest finite `f16`.
pub(super) const MAX_SIZE: f64 = 65504.0;
/// The size that an activation is assumed to have, which leaves room for a factor of 2,047.
pub(super) const ACTIVATION_SIZE: f64 = 32.0;
/// A value within this bound has a square that fits, so it no longer counts as growing with anything.
const MAX_SATURATED: f64 = 255.0;
/// A cube root of a cube has a degree slightly above one, because its exponent is rounded.
const MAX_LINEAR_DEGREE: f64 = 1.01;

pub(super) const UNBOUNDED: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// Proven limits of the elements, which may be infinite.
    pub(super) bounds: [f64; 2],
    /// A proven lower limit of the elements' magnitudes.
    pub(super) least: f64,
    /// The largest magnitude that is to be expected. Infinities in a constant do not count, because
    /// every float type has them.
    pub(super) size: f64,
    /// For a weight, the root mean square of its elements over its size.
    pub(super) density: f64,
    /// For a weight whose elements share their sign, the magnitude of their mean over its size.
    pub(super) mean: f64,
    /// Whether elements can really be infinite, because a constant is.
    pub(super) has_infinity: bool,
    /// Whether probabilities went into it although its bounds do not show that, as after a mask.
    pub(super) hides_probabilities: bool,
    /// The power of an activation that the value grows with. It is 0 for a sigmoid, 2 for a square, and
    /// infinite for an exponential.
    pub(super) degree: f64,
    /// Whether all elements are integers, as counts and lengths are.
    pub(super) is_whole: bool,
    /// The input, layer or weight that the value mostly follows. A product of two values with one
    /// source is a square, and a quotient by a statistic of the same source is a normalisation.
    pub(super) source: Id,
    pub(super) role: Role,
    pub(super) form: Form,
    pub(super) stage: Stage,
}

/// How a value relates to its source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Elements,
    /// A function of a reduction, such as a standard deviation.
    Statistic,
    /// The reciprocal of a statistic of this degree.
    InverseStatistic(f64),
}

/// What the value's own step was recognised as. Later steps do not inherit it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    Other,
    Square,
    Normalisation,
}

/// How far a value is from the model's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Constant,
    BeforeLayers,
    /// Only linear steps have followed the first layer, as in a Fourier transform.
    Linear,
    Deep,
}

impl Estimate {
    pub(super) fn activation(source: Id, stage: Stage) -> Self {
        Self {
            bounds: UNBOUNDED,
            least: 0.0,
            size: ACTIVATION_SIZE,
            density: 1.0,
            mean: 0.0,
            has_infinity: false,
            hides_probabilities: false,
            degree: 1.0,
            is_whole: false,
            source,
            role: Role::Elements,
            form: Form::Other,
            stage,
        }
    }

    /// Reads every element of a constant.
    pub(super) fn of_array(array: &Array, source: Id) -> Self {
        let Summary { bounds, least, size, squares, sum, is_whole } = Summary::of(array);
        let density = (squares / array.len() as f64).sqrt() / size;
        Self {
            bounds,
            least,
            size,
            density: density.min(1.0),
            mean: (sum.abs() / array.len() as f64 / size).min(1.0),
            has_infinity: bounds.iter().any(|bound| bound.is_infinite()),
            degree: 0.0,
            is_whole,
            ..Self::activation(source, Stage::Constant)
        }
    }

    pub(super) fn of_number(number: f64, source: Id) -> Self {
        Self::of_array(&Array::of_numbers(ElementType::F64, [number], &[]), source)
    }

    /// The same source and role, but other elements.
    pub(super) fn with(self, bounds: [f64; 2], size: f64, degree: f64) -> Self {
        // An infinity less an infinity, for example, says nothing.
        let [low, high] = [bounds[0].max(UNBOUNDED[0]), bounds[1].min(UNBOUNDED[1])];
        let bound = low.abs().max(high.abs());
        Self {
            bounds: [low, high],
            least: low.max(-high).max(0.0),
            size: size.min(bound),
            degree: if bound <= MAX_SATURATED { 0.0 } else { degree },
            has_infinity: self.has_infinity && bound.is_infinite(),
            is_whole: false,
            form: Form::Other,
            ..self
        }
    }

    /// A value that can have any size, such as an exponential or a quotient.
    pub(super) fn unlimited(self, bounds: [f64; 2]) -> Self {
        self.with(bounds, f64::INFINITY, f64::INFINITY)
    }

    pub(super) fn whole(self, is_whole: bool) -> Self {
        Self { is_whole, ..self }
    }

    /// The value after its conversion to an integer type, which wraps whatever does not fit.
    pub(super) fn as_integer(self, element: ElementType) -> Self {
        let ([low, high], [min, max]) = (self.bounds, element.range());
        let fits = min <= low && high <= max;
        let bounds = if fits { [low.trunc(), high.trunc()] } else { [min, max] };
        self.with(bounds, f64::INFINITY, 0.0).whole(true)
    }

    /// A value whose elements come from either of the two. It has the source and role of `self`.
    pub(super) fn or(self, other: Self) -> Self {
        let bounds = [self.bounds[0].min(other.bounds[0]), self.bounds[1].max(other.bounds[1])];
        let joined = self.with(bounds, self.size.max(other.size), self.degree.max(other.degree));
        Self {
            has_infinity: self.has_infinity || other.has_infinity,
            hides_probabilities: self.has_probabilities() || other.has_probabilities(),
            ..joined.whole(self.is_whole && other.is_whole)
        }
    }

    /// The largest magnitude that is proven.
    pub(super) fn bound(&self) -> f64 {
        self.bounds[0].abs().max(self.bounds[1].abs())
    }

    pub(super) fn is_constant(&self) -> bool {
        self.stage == Stage::Constant
    }

    pub(super) fn is_non_negative(&self) -> bool {
        self.bounds[0] >= 0.0
    }

    /// Whether it holds results of a softmax or a sigmoid, which crowd together near zero and near one.
    pub(super) fn has_probabilities(&self) -> bool {
        let is_fraction = self.is_non_negative() && self.bounds[1] <= 1.0 && !self.is_whole;
        self.hides_probabilities || (is_fraction && self.stage >= Stage::Linear)
    }

    /// Whether it grows in proportion to an activation.
    pub(super) fn is_proportional(&self) -> bool {
        (1.0 / MAX_LINEAR_DEGREE..=MAX_LINEAR_DEGREE).contains(&self.degree)
    }

    /// Whether it grows faster than an activation, and so overflows where that activation does not.
    pub(super) fn is_superlinear(&self) -> bool {
        self.degree > MAX_LINEAR_DEGREE
    }

    pub(super) fn may_overflow(&self) -> bool {
        self.size > MAX_SIZE || (self.is_superlinear() && self.bound() > MAX_SIZE)
    }

    /// Whether it is so small that much of it would be subnormal in `f16`. The limit is higher after a
    /// layer, where a scale may be folded into weights that are small themselves. Before the first
    /// layer, a small scale such as 1/32,768 more likely means that the input is large.
    pub(super) fn may_underflow(&self, headroom: f64) -> bool {
        let limit = if self.stage > Stage::BeforeLayers { 1.0 / 32.0 } else { 1.0 / 2048.0 };
        self.size > 0.0 && self.size * headroom < limit
    }
}
