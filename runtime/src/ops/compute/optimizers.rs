//! Steps that update a weight or its gradient in place, by PyTorch's equations.

use gpulanes_device::Access;
use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::ops::map_reduce::{Place, Sink, Source};

use super::assembly::{Assembly, dims};
use super::{Compute, Term};
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{DType, Error, Layout, Scope, Tensor};

/// The operands and settings that all optimisers share.
#[derive(Clone, Debug)]
struct Update {
    scope: Scope,
    weight: Tensor,
    gradient: Tensor,
    rate: Term,
    decay: f64,
}

impl Update {
    fn new(scope: &Scope, weight: &Tensor, gradient: &Tensor, rate: Term) -> Self {
        Self {
            scope: scope.clone(),
            weight: weight.clone(),
            gradient: gradient.clone(),
            rate,
            decay: 0.0,
        }
    }

    /// Starts the task. Returns it with the weight, and with the inputs that every optimiser's
    /// formula starts with.
    fn start(&self, op: &'static str) -> Result<(Assembly<'_>, Place, Vec<Source>), Error> {
        let (mut task, shape) = (Assembly::new(&self.scope, op), self.weight.shape());
        task.check_within("the weight decay", self.decay, 0.0..)?;
        let weight = task.floats("the weight", &self.weight, shape, Access::Update)?;
        let gradient = task.floats("the gradient", &self.gradient, shape, Access::Read)?;
        let inputs = vec![
            weight.into(),
            gradient.into(),
            task.scalar("the learning rate", &self.rate)?,
            self.decay.into(),
        ];
        Ok((task, weight, inputs))
    }
}

impl Scope {
    /// One step of gradient descent on `weight`, in place. `rate` is a number or a tensor of one element.
    ///
    /// Here and in [`adam`](Self::adam), each tensor may have its own dtype of floats.
    pub fn sgd(&self, weight: &Tensor, gradient: &Tensor, rate: impl Into<Term>) -> Sgd {
        Sgd { update: Update::new(self, weight, gradient, rate.into()), momentum: None }
    }

    /// One step of Adam on `weight`, in place. `rate` is a number or a tensor of one element.
    ///
    /// The state starts as zeros, and is updated too: `mean` and `square` are shaped like the weight,
    /// and `steps` is one `i64` or `i32` that has no axes. Each weight needs all three of its own.
    pub fn adam(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        rate: impl Into<Term>,
        mean: &Tensor,
        square: &Tensor,
        steps: &Tensor,
    ) -> Adam {
        Adam {
            update: Update::new(self, weight, gradient, rate.into()),
            state: [mean, square, steps].map(Tensor::clone),
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            decoupled_decay: 0.0,
        }
    }

    /// Scales `gradients` in place, so that their Euclidean norm as one vector is at most `limit`. The
    /// result is that norm before the scaling. It has no axes, and is in `f32` unless a gradient is in
    /// `f64`.
    ///
    /// The factor is `min(1, limit / (norm + 1e-6))`, so one NaN spoils all gradients. They may differ in
    /// shape and dtype, and must not overlap. `limit` is a number or a tensor of one element.
    pub fn clip_by_global_norm<'a>(
        &self,
        gradients: impl IntoIterator<Item = &'a Tensor>,
        limit: impl Into<Term>,
    ) -> Compute {
        let (gradients, limit) = (Vec::from_iter(gradients.into_iter().cloned()), limit.into());
        Compute::new(self, "clip_by_global_norm", move |task, target| {
            limit
                .0
                .as_ref()
                .map_or_else(|&it| task.check_within("the limit", it, 0.0..), |_| Ok(()))?;
            let limit = task.scalar("the limit", &limit)?;
            let declare = |it: &Tensor| task.floats("a gradient", it, it.shape(), Access::Update);
            let gradients = gradients.iter().map(declare).collect::<Result<Vec<_>, _>>()?;
            let is_wide = gradients.iter().any(|gradient| gradient.dtype() == DType::F64);
            let dtype = if is_wide { DType::F64 } else { DType::F32 };
            let norm = task.output(target, dtype, &[], Layout::RowMajor)?;

            let squares = task.temporary(&norm.place, &[])?;
            task.passes.map(&f::CONVERT, &[], &[0.0.into()], &[Some(squares.sink())]);
            for &gradient in &gradients {
                let (axes, sum) = (
                    Vec::from_iter(0..dims(&gradient).len()),
                    Sink { place: squares, accumulate: true },
                );
                task.passes.reduce(
                    &f::DOT,
                    dims(&gradient),
                    &axes,
                    &[gradient.into(); 2],
                    &[Some(sum)],
                );
            }
            for &gradient in &gradients {
                let inputs = [gradient.into(), squares.into(), limit];
                task.passes.map(
                    &f::CLIP_BY_NORM,
                    dims(&gradient),
                    &inputs,
                    &[Some(gradient.sink())],
                );
            }
            task.passes.map(&f::SQRT, &[], &[squares.into()], &[Some(norm)]);
            Ok(())
        })
    }
}

