//! A program on one arena. On a GPU that is a CUDA graph with the arena's addresses.

use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;

use super::arena::ArenaLock;
use super::capture::{BoundTask, CapturedGraph, ExecutableGraph};
use super::capture_thread::CaptureThread;
use super::copy_node::{self, CopyNode, Placeholder};
use super::program::Program;
use crate::backend::{GpuDevice, GpuLane};
use crate::cuda::GpuMutex;
use crate::error::DeviceError;
use crate::kernel::builtin::ViewCopy;

/// The parts of an instance that exist only on a GPU.
struct GpuState {
    graph: ExecutableGraph,
    /// The nodes that copy in and out. There is none where the program has no such copy.
    copy_nodes: [Option<CopyNode>; 2],
    /// This keeps the replays on the arena from overlapping on the device.
    mutex: Arc<GpuMutex>,
}

pub(super) struct Instance {
    pub(super) arena: Arc<ArenaLock>,
    /// This is locked only under the arena's lock, so nobody waits for it.
    on_gpu: Mutex<Option<GpuState>>,
    capture_thread: CaptureThread,
}

impl Instance {
    pub(super) fn on_cpu(arena: Arc<ArenaLock>, capture_thread: CaptureThread) -> Self {
        Self { arena, on_gpu: Mutex::new(None), capture_thread }
    }

    /// # Safety
    /// Each step has the operands that its op asks for, and the arena is mapped.
    pub(super) unsafe fn on_gpu(
        program: &Program,
        arena: Arc<ArenaLock>,
        poison: bool,
        gpu: &GpuDevice,
        capture_thread: CaptureThread,
    ) -> Result<Self, DeviceError> {
        let copies = [&program.script.inputs, &program.script.outputs];
        let ends = copies.map(|it| (!it.is_empty()).then_some(Placeholder(it.len())));
        let tasks = between(&ends, (0..program.steps()).map(|it| program.bind(it, arena.address)));
        let on_gpu = gpu.with_capture_lane(|lane| {
            // SAFETY: the caller meets this function's contract.
            let captured = unsafe { CapturedGraph::new(&tasks, poison, lane) }?;
            let node = |placeholder: &Option<_>, nodes: Option<&Vec<_>>| {
                let both = placeholder.as_ref().zip(nodes);
                both.map(|(placeholder, nodes)| CopyNode::new(placeholder, nodes)).transpose()
            };
            let copy_nodes =
                [node(&ends[0], captured.ends.first())?, node(&ends[1], captured.ends.last())?];
            let mutex = arena.gpu_mutex(|| GpuMutex::new(&lane.stream().context))?;
            Ok(GpuState { graph: captured.instantiate()?, copy_nodes, mutex })
        })?;
        Ok(Self { arena, on_gpu: Mutex::new(Some(on_gpu)), capture_thread })
    }

    /// Enqueues one replay with its copies in and out.
    ///
    /// # Safety
    /// The caller has locked the arena. As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with the copies'
    /// views and the memory that the program uses by address. `self` lives until the work has finished.
    pub(super) unsafe fn launch(
        &self,
        lane: &GpuLane,
        inputs: impl Iterator<Item = ViewCopy>,
        outputs: impl Iterator<Item = ViewCopy>,
    ) -> Result<(), DeviceError> {
        let mut state = self.on_gpu.lock();
        let GpuState { graph, copy_nodes: [first, last], mutex } =
            state.as_mut().expect("a GPU's instances are captured");
        // SAFETY: the caller meets this function's contract, the nodes are the graph's, and the mutex protects
        // the arena and the graph.
        unsafe {
            let before = first.as_mut().map(|it| it.set(graph, lane, inputs)).transpose()?;
            let after = last.as_mut().map(|it| it.set(graph, lane, outputs)).transpose()?;
            mutex.run(lane.stream(), || {
                copy_node::enqueue(lane, &before.unwrap_or_default())?;
                graph.launch(lane)?;
                copy_node::enqueue(lane, &after.unwrap_or_default())
            })
        }
    }
}

/// Returns `steps` with the first of `ends` before them all, and the last after them all.
fn between<'a>(
    [first, last]: &'a [Option<Placeholder>; 2],
    steps: impl Iterator<Item = BoundTask<'a>>,
) -> Vec<BoundTask<'a>> {
    let task = |op: &'a Placeholder, after| BoundTask {
        op,
        operands: Vec::new(),
        blas_workspace: None,
        after,
        exclusive: false,
        location: Location::caller(),
    };
    let mut tasks = Vec::from_iter(first.iter().map(|op| task(op, Vec::new())));
    let shift = tasks.len();
    for mut step in steps {
        step.after.iter_mut().for_each(|earlier| *earlier += shift);
        if step.after.is_empty() {
            step.after.extend(0..shift);
        }
        tasks.push(step);
    }
    let mut is_leaf = vec![true; tasks.len()];
    tasks.iter().flat_map(|task| &task.after).for_each(|&earlier| is_leaf[earlier] = false);
    let leaves = Vec::from_iter((0..tasks.len()).filter(|&index| is_leaf[index]));
    tasks.extend(last.as_ref().map(|op| task(op, leaves)));
    tasks
}

impl Drop for Instance {
    /// Freeing a graph and its plans takes milliseconds, which neither a caller nor a worker can spare.
    fn drop(&mut self) {
        if let Some(on_gpu) = self.on_gpu.get_mut().take() {
            self.capture_thread.drop_later(on_gpu);
        }
    }
}
