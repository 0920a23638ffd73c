//! Runs a plan's constant steps, and records the others as a graph.

use std::collections::HashMap;
use std::sync::Arc;

use gpulanes::{Graph, Scope, Tensor};

use super::emit::Emitter;
use super::{Id, Op, Plan, Weights};
use crate::Error;
use crate::network::Network;

pub(crate) struct Compiled {
    pub(crate) graph: Graph,
    /// For each of the graph's inputs, its position among the model's.
    pub(crate) inputs: Vec<usize>,
    /// Keeps them in [`Weights`].
    _weights: Vec<Arc<Tensor>>,
}

impl Plan {
    pub(crate) fn record(
        &self,
        scope: &Scope,
        network: &Network,
        weights: &mut Weights,
    ) -> Result<Compiled, Error> {
        let mut emitter = Emitter::new(self);
        let blame = |id: Id, error| match (error, self.steps[id].origin) {
            (error, Some(node)) if is_about_operands(&error) => {
                Error::Node { node: network.nodes[node].label.clone(), problem: error.to_string() }
            }
            (error, _) => Error::Runtime(error),
        };
        let _weights = self.compute_constants(&scope.scope(), &mut emitter, weights, blame)?;

        let recording = scope.record();
        let recording =
            if self.settings.single_chain { recording.single_chain() } else { recording };
        let mut inputs = Vec::new();
        for (id, step) in self.steps.iter().enumerate().filter(|(_, step)| !step.is_constant) {
            if let Op::Input(position) = step.op {
                inputs.push(position);
                emitter.set(
                    id,
                    recording.input(step.element.dtype(), &step.shape, emitter.layout(id))?,
                );
            } else {
                emitter.emit(&recording, id).map_err(|error| blame(id, error))?;
            }
        }
        let graph = recording.finish(self.outputs.iter().map(|&id| emitter.tensor(id))).submit()?;
        let (tasks, bytes) = (graph.tasks(), graph.instance_bytes());
        tracing::debug!(tasks, bytes, "recorded a graph for new input shapes");
        Ok(Compiled { graph, inputs, _weights })
    }

    /// Gives the emitter the constants that the graph reads, and returns those.
    fn compute_constants(
        &self,
        scope: &Scope,
        emitter: &mut Emitter<'_>,
        weights: &mut Weights,
        blame: impl Fn(Id, gpulanes::Error) -> Error,
    ) -> Result<Vec<Arc<Tensor>>, Error> {
        let mut prints = Vec::new();
        for (id, step) in self.steps.iter().enumerate() {
            let print =
                step.is_constant.then(|| weights.fingerprint(step, emitter.layout(id), &prints));
            prints.push(print.unwrap_or_default());
        }
        let is_kept = self.kept_constants();
        let mut kept = HashMap::new();
        // By step: how many steps that are to be computed read it.
        let (mut uses, mut missing) = (vec![0; self.steps.len()], Vec::new());
        for (id, step) in self.steps.iter().enumerate().rev() {
            if !is_kept[id] && uses[id] == 0 {
                continue;
            }
            // A run's final states come only with the run.
            match weights.get(&prints[id]).filter(|_| !matches!(step.op, Op::Rnn(..))) {
                Some(tensor) => {
                    emitter.set(id, Tensor::clone(&tensor));
                    kept.insert(prints[id], tensor);
                }
                None => {
                    step.inputs.iter().for_each(|&input| uses[input] += 1);
                    missing.push(id);
                }
            }
        }
        for id in missing.into_iter().rev() {
            match kept.get(&prints[id]).filter(|_| !matches!(self.steps[id].op, Op::Rnn(..))) {
                Some(twin) => emitter.set(id, Tensor::clone(twin)),
                None => emitter.emit(scope, id).map_err(|error| blame(id, error))?,
            }
            if is_kept[id] {
                kept.entry(prints[id]).or_insert_with(|| Arc::new(emitter.tensor(id).clone()));
            }
            for &input in &self.steps[id].inputs {
                uses[input] -= 1;
                if uses[input] == 0 && !is_kept[input] {
                    emitter.forget(input);
                }
            }
        }
        scope.flush().wait()?;
        weights.add(kept.iter().map(|(print, tensor)| (*print, tensor)));
        Ok(kept.into_values().collect())
    }

    /// Whether each step is a constant that the graph reads, or one that such a constant is a view of.
    /// A graph for other shapes may want another view of that.
    fn kept_constants(&self) -> Vec<bool> {
        let mut is_read = vec![false; self.steps.len()];
        self.outputs.iter().for_each(|&output| is_read[output] = true);
        for (id, step) in self.steps.iter().enumerate().rev() {
            if !step.is_constant || (is_read[id] && step.is_view()) {
                step.inputs.iter().for_each(|&input| is_read[input] = true);
            }
        }
        is_read
            .into_iter()
            .zip(&self.steps)
            .map(|(is_read, it)| is_read && it.is_constant)
            .collect()
    }
}

fn is_about_operands(error: &gpulanes::Error) -> bool {
    use gpulanes::Error::{DType, Setting, Shape, TooLarge, Unavailable};
    matches!(
        error,
        Shape { .. } | Setting { .. } | DType { .. } | TooLarge { .. } | Unavailable { .. }
    )
}
