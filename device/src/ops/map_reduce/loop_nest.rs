//! A formula with its operands, and the axes along which it visits them.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::{Place, Sink, Source};
use crate::expr::is_whole;
use crate::ops::formula::{Fold, Formula, MAX_OPERANDS};
use crate::tensor::{DType, Dims, Geometry};

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) extent: usize,
    pub(super) is_reduced: bool,
    /// The strides of the inputs, and then of the outputs.
    pub(super) strides: [usize; MAX_OPERANDS],
}

/// The type that a pass computes in. The CPU computes `F32` in `f64` too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Arithmetic {
    F32,
    F64,
    I64,
    U64,
}

pub(super) struct LoopNest {
    pub(super) formula: Formula,
    /// The values of the formula's numbers.
    pub(super) numbers: Vec<f64>,
    pub(super) inputs: Vec<Source>,
    pub(super) outputs: SmallVec<[Option<Sink>; 1]>,
    /// The axes, innermost first in the memory of the leading operand: the first input of a
    /// reduction, and otherwise the first output. Axes of extent one are left out.
    pub(super) axes: SmallVec<[Axis; 2]>,
    /// The memory in which a GPU's blocks store the partial results of a reduction.
    pub(super) partials: Option<Place>,
}

impl LoopNest {
    /// Returns `None` if there is nothing to write.
    pub(super) fn new(
        formula: &Formula,
        numbers: &[f64],
        dims: &[usize],
        reduced: &[usize],
        inputs: &[Source],
        outputs: &[Option<Sink>],
    ) -> Option<Self> {
        assert_eq!(
            (inputs.len(), numbers.len(), outputs.len()),
            (formula.inputs, formula.numbers, formula.outputs.len()),
            "{}",
            formula.name
        );
        let first_output = outputs.iter().position(Option::is_some)?;
        if outputs[first_output]?.place.geometry().is_empty() {
            return None;
        }
        let of_inputs = inputs.iter().map(|input| match input {
            Source::Memory(place) => Some(place.geometry()),
            Source::Position(geometry) => Some(geometry),
            Source::Constant(_) => None,
        });
        let geometries = of_inputs
            .chain(outputs.iter().map(|output| output.as_ref().map(|sink| sink.place.geometry())));
        let axis = |index| Axis {
            extent: dims[index],
            is_reduced: reduced.contains(&index),
            strides: [0; MAX_OPERANDS],
        };
        let mut all: SmallVec<[Axis; 5]> = (0..dims.len()).map(axis).collect();
        for (operand, geometry) in geometries.enumerate() {
            // An axis that an operand lacks, or has with an extent of one, keeps a stride of zero.
            let own = geometry
                .into_iter()
                .flat_map(|Geometry { dims, strides }| dims.iter().zip(strides).rev());
            for (axis, (&extent, &stride)) in all.iter_mut().rev().zip(own) {
                assert!(
                    extent == 1 || extent == axis.extent,
                    "{}: operand {operand} does not fit {dims:?}",
                    formula.name
                );
                axis.strides[operand] = if extent == 1 { 0 } else { stride };
            }
        }

        let lead = if formula.reduces() { 0 } else { inputs.len() + first_output };
        all.sort_by_key(|axis| Reverse(axis.strides[lead]));
        let mut axes = SmallVec::<[Axis; 2]>::new();
        for axis in all.into_iter().rev().filter(|axis| axis.extent != 1) {
            match axes.last_mut() {
                Some(inner)
                    if inner.is_reduced == axis.is_reduced
                        && axis.strides == inner.strides.map(|stride| stride * inner.extent) =>
                {
                    inner.extent *= axis.extent;
                }
                _ => axes.push(axis),
            }
        }
        Some(Self {
            formula: formula.clone(),
            numbers: numbers.to_vec(),
            inputs: inputs.to_vec(),
            outputs: outputs.into(),
            axes,
            partials: None,
        })
    }

    /// Returns the inputs and then the outputs, with `None` for each that is not in memory.
    pub(super) fn places(&self) -> impl Iterator<Item = Option<&Place>> {
        let inputs = self.inputs.iter().map(|input| match input {
            Source::Memory(place) => Some(place),
            _ => None,
        });
        inputs.chain(self.outputs.iter().map(|output| output.as_ref().map(|sink| &sink.place)))
    }

    /// Integers are computed as such where the formula allows that. Otherwise `f64` serves where `f32` would lose
    /// digits of an operand. The integers that built-in ops read beside floats are small enough for `f32`.
    pub(super) fn arithmetic(&self) -> Arithmetic {
        let dtypes = || self.places().flatten().map(Place::dtype);
        if !dtypes().any(DType::is_float) && self.keeps_integers() {
            let is_unsigned = self.inputs_in_memory().any(|it| it.dtype() == DType::U64);
            return if is_unsigned { Arithmetic::U64 } else { Arithmetic::I64 };
        }
        let is_small_index =
            self.formula.fold == Fold::ArgMax && self.count(true) <= 1 << f32::MANTISSA_DIGITS;
        let is_wide = dtypes().any(|it| it == DType::F64)
            || (self.formula.reads_large_integers && dtypes().any(DType::is_wide))
            || (!is_small_index
                && self.outputs.iter().flatten().any(|it| it.place.dtype().is_wide()));
        if is_wide { Arithmetic::F64 } else { Arithmetic::F32 }
    }

    /// A pass that reads no tensor only converts numbers, and those saturate.
    fn keeps_integers(&self) -> bool {
        let is_integer = |input: &Source| !matches!(*input, Source::Constant(it) if !is_whole(it));
        self.formula.keeps_integers
            && self.inputs_in_memory().next().is_some()
            && self.inputs.iter().all(is_integer)
            && self.numbers.iter().all(|&number| is_whole(number))
    }

    fn inputs_in_memory(&self) -> impl Iterator<Item = &Place> {
        self.places().take(self.inputs.len()).flatten()
    }

    /// Returns whether the innermost axis is reduced.
    pub(super) fn is_along_rows(&self) -> bool {
        self.axes.first().is_some_and(|axis| axis.is_reduced)
    }

    /// Returns how many elements lie along the axes that are reduced, or along the others.
    pub(super) fn count(&self, reduced: bool) -> usize {
        self.axes.iter().filter(|axis| axis.is_reduced == reduced).map(|axis| axis.extent).product()
    }

    /// Returns the geometry of one operand along the kept axes, followed by the reduced axes if
    /// `with_reduced` is set.
    pub(super) fn geometry(&self, operand: usize, with_reduced: bool) -> Geometry {
        let along = |reduced| self.axes.iter().rev().filter(move |axis| axis.is_reduced == reduced);
        let (mut dims, mut strides) = (Dims::new(), Dims::new());
        for axis in along(false).chain(along(true).filter(|_| with_reduced)) {
            dims.push(axis.extent);
            strides.push(axis.strides[operand]);
        }
        Geometry { dims, strides }
    }
}
