//! The op that runs a program on one of its instances (graph rule 2).

use std::collections::BinaryHeap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::capture::{CapturedGraph, ExecutableGraph};
use super::capture_thread::CaptureThread;
use super::program::Program;
use crate::backend::{GpuDevice, GpuLane, Op, Progress, Timing};
use crate::cpu::{self, Host};
use crate::cuda::GpuMutex;
use crate::error::{DeviceError, catch_panic};
use crate::tensor::{Access, Operand, View};

/// The parts of an instance that exist only on a GPU.
struct GpuState {
    graph: ExecutableGraph,
    /// This keeps the instance's replays from overlapping on the device.
    mutex: GpuMutex,
    last_lane: Option<usize>,
}

pub(super) struct Instance {
    arena: usize,
    /// This is locked while a replay is issued, which on the CPU means for as long as it runs.
    state: Mutex<Option<GpuState>>,
    capture_thread: CaptureThread,
}

impl Instance {
    pub(super) fn on_cpu(arena: usize, capture_thread: CaptureThread) -> Self {
        Self { arena, state: Mutex::new(None), capture_thread }
    }

    /// # Safety
    /// Each step has the operands that its op asks for, and the arena at `arena` is mapped.
    pub(super) unsafe fn on_gpu(
        program: &Program,
        arena: usize,
        poison: bool,
        gpu: &GpuDevice,
        capture_thread: CaptureThread,
    ) -> Result<Self, DeviceError> {
        let tasks = Vec::from_iter((0..program.steps()).map(|step| program.bind(step, arena)));
        let on_gpu = gpu.with_capture_lane(|lane| {
            // SAFETY: the caller meets this function's contract.
            let graph = unsafe { CapturedGraph::new(&tasks, poison, lane) }?.instantiate()?;
            Ok(GpuState { graph, mutex: GpuMutex::new(&lane.stream().context)?, last_lane: None })
        })?;
        Ok(Self { arena, state: Mutex::new(Some(on_gpu)), capture_thread })
    }
}

impl Drop for Instance {
    /// Freeing a graph and its plans takes milliseconds, which neither a caller nor a worker can spare.
    fn drop(&mut self) {
        if let Some(on_gpu) = self.state.get_mut().take() {
            self.capture_thread.drop_later(on_gpu);
        }
    }
}

/// # Safety
/// This thread may read `from` and write `to`, as a task would. They have one shape and one dtype.
pub(super) unsafe fn copy_on_cpu(from: View, to: View) {
    let operands = [(from, Access::Read), (to, Access::Overwrite)].map(|(view, access)| Operand {
        view,
        access,
        fresh: false,
    });
    // SAFETY: the caller meets this function's contract.
    unsafe { Host::new(&operands) }.copy(0, 1);
}

/// The op of a replay. Its operands are those that the program copies in and out, and all memory
/// that it uses by address.
pub(super) struct Replay {
    pub(super) name: &'static str,
    pub(super) program: Arc<Program>,
    /// The instances, newest first, because replays that were submitted earlier cannot choose the
    /// newer ones.
    pub(super) instances: Vec<Arc<Instance>>,
    pub(super) poison: bool,
    pub(super) timing: Timing,
}

/// The address of an instance's arena, and the lock on that instance.
type Locked<'a> = (usize, MutexGuard<'a, Option<GpuState>>);

impl Replay {
    /// Locks the first instance that no other worker has locked, and that `suits`.
    fn try_lock(&self, suits: impl Fn(&Option<GpuState>) -> bool) -> Option<Locked<'_>> {
        self.instances.iter().find_map(|instance| {
            Some((instance.arena, instance.state.try_lock().filter(|state| suits(state))?))
        })
    }

    /// Waits for an instance that is in use. Replays have to share one only if there is too little
    /// memory for one each.
    fn lock_shared(&self, lane: usize) -> Locked<'_> {
        let instance = &self.instances[lane % self.instances.len()];
        (instance.arena, instance.state.lock())
    }

    /// Copies the inputs in, runs the steps, and copies the outputs out.
    fn with_copies(
        &self,
        arena: usize,
        operands: &[Operand],
        copy: impl Fn(View, View) -> Result<(), DeviceError>,
        run_steps: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        self.program.input_copies(operands, arena).try_for_each(|(from, to)| copy(from, to))?;
        run_steps()?;
        self.program.output_copies(operands, arena).try_for_each(|(from, to)| copy(from, to))
    }

    /// Runs all steps, always choosing the latest one that is ready. That finishes a branch while
    /// its data is in the cache, and exposes a missing edge that the order of submission would
    /// hide.
    ///
    /// # Safety
    /// This thread has access to the arena, and to the memory that the program uses by address, as
    /// a task would.
    unsafe fn run_steps(&self, arena: usize) -> Result<(), DeviceError> {
        let steps = &self.program.script.steps;
        let mut blockers: Vec<_> = steps.iter().map(|step| step.after.len()).collect();
        let mut successors = vec![Vec::new(); steps.len()];
        for (index, step) in steps.iter().enumerate() {
            step.after.iter().for_each(|&earlier| successors[earlier].push(index));
        }
        let mut ready: BinaryHeap<_> =
            (0..steps.len()).filter(|&index| blockers[index] == 0).collect();
        while let Some(index) = ready.pop() {
            let task = self.program.bind(index, arena);
            for operand in task.operands.iter().filter(|operand| self.poison && operand.fresh) {
                // SAFETY: the caller meets this function's contract.
                unsafe { cpu::poison(operand) };
            }
            // SAFETY: the caller meets this function's contract.
            let host = unsafe { Host::new(&task.operands) };
            catch_panic(|| task.op.run_on_cpu(host)).map_err(|error| task.annotate(error))?;
            for &successor in &successors[index] {
                blockers[successor] -= 1;
                ready.extend((blockers[successor] == 0).then_some(successor));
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
        let (arena, _locked) = self.try_lock(|_| true).unwrap_or_else(|| self.lock_shared(0));
        let copy = |from, to| {
            // SAFETY: each view is this task's operand or lies in the arena, which the lock
            // reserves for this thread.
            unsafe { copy_on_cpu(from, to) };
            Ok(())
        };
        // SAFETY: the lock reserves the arena for this thread. The memory that the program uses by
        // address is among this task's operands.
        self.with_copies(arena, host.operands(), copy, || unsafe { self.run_steps(arena) })
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let own = Some(lane.index());
        let (arena, mut state) = (self
            .try_lock(|state| state.as_ref().is_some_and(|gpu| gpu.last_lane == own)))
        .or_else(|| self.try_lock(|state| state.as_ref().is_some_and(|gpu| gpu.mutex.is_idle())))
        .unwrap_or_else(|| self.lock_shared(lane.index()));
        let gpu = state.as_mut().expect("a GPU's instances are captured");
        gpu.last_lane = own;
        // SAFETY: the caller's contract covers the operands, and the mutex protects the arena and
        // the graph. The task keeps this op, and with it the instance, until it has completed.
        gpu.mutex.run(lane.stream(), || unsafe {
            self.with_copies(
                arena,
                operands,
                |from, to| lane.copy(&from, &to),
                || gpu.graph.launch(lane),
            )
        })?;
        Ok(Progress::Issued)
    }

    fn timing(&self) -> Option<&Timing> {
        self.program.cost.is_none().then_some(&self.timing)
    }
}
