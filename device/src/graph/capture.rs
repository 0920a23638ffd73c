//! Turns tasks into a CUDA graph.

use std::panic::Location;
use std::time::Instant;

use crate::backend::{GpuLane, Op, Stream};
use crate::cuda::graph::{Capture, Executable, Graph, Node};
use crate::cuda::{Lane, LanePlan};
use crate::error::DeviceError;
use crate::tensor::Operand;

/// A task whose operands have their final addresses.
#[derive(Clone)]
pub(crate) struct BoundTask<'a> {
    pub(crate) op: &'a dyn Op,
    pub(crate) operands: Vec<Operand>,
    /// The address and length of the workspace for the lane's cuBLAS handle.
    pub(crate) blas_workspace: Option<(usize, usize)>,
    /// The indices of the earlier tasks that this task must follow.
    pub(crate) after: Vec<usize>,
    /// See [`Job::exclusive`](crate::Job::exclusive).
    pub(crate) exclusive: bool,
    pub(crate) location: &'static Location<'static>,
}

impl BoundTask<'_> {
    /// Adds the task's name and location to `error`, unless the error is about the whole device.
    pub(super) fn annotate(&self, error: DeviceError) -> DeviceError {
        match error {
            DeviceError::Fatal { .. } | DeviceError::Step { .. } => error,
            _ => DeviceError::Step {
                name: self.op.name().into(),
                location: self.location,
                cause: Box::new(error),
            },
        }
    }

    /// # Safety
    /// The task has the operands that its op asks for, and the lane's stream is capturing.
    unsafe fn issue(&self, poison: bool, lane: &mut GpuLane) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract, and nothing runs until the graph is
        // launched.
        unsafe {
            lane.cublas()?.set_workspace(self.blas_workspace)?;
            for operand in self.operands.iter().filter(|operand| poison && operand.fresh) {
                lane.poison(operand)?;
            }
            self.op.issue_on_gpu(lane, &self.operands, 0).map(drop)
        }
    }
}

/// A CUDA graph that is not yet instantiated, and the plans that own its kernels' code and data.
pub(crate) struct CapturedGraph {
    pub(crate) graph: Graph,
    /// For each task, the nodes that follow all of its work.
    pub(super) ends: Vec<Vec<Node>>,
    plans: Vec<LanePlan>,
    /// The graph has a persistent kernel.
    exclusive: bool,
}

impl CapturedGraph {
    /// Captures `tasks`. With `poison`, the graph fills fresh operands with NaN before their tasks.
    ///
    /// # Safety
    /// `lane` is a capture or trial lane, and its context is current. Each task has the operands that
    /// its op asks for.
    pub(crate) unsafe fn new(
        tasks: &[BoundTask<'_>],
        poison: bool,
        lane: &mut GpuLane,
    ) -> Result<Self, DeviceError> {
        let (stream, start) = (lane.stream().clone(), Instant::now());
        let mut graph = Graph::new(&stream.context)?;
        let mut ends = Vec::<Vec<Node>>::new();
        let mut last_exclusive = None;
        let mut add = |capture: &Capture<'_>, task: &BoundTask<'_>| {
            let earlier =
                task.after.iter().copied().chain(last_exclusive.filter(|_| task.exclusive));
            let mut after: Vec<_> = earlier.flat_map(|earlier| &ends[earlier]).copied().collect();
            after.sort_unstable();
            after.dedup();
            // SAFETY: the caller meets this function's contract, and the stream is capturing.
            let outcome = capture.add(&mut after, || unsafe { task.issue(poison, lane) });
            // A task that may be exclusive can have fallen back to an algorithm that is not.
            if lane.take_captured_exclusive() {
                last_exclusive = Some(ends.len());
            }
            ends.push(outcome.map_err(|error| task.annotate(error))?);
            Ok(())
        };
        let mut runs = tasks.split_inclusive(|task| !task.op.is_single_stream());
        let outcome = runs.try_for_each(|run| {
            // Only the last task of a run may use other streams, so an error at the capture's end
            // belongs to that task.
            (graph.capture(&stream, |capture| run.iter().try_for_each(|task| add(capture, task))))
                .map_err(|error| run[run.len() - 1].annotate(error))
        });
        tracing::trace!(tasks = tasks.len(), time = ?start.elapsed(), "captured a graph");
        let captured =
            Self { graph, ends, plans: lane.take_plans(), exclusive: last_exclusive.is_some() };
        outcome.map(|()| captured)
    }

    pub(crate) fn instantiate(self) -> Result<ExecutableGraph, DeviceError> {
        let Self { graph, plans, exclusive, .. } = self;
        Ok(ExecutableGraph { executable: graph.instantiate()?, _plans: plans, exclusive })
    }
}

/// A CUDA graph that can be launched, and the plans that own its kernels' code and data.
pub(crate) struct ExecutableGraph {
    pub(super) executable: Executable,
    _plans: Vec<LanePlan>,
    exclusive: bool,
}

impl ExecutableGraph {
    /// # Safety
    /// As for [`Stream::launch`], with the operands of every task. No other launch of this graph
    /// overlaps this one, and `self` and the tasks' ops live until it has finished.
    pub(crate) unsafe fn launch(&self, lane: &Lane) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract.
        let enqueue = || unsafe { self.executable.launch(lane.stream()) };
        if self.exclusive { lane.exclusively(enqueue) } else { enqueue() }
    }
}
