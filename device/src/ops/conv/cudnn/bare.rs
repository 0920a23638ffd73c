//! A convolution as one cuDNN call without the scheduler, for the benchmarks to compare with.

use std::ops::Range;

use super::lane_plan::LanePlan;
use super::launch::CudnnLaunch;
use super::staging::Strategy;
use crate::backend::{GpuDevice, GpuLane};
use crate::cuda::cudnn::bindings::Bindings;
use crate::error::DeviceError;
use crate::ops::conv::planned::Launch;
use crate::ops::conv::{Conv, MAX_BATCH};
use crate::plan::Target;

/// cuDNN's plan for a convolution, bound to fixed addresses: the baseline of the benchmarks.
pub struct BareConv {
    bindings: Bindings,
    plan: LanePlan,
}

impl BareConv {
    /// Builds the plan. `addresses` holds the address of each operand.
    pub fn new(
        conv: &Conv,
        gpu: &GpuDevice,
        lane: &GpuLane,
        addresses: &[usize],
        workspace: Range<usize>,
    ) -> Result<Self, DeviceError> {
        let target = Target { gpu, memory_limit: usize::MAX };
        let launch = CudnnLaunch::choose_among(conv, [Strategy::fused()].into_iter(), target)?;
        if launch.staging.own_epilogue
            || conv.epilogue.as_floor().is_none()
            || conv.x.geometry.dims[0] > MAX_BATCH
            || launch.scratch() > launch.choice.workspace.min(workspace.len())
        {
            let problem = format!(
                "this convolution is not a single cuDNN call within the workspace: {conv:?}"
            );
            return Err(DeviceError::Unsupported(problem));
        }
        let bindings = Bindings::new(lane.cudnn()?.api, addresses, workspace.start)?;
        Ok(Self { bindings, plan: LanePlan::build(&launch.choice, lane.cudnn()?, 0)? })
    }

    /// Makes the one cuDNN call.
    ///
    /// # Safety
    /// `lane` is the one that this was made for, and is attached to this thread. The addresses stay
    /// mapped, and `self` lives, until the work has finished.
    pub unsafe fn launch(&self, lane: &GpuLane) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract.
        unsafe { self.plan.plan.execute(lane.cudnn()?, &self.bindings) }
    }
}
