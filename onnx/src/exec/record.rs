//! Runs a program's constant steps, and records the others as a graph.

use std::sync::Arc;

use gpulanes::{DType, Graph, Recording, Scope, SharedArenas, Tensor};

use super::constants::Constants;
use super::emit::{Emitter, StepError};
use super::weights::Weights;
use crate::array::Array;
use crate::batching::{Batch, Delivery, MAX_PACKED_BYTES};
use crate::element::ElementType;
use crate::error::Error;
use crate::ir::{LengthsInput, Op, Program};
use crate::operators::Network;

pub(crate) struct Compiled {
    pub(crate) graph: Graph,
    /// The positions of the model's inputs that the graph reads, in its order.
    pub(crate) inputs: Vec<usize>,
    /// The dtype and the shape of each of the graph's outputs.
    pub(crate) outputs: Vec<(DType, Arc<[usize]>)>,
    /// For each output that a batch delivers, whether the graph returns it in one piece for all requests.
    pub(crate) is_packed: Vec<bool>,
    /// For each of the graph's tasks, the indices of the nodes whose work it does, in order.
    pub(crate) task_nodes: Vec<Vec<usize>>,
    /// If the graph returns probes, the node of each.
    pub(crate) probed_nodes: Vec<usize>,
    /// The inputs that are lengths of sequences, each with the label of its node.
    pub(crate) lengths_inputs: Vec<(LengthsInput, String)>,
    /// For each output of a piece, its elements if they are known and so no output of the graph.
    pub(crate) known_outputs: Vec<Option<Array>>,
    /// Where a piece's other outputs are wanted.
    pub(crate) deliveries: Arc<[Delivery]>,
    /// The constants that the graph reads, which stay in [`Weights`] while this holds them.
    constants: Vec<Arc<Tensor>>,
}

impl Compiled {
    /// The bytes of one instance and of the constants, which other graphs may share.
    pub(super) fn max_bytes(&self) -> usize {
        let constants = self.constants.iter().map(|it| it.len() * it.dtype().size());
        self.graph.instance_bytes() + constants.sum::<usize>()
    }
}

/// Which of a model's graphs for one set of shapes is made.
#[derive(Clone, Copy)]
pub(crate) enum Variant<'a> {
    /// The graph for one request, with the fastest kernels.
    Best,
    /// The graph for one request, with kernels that need no compiling.
    Quick,
    Batch(&'a Batch),
}

impl<'a> Variant<'a> {
    pub(super) fn batch(self) -> Option<&'a Batch> {
        if let Self::Batch(batch) = self { Some(batch) } else { None }
    }

    /// How many requests the graph serves at once.
    pub(crate) fn size(self) -> usize {
        self.batch().map_or(1, |batch| batch.size)
    }

    fn applied_to(self, recording: Recording) -> Recording {
        if matches!(self, Self::Quick) { recording.prefer_loaded_kernels() } else { recording }
    }
}

pub(super) fn record(
    program: &Program,
    variant: Variant<'_>,
    scope: &Scope,
    network: &Network,
    weights: &Weights,
    arenas: &SharedArenas,
) -> Result<Compiled, Error> {
    let locate = |(id, error): StepError| match program.steps[id].nodes.first() {
        Some(&node) if is_about_operands(&error) => Error::Node {
            node: network.graph.nodes[node].label.clone(),
            problem: error.to_string(),
        },
        _ => Error::Runtime(error),
    };
    log_f32_steps(program, network);
    let (mut emitter, batch) = (Emitter::new(program), variant.batch());
    let mut constants = Constants::find(&mut emitter, weights);
    start_compiling(scope, emitter.clone(), constants.clone(), variant);

    let own_tasks = scope.scope();
    constants.submit(&own_tasks, &mut emitter).map_err(locate)?;
    own_tasks.flush().wait()?;
    let constants = constants.share(weights);

    let recording = variant.applied_to(scope.record());
    recording.share_arenas(arenas)?;
    let recording =
        if program.settings.single_chain { recording.single_chain() } else { recording };
    let task_nodes = record_steps(&recording, &mut emitter, batch).map_err(locate)?;
    let (outputs, is_packed) = outputs(&emitter, batch)?;
    let graph = recording.finish(&outputs).submit()?;
    let (tasks, bytes) = (graph.tasks(), graph.instance_bytes());
    tracing::debug!(tasks, bytes, "recorded a graph for new input shapes");
    let inputs = program.steps.iter().filter_map(|step| match step.op {
        Op::Input(position) => Some(position),
        _ => None,
    });
    let probed_nodes = program.probed_nodes.clone();
    let labelled = |&it: &LengthsInput| (it, network.graph.nodes[it.node].label.clone());
    let lengths_inputs = program.lengths_inputs.iter().map(labelled).collect();
    Ok(Compiled {
        graph,
        inputs: inputs.collect(),
        outputs: outputs.iter().map(|it| (it.dtype(), it.shape().into())).collect(),
        is_packed,
        task_nodes,
        probed_nodes,
        lengths_inputs,
        known_outputs: Vec::new(),
        deliveries: Arc::default(),
        constants,
    })
}

