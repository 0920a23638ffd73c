//! One run of a graph.

use gpulanes_device::graph::Replayer;

use super::Graph;
use crate::submit::{AttemptError, Body, Caller, Name, TaskSpec, Work, submit_methods};
use crate::{Error, Scope, Tensor};

pub(super) const OP: &str = "replay";

/// One run of a [`Graph`]. See [`Scope::replay`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Replay {
    pub(super) scope: Scope,
    pub(super) graph: Graph,
    pub(super) inputs: Vec<Tensor>,
}

impl Scope {
    /// Runs `graph` as one task. It takes a tensor of any layout for each input that the graph
    /// declared, and returns a new tensor for each output. If one of the graph's tasks fails,
    /// everything that the replay writes is marked as failed.
    ///
    /// Replays that overlap need an instance of the graph each. Instances are made as needed, up to
    /// one for each lane, while half of the pool is free. If there are too few, replays wait for
    /// one another. When memory is short, an idle graph gives up its instances, and its next replay
    /// waits for a new one.
    pub fn replay<'a>(
        &self,
        graph: &Graph,
        inputs: impl IntoIterator<Item = &'a Tensor>,
    ) -> Replay {
        Replay {
            scope: self.clone(),
            graph: graph.clone(),
            inputs: inputs.into_iter().cloned().collect(),
        }
    }
}

/// Checks that `scope` can run `graph` on this many `inputs`.
pub(super) fn check_call(
    op: &str,
    scope: &Scope,
    graph: &Graph,
    inputs: usize,
) -> Result<(), Error> {
    if scope.recorder.is_some() {
        let problem = "it cannot be recorded; record the graph's tasks again instead";
        return Err(Error::recording(op, problem));
    }
    scope.check_owns(op, "the graph", &graph.0.core)?;
    let needed = graph.0.inputs.len();
    (inputs == needed).then_some(()).ok_or_else(|| {
        Error::setting(op, format_args!("the graph has {needed} input(s), but got {inputs}"))
    })
}

impl Replay {
    submit_methods!(Vec<Tensor>);

    pub(super) fn check(&self, op: &str) -> Result<(), Error> {
        check_call(op, &self.scope, &self.graph, self.inputs.len())?;
        let mut inputs = self.inputs.iter().zip(&self.graph.0.inputs).enumerate();
        inputs.try_for_each(|(index, (input, (dtype, geometry, _)))| {
            input.expect(op, Name::Input(index), *dtype, &geometry.dims)
        })
    }
}

impl Work for Replay {
    type Output = Vec<Tensor>;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn replayer(&self) -> Option<&Replayer> {
        Some(&self.graph.0.replayer)
    }

    fn attempt(&mut self, caller: Caller) -> Result<Vec<Tensor>, AttemptError> {
        self.check(OP)?;
        let (graph, mut spec) = (&self.graph.0, TaskSpec::new(&self.scope, OP));
        for (index, (input, (.., access))) in self.inputs.iter().zip(&graph.inputs).enumerate() {
            spec.uses(Name::Input(index), input, *access);
        }
        graph.outputs.iter().for_each(|(dtype, geometry)| spec.creates(*dtype, geometry));
        graph.bound.iter().for_each(|(tensor, access)| spec.binds(tensor, *access));
        let body = Body::replay(graph.replayer.replay_body(caller.requester(&self.scope), None)?);
        Ok(spec.admit(body, caller)?.new_tensors.into_vec())
    }
}
