//! The op that runs a program one step at a time, and times each.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::capture::{BoundTask, CapturedGraph};
use super::program::Program;
use super::timing::{SingleRun, time_graph};
use crate::backend::{Backend, GpuDevice, GpuLane, Op, Progress};
use crate::cpu::Host;
use crate::error::{DeviceError, catch_panic};
use crate::tensor::{Access, Operand};

/// The time and the kernels of one recorded task.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskProfile {
    /// The name of the task's op.
    pub op: String,
    /// The algorithm that runs the task on a GPU, if its op has several.
    pub algorithm: Option<String>,
    /// The kernels that the task launches, in order. There are none on the CPU.
    pub kernels: Vec<String>,
    /// How long the task takes with the device to itself.
    pub time: Duration,
}

/// The op that profiles a program. Its operands are the program's inputs, the memory that the
/// program uses by address, and scratch memory for the arena. It writes only the arena, and blocks
/// its lane's worker while it runs.
pub struct Profiler {
    pub(super) program: Arc<Program>,
    /// This is a weak reference, because the caller keeps this op, perhaps beyond the device's
    /// shutdown.
    pub(super) backend: Weak<dyn Backend>,
    pub(super) results: OnceLock<Vec<TaskProfile>>,
}

impl Profiler {
    /// Returns the number of bytes of scratch memory that the op needs.
    pub fn scratch(&self) -> usize {
        self.program.arena_bytes().max(1)
    }

    /// Returns a profile for each step, once the op has succeeded.
    pub fn results(&self) -> Option<&[TaskProfile]> {
        self.results.get().map(Vec::as_slice)
    }

    fn profile_steps(
        &self,
        arena: usize,
        mut profile: impl FnMut(&BoundTask<'_>) -> Result<TaskProfile, DeviceError>,
    ) -> Result<(), DeviceError> {
        let profiles = (0..self.program.steps()).map(|step| {
            let task = BoundTask { after: Vec::new(), ..self.program.bind(step, arena) };
            catch_panic(|| profile(&task)).map_err(|error| task.annotate(error))
        });
        let profiles = profiles.collect::<Result<_, _>>()?;
        self.results.get_or_init(|| profiles);
        Ok(())
    }
}

impl Op for Profiler {
    fn name(&self) -> &str {
        "profile"
    }

    fn run_on_cpu(&self, host: Host<'_>) -> Result<(), DeviceError> {
        let operands = host.operands();
        let arena = operands[operands.len() - 1].address;
        for (from, to) in self.program.input_copies(operands, arena) {
            // SAFETY: the source is this task's operand, and the destination lies in its scratch memory.
            unsafe { super::replay::copy_on_cpu(from, to) };
        }
        self.profile_steps(arena, |task| {
            let start = Instant::now();
            // SAFETY: a step's operands lie in the arena, or are among this task's and only read.
            task.op.run_on_cpu(unsafe { Host::new(&task.operands) })?;
            let (op, time) = (task.op.name().into(), start.elapsed());
            Ok(TaskProfile { op, algorithm: None, kernels: Vec::new(), time })
        })
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let backend = self.backend.upgrade().ok_or(DeviceError::Closed)?;
        let gpu = backend.as_gpu().expect("the lane is a GPU's");
        let arena = operands[operands.len() - 1].address;
        for (from, to) in self.program.input_copies(operands, arena) {
            // SAFETY: the source is this task's operand, and the destination lies in its scratch memory.
            unsafe { lane.copy(&from, &to) }?;
        }
        // SAFETY: a step's operands lie in the arena, or are among this task's and only read.
        self.profile_steps(arena, |task| unsafe { profile_on_gpu(task, gpu, lane) })?;
        Ok(Progress::Issued)
    }
}

/// # Safety
/// The task has the operands that its op asks for, and work on `lane` may use them.
unsafe fn profile_on_gpu(
    task: &BoundTask<'_>,
    gpu: &GpuDevice,
    lane: &GpuLane,
) -> Result<TaskProfile, DeviceError> {
    // SAFETY: the caller meets this function's contract.
    let capture = |tasks: &[BoundTask<'_>]| unsafe {
        gpu.with_capture_lane(|capture_lane| CapturedGraph::new(tasks, false, capture_lane))
    };
    let alone = std::slice::from_ref(task);
    let graph = capture(alone)?;
    let kernels = graph.graph.kernel_names()?;
    // SAFETY: the caller meets this function's contract. Each timing waits for the stream before
    // its graph is dropped.
    let time = unsafe {
        if is_repeatable(task) {
            let repeated = SingleRun::of(graph, lane)?.repeated(alone);
            time_graph(capture(&repeated)?, 3, lane)? / repeated.len() as u32
        } else {
            let graph = graph.instantiate()?;
            lane.time_once(|| graph.launch(lane))?
        }
    };
    Ok(TaskProfile { op: task.op.name().into(), algorithm: task.op.algorithm(), kernels, time })
}

/// Returns whether running `task` again leaves the same values. Later steps may rely on those
/// values, for example on an index that must stay in range.
fn is_repeatable(task: &BoundTask<'_>) -> bool {
    let is_read = |address| {
        task.operands.iter().any(|other| other.access == Access::Read && other.address == address)
    };
    task.operands.iter().all(|operand| match operand.access {
        Access::Read | Access::Scratch => true,
        Access::Overwrite => !is_read(operand.address),
        Access::Update => false,
    })
}
