//! Turns a program into a CUDA graph on one arena.

use std::time::Instant;

use super::{Program, Step};
use crate::backend::Stream;
use crate::cuda::graph::{Capture, Executable, Graph, Node};
use crate::cuda::{GpuLane, LanePlan};
use crate::error::DeviceError;

/// A CUDA graph, and the plans that own its kernels' code and data.
pub(crate) struct Captured {
    executable: Executable,
    _plans: Vec<LanePlan>,
    /// It has a persistent kernel.
    exclusive: bool,
}

impl Captured {
    /// # Safety
    /// `lane` is the planner's, and its context is current. Each step has the operands that its op
    /// asks for. The arena at `arena` is mapped.
    pub(crate) unsafe fn new(
        program: &Program,
        arena: usize,
        poison: bool,
        lane: &mut GpuLane,
    ) -> Result<Self, DeviceError> {
        let (mut graph, start) = (Graph::new(lane)?, Instant::now());
        // By step: the nodes that stand for all of it.
        let mut ends = Vec::<Vec<Node>>::new();
        let mut last_exclusive = None;
        let mut add = |capture: &mut Capture<'_>, step: &Step| {
            let index = ends.len();
            let earlier =
                step.after.iter().copied().chain(last_exclusive.filter(|_| step.exclusive));
            let mut after: Vec<_> = earlier.flat_map(|earlier| &ends[earlier]).copied().collect();
            after.sort_unstable();
            after.dedup();
            let operands = program.operands(step, arena);
            let workspace = program.blas_workspaces[index]
                .map(|buffer| (arena + program.offsets[buffer], program.script.buffers[buffer]));
            // SAFETY: the caller's promise, and nothing runs until the graph is launched.
            let issue = |lane: &mut GpuLane| unsafe {
                lane.cublas()?.lend_workspace(workspace)?;
                for operand in operands.iter().filter(|operand| poison && operand.fresh) {
                    lane.poison(operand)?;
                }
                step.op.issue_on_gpu(lane, &operands, 0).map(drop)
            };
            let outcome = capture.add(&mut after, issue);
            // A step that may be exclusive can have fallen back to an algorithm that is not.
            if capture.0.take_captured_exclusive() {
                last_exclusive = Some(index);
            }
            ends.push(outcome.map_err(|error| step.blame(error))?);
            Ok(())
        };
        let mut runs = program.script.steps.split_inclusive(|step| !step.op.keeps_to_its_stream());
        let outcome = runs.try_for_each(|run| {
            let add_all =
                |mut capture: Capture<'_>| run.iter().try_for_each(|step| add(&mut capture, step));
            // What only the capture's end reveals was done by the one step that may stray.
            graph.capture(lane, add_all).map_err(|error| match error {
                DeviceError::Step { .. } => error,
                _ => run[run.len() - 1].blame(error),
            })
        });
        let (_plans, capturing) = (lane.take_plans(), start.elapsed());
        let executable = outcome.and_then(|()| graph.instantiate())?;
        let (steps, instantiating) = (program.steps(), start.elapsed() - capturing);
        tracing::trace!(steps, ?capturing, ?instantiating, "made an instance of a graph");
        Ok(Self { executable, _plans, exclusive: last_exclusive.is_some() })
    }

    /// # Safety
    /// As for [`Stream::launch`], with the operands of every step. No other launch of this graph
    /// overlaps this one, and `self` lives until it has finished.
    pub(crate) unsafe fn launch(&self, lane: &GpuLane) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        let enqueue = || unsafe { self.executable.launch(lane) };
        if self.exclusive { lane.exclusively(enqueue) } else { enqueue() }
    }
}
