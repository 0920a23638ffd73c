//! Random fills and dropout.

use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Formula, Sink, Source};
use gpulanes_device::{Access, Geometry};

use super::Compute;
use super::assembly::{Assembly, dims, position};
use crate::error::check_float;
use crate::ops::Output;
use crate::ops::target::{Target, target_methods};
use crate::shape::Unchecked;
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{DType, Error, Layout, Scope, Tensor};

impl Scope {
    /// Draws each element from a normal distribution. The tails end at 5.7 standard deviations.
    ///
    /// `generator` is a tensor of two `i64` or `i32`: a seed, and a counter that each op on it increments.
    /// The numbers depend only on those two and on each element's index, so they are the same on
    /// every device and for any number of lanes, and a graph draws new ones at each replay. To seed
    /// the generator again, overwrite the tensor.
    ///
    /// ```
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// # let rt = gpulanes::Runtime::builder().build()?;
    /// let generator = rt.upload([42i64, 0], [2])?;
    /// let weights = rt.normal(gpulanes::DType::F32, [64, 64], 0.0, 0.125, &generator).submit()?;
    /// assert_eq!(generator.read::<i64>().wait()?, [42, 1]);
    /// # Ok(()) }
    /// ```
    pub fn normal(
        &self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        mean: f64,
        deviation: f64,
        generator: &Tensor,
    ) -> Compute {
        let (shape, generator) = (Unchecked::from(shape.as_ref()), generator.clone());
        Compute::new(self, "normal", move |task, target| {
            check_float(task.op, "the output", dtype)?;
            task.check_within("the deviation", deviation, 0.0..)?;
            let y = task.output(target, dtype, &shape, Layout::RowMajor)?;
            draw(task, &generator, &f::NORMAL, &shape, &[mean.into(), deviation.into()], &[Some(y)])
        })
    }

    /// Draws each element evenly from `low` up to `high`, which rounding can reach. See
    /// [`normal`](Self::normal) for the generator.
    pub fn uniform(
        &self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        low: f64,
        high: f64,
        generator: &Tensor,
    ) -> Compute {
        let (shape, generator) = (Unchecked::from(shape.as_ref()), generator.clone());
        Compute::new(self, "uniform", move |task, target| {
            check_float(task.op, "the output", dtype)?;
            task.check_within("the upper bound", high, low..)?;
            let y = task.output(target, dtype, &shape, Layout::RowMajor)?;
            draw(
                task,
                &generator,
                &f::UNIFORM,
                &shape,
                &[low.into(), (high - low).into()],
                &[Some(y)],
            )
        })
    }

    /// Makes each element one with this `probability`, and otherwise zero. See [`normal`](Self::normal)
    /// for the generator.
    pub fn bernoulli(
        &self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        probability: f64,
        generator: &Tensor,
    ) -> Compute {
        let (shape, generator) = (Unchecked::from(shape.as_ref()), generator.clone());
        Compute::new(self, "bernoulli", move |task, target| {
            task.check_within("the probability", probability, 0.0..=1.0)?;
            let y = task.output(target, dtype, &shape, Layout::RowMajor)?;
            draw(task, &generator, &f::BERNOULLI, &shape, &[probability.into()], &[Some(y)])
        })
    }

    /// Zeroes each element of `x` with this `probability`, and scales the others to keep the mean. The
    /// output may be `x`. See [`normal`](Self::normal) for the generator.
    pub fn dropout(&self, x: &Tensor, probability: f64, generator: &Tensor) -> Dropout {
        Dropout {
            scope: self.clone(),
            x: x.clone(),
            probability,
            generator: generator.clone(),
            target: Target::default(),
            mask: Output::New.target(),
        }
    }

    /// The gradient of [`dropout`](Self::dropout)'s input, from its mask and its output's gradient.
    pub fn dropout_backward(&self, mask: &Tensor, gradient: &Tensor, probability: f64) -> Compute {
        let (mask, gradient) = (mask.clone(), gradient.clone());
        Compute::new(self, "dropout_backward", move |task, target| {
            let (scale, dy) = (scale(task, probability)?, task.input("the gradient", &gradient)?);
            let (mask, dx) =
                (task.input_like("the mask", &mask, &dy)?, task.output_like(target, &dy)?);
            task.passes.map(
                &f::DROPOUT_BACKWARD,
                dims(&dy),
                &[mask.into(), dy.into(), scale],
                &[Some(dx)],
            );
            Ok(())
        })
    }
}

fn draw(
    task: &mut Assembly<'_>,
    generator: &Tensor,
    formula: &'static Formula,
    shape: &[usize],
    inputs: &[Source],
    outputs: &[Option<Sink>],
) -> Result<(), Error> {
    generator.expect_integers(task.op, "the generator", &[2])?;
    let state = task.disjoint("the generator", generator, Access::Update);
    let mut wide = state;
    // The formulas read the seed and the counter as 64 bits each.
    if state.dtype() != DType::I64 {
        wide = task.passes.temporary(DType::I64, Geometry::contiguous(&[2]));
        task.passes.map(&f::CONVERT, &[2], &[state.into()], &[Some(wide.sink())]);
    }
    let [seed, counter] = [0, 1].map(|index| wide.narrow(0, index, 1));
    let every_axis = Vec::from_iter(0..shape.len());
    task.passes.map(
        formula,
        shape,
        &[&[seed.into(), counter.into(), position(shape, &every_axis)], inputs].concat(),
        outputs,
    );
    task.passes.increment(state.narrow(0, 1, 1));
    Ok(())
}

/// The factor for the elements that are kept.
fn scale(task: &Assembly<'_>, probability: f64) -> Result<Source, Error> {
    task.check_within("the probability", probability, 0.0..=1.0)?;
    Ok(Source::Constant(if probability < 1.0 { (1.0 - probability).recip() } else { 0.0 }))
}

/// Dropout. See [`Scope::dropout`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Dropout {
    scope: Scope,
    x: Tensor,
    probability: f64,
    generator: Tensor,
    target: Target,
    mask: Option<Target>,
}

/// The outputs of dropout.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DropoutOutput {
    /// The input with some elements zeroed and the others scaled.
    pub output: Tensor,
    /// The mask, unless it was skipped: one where an element was kept and zero elsewhere, in the
    /// input's dtype.
    pub mask: Option<Tensor>,
}

impl Dropout {
    /// Sets where the mask is written. The default is a new tensor.
    pub fn mask(self, mask: Output) -> Self {
        Self { mask: mask.target(), ..self }
    }

    target_methods!(layout, overwrite, accumulate);
    submit_methods!(DropoutOutput);
}

impl Work for Dropout {
    type Output = DropoutOutput;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<DropoutOutput, AttemptError> {
        let mut task = Assembly::new(&self.scope, "dropout");
        let (scale, x) = (scale(&task, self.probability)?, task.input("the input", &self.x)?);
        let outputs = [
            Some(task.output_like(&self.target, &x)?),
            task.optional(&self.mask, |task, target| task.output_like(target, &x))?,
        ];
        draw(
            &mut task,
            &self.generator,
            &f::DROPOUT,
            dims(&x),
            &[x.into(), self.probability.into(), scale],
            &outputs,
        )?;
        let [output, mask] = task.admit(caller)?;
        Ok(DropoutOutput { output: output.expect("a target is always wanted"), mask })
    }
}
