//! Times a task inside a graph, where the host's launches do not count.
//!
//! A graph of one small task mostly measures the graph's own launch. So the task is first run once,
//! which is cheap whatever it does, and that result decides how often a second graph repeats it.

use std::time::Duration;

use super::capture::{BoundTask, CapturedGraph};
use crate::cuda::Lane;
use crate::error::DeviceError;

/// Each branch repeats its task for about this long.
const BRANCH_TIME: Duration = Duration::from_micros(300);
/// The branches together have at most this much work, which bounds the time if they cannot overlap.
const MAX_WORK: Duration = Duration::from_millis(3);
const MAX_REPEATS: usize = 24;
/// The limit on a graph's nodes. Capturing and instantiating take the host several microseconds for
/// each node.
const MAX_NODES: usize = 160;

/// A task's time in a graph of its own, and how many nodes it makes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SingleRun {
    pub(crate) time: Duration,
    pub(crate) nodes: usize,
}

impl SingleRun {
    /// # Safety
    /// As for [`time_graph`].
    pub(crate) unsafe fn of(graph: CapturedGraph, lane: &Lane) -> Result<Self, DeviceError> {
        let nodes = graph.graph.nodes()?.len();
        // SAFETY: the caller meets this function's contract.
        Ok(Self { time: unsafe { time_graph(graph, 2, lane) }?, nodes })
    }

    /// Returns independent chains, each of which repeats one of the `branches`. The branches are
    /// copies of the measured task with different outputs.
    pub(crate) fn repeated<'a>(&self, branches: &[BoundTask<'a>]) -> Vec<BoundTask<'a>> {
        let by_time = BRANCH_TIME.min(MAX_WORK / branches.len() as u32).div_duration_f64(self.time);
        let by_nodes = MAX_NODES / (branches.len() * self.nodes.max(1));
        let repeats = (by_time as usize).min(by_nodes).clamp(1, MAX_REPEATS);
        let mut tasks = Vec::new();
        for branch in branches {
            for repeat in 0..repeats {
                let after = Vec::from_iter((repeat > 0).then(|| tasks.len() - 1));
                tasks.push(BoundTask { after, ..branch.clone() });
            }
        }
        tasks
    }
}

/// Returns the shortest time of `runs` launches on `lane`, after one launch to warm up. The stream
/// is empty afterwards.
///
/// # Safety
/// The lane's context is current, and the graph's tasks may use their operands until this returns.
pub(crate) unsafe fn time_graph(
    graph: CapturedGraph,
    runs: usize,
    lane: &Lane,
) -> Result<Duration, DeviceError> {
    let graph = graph.instantiate()?;
    // SAFETY: the caller meets this function's contract. The launches follow each other on one
    // stream, and `time` waits for them.
    lane.time(runs, || unsafe { graph.launch(lane) })
}
