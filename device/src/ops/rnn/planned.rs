//! A run for inference as an op, with the launch that an algorithm has built for it.

use std::sync::Arc;
use std::time::Duration;

use super::operand_indices::OperandIndices;
use super::{Rnn, cpu};
use crate::backend::{GpuLane, Op, Progress, estimate_cost};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::plan::Plan;
use crate::tensor::Operand;

/// Steps cannot overlap, and each takes a GPU at least this long.
const STEP: Duration = Duration::from_micros(2);
/// The host's time for a call, and its extra time for each step of the standard algorithm. The time
/// for a call is overestimated, because the cost that it is compared with is too.
const CALL_LAUNCH: Duration = Duration::from_micros(80);
const STEP_LAUNCH: Duration = Duration::from_micros(14);
/// A graph has a few nodes for each step of each pass. Beyond this many steps it takes too much
/// memory.
const MAX_GRAPHED_STEPS: u32 = 512;

/// What an algorithm builds: everything that is needed for one run on a GPU, except for addresses.
pub(super) trait Launch: Send + Sync + 'static {
    /// Names the algorithm and its variant, for profiles.
    fn algorithm(&self) -> String;

    /// See [`Plan::scratch`].
    fn scratch(&self) -> usize;

    /// See [`Plan::exclusive`].
    fn is_exclusive(&self) -> bool;

    /// # Safety
    /// As for [`Op::issue_on_gpu`], for the `rnn` that this was built for.
    unsafe fn issue(
        &self,
        rnn: &Rnn,
        lane: &mut GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError>;
}

impl Rnn {
    /// Returns the plan that runs this network with `launch`.
    pub(super) fn gpu_plan(&self, launch: impl Launch) -> Plan {
        self.plan(Some(Box::new(launch)))
    }

    pub(super) fn cpu_plan(&self) -> Plan {
        self.plan(None)
    }

    fn serial_steps(&self) -> u32 {
        u32::try_from(self.steps * self.network.layers).unwrap_or(u32::MAX)
    }

    pub(super) fn cost(&self) -> Duration {
        let weights = self.network.weights();
        let flops = 2.0 * weights as f64 * self.positions() as f64;
        let bytes = (weights * self.dtype.size()).saturating_mul(self.steps) / 8;
        estimate_cost(flops, bytes, self.dtype) + STEP * self.serial_steps()
    }

    fn plan(&self, launch: Option<Box<dyn Launch>>) -> Plan {
        let cost = self.cost();
        let launches = self.serial_steps().saturating_mul(self.network.directions() as u32);
        let exclusive = launch.as_ref().is_some_and(|launch| launch.is_exclusive());
        // Exclusive calls cannot overlap on the GPU, and have no launch for each step.
        let launching = match exclusive {
            true => CALL_LAUNCH * self.network.passes() as u32,
            false => CALL_LAUNCH + STEP_LAUNCH * launches,
        };
        Plan {
            scratch: launch.as_ref().map_or(0, |launch| launch.scratch()),
            cost,
            exclusive,
            launch_bound: launches > 0
                && launches <= MAX_GRAPHED_STEPS
                && self.batch > 0
                && cost < launching,
            for_graphs: None,
            op: Arc::new(RnnOp { rnn: self.clone(), launch }),
        }
    }
}

struct RnnOp {
    rnn: Rnn,
    /// This is `None` on the CPU device.
    launch: Option<Box<dyn Launch>>,
}

impl Op for RnnOp {
    fn name(&self) -> &str {
        "rnn"
    }

    fn algorithm(&self) -> Option<String> {
        self.launch.as_ref().map(|launch| launch.algorithm())
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        cpu::forward(&self.rnn, &OperandIndices::of_forward(&self.rnn), &mut host);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let launch = self.launch.as_ref().expect("a plan for a GPU has a launch");
        // SAFETY: the caller meets this function's contract.
        unsafe { launch.issue(&self.rnn, lane, operands) }?;
        Ok(Progress::Issued)
    }
}
