//! The ops that are built from map and reduce passes. These are all ops but convolutions, RNNs,
//! matrix products, attention, CTC, transfers, fills, copies and `add`.

mod activations;
mod arithmetic;
mod assembly;
mod batch_norm;
mod boxes;
mod cross_entropy;
mod evaluate;
mod norms;
mod optimizers;
mod pooling;
mod random;
mod rearranging;
mod reductions;
mod resample;
mod response_norm;
mod sorting;

use std::fmt;
use std::sync::Arc;

pub use assembly::Term;
pub use batch_norm::{BatchNorm, BatchNormBackward, BatchNormGradients, BatchNormOutput};
pub use boxes::RoiPooling;
pub use gpulanes_device::ops::map_reduce::Combine;
pub use norms::Norm;
pub use optimizers::{Adam, Sgd};
pub use pooling::Pooling;
pub use random::{Dropout, DropoutOutput};
pub use response_norm::Lrn;
pub use sorting::{TopK, TopKOutput};

use self::assembly::Assembly;
use super::target::{Target, target_methods};
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{Error, Scope, Tensor};

type Assemble = dyn Fn(&mut Assembly<'_>, &Target) -> Result<(), Error> + Send + Sync;

/// An op that has one output, and no settings but the arguments of the method that made it.
///
/// Unless that method says otherwise, the output may be exactly the same view as any input of its
/// shape.
#[derive(Clone)]
#[must_use = "it does nothing until it is submitted"]
pub struct Compute {
    scope: Scope,
    op: &'static str,
    assemble: Arc<Assemble>,
    target: Target,
}

impl Compute {
    /// `assemble` must declare `target` as the task's one output.
    fn new(
        scope: &Scope,
        op: &'static str,
        assemble: impl Fn(&mut Assembly<'_>, &Target) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        Self { scope: scope.clone(), op, assemble: Arc::new(assemble), target: Target::default() }
    }

    /// Does the work of another builder, whose output goes to `target`.
    pub(super) fn attempt_for(
        mut self,
        target: &Target,
        caller: Caller,
    ) -> Result<Tensor, AttemptError> {
        self.target = target.clone();
        self.attempt(caller)
    }

    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for Compute {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let mut task = Assembly::new(&self.scope, self.op);
        (self.assemble)(&mut task, &self.target)?;
        let [output] = task.admit(caller)?;
        Ok(output.expect("a target is always wanted"))
    }
}

impl fmt::Debug for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Compute").field(&self.op).finish()
    }
}
