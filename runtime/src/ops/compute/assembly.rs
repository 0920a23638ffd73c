//! Builds one task from its operands, which are checked and declared here, and its passes over
//! them.

use gpulanes_device::ops::map_reduce::{MapReduce, Place, Sink, Source};
use gpulanes_device::{Access, DType, Dims, Geometry, dims_of};
use smallvec::SmallVec;

use crate::error::{check_dtype, check_float};
use crate::ops::target::Target;
use crate::submit::{AttemptError, Body, Caller, Name, TaskSpec};
use crate::{Error, Layout, Scope, Tensor, shape};

/// A tensor or a number. Write `&tensor` or `2.0` where one is asked for.
///
/// A graph keeps a number as it was recorded, so a value that changes between replays must be a
/// tensor.
#[derive(Clone, Debug)]
pub struct Term(pub(in crate::ops) Result<Tensor, f64>);

impl From<&Tensor> for Term {
    fn from(tensor: &Tensor) -> Self {
        Self(Ok(tensor.clone()))
    }
}

impl From<f64> for Term {
    fn from(number: f64) -> Self {
        Self(Err(number))
    }
}

impl From<f32> for Term {
    fn from(number: f32) -> Self {
        Self(Err(number.into()))
    }
}

pub(in crate::ops) type DTypeCheck = fn(&str, &'static str, DType) -> Result<(), Error>;

enum Operand {
    /// An input that may be exactly the same view as an output.
    InPlace(Name, Tensor),
    Disjoint(Name, Tensor, Access),
    New(DType, Geometry),
}

pub(super) struct Assembly<'a> {
    scope: &'a Scope,
    pub(super) op: &'static str,
    operands: Vec<Operand>,
    /// The index of each output's operand, or `None` if the output is skipped.
    outputs: SmallVec<[Option<usize>; 3]>,
    pub(super) passes: MapReduce,
}

impl<'a> Assembly<'a> {
    pub(super) fn new(scope: &'a Scope, op: &'static str) -> Self {
        Self {
            scope,
            op,
            operands: Vec::with_capacity(6),
            outputs: SmallVec::new(),
            passes: MapReduce::new(op, scope.device().capability()),
        }
    }

    /// Declares an input of floats, which may be the same view as an output. For that to be safe,
    /// the pass that writes an output must read the input only at the output's own index, and no
    /// later pass may read it.
    pub(super) fn input(
        &mut self,
        name: impl Into<Name> + Copy,
        tensor: &Tensor,
    ) -> Result<Place, Error> {
        check_float(self.op, name.into(), tensor.dtype())?;
        Ok(self.any_input(name, tensor))
    }

    /// Like [`Self::input`], for any dtype.
    pub(super) fn any_input(&mut self, name: impl Into<Name>, tensor: &Tensor) -> Place {
        self.declare(Operand::InPlace(name.into(), tensor.clone()))
    }

    /// Declares an input that must have the dtype and shape of `model`.
    pub(super) fn input_like(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        model: &Place,
    ) -> Result<Place, Error> {
        tensor.expect(self.op, name, model.dtype(), dims(model))?;
        self.input(name, tensor)
    }

    /// Declares an operand of any dtype that must not overlap anything written, and is not one of
    /// the outputs.
    pub(super) fn disjoint(
        &mut self,
        name: impl Into<Name>,
        tensor: &Tensor,
        access: Access,
    ) -> Place {
        self.declare(Operand::Disjoint(name.into(), tensor.clone(), access))
    }

    /// Like [`Self::disjoint`], for an operand that must have this shape and a float dtype.
    pub(super) fn floats(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        shape: &[usize],
        access: Access,
    ) -> Result<Place, Error> {
        check_float(self.op, name, tensor.dtype())?;
        tensor.expect(self.op, name, tensor.dtype(), shape)?;
        Ok(self.disjoint(name, tensor, access))
    }

