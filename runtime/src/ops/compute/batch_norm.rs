//! Batch normalisation. The per-channel operands may have any float dtype.

use gpulanes_device::Access;
use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Place, Sink, Source};

use super::Compute;
use super::assembly::{Assembly, compute_dtype, dims};
use super::reductions::Channels;
use crate::ops::Output;
use crate::ops::target::{Target, target_methods};
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{DType, Error, Layout, Scope, Tensor};

/// These methods declare per-channel operands, reshaped so that they broadcast.
impl Channels {
    fn vector(
        &self,
        task: &mut Assembly<'_>,
        name: &'static str,
        tensor: &Tensor,
        access: Access,
    ) -> Result<Place, Error> {
        Ok(self.spread(task.floats(name, tensor, &[self.count], access)?))
    }

    fn inputs<const N: usize>(
        &self,
        task: &mut Assembly<'_>,
        named: [(&'static str, &Tensor); N],
    ) -> Result<[Source; N], Error> {
        let mut sources = [Source::Constant(0.0); N];
        for (source, (name, tensor)) in sources.iter_mut().zip(named) {
            *source = self.vector(task, name, tensor, Access::Read)?.into();
        }
        Ok(sources)
    }

    /// Declares two per-channel sums for the next pass to read. Each is also an output, unless its
    /// target is skipped.
    fn results(
        &self,
        task: &mut Assembly<'_>,
        x: &Place,
        targets: &[Option<Target>],
        dtype: DType,
    ) -> Result<([Source; 2], [Option<Sink>; 4]), Error> {
        let shape = [self.count];
        let [a, b] = [task.temporary(x, &shape)?, task.temporary(x, &shape)?]
            .map(|place| self.spread(place));
        let mut output = |target| {
            task.optional(target, |task, target| {
                Ok(self.sink(task.output(target, dtype, &shape, Layout::RowMajor)?))
            })
        };
        Ok((
            [a.into(), b.into()],
            [Some(a.sink()), Some(b.sink()), output(&targets[0])?, output(&targets[1])?],
        ))
    }

    fn values_each(&self, x: &Tensor) -> usize {
        self.other_axes.iter().map(|&axis| x.shape()[axis]).product()
    }
}

impl Scope {
    /// Normalises each channel of `x`, which is `[N, C, …]`, by its own mean and variance, as in
    /// training. `scale` and `bias` are `[C]`, in any dtype of floats. The output may be `x`.
    pub fn batch_norm(&self, x: &Tensor, scale: &Tensor, bias: &Tensor) -> BatchNorm {
        BatchNorm {
            scope: self.clone(),
            inputs: [x, scale, bias].map(Tensor::clone),
            epsilon: 1e-5,
            relu: false,
            running: None,
            target: Target::default(),
            statistics: [Output::New.target(), Output::New.target()],
        }
    }

    /// Normalises by a given `mean` and `variance`, as in inference. See [`batch_norm`](Self::batch_norm).
    pub fn batch_norm_inference(
        &self,
        x: &Tensor,
        scale: &Tensor,
        bias: &Tensor,
        mean: &Tensor,
        variance: &Tensor,
        epsilon: f64,
    ) -> Compute {
        let [x, scale, bias, mean, variance] = [x, scale, bias, mean, variance].map(Tensor::clone);
        Compute::new(self, "batch_norm_inference", move |task, target| {
            task.check_within("epsilon", epsilon, 0.0..)?;
            let (channels, x) = (Channels::of(task.op, &x)?, task.input("the input", &x)?);
            let named = [
                ("the mean", &mean),
                ("the variance", &variance),
                ("the scale", &scale),
                ("the bias", &bias),
            ];
            let ([mean, variance, scale, bias], y) =
                (channels.inputs(task, named)?, task.output_like(target, &x)?);
            task.passes.map(
                &f::NORMALIZE_BY_VARIANCE,
                dims(&x),
                &[x.into(), mean, variance, scale, bias, epsilon.into()],
                &[Some(y)],
            );
            Ok(())
        })
    }

    /// The gradients of [`batch_norm`](Self::batch_norm)'s inputs, from that of its output and the
    /// statistics that it returned. The input's gradient may be written over `gradient` or `x`.
    pub fn batch_norm_backward(
        &self,
        x: &Tensor,
        gradient: &Tensor,
        scale: &Tensor,
        mean: &Tensor,
        inverse_deviation: &Tensor,
    ) -> BatchNormBackward {
        BatchNormBackward {
            scope: self.clone(),
            inputs: [x, gradient, scale, mean, inverse_deviation].map(Tensor::clone),
            targets: [(); 3].map(|()| Output::New.target()),
        }
    }
}

/// Batch normalisation in training. See [`Scope::batch_norm`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct BatchNorm {
    scope: Scope,
    inputs: [Tensor; 3],
    epsilon: f64,
    relu: bool,
    running: Option<([Tensor; 2], f64)>,
    target: Target,
    statistics: [Option<Target>; 2],
}

/// The outputs of batch normalisation. The statistics are `[C]`, in `f64` for an `f64` input and
/// otherwise in `f32`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNormOutput {
    /// The normalised input.
    pub output: Tensor,
    /// The mean of each channel, unless it was skipped.
    pub mean: Option<Tensor>,
    /// `1 / sqrt(variance + epsilon)` of each channel, unless it was skipped.
    pub inverse_deviation: Option<Tensor>,
}

impl BatchNorm {
    /// Sets the number that is added to the variance. The default is 1e-5.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Turns negative results into zero. In the backward pass, apply [`Scope::relu_backward`] to
    /// the gradient first.
    pub fn relu(self) -> Self {
        Self { relu: true, ..self }
    }

