//! Tapes, which hold what a forward pass saves for the backward passes.

use std::fmt;
use std::sync::Arc;

use gpulanes_device::Access;
use gpulanes_device::ops::rnn::Role;
use gpulanes_device::ops::rnn::training::{Forward, retains};

use super::NAMES;
use crate::submit::TaskSpec;
use crate::{Error, Scope, Tensor};

/// What one training run saves for [`Scope::rnn_backward_data`], which consumes it.
///
/// The tape owns the run's saved activations (cuDNN's reserve space), which return to the pool when
/// it is dropped. It also holds the input, the weights, the initial states and the output. If a
/// task is submitted that writes the buffer of any of those, both backward passes are refused. A
/// tape that is made in a recording can be used only in that recording, and any other tape only
/// outside recordings.
///
/// ```
/// # use gpulanes::{Error, Scope, Tensor, ops::RnnTape};
/// fn backward(rt: &Scope, tape: RnnTape) -> Result<Tensor, Error> {
///     let gradients = rt.rnn_backward_data(tape).submit()?;
///     rt.rnn_backward_weights(gradients.tape).submit()
/// }
/// ```
///
/// There is no second backward pass:
///
/// ```compile_fail,E0382
/// # use gpulanes::{Scope, ops::RnnTape};
/// fn twice(rt: &Scope, tape: RnnTape) {
///     let first = rt.rnn_backward_data(tape).submit();
///     let second = rt.rnn_backward_data(tape).submit();
/// }
/// ```
///
/// ```compile_fail,E0599
/// # use gpulanes::ops::RnnTape;
/// fn duplicate(tape: RnnTape) -> [RnnTape; 2] {
///     [tape.clone(), tape]
/// }
/// ```
///
/// The pass for the weights cannot come before the pass for the data:
///
/// ```compile_fail,E0308
/// # use gpulanes::{Scope, ops::RnnTape};
/// fn too_early(rt: &Scope, tape: RnnTape) {
///     let gradient = rt.rnn_backward_weights(tape).submit();
/// }
/// ```
#[derive(Debug)]
pub struct RnnTape(pub(super) Arc<Record>);

/// An [`RnnTape`] after its backward pass for data. [`Scope::rnn_backward_weights`] consumes it.
///
/// ```compile_fail,E0382
/// # use gpulanes::{Scope, ops::RnnWeightTape};
/// fn twice(rt: &Scope, tape: RnnWeightTape) {
///     let first = rt.rnn_backward_weights(tape).submit();
///     let second = rt.rnn_backward_weights(tape).submit();
/// }
/// ```
#[derive(Debug)]
pub struct RnnWeightTape(pub(super) Arc<Record>);

#[derive(Clone)]
pub(super) struct Record {
    pub(super) forward: Arc<Forward>,
    reserve: Tensor,
    /// The operands that are read again, with their names and their versions after the forward pass.
    retained: Vec<(&'static str, Tensor, u64)>,
}

impl Record {
    /// `operands` are those of the forward pass, indexed by role up to the output, each with its
    /// version after that pass.
    pub(super) fn new(
        forward: Arc<Forward>,
        reserve: Tensor,
        operands: [Option<(&Tensor, u64)>; 5],
    ) -> Self {
        let retain = |(role, operand): (Role, Option<(&Tensor, u64)>)| {
            let (tensor, version) = operand.filter(|_| retains(forward.rnn(), role))?;
            Some((NAMES[role as usize], tensor.clone(), version))
        };
        let retained = Role::ALL.into_iter().zip(operands).filter_map(retain).collect();
        Self { forward, reserve, retained }
    }

    /// The tape as it is once `spec` is admitted. That task's outputs may share a buffer with the
    /// retained operands, but never overlap them.
    pub(super) fn after(&self, spec: &TaskSpec<'_>) -> Self {
        let mut record = self.clone();
        record
            .retained
            .iter_mut()
            .for_each(|(_, tensor, version)| *version = spec.version_after(tensor));
        record
    }

    /// The spec of a backward task, in which only the tape's operands are declared so far.
    pub(super) fn spec<'a>(&'a self, scope: &'a Scope, op: &'a str) -> Result<TaskSpec<'a>, Error> {
        scope.check_usable(op, "the tape", &self.reserve)?;
        if scope.recorder.is_some() && !self.reserve.is_recorded() {
            let problem = "each replay needs a tape of its own; record the forward pass too";
            return Err(Error::recording(op, problem));
        }
        let mut spec = TaskSpec::new(scope, op);
        for (name, tensor, version) in &self.retained {
            if scope.version_of(tensor) != *version {
                return Err(Error::Stale { op: op.into(), operand: (*name).into() });
            }
            spec.reads(name, tensor);
            spec.assumes(tensor, *version);
        }
        spec.uses("the tape", &self.reserve, Access::Update);
        Ok(spec)
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes for {:?}", self.reserve.0.view.bytes(), self.forward.rnn().network)
    }
}