    /// Declares a scalar, which is a number or a tensor with one float.
    pub(super) fn scalar(&mut self, name: &'static str, term: &Term) -> Result<Source, Error> {
        match &term.0 {
            Ok(tensor) if tensor.len() == 1 => {
                Ok(self.floats(name, &tensor.reshape([])?, &[], Access::Read)?.into())
            }
            Ok(tensor) => Err(Error::shape(
                self.op,
                format_args!("{name} is {:?}, but one element is needed", tensor.shape()),
            )),
            Err(number) => Ok(Source::Constant(*number)),
        }
    }

    /// Declares terms of one dtype, of which at least one is a tensor, and the output that they
    /// broadcast to. `check` refuses the dtypes that the op does not take.
    pub(super) fn broadcast<const N: usize>(
        &mut self,
        check: DTypeCheck,
        terms: &[(&'static str, Term); N],
        target: &Target,
    ) -> Result<([Source; N], Sink), Error> {
        let tensors = || terms.iter().filter_map(|(_, term)| term.0.as_ref().ok());
        let first = tensors()
            .next()
            .ok_or_else(|| Error::setting(self.op, "one operand at least must be a tensor"))?;
        let shape = tensors().try_fold(Dims::new(), |shape, tensor| {
            shape::broadcast(self.op, &shape, tensor.shape())
        })?;
        let mut sources = [Source::Constant(0.0); N];
        for (source, (name, term)) in sources.iter_mut().zip(terms) {
            *source = match &term.0 {
                Ok(tensor) => check_dtype(self.op, name, tensor.dtype(), first.dtype())
                    .and_then(|()| check(self.op, name, tensor.dtype()))
                    .map(|()| self.any_input(*name, tensor))?
                    .into(),
                Err(number) => Source::Constant(*number),
            };
        }
        let model = tensors().find(|tensor| tensor.shape() == &shape[..]);
        let layout = model.map_or(Layout::RowMajor, |tensor| Layout::following(tensor.geometry()));
        Ok((sources, self.output(target, first.dtype(), &shape, layout)?))
    }

    /// Declares the next output. A new tensor has `default_layout` unless the target names another.
    pub(super) fn output(
        &mut self,
        target: &Target,
        dtype: DType,
        shape: &[usize],
        default_layout: Layout,
    ) -> Result<Sink, Error> {
        let geometry = target.resolve(self.op, dtype, shape, default_layout)?.geometry;
        self.outputs.push(Some(self.operands.len()));
        let access = if target.accumulate { Access::Update } else { Access::Overwrite };
        let operand = match &target.given {
            Some(tensor) => Operand::Disjoint("an output".into(), tensor.clone(), access),
            None => Operand::New(dtype, geometry),
        };
        Ok(Sink { place: self.declare(operand), accumulate: target.accumulate })
    }

    /// Like [`Self::output`], for an op that cannot accumulate.
    pub(super) fn plain_output(
        &mut self,
        target: &Target,
        dtype: DType,
        shape: &[usize],
        default_layout: Layout,
    ) -> Result<Place, Error> {
        match target.accumulate {
            true => Err(Error::setting(self.op, "it cannot accumulate")),
            false => Ok(self.output(target, dtype, shape, default_layout)?.place),
        }
    }

    /// Declares the next output, with the dtype, shape and layout of `model`.
    pub(super) fn output_like(&mut self, target: &Target, model: &Place) -> Result<Sink, Error> {
        self.output(target, model.dtype(), dims(model), Layout::following(model.geometry()))
    }

    /// Declares the next output by calling `declare`, unless the output is skipped.
    pub(super) fn optional(
        &mut self,
        target: &Option<Target>,
        declare: impl FnOnce(&mut Self, &Target) -> Result<Sink, Error>,
    ) -> Result<Option<Sink>, Error> {
        self.outputs.extend(target.is_none().then_some(None));
        target.as_ref().map(|target| declare(self, target)).transpose()
    }

    /// A temporary for values that are computed from `model`, in the dtype that they are computed
    /// in.
    pub(super) fn temporary(&mut self, model: &Place, shape: &[usize]) -> Result<Place, Error> {
        let geometry = Layout::following(model.geometry()).arrange(self.op, shape)?;
        Ok(self.passes.temporary(compute_dtype(model.dtype()), geometry))
    }

    /// The shape of `x` with an extent of one along each of `axes`, which must be distinct axes of it.
    pub(super) fn reduced(&self, x: &Place, axes: &[usize]) -> Result<Dims, Error> {
        let mut shape = dims_of(dims(x));
        for (index, &axis) in axes.iter().enumerate() {
            if axis >= shape.len() || axes[..index].contains(&axis) {
                return Err(Error::shape(
                    self.op,
                    format_args!("{axes:?} are not distinct axes of {:?}", dims(x)),
                ));
            }
            shape[axis] = 1;
        }
        Ok(shape)
    }

    /// Refuses a setting that is NaN or outside `range`.
    pub(super) fn check_within(
        &self,
        name: &str,
        value: f64,
        range: impl std::ops::RangeBounds<f64> + std::fmt::Debug,
    ) -> Result<(), Error> {
        match range.contains(&value) {
            true => Ok(()),
            false => Err(Error::setting(
                self.op,
                format_args!("{name} is {value}, which is not in {range:?}"),
            )),
        }
    }

    /// Admits the task, and returns its outputs in the order of their declaration.
    pub(super) fn admit<const N: usize>(
        self,
        caller: Caller,
    ) -> Result<[Option<Tensor>; N], AttemptError> {
        let mut spec = TaskSpec::new(self.scope, self.op);
        for operand in &self.operands {
            match operand {
                Operand::InPlace(name, tensor) => spec.reads_in_place(*name, tensor),
                Operand::Disjoint(name, tensor, access) => spec.uses(*name, tensor, *access),
                Operand::New(dtype, geometry) => spec.creates(*dtype, geometry),
            }
        }
        let is_empty = |operand: &Operand| match operand {
            Operand::InPlace(..) | Operand::Disjoint(_, _, Access::Read) => true,
            Operand::Disjoint(_, tensor, _) => tensor.is_empty(),
            Operand::New(_, geometry) => geometry.is_empty(),
        };
        // A task with nothing to write drops its passes, because their temporaries could still be
        // too large.
        let passes = if self.operands.iter().all(is_empty) {
            MapReduce::new(self.op, None)
        } else {
            self.passes
        };
        let body = Body::planned(self.scope.plan_map_reduce(passes)?);
        let mut new_tensors = spec.admit(body, caller)?.new_tensors.into_iter();
        Ok(std::array::from_fn(|output| match &self.operands[self.outputs[output]?] {
            Operand::InPlace(_, tensor) | Operand::Disjoint(_, tensor, _) => Some(tensor.clone()),
            Operand::New(..) => new_tensors.next(),
        }))
    }

    fn declare(&mut self, operand: Operand) -> Place {
        let (dtype, geometry, is_aligned) = match &operand {
            Operand::InPlace(_, tensor) | Operand::Disjoint(_, tensor, _) => {
                (tensor.dtype(), *tensor.geometry(), tensor.0.view.is_aligned())
            }
            Operand::New(dtype, geometry) => (*dtype, *geometry, true),
        };
        self.operands.push(operand);
        Place::operand(self.operands.len() - 1, dtype, geometry).aligned(is_aligned)
    }
}

pub(super) fn dims(place: &Place) -> &[usize] {
    &place.geometry().dims
}

/// The dtype that values of `dtype` are computed in.
pub(super) fn compute_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// Each element's index among those along `axes` of `shape`, counted row-major.
pub(super) fn position(shape: &[usize], axes: &[usize]) -> Source {
    let along: Dims =
        (0..shape.len()).map(|axis| if axes.contains(&axis) { shape[axis] } else { 1 }).collect();
    Source::Position(Geometry::contiguous(&along))
}
