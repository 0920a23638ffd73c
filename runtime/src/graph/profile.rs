//! Times each task of a graph.

use std::sync::Arc;
use std::time::Duration;

use gpulanes_device::graph::Profiler;
use gpulanes_device::{Access, LaneKind};

use super::{Graph, Replay};
use crate::submit::{self, AttemptError, Body, Caller, Name, TaskSpec, Work};
use crate::{Completion, Error, Scope, TaskProfile, Tensor};

const OP: &str = "profile";
/// Any long time will do: it keeps the scheduler from queueing other tasks behind this one.
const COST: Duration = Duration::from_secs(1);

impl Scope {
    /// Runs the tasks of `graph` on `inputs` one at a time, and returns for each, in the order of their
    /// recording, its time, its algorithm and its kernels. It changes no tensor, and so refuses a graph
    /// that writes a tensor from outside its recording.
    ///
    /// On a GPU, each task is timed as one of a chain of its own repetitions, with its operands in the
    /// cache. The times therefore add up to roughly that of a replay without branches. Other work on the
    /// GPU disturbs them. A profile takes a lane for a few milliseconds for each task of the graph.
    #[track_caller]
    pub fn profile<'a, I: IntoIterator<Item = &'a Tensor>>(
        &self,
        graph: &Graph,
        inputs: I,
    ) -> impl Future<Output = Result<Vec<TaskProfile>, Error>> + Send + 'static + use<I> {
        let submitted = submit::awaiting(Profile(self.replay(graph, inputs)), Caller::here());
        async move {
            let (completion, profiler) = submitted.await?;
            completion.await?;
            Ok(profiler.results().expect("the task has succeeded").to_vec())
        }
    }
}

struct Profile(Replay);

impl Work for Profile {
    type Output = (Completion, Arc<Profiler>);

    fn scope(&self) -> &Scope {
        &self.0.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Self::Output, AttemptError> {
        self.0.check(OP)?;
        let Replay { scope, graph: Graph(graph), inputs } = &self.0;
        if graph.bound.iter().any(|(_, access)| *access != Access::Read) {
            let problem = "the graph writes a tensor from outside its recording";
            return Err(Error::setting(OP, problem).into());
        }
        let mut spec = TaskSpec::new(scope, OP);
        for (index, input) in inputs.iter().enumerate() {
            spec.uses(Name::Input(index), input, Access::Read);
        }
        graph.bound.iter().for_each(|(tensor, access)| spec.binds(tensor, *access));
        let profiler = Arc::new(graph.replayer.profiler());
        let body = Body {
            scratch: profiler.scratch(),
            ..Body::new(profiler.clone(), LaneKind::Compute, COST)
        };
        Ok((spec.admit(body, caller)?.completion(&spec), profiler))
    }
}
