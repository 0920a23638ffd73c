//! Records tasks once, and replays them as one.

mod host_replay;
mod profile;
mod recorder;
mod recording;
mod replay;
mod rnn_cache;

use std::fmt;
use std::sync::Arc;

use gpulanes_device::graph::Replayer;
use gpulanes_device::{Access, DType, Geometry};
pub use host_replay::{HostReplay, HostReplayed, ReplayInput};
pub(crate) use recorder::Recorder;
pub use recording::{Finish, Recording, SharedArenas};
pub use replay::Replay;
pub(crate) use rnn_cache::{RnnCall, RnnGraphs};

use crate::Tensor;
use crate::devices::Core;

/// Recorded tasks with their dependencies. [`Scope::record`](crate::Scope::record) makes one, and
/// [`Scope::replay`](crate::Scope::replay) runs it, from any number of threads at once.
///
/// A graph keeps the tensors that its tasks use alive. Dropping it never blocks, and replays that
/// are already submitted still run.
#[derive(Clone)]
pub struct Graph(Arc<Inner>);

/// A replay's operands are the inputs, the outputs and the bound tensors, in that order.
struct Inner {
    core: Arc<Core>,
    replayer: Arc<Replayer>,
    inputs: Vec<(DType, Geometry, Access)>,
    outputs: Vec<(DType, Geometry)>,
    /// The views that the tasks use by address. Each is either read as it was before the replay, or
    /// overwritten.
    bound: Vec<(Tensor, Access)>,
}

impl Graph {
    /// How many tasks the graph has.
    pub fn tasks(&self) -> usize {
        self.0.replayer.program().steps()
    }

    /// The pool memory that each instance of the graph takes, for inputs, intermediates and
    /// workspaces.
    pub fn instance_bytes(&self) -> usize {
        self.0.replayer.program().arena_bytes()
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    pub(crate) fn replayer(&self) -> &Arc<Replayer> {
        &self.0.replayer
    }

    /// The size of each tensor that a replay makes.
    pub(crate) fn output_sizes(&self) -> impl Iterator<Item = usize> {
        self.0.outputs.iter().map(|(dtype, geometry)| geometry.len() * dtype.size())
    }

    /// The graph for Graphviz: a node `tN` for the task that was recorded Nth, counted from zero,
    /// and an arrow for each dependency that no others imply.
    pub fn to_dot(&self) -> String {
        let mut dot = String::new();
        self.0.replayer.program().write_dot(&mut dot).expect("a string takes anything");
        dot
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("tasks", &self.tasks()).finish_non_exhaustive()
    }
}