/// Tells a user of a 16-bit run which results are stored in `f32` all the same.
fn log_f32_steps(program: &Program, network: &Network) {
    for step in program.steps.iter().filter(|step| !step.is_constant && !step.is_view()) {
        if let Some(&node) = step.nodes.iter().max()
            && (step.element == ElementType::F32 && program.settings.float != ElementType::F32)
        {
            let node = &network.graph.nodes[node].label;
            tracing::debug!(%node, shape = ?step.shape, "stored in f32");
        }
    }
}

/// Goes through the whole program in a dry run, so that the runtime makes all its plans and kernels
/// in parallel. Otherwise each step would wait for its own before the next could ask.
fn start_compiling(
    scope: &Scope,
    mut emitter: Emitter<'_>,
    mut constants: Constants,
    variant: Variant<'_>,
) {
    let (recording, batch) = (variant.applied_to(scope.dry_run()), variant.batch());
    let outcome = constants.submit(&recording, &mut emitter);
    // An error here only means that less is compiled ahead. If the program is at fault, the real run
    // reports the same error.
    if let Err((_, error)) = outcome.and_then(|()| record_steps(&recording, &mut emitter, batch)) {
        tracing::debug!(%error, "the dry run ended early");
    }
}

/// Records the steps that are not constant, and returns [`Compiled::task_nodes`].
fn record_steps(
    recording: &Recording,
    emitter: &mut Emitter<'_>,
    batch: Option<&Batch>,
) -> Result<Vec<Vec<usize>>, StepError> {
    let mut task_nodes = Vec::new();
    for (id, step) in emitter.program.steps.iter().enumerate().filter(|(_, it)| !it.is_constant) {
        let outcome = match step.op {
            Op::Input(position) => {
                let (dtype, layout) =
                    (step.element.stored(), emitter.layout(id).unwrap_or_default());
                match batch.filter(|batch| !batch.form.is_packed[position]) {
                    Some(batch) => recording.joined_inputs(dtype, &step.shape, layout, batch.size),
                    None => recording.input(dtype, &step.shape, layout),
                }
                .map(|input| emitter.set(id, input))
            }
            _ => emitter.emit(recording, id),
        };
        outcome.map_err(|error| (id, error))?;
        let mut nodes = step.nodes.clone();
        nodes.sort_unstable();
        nodes.dedup();
        task_nodes.resize(recording.tasks(), nodes);
    }
    Ok(task_nodes)
}

/// Returns the tensors that a replay returns, and [`Compiled::is_packed`].
fn outputs(
    emitter: &Emitter<'_>,
    batch: Option<&Batch>,
) -> Result<(Vec<Tensor>, Vec<bool>), gpulanes::Error> {
    let whole = emitter.program.outputs.iter().map(|&id| emitter.tensor(id).clone());
    let (mut outputs, mut is_packed) = (Vec::new(), Vec::new());
    let Some(Batch { size, form }) = batch else { return Ok((whole.collect(), is_packed)) };
    for (all, delivery) in whole.zip(form.delivered()) {
        let is_small = all.len() * all.dtype().size() / size <= MAX_PACKED_BYTES;
        is_packed.push(delivery == Delivery::Host && is_small);
        if is_packed.last() == Some(&true) {
            outputs.push(all);
            continue;
        }
        for request in 0..*size {
            outputs.push(all.narrow(0, request, 1)?.reshape(&all.shape()[1..])?);
        }
    }
    Ok((outputs, is_packed))
}

pub(crate) fn is_about_operands(error: &gpulanes::Error) -> bool {
    use gpulanes::Error::{DType, Setting, Shape, TooLarge, Unavailable};
    matches!(
        error,
        Shape { .. } | Setting { .. } | DType { .. } | TooLarge { .. } | Unavailable { .. }
    )
}
