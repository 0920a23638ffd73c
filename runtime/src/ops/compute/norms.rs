//! Layer, RMS and group normalisation.

use gpulanes_device::ops::Epilogue as DeviceEpilogue;
use gpulanes_device::ops::map_reduce::{Place, RowFunction, Rows, Sink};
use gpulanes_device::{MAX_RANK, dims_of};

use super::assembly::Assembly;
use super::reductions::Channels;
use crate::error::check_at_most;
use crate::ops::Expr;
use crate::ops::epilogue::Epilogue;
use crate::ops::target::{Target, target_methods};
use crate::shape::Unchecked;
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{Error, Scope, Tensor};

/// A normalisation. See [`Scope::layer_norm`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Norm {
    scope: Scope,
    op: &'static str,
    function: RowFunction,
    x: Tensor,
    over: Over,
    epsilon: f64,
    prologue: Epilogue,
    epilogue: Epilogue,
    target: Target,
}

/// The elements that share their statistics.
#[derive(Clone, Debug)]
enum Over {
    Axes(Unchecked),
    Groups(usize),
}

impl Scope {
    /// Computes `(x - mean) / √(variance + epsilon)`, with the mean and the variance taken over `axes`.
    /// Over an image's spatial axes, that is instance normalisation.
    ///
    /// A weight, a bias and an activation go into the [`epilogue`](Norm::epilogue), and a residual into
    /// the [`prologue`](Norm::prologue):
    ///
    /// ```
    /// use gpulanes::Runtime;
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let (x, residual) = (rt.upload([1f32, 4.0], [1, 2])?, rt.upload([0f32, 1.0], [1, 2])?);
    /// let (weight, bias) = (rt.upload([2f32, 3.0], [2])?, rt.upload([0.5f32, 0.5], [2])?);
    /// let norm = rt.layer_norm(&x, [1]).epsilon(0.0).prologue(|x| x + &residual);
    /// let y = norm.epilogue(|y| y * &weight + &bias).submit()?;
    /// assert_eq!(y.read::<f32>().wait()?, [-1.5, 3.5]);
    /// # Ok(()) }
    /// ```
    ///
    /// Nothing is rounded to 16 bits before the result, which has the dtype of `x`. The output may be
    /// exactly the same view as any input of its shape.
    pub fn layer_norm(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Norm {
        self.norm("layer_norm", RowFunction::LayerNorm, x, Over::Axes(axes.as_ref().into()))
    }

    /// Computes `x / √(mean of x² + epsilon)` over `axes`. It otherwise works like
    /// [`layer_norm`](Self::layer_norm).
    pub fn rms_norm(&self, x: &Tensor, axes: impl AsRef<[usize]>) -> Norm {
        self.norm("rms_norm", RowFunction::RmsNorm, x, Over::Axes(axes.as_ref().into()))
    }

    /// Works like [`layer_norm`](Self::layer_norm) on `[N, C, …]`, over each image's pixels and each of
    /// `groups` equal ranges of its channels.
    pub fn group_norm(&self, x: &Tensor, groups: usize) -> Norm {
        self.norm("group_norm", RowFunction::LayerNorm, x, Over::Groups(groups))
    }

    fn norm(&self, op: &'static str, function: RowFunction, x: &Tensor, over: Over) -> Norm {
        let (prologue, epilogue, target) = Default::default();
        Norm {
            scope: self.clone(),
            op,
            function,
            x: x.clone(),
            over,
            epsilon: 1e-5,
            prologue,
            epilogue,
            target,
        }
    }
}

impl Norm {
    /// Sets what is added to the variance. The default is `1e-5`.
    pub fn epsilon(mut self, epsilon: impl Into<f64>) -> Self {
        self.epsilon = epsilon.into();
        self
    }

    /// Applies `function` to each element before the statistics are taken.
    pub fn prologue(mut self, function: impl FnOnce(Expr) -> Expr) -> Self {
        self.prologue = self.prologue.then(function);
        self
    }

    /// Applies `function` to each normalised element. The prologue and the epilogue together may read
    /// up to 12 tensors of any dtype, which broadcast to the input's shape.
    pub fn epilogue(mut self, function: impl FnOnce(Expr) -> Expr) -> Self {
        self.epilogue = self.epilogue.then(function);
        self
    }

    target_methods!(layout, overwrite);
    submit_methods!(Tensor);

    fn assemble(&self, task: &mut Assembly<'_>) -> Result<(), Error> {
        let (op, shape, x) = (self.op, self.x.shape(), task.input("the input", &self.x)?);
        task.check_within("epsilon", self.epsilon, 0.0..)?;
        let (axes, groups) = match self.over {
            Over::Axes(ref axes) => (task.reduced(&x, axes).map(|_| dims_of(axes))?, None),
            Over::Groups(groups) => {
                let channels = Channels::of(op, &self.x)?.count;
                if !(1..=channels.max(1)).contains(&groups) || !channels.is_multiple_of(groups) {
                    let problem =
                        format_args!("{groups} groups do not divide the channels of {shape:?}");
                    return Err(Error::shape(op, problem));
                }
                check_at_most(op, "the number of axes", shape.len() as u128, MAX_RANK - 1)?;
                ((2..=shape.len()).collect(), Some(groups))
            }
        };
        let grouped = |place: Place| groups.map_or(place, |groups| place.grouped(shape, 1, groups));
        let (prologue, epilogue) =
            (self.prologue.check(op, shape)?, self.epilogue.check(op, shape)?);
        let tensors = (prologue.tensors.len() + epilogue.tensors.len()) as u128;
        check_at_most(
            op,
            "the number of the expressions' tensors",
            tensors,
            DeviceEpilogue::MAX_TENSORS,
        )?;
        let [prologue, epilogue] =
            [("a tensor of the prologue", prologue), ("a tensor of the epilogue", epilogue)].map(
                |(name, checked)| {
                    let places =
                        checked.tensors.iter().map(|tensor| grouped(task.any_input(name, tensor)));
                    (checked.for_device, places.collect())
                },
            );
        let output = task.output_like(&self.target, &x)?;
        let (x, output) = (grouped(x), Sink { place: grouped(output.place), ..output });
        let (function, epsilon) = (self.function, self.epsilon);
        task.passes.rows(&Rows { function, x, axes, epsilon, prologue, epilogue, output });
        Ok(())
    }
}

impl Work for Norm {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let mut task = Assembly::new(&self.scope, self.op);
        self.assemble(&mut task)?;
        let [output] = task.admit(caller)?;
        Ok(output.expect("a target is always wanted"))
    }
}
