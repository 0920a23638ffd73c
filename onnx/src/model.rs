//! A loaded model, and its runs.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::panic::Location;
use std::sync::Arc;

use gpulanes::{Graph, Scope, Tensor};

use crate::array::Array;
use crate::batching::Delivery;
use crate::dispatch::{Caller, Dispatcher, Entry, Limits};
use crate::error::Error;
use crate::exec::{GraphCache, GraphSpec};
use crate::ir::Settings;
use crate::metadata::Metadata;
use crate::operators::Network;
use crate::port::Port;
use crate::prepared::{HostBudget, Outputs, Prepared};
use crate::profile::{NodeName, ProfiledTask};
use crate::run::Run;
use crate::selection::Selection;
use crate::signature::{Bound, Input, Signature, Source};
use crate::stats::ModelStats;

/// An ONNX model on a device. Any number of tasks and threads may run it at once, and its clones share
/// one copy of the weights. Many runs at once are batched; see
/// [`ModelBuilder::max_batch`](crate::ModelBuilder::max_batch).
#[derive(Clone)]
pub struct Model(Arc<Handle>);

/// Every run keeps its model, and with this one reference it touches no count that other models' runs share.
struct Handle {
    scope: Scope,
    /// Whether `scope` came from [`Model::within`].
    has_own_scope: bool,
    shared: Arc<Shared>,
    selection: Arc<Selection>,
}

struct Shared {
    signature: Signature,
    metadata: Metadata,
    dispatcher: Arc<Dispatcher>,
    nodes: Vec<NodeName>,
}

impl Model {
    pub(crate) fn new(
        scope: &Scope,
        mut network: Network,
        settings: Settings,
        graph_limit: NonZeroUsize,
        limits: Limits,
    ) -> Result<Self, Error> {
        let signature = Signature::new(&network, settings.float);
        let nodes = (network.graph.nodes.iter())
            .map(|node| NodeName { name: node.name.clone(), operator: node.operator.clone() })
            .collect();
        let metadata = std::mem::take(&mut network.graph.metadata);
        let graphs = GraphCache::start(scope, network, settings, graph_limit)?;
        let selection = Selection::new(&signature.outputs, (0..signature.outputs.len()).collect());
        let dispatcher = Dispatcher::new(scope, graphs, limits);
        let shared = Arc::new(Shared { signature, metadata, dispatcher, nodes });
        let (scope, selection) = (scope.clone(), Arc::new(selection));
        Ok(Self(Arc::new(Handle { scope, has_own_scope: false, shared, selection })))
    }

    /// What the model's file says about it.
    pub fn metadata(&self) -> &Metadata {
        &self.0.shared.metadata
    }

    /// The counts of batches, of the time in queues and of the uses of graphs.
    pub fn stats(&self) -> ModelStats {
        self.0.shared.dispatcher.stats()
    }

    /// The inputs that a run must be given. An input that has a default in the model counts as a
    /// weight.
    pub fn inputs(&self) -> &[Port] {
        &self.0.shared.signature.inputs
    }

