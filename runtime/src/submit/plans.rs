//! Gets a task's plan from the device, or in a dry run only asks for it.

use gpulanes_device::SubmitError;
use gpulanes_device::ops::map_reduce::MapReduce;
use gpulanes_device::plan::{KernelChoice, Plan, PlanSlot, Problem};

use crate::Scope;

impl Scope {
    /// The plan for `problem`. A dry run gets the CPU's as a placeholder, which is never run.
    #[inline]
    pub(crate) fn plan(
        &self,
        problem: &impl Problem,
        slot: &mut PlanSlot,
    ) -> Result<Plan, SubmitError> {
        if self.is_dry_run() {
            self.device().prefetch_plan(problem, self.kernel_choice());
            return Ok(problem.on_cpu());
        }
        self.device().plan(problem, self.kernel_choice(), slot)
    }

    /// The plan that runs `passes`. In a dry run, it may still lack its kernels.
    pub(crate) fn plan_map_reduce(&self, mut passes: MapReduce) -> Result<Plan, SubmitError> {
        if self.is_dry_run() {
            self.device().prefetch_kernels(&mut passes, self.kernel_choice());
            return Ok(passes.into_plan());
        }
        self.device().plan_map_reduce(passes, self.kernel_choice())
    }

    #[inline]
    fn kernel_choice(&self) -> KernelChoice {
        self.recorder.as_ref().map(|recorder| recorder.kernel_choice()).unwrap_or_default()
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.is_dry_run)
    }
}
