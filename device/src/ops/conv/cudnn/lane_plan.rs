//! The cuDNN plan of a call. It belongs to the handle that built it, so each lane has its own.

use super::call::Call;
use crate::cuda::cudnn::Handle;
use crate::cuda::cudnn::backend::{Engine, Plan};
use crate::cuda::{Calls, PlanId};
use crate::error::DeviceError;

/// The call and the engines from which every lane builds its own plan.
#[derive(Clone)]
pub(super) struct Choice {
    pub(super) id: PlanId,
    pub(super) call: Call,
    /// The engines to try, of which the first that works is used. This is empty if there is nothing
    /// to multiply.
    pub(super) engines: Vec<Engine>,
    pub(super) workspace: usize,
}

/// One lane's plan for a [`Choice`].
pub(super) struct LanePlan {
    /// This id differs from that of the choice, because a plan that is built again needs new
    /// bindings.
    id: PlanId,
    pub(super) plan: Plan,
    /// The index of the plan's engine among the choice's engines.
    engine: usize,
    has_run: bool,
}

impl LanePlan {
    pub(super) fn build(
        choice: &Choice,
        handle: &Handle,
        skip: usize,
    ) -> Result<Self, DeviceError> {
        let (index, plan) = choice.call.build(handle, &choice.engines[skip..], choice.workspace)?;
        Ok(Self { id: PlanId::unique(), plan, engine: skip + index, has_run: false })
    }

    /// # Safety
    /// As for [`Plan::execute`].
    pub(super) unsafe fn execute(
        &mut self,
        choice: &Choice,
        calls: Calls<'_>,
        addresses: &[usize],
        workspace: usize,
    ) -> Result<(), DeviceError> {
        let handle = calls.cudnn;
        loop {
            let bindings = calls.bindings.get(handle.api, self.id, addresses, workspace)?;
            // SAFETY: the caller meets this function's contract.
            match unsafe { self.plan.execute(handle, bindings) } {
                // Some engines report only at launch that they cannot run the call.
                Err(error @ DeviceError::Unsupported(_)) if !self.has_run => {
                    *self = Self::build(choice, handle, self.engine + 1).or(Err(error))?;
                }
                outcome => {
                    self.has_run = true;
                    return outcome;
                }
            }
        }
    }
}
