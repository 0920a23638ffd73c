//! A route's cuDNN plan, which belongs to the handle that built it.

use std::ops::Range;

use super::gpu::Route;
use super::{Conv, MAX_BATCH};
use crate::cuda::cudnn::Handle;
use crate::cuda::cudnn::backend::Plan;
use crate::cuda::cudnn::bindings::Bindings;
use crate::cuda::{Calls, GpuDevice, GpuLane, PlanId};
use crate::error::DeviceError;

/// One lane's plan for a route.
pub(super) struct LanePlan {
    /// Not the route's: a plan that is built again is another.
    id: PlanId,
    plan: Plan,
    /// Its place among the route's engines.
    engine: usize,
    has_run: bool,
}

impl LanePlan {
    pub(super) fn build(route: &Route, handle: &Handle, skip: usize) -> Result<Self, DeviceError> {
        let (index, plan) =
            route.staging.call.build(handle, &route.engines[skip..], route.workspace)?;
        Ok(Self { id: PlanId::unique(), plan, engine: skip + index, has_run: false })
    }

    /// # Safety
    /// As for [`Plan::execute`].
    pub(super) unsafe fn execute(
        &mut self,
        route: &Route,
        calls: Calls<'_>,
        addresses: &[usize],
        workspace: usize,
    ) -> Result<(), DeviceError> {
        let handle = calls.cudnn;
        loop {
            let bindings = calls.bindings.get(handle.api, self.id, addresses, workspace)?;
            // SAFETY: the caller's promise.
            match unsafe { self.plan.execute(handle, bindings) } {
                // Some engines only find out now that they cannot run the call.
                Err(error @ DeviceError::Unsupported(_)) if !self.has_run => {
                    *self = Self::build(route, handle, self.engine + 1).or(Err(error))?;
                }
                outcome => {
                    self.has_run = true;
                    return outcome;
                }
            }
        }
    }
}

/// cuDNN's plan for a convolution, bound to fixed addresses: the baseline of the benchmarks.
pub struct BareConv {
    bindings: Bindings,
    plan: LanePlan,
}

impl BareConv {
    /// `addresses` are those of the operands.
    pub fn new(
        conv: &Conv,
        gpu: &GpuDevice,
        lane: &GpuLane,
        addresses: &[usize],
        workspace: Range<usize>,
    ) -> Result<Self, DeviceError> {
        let route = Route::choose(conv, gpu, usize::MAX)?;
        if route.staging.own_epilogue
            || conv.x.geometry.dims[0] > MAX_BATCH
            || route.scratch() > route.workspace.min(workspace.len())
        {
            let problem = format!("this is no single cuDNN call within its workspace: {conv:?}");
            return Err(DeviceError::Unsupported(problem));
        }
        let bindings = Bindings::new(lane.cudnn()?.api, addresses, workspace.start)?;
        Ok(Self { bindings, plan: LanePlan::build(&route, lane.cudnn()?, 0)? })
    }

    /// Makes the one cuDNN call.
    ///
    /// # Safety
    /// `lane` is the one that this was made for, and is attached to this thread. The addresses stay
    /// mapped, and `self` lives, until the work has finished.
    pub unsafe fn launch(&self, lane: &GpuLane) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.plan.plan.execute(lane.cudnn()?, &self.bindings) }
    }
}