    /// The outputs that a run returns, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.0.selection.ports
    }

    /// How many sets of input shapes have a graph at present.
    pub fn graphs(&self) -> usize {
        self.0.shared.dispatcher.graphs.len()
    }

    /// Returns the same model, but with runs that submit to `scope` and so have its priority, deadline
    /// and cancellation. `scope` must be on the model's device.
    #[must_use]
    pub fn within(&self, scope: &Scope) -> Self {
        let (shared, selection) = (self.0.shared.clone(), self.0.selection.clone());
        Self(Arc::new(Handle { scope: scope.clone(), has_own_scope: true, shared, selection }))
    }

    /// Returns the same model, but with runs that return only the outputs with these `names`, in this
    /// order. The others are not copied to the host.
    pub fn with_outputs(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let signature = &self.0.shared.signature;
        let positions = names.into_iter().map(|name| signature.output(name.as_ref()));
        let positions = positions.collect::<Result<Vec<_>, _>>()?;
        if positions.is_empty() {
            return Err(Error::argument("no output is named, but a run must return one"));
        }
        let selection = Arc::new(Selection::new(&signature.outputs, positions));
        let (scope, shared) = (self.0.scope.clone(), self.0.shared.clone());
        Ok(Self(Arc::new(Handle { scope, shared, selection, ..*self.0 })))
    }

    /// Runs the model on named inputs, and copies the outputs to the host.
    ///
    /// The first run with new input shapes waits while their graph is made, on the model's own thread.
    #[track_caller]
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Vec<Array>> {
        self.deliver(inputs, |it| &it.to_host, Selection::arrays)
    }

    /// Like [`Model::run`], but the outputs stay on the device, in any layout. It resolves as soon as
    /// the run is submitted; see [`Tensor::ready`].
    #[track_caller]
    pub fn run_on_device(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Vec<Tensor>> {
        self.deliver(inputs, |it| &it.to_device, Selection::tensors)
    }

    /// Prepares for inputs of these shapes, so that the first real runs are not delayed. It records
    /// their graph, and replays that on all lanes at once.
    #[track_caller]
    pub fn warm_up(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<()> {
        self.start(inputs, async |_, run| {
            let burst = run.scope.scope();
            for _ in 0..2 * burst.lanes() {
                burst.replay(&run.compiled.graph, run.tensors()).submit_async().await?;
            }
            drop(run);
            Ok(burst.flush().await?)
        })
    }

    /// Returns the graph for inputs of these shapes, so that its size, memory or edges can be
    /// inspected.
    #[track_caller]
    pub fn graph_for(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Graph> {
        self.start(inputs, async |_, run| Ok(run.compiled.graph.clone()))
    }

    /// Times each task of the graph for inputs like these, by [`Scope::profile`], and says which
    /// nodes it belongs to. A node that costs no task, such as most reshapes, does not appear.
    #[track_caller]
    pub fn profile(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Vec<ProfiledTask>> {
        self.start(inputs, async |model, run| {
            let compiled = run.compiled.clone();
            let tasks = run.profile().await?;
            let with_nodes = |(task, nodes): (_, &Vec<usize>)| {
                let nodes = nodes.iter().map(|&node| model.0.shared.nodes[node].clone()).collect();
                ProfiledTask { task, nodes }
            };
            Ok(tasks.into_iter().zip(&compiled.task_nodes).map(with_nodes).collect())
        })
    }

    /// Finds the first node whose result differs from that in `reference`, which is the same model with
    /// other settings or on another device. `agree` is given a result of this model and the reference's,
    /// which have one shape but may differ in their type.
    ///
    /// It is meant for finding a fault, and is slow: both models make extra graphs that return their
    /// nodes' results. Those graphs fuse less, so a difference that only a fused task shows is missed.
    #[track_caller]
    pub fn first_mismatch(
        &self,
        reference: &Self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, Array)>,
        mut agree: impl FnMut(&Array, &Array) -> bool + Send + 'static,
    ) -> Run<Option<NodeName>> {
        let inputs = Vec::from_iter(inputs.into_iter().map(|(it, x)| (it.as_ref().to_owned(), x)));
        let (model, reference, location) = (self.clone(), reference.clone(), Location::caller());
        Run::new(async move {
            if model.0.shared.nodes != reference.0.shared.nodes {
                return Err(Error::argument("the reference has other nodes than the model"));
            }
            let mut first = 0;
            loop {
                let found = model.probe(&inputs, first, location).await?;
                let expected = reference.probe(&inputs, first, location).await?;
                let Some(&last) = found.keys().last().min(expected.keys().last()) else {
                    return Ok(None);
                };
                for (&node, found) in found.range(..=last) {
                    let mut pairs = found.iter().zip(expected.get(&node).into_iter().flatten());
                    if pairs.any(|(a, b)| a.shape() == b.shape() && !agree(a, b)) {
                        return Ok(Some(model.0.shared.nodes[node].clone()));
                    }
                }
                first = last + 1;
            }
        })
    }

    /// The results of as many nodes from the node `first` on as one run returns.
    async fn probe(
        &self,
        inputs: &[(String, Array)],
        first: usize,
        location: &'static Location<'static>,
    ) -> Result<BTreeMap<usize, Vec<Array>>, Error> {
        let sources = inputs.iter().map(|(name, array)| (name, Source::Host(array.clone())));
        let bound = self.0.shared.signature.bind(sources)?;
        let run = self.prepare(bound, Some(first), location).await?;
        let (compiled, mut results) = (run.compiled.clone(), BTreeMap::<_, Vec<_>>::new());
        if !compiled.probed_nodes.is_empty() {
            let to_host = vec![Delivery::Host; compiled.probed_nodes.len()];
            let outputs = run.submit(&to_host).await?.0.outputs().await?;
            let arrays = outputs.iter().flatten().filter_map(Source::array).cloned();
            for (&node, array) in compiled.probed_nodes.iter().zip(arrays) {
                results.entry(node).or_default().push(array);
            }
        }
        Ok(results)
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.0.scope
    }

    pub(crate) fn signature(&self) -> &Signature {
        &self.0.shared.signature
    }

    pub(crate) fn selection(&self) -> &Selection {
        &self.0.selection
    }

    /// Checks `inputs`, runs them alone or in a batch, and `pick`s the selected outputs.
    #[track_caller]
    fn deliver<T: 'static>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
        deliveries: fn(&Selection) -> &Arc<[Delivery]>,
        pick: fn(&Selection, &Outputs) -> T,
    ) -> Run<T> {
        let (bound, model, location) = (self.bind(inputs), self.clone(), Location::caller());
        Run::new(async move {
            let outputs = model.dispatch(bound?, deliveries(&model.0.selection), location).await?;
            Ok(pick(&model.0.selection, &outputs))
        })
    }

    pub(crate) async fn dispatch(
        &self,
        bound: Bound,
        deliveries: &Arc<[Delivery]>,
        location: &'static Location<'static>,
    ) -> Result<Outputs, Error> {
        let (entry, sources) = self.graph(bound, None, true, location).await?;
        let caller = Caller { scope: &self.0.scope, has_own_scope: self.0.has_own_scope, location };
        self.0.shared.dispatcher.run(caller, entry, sources, deliveries).await
    }

    /// Checks `inputs`, gets their graph, uploads the inputs that the graph reads, and calls `body`.
    #[track_caller]
    fn start<T, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
        body: impl FnOnce(Self, Prepared) -> F + Send + 'static,
    ) -> Run<T> {
        let (bound, model, location) = (self.bind(inputs), self.clone(), Location::caller());
        Run::new(async move {
            let run = model.prepare(bound?, None, location).await?;
            body(model, run).await
        })
    }

    fn bind(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Result<Bound, Error> {
        self.0.shared.signature.bind(inputs.into_iter().map(|(name, input)| (name, input.into().0)))
    }

    async fn prepare(
        &self,
        bound: Bound,
        probes_from: Option<usize>,
        location: &'static Location<'static>,
    ) -> Result<Prepared, Error> {
        let (entry, sources) = self.graph(bound, probes_from, false, location).await?;
        let scope = self.0.scope.called_from(location);
        self.0.shared.dispatcher.prepare(&scope, &entry, &sources, HostBudget::NONE).await
    }

    /// Gets the graph for a call, and checks what only that graph knows about the inputs.
    async fn graph(
        &self,
        (inputs, sources): Bound,
        probes_from: Option<usize>,
        is_hurried: bool,
        location: &'static Location<'static>,
    ) -> Result<(Entry, Vec<Source>), Error> {
        let (spec, scope) = (GraphSpec { inputs, probes_from }, &self.0.scope);
        let entry = self.0.shared.dispatcher.graphs.get(spec, is_hurried, scope, location).await?;
        for (lengths, node) in &entry.single().lengths_inputs {
            if let Source::Host(array) = &sources[lengths.input] {
                lengths.check(array).map_err(|problem| problem.in_node(node))?;
            }
        }
        Ok((entry, sources))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Model").field("inputs", &self.inputs()).field("outputs", &self.outputs()))
            .finish_non_exhaustive()
    }
}
