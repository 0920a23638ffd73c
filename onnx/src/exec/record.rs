//! Runs a program's constant steps, and records the others as a graph.

use std::collections::HashMap;
use std::sync::Arc;

use gpulanes::{Graph, Scope, Tensor};

use super::emit::Emitter;
use super::weights::Weights;
use crate::error::Error;
use crate::ir::{Id, Op, Program};
use crate::operators::Network;

pub(crate) struct Compiled {
    pub(crate) graph: Graph,
    /// For each of the graph's inputs, its position among the model's.
    pub(crate) inputs: Vec<usize>,
    /// The constants that the graph reads, which stay in [`Weights`] while this holds them.
    _weights: Vec<Arc<Tensor>>,
}

pub(super) fn record(
    program: &Program,
    scope: &Scope,
    network: &Network,
    weights: &mut Weights,
) -> Result<Compiled, Error> {
    let mut emitter = Emitter::new(program);
    let locate = |id: Id, error| match (error, program.steps[id].origin) {
        (error, Some(node)) if is_about_operands(&error) => Error::Node {
            node: network.graph.nodes[node].label.clone(),
            problem: error.to_string(),
        },
        (error, _) => Error::Runtime(error),
    };
    let _weights = compute_constants(program, &scope.scope(), &mut emitter, weights, locate)?;

    let recording = scope.record();
    let recording =
        if program.settings.single_chain { recording.single_chain() } else { recording };
    let mut inputs = Vec::new();
    for (id, step) in program.steps.iter().enumerate().filter(|(_, step)| !step.is_constant) {
        if let Op::Input(position) = step.op {
            inputs.push(position);
            emitter
                .set(id, recording.input(step.element.dtype(), &step.shape, emitter.layout(id))?);
        } else {
            emitter.emit(&recording, id).map_err(|error| locate(id, error))?;
        }
    }
    let graph = recording.finish(program.outputs.iter().map(|&id| emitter.tensor(id))).submit()?;
    let (tasks, bytes) = (graph.tasks(), graph.instance_bytes());
    tracing::debug!(tasks, bytes, "recorded a graph for new input shapes");
    Ok(Compiled { graph, inputs, _weights })
}

/// Gives the emitter the constants that the graph reads, and returns those.
fn compute_constants(
    program: &Program,
    scope: &Scope,
    emitter: &mut Emitter<'_>,
    weights: &mut Weights,
    locate: impl Fn(Id, gpulanes::Error) -> Error,
) -> Result<Vec<Arc<Tensor>>, Error> {
    let mut fingerprints = Vec::new();
    for (id, step) in program.steps.iter().enumerate() {
        let fingerprint =
            step.is_constant.then(|| weights.fingerprint(step, emitter.layout(id), &fingerprints));
        fingerprints.push(fingerprint.unwrap_or_default());
    }
    let is_kept = kept_constants(program);
    let mut kept = HashMap::new();
    // `uses` counts, for each step, its readers among the steps that have to be computed.
    let (mut uses, mut missing) = (vec![0; program.steps.len()], Vec::new());
    for (id, step) in program.steps.iter().enumerate().rev() {
        if !is_kept[id] && uses[id] == 0 {
            continue;
        }
        // An RNN is always run again, because its final states are not kept with its output.
        match weights.get(&fingerprints[id]).filter(|_| !matches!(step.op, Op::Rnn(..))) {
            Some(tensor) => {
                emitter.set(id, Tensor::clone(&tensor));
                kept.insert(fingerprints[id], tensor);
            }
            None => {
                step.inputs.iter().for_each(|&input| uses[input] += 1);
                missing.push(id);
            }
        }
    }
    for id in missing.into_iter().rev() {
        match kept.get(&fingerprints[id]).filter(|_| !matches!(program.steps[id].op, Op::Rnn(..))) {
            Some(same) => emitter.set(id, Tensor::clone(same)),
            None => emitter.emit(scope, id).map_err(|error| locate(id, error))?,
        }
        if is_kept[id] {
            kept.entry(fingerprints[id]).or_insert_with(|| Arc::new(emitter.tensor(id).clone()));
        }
        for &input in &program.steps[id].inputs {
            uses[input] -= 1;
            if uses[input] == 0 && !is_kept[input] {
                emitter.forget(input);
            }
        }
    }
    scope.flush().wait()?;
    weights.add(kept.iter().map(|(fingerprint, tensor)| (*fingerprint, tensor)));
    Ok(kept.into_values().collect())
}

/// Whether each step is a constant that the graph reads, or one that such a constant is a view of.
/// A graph for other shapes may want another view of that.
fn kept_constants(program: &Program) -> Vec<bool> {
    let mut is_read = vec![false; program.steps.len()];
    program.outputs.iter().for_each(|&output| is_read[output] = true);
    for (id, step) in program.steps.iter().enumerate().rev() {
        if !step.is_constant || (is_read[id] && step.is_view()) {
            step.inputs.iter().for_each(|&input| is_read[input] = true);
        }
    }
    is_read.into_iter().zip(&program.steps).map(|(is_read, it)| is_read && it.is_constant).collect()
}

fn is_about_operands(error: &gpulanes::Error) -> bool {
    use gpulanes::Error::{DType, Setting, Shape, TooLarge, Unavailable};
    matches!(
        error,
        Shape { .. } | Setting { .. } | DType { .. } | TooLarge { .. } | Unavailable { .. }
    )
}