/// A step of gradient descent, which returns the weight. See [`Scope::sgd`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Sgd {
    update: Update,
    momentum: Option<(Tensor, f64)>,
}

impl Sgd {
    /// Steps along `velocity = momentum·velocity + gradient`. The velocity starts as zeros.
    pub fn momentum(self, velocity: &Tensor, momentum: f64) -> Self {
        Self { momentum: Some((velocity.clone(), momentum)), ..self }
    }

    /// Adds this multiple of the weight to its gradient first. The default is none.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.update.decay = decay;
        self
    }

    submit_methods!(Tensor);
}

impl Work for Sgd {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.update.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let (mut task, weight, mut inputs) = self.update.start("sgd")?;
        let momentum = self.momentum.as_ref().map_or(0.0, |(_, momentum)| *momentum);
        task.check_within("the momentum", momentum, 0.0..)?;
        let declare = |(velocity, _): &(Tensor, f64)| {
            task.floats("the velocity", velocity, dims(&weight), Access::Update)
        };
        let velocity = self.momentum.as_ref().map(declare).transpose()?;
        inputs.extend([velocity.map_or(Source::Constant(0.0), Source::from), momentum.into()]);
        task.passes.map(
            &f::SGD,
            dims(&weight),
            &inputs,
            &[Some(weight.sink()), velocity.map(Place::sink)],
        );
        task.admit(caller).map(|[]| self.update.weight.clone())
    }
}

/// A step of Adam, which returns the weight. See [`Scope::adam`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Adam {
    update: Update,
    state: [Tensor; 3],
    betas: [f64; 2],
    epsilon: f64,
    decoupled_decay: f64,
}

impl Adam {
    /// Sets the decay rates of the running mean and of the running square. The defaults are 0.9 and
    /// 0.999.
    pub fn betas(self, mean: f64, square: f64) -> Self {
        Self { betas: [mean, square], ..self }
    }

    /// Sets the number that is added to the denominator. The default is 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Multiplies the weight by `1 - rate · decay` before the step, which makes this AdamW. The default
    /// is none.
    pub fn decoupled_weight_decay(self, decay: f64) -> Self {
        Self { decoupled_decay: decay, ..self }
    }

    /// Adds this multiple of the weight to its gradient first. The default is none.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.update.decay = decay;
        self
    }

    submit_methods!(Tensor);
}

impl Work for Adam {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.update.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let ((mut task, weight, mut inputs), [mean, square, steps]) =
            (self.update.start("adam")?, &self.state);
        self.betas.iter().try_for_each(|&beta| task.check_within("a beta", beta, 0.0..1.0))?;
        task.check_within("epsilon", self.epsilon, 0.0..)?;
        task.check_within("the decoupled weight decay", self.decoupled_decay, 0.0..)?;
        let mean = task.floats("the mean", mean, dims(&weight), Access::Update)?;
        let square = task.floats("the square", square, dims(&weight), Access::Update)?;
        steps.expect_integers(task.op, "the count of steps", &[])?;
        let steps = task.disjoint("the count of steps", steps, Access::Update);
        let [first, second] = self.betas;
        inputs.extend([mean, square, steps].map(Source::from));
        inputs.extend(
            [
                1.0 - first,
                1.0 - second,
                first.ln(),
                second.ln(),
                self.epsilon,
                self.decoupled_decay,
            ]
            .map(Source::from),
        );
        task.passes.increment(steps);
        task.passes.map(
            &f::ADAM,
            dims(&weight),
            &inputs,
            &[weight, mean, square].map(|place| Some(place.sink())),
        );
        task.admit(caller).map(|[]| self.update.weight.clone())
    }
}
