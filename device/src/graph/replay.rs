//! The op that runs a program on one of its instances (rule 2).

use std::collections::BinaryHeap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::{Captured, Port, Program};
use crate::backend::{Op, Progress, Timing};
use crate::cpu::{self, Host};
use crate::cuda::{GpuDevice, GpuLane, Turnstile};
use crate::error::{DeviceError, guarded};
use crate::ops::elementwise::{self, Duplicate};
use crate::planner::Planner;
use crate::tensor::{Access, Operand, View};

/// What an instance has on a GPU.
struct OnGpu {
    graph: Captured,
    /// Keeps its replays apart on the device.
    turnstile: Turnstile,
    last_lane: Option<usize>,
}

pub(super) struct Instance {
    arena: usize,
    /// Locked while a replay is issued, which on the CPU is while it runs.
    seat: Mutex<Option<OnGpu>>,
    planner: Planner,
}

impl Instance {
    pub(super) fn on_cpu(arena: usize, planner: Planner) -> Self {
        Self { arena, seat: Mutex::new(None), planner }
    }

    /// # Safety
    /// As for [`Captured::new`].
    pub(super) unsafe fn on_gpu(
        program: &Program,
        arena: usize,
        poison: bool,
        gpu: &GpuDevice,
        planner: Planner,
    ) -> Result<Self, DeviceError> {
        let on_gpu = gpu.with_planning_lane(|lane| {
            // SAFETY: the caller's promise.
            let graph = unsafe { Captured::new(program, arena, poison, lane) }?;
            Ok(OnGpu { graph, turnstile: lane.new_turnstile()?, last_lane: None })
        })?;
        Ok(Self { arena, seat: Mutex::new(Some(on_gpu)), planner })
    }
}

impl Drop for Instance {
    /// Freeing a graph and its plans takes milliseconds, which neither a caller nor a worker has.
    fn drop(&mut self) {
        if let Some(on_gpu) = self.seat.get_mut().take() {
            self.planner.delegate(move |_| drop(on_gpu));
        }
    }
}

/// The operands are those that the program's ports name, and all memory that it uses by address.
pub(super) struct Replay {
    pub(super) name: &'static str,
    pub(super) program: Arc<Program>,
    /// Newest first, since replays that were submitted earlier cannot choose those.
    pub(super) instances: Vec<Arc<Instance>>,
    pub(super) poison: bool,
    pub(super) timing: Timing,
}

type Seat<'a> = (usize, MutexGuard<'a, Option<OnGpu>>);

impl Replay {
    /// The arena and seat of the first instance that is not being issued and `suits`.
    fn vacant(&self, suits: impl Fn(&Option<OnGpu>) -> bool) -> Option<Seat<'_>> {
        self.instances.iter().find_map(|instance| {
            Some((instance.arena, instance.seat.try_lock().filter(|seat| suits(seat))?))
        })
    }

    /// Only when memory is too short for an instance each do replays have to share one.
    fn shared(&self, lane: usize) -> Seat<'_> {
        let instance = &self.instances[lane % self.instances.len()];
        (instance.arena, instance.seat.lock())
    }

    /// Copies in, runs the steps, and copies out.
    fn between_ports(
        &self,
        arena: usize,
        operands: &[Operand],
        copy: impl Fn(&View, &View) -> Result<(), DeviceError>,
        run_steps: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let inner = |port: &Port| self.program.locate(&port.region, arena);
        let script = &self.program.script;
        script.inputs.iter().try_for_each(|port| copy(&operands[port.operand], &inner(port)))?;
        run_steps()?;
        script.outputs.iter().try_for_each(|port| copy(&inner(port), &operands[port.operand]))
    }

    /// Runs the latest step that is ready, again and again. That finishes a branch while its data
    /// is in the cache, and would show up a missing edge where the order of submission hides it.
    ///
    /// # Safety
    /// This thread has the arena, and the memory that the program uses by address, as a task would.
    unsafe fn run_steps(&self, arena: usize) -> Result<(), DeviceError> {
        let steps = &self.program.script.steps;
        let mut blockers: Vec<_> = steps.iter().map(|step| step.after.len()).collect();
        let mut followers = vec![Vec::new(); steps.len()];
        for (index, step) in steps.iter().enumerate() {
            step.after.iter().for_each(|&earlier| followers[earlier].push(index));
        }
        let mut ready: BinaryHeap<_> =
            (0..steps.len()).filter(|&index| blockers[index] == 0).collect();
        while let Some(index) = ready.pop() {
            let (step, operands) = (&steps[index], self.program.operands(&steps[index], arena));
            for operand in operands.iter().filter(|operand| self.poison && operand.fresh) {
                // SAFETY: the caller's promise.
                unsafe { cpu::poison(operand) };
            }
            // SAFETY: the caller's promise.
            let host = unsafe { Host::new(&operands) };
            guarded(|| step.op.run_on_cpu(host)).map_err(|error| step.blame(error))?;
            for &follower in &followers[index] {
                blockers[follower] -= 1;
                ready.extend((blockers[follower] == 0).then_some(follower));
            }
        }
        Ok(())
    }
}

impl Op for Replay {
    fn name(&self) -> &str {
        self.name
    }

    fn run_on_cpu(&self, host: Host<'_>) -> Result<(), DeviceError> {
        let (arena, _seat) = self.vacant(|_| true).unwrap_or_else(|| self.shared(0));
        let copy = |from: &View, to: &View| {
            let operands = [(*from, Access::Read), (*to, Access::Overwrite)]
                .map(|(view, access)| Operand { view, access, fresh: false });
            // SAFETY: each is this task's operand or lies in the arena, which the seat makes ours.
            Duplicate.run_on_cpu(unsafe { Host::new(&operands) })
        };
        // SAFETY: as above. What the program uses by address is among this task's operands.
        self.between_ports(arena, host.operands(), copy, || unsafe { self.run_steps(arena) })
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let own = Some(lane.index());
        let (arena, mut seat) = (self
            .vacant(|seat| seat.as_ref().is_some_and(|gpu| gpu.last_lane == own)))
        .or_else(|| self.vacant(|seat| seat.as_ref().is_some_and(|gpu| gpu.turnstile.is_clear())))
        .unwrap_or_else(|| self.shared(lane.index()));
        let gpu = seat.as_mut().expect("a GPU's instances are captured");
        gpu.last_lane = own;
        // SAFETY: the caller's promise covers the operands, and the turnstile the arena and the
        // graph. The task keeps this op, and with it the instance, until it has completed.
        lane.pass(&gpu.turnstile, || unsafe {
            self.between_ports(
                arena,
                operands,
                |from, to| elementwise::copy(lane, from, to),
                || gpu.graph.launch(lane),
            )
        })?;
        Ok(Progress::Issued)
    }

    fn timing(&self) -> Option<&Timing> {
        self.program.cost.is_none().then_some(&self.timing)
    }
}