    /// Updates the running `mean` and `variance`, both `[C]`. They move by the fraction `momentum`
    /// towards this batch's mean and unbiased variance.
    pub fn running(self, mean: &Tensor, variance: &Tensor, momentum: f64) -> Self {
        Self { running: Some(([mean.clone(), variance.clone()], momentum)), ..self }
    }

    /// Sets where the batch's own statistics are written. The default is new tensors.
    pub fn statistics(self, mean: Output, inverse_deviation: Output) -> Self {
        Self { statistics: [mean.target(), inverse_deviation.target()], ..self }
    }

    target_methods!(layout, overwrite, accumulate);
    submit_methods!(BatchNormOutput);
}

impl Work for BatchNorm {
    type Output = BatchNormOutput;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<BatchNormOutput, AttemptError> {
        let ([input, scale, bias], mut task) =
            (&self.inputs, Assembly::new(&self.scope, "batch_norm"));
        task.check_within("epsilon", self.epsilon, 0.0..)?;
        let channels = Channels::of(task.op, input)?;
        let count = channels.values_each(input);
        if count < 2 {
            let problem = format_args!(
                "the input {:?} has {count} value(s) for each channel, and a variance needs 2",
                input.shape()
            );
            return Err(Error::shape(task.op, problem).into());
        }
        let x = task.input("the input", input)?;
        let ([scale, bias], y) = (
            channels.inputs(&mut task, [("the scale", scale), ("the bias", bias)])?,
            task.output_like(&self.target, &x)?,
        );
        let ([mean, inverse_deviation], sinks) =
            channels.results(&mut task, &x, &self.statistics, compute_dtype(x.dtype()))?;
        let (mut running, mut momentum) = ([None; 2], 0.0);
        if let Some(([mean, variance], share)) = &self.running {
            task.check_within("the momentum", *share, 0.0..=1.0)?;
            momentum = *share;
            running[0] =
                Some(channels.vector(&mut task, "the running mean", mean, Access::Update)?);
            running[1] = Some(channels.vector(
                &mut task,
                "the running variance",
                variance,
                Access::Update,
            )?);
        }

        let sample = |quarter: usize| {
            channels
                .other_axes
                .iter()
                .fold(x, |sample, &axis| sample.narrow(axis, quarter * dims(&x)[axis] / 4, 1))
                .into()
        };
        let [old_mean, old_variance] =
            running.map(|place| place.map_or(Source::Constant(0.0), Source::from));
        let inputs = [
            x.into(),
            sample(1),
            sample(2),
            sample(3),
            (count as f64).into(),
            self.epsilon.into(),
            momentum.into(),
            old_mean,
            old_variance,
        ];
        let sinks = [&sinks[..], &running.map(|place| place.map(Place::sink))].concat();
        task.passes.reduce(&f::BATCH_STATISTICS, dims(&x), &channels.other_axes, &inputs, &sinks);
        let floor = if self.relu { 0.0 } else { f64::NEG_INFINITY };
        task.passes.map(
            &f::NORMALIZE,
            dims(&x),
            &[x.into(), mean, inverse_deviation, scale, bias, floor.into()],
            &[Some(y)],
        );
        let [output, mean, inverse_deviation] = task.admit(caller)?;
        Ok(BatchNormOutput {
            output: output.expect("a target is always wanted"),
            mean,
            inverse_deviation,
        })
    }
}

/// The gradients of batch normalisation. See [`Scope::batch_norm_backward`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct BatchNormBackward {
    scope: Scope,
    inputs: [Tensor; 5],
    targets: [Option<Target>; 3],
}

/// The gradients of batch normalisation. One that was skipped is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNormGradients {
    /// The gradient of the input, with the input's shape.
    pub input: Option<Tensor>,
    /// The gradient of the scale: `[C]`, in the dtype of the scale.
    pub scale: Option<Tensor>,
    /// The gradient of the bias: `[C]`, in the dtype of the scale.
    pub bias: Option<Tensor>,
}

impl BatchNormBackward {
    /// Sets where each gradient is written. The default is new tensors.
    pub fn gradients(self, input: Output, scale: Output, bias: Output) -> Self {
        Self { targets: [input, scale, bias].map(Output::target), ..self }
    }

    submit_methods!(BatchNormGradients);
}

impl Work for BatchNormBackward {
    type Output = BatchNormGradients;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<BatchNormGradients, AttemptError> {
        let ([input, gradient, scale, mean, inverse_deviation], mut task) =
            (&self.inputs, Assembly::new(&self.scope, "batch_norm_backward"));
        let (channels, x, dtype) =
            (Channels::of(task.op, input)?, task.input("the input", input)?, scale.dtype());
        let dy = task.input_like("the gradient", gradient, &x)?.into();
        let named = [
            ("the mean", mean),
            ("the inverse deviation", inverse_deviation),
            ("the scale", scale),
        ];
        let [mean, inverse_deviation, scale] = channels.inputs(&mut task, named)?;
        let dx = task.optional(&self.targets[0], |task, target| task.output_like(target, &x))?;
        let ([of_scale, of_bias], sinks) =
            channels.results(&mut task, &x, &self.targets[1..], dtype)?;

        let count = (channels.values_each(input) as f64).into();
        let inputs = [x.into(), dy, mean, inverse_deviation, scale, of_scale, of_bias, count];
        task.passes.reduce(
            &f::NORMALIZE_SUMS,
            dims(&x),
            &channels.other_axes,
            &inputs[..4],
            &sinks,
        );
        task.passes.map(&f::NORMALIZE_BACKWARD, dims(&x), &inputs, &[dx]);
        let [input, scale, bias] = task.admit(caller)?;
        Ok(BatchNormGradients { input, scale, bias })
    }
}
