//! A loaded model, and its runs.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use gpulanes::{Graph, Scope, Tensor};

use crate::array::Array;
use crate::batching::Delivery;
use crate::dispatch::{Caller, Dispatcher, Limits};
use crate::error::Error;
use crate::exec::GraphCache;
use crate::flow::{Flow, Launch};
use crate::ir::Settings;
use crate::metadata::Metadata;
use crate::operators::Network;
use crate::plan::{Plan, Plans};
use crate::port::Port;
use crate::prepared::{HostBudget, Outputs, Prepared};
use crate::profile::{NodeName, ProfiledTask};
use crate::run::Run;
use crate::selection::Selection;
use crate::signature::{Bound, Input, Signature, Source};
use crate::stats::ModelStats;

/// Where a run was started.
type CallSite = &'static Location<'static>;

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
    /// How many graphs with random nodes have been run.
    draws: AtomicU64,
}

impl Model {
    pub(crate) fn new(
        scope: &Scope,
        mut network: Network,
        settings: Settings,
        graph_limit: NonZeroUsize,
        limits: Limits,
        match_named_dimensions: bool,
    ) -> Result<Self, Error> {
        let nodes = (network.graph.nodes.iter())
            .map(|node| NodeName { name: node.name.clone(), operator: node.operator.clone() })
            .collect();
        let metadata = std::mem::take(&mut network.graph.metadata);
        let network = Arc::new(network);
        let signature =
            Signature::new(Plans::new(network.clone())?, settings.float, match_named_dimensions);
        let graphs = GraphCache::start(scope, network, settings, graph_limit)?;
        let selection = Selection::new(&signature.outputs, (0..signature.outputs.len()).collect());
        let dispatcher = Dispatcher::new(scope, graphs, limits);
        let shared =
            Arc::new(Shared { signature, metadata, dispatcher, nodes, draws: AtomicU64::new(0) });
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

    /// The inputs that a run must be given.
    pub fn inputs(&self) -> &[Port] {
        &self.0.shared.signature.inputs
    }

    /// The inputs that have a default in the model, which a run may override. Unless it does, each counts as a weight.
    pub fn optional_inputs(&self) -> &[Port] {
        &self.0.shared.signature.optional_inputs
    }

    /// The outputs that a run returns, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.0.selection.ports
    }

    /// How many sets of input shapes have a graph at present, in all pieces of the model together.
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
        self.start(inputs, async |model, bound, location| {
            let selection = &model.0.selection;
            Ok(selection.arrays(&model.dispatch(bound, &selection.to_host, location).await?))
        })
    }

    /// Like [`Model::run`], but the outputs stay on the device, in any layout. It resolves as soon as
    /// the run is submitted; see [`Tensor::ready`]. Each has the [`dtype`](crate::ElementType::dtype) of its type.
    #[track_caller]
    pub fn run_on_device(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Vec<Tensor>> {
        self.start(inputs, async |model, bound, location| {
            let selection = &model.0.selection;
            let outputs = model.dispatch(bound, &selection.to_device, location).await?;
            selection.tensors(&model.0.scope, location, &outputs).await
        })
    }

    /// Prepares for inputs of these shapes, so that the first real runs are not delayed. It records
    /// their graph, and replays that on all lanes at once. A model of several graphs is run once to find them.
    #[track_caller]
    pub fn warm_up(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<()> {
        self.start(inputs, async |model, bound, location| {
            for launch in model.launches(bound, location).await? {
                let run = model.prepare(&launch, location).await?;
                let burst = run.scope.scope();
                for _ in 0..2 * burst.lanes() {
                    burst.replay(&run.compiled.graph, run.tensors()).submit_async().await?;
                }
                drop(run);
                burst.flush().await?;
            }
            Ok(())
        })
    }

    /// Returns the graph for inputs of these shapes, so that its size, memory or edges can be
    /// inspected. Of a model that is several graphs, it returns the one with the most tasks.
    #[track_caller]
    pub fn graph_for(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Graph> {
        self.start(inputs, async |model, bound, location| {
            let graphs = model
                .launches(bound, location)
                .await?
                .into_iter()
                .map(|it| it.0.single().graph.clone());
            graphs
                .max_by_key(Graph::tasks)
                .ok_or_else(|| Error::argument("the model runs no graph for these inputs"))
        })
    }

    /// Times each task of the graph for inputs like these, by [`Scope::profile`], and says which
    /// nodes it belongs to. A node that costs no task, such as most reshapes, does not appear. A model of several
    /// graphs gives the tasks of each that runs, and those of a loop once.
    #[track_caller]
    pub fn profile(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Vec<ProfiledTask>> {
        self.start(inputs, async |model, bound, location| {
            let mut profile = Vec::new();
            for launch in model.launches(bound, location).await? {
                let run = model.prepare(&launch, location).await?;
                let compiled = run.compiled.clone();
                for (task, nodes) in run.profile().await?.into_iter().zip(&compiled.task_nodes) {
                    let nodes =
                        nodes.iter().map(|&node| model.0.shared.nodes[node].clone()).collect();
                    profile.push(ProfiledTask { task, nodes });
                }
            }
            Ok(profile)
        })
    }

    /// Finds the first node whose result differs from that in `reference`, which is the same model with
    /// other settings or on another device. `agree` is given a result of this model and the reference's,
    /// which have one shape but may differ in their type.
    ///
    /// It is meant for finding a fault, and is slow: both models make extra graphs that return their
    /// nodes' results. Those graphs fuse less, so a difference that only a fused task shows is missed.
    /// So is one in a later trip of a loop.
    #[track_caller]
    pub fn first_mismatch(
        &self,
        reference: &Self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, Array)>,
        mut agree: impl FnMut(&Array, &Array) -> bool + Send + 'static,
    ) -> Run<Option<NodeName>> {
        let inputs = Vec::from_iter(inputs);
        let (expected, reference) =
            (reference.bind(inputs.iter().map(|(name, it)| (name, it))), reference.clone());
        self.start(inputs, async move |model, bound, location| {
            if model.0.shared.nodes != reference.0.shared.nodes {
                return Err(Error::argument("the reference has other nodes than the model"));
            }
            let launches = model.launches(bound, location).await?;
            for (own, other) in
                launches.into_iter().zip(reference.launches(expected?, location).await?)
            {
                let mut first = 0;
                loop {
                    let found = model.probe(&own, first, location).await?;
                    let expected = reference.probe(&other, first, location).await?;
                    let Some(&last) = found.keys().last().min(expected.keys().last()) else {
                        break;
                    };
                    for (&node, found) in found.range(..=last) {
                        let mut pairs = found.iter().zip(expected.get(&node).into_iter().flatten());
                        if pairs.any(|(a, b)| a.shape() == b.shape() && !agree(a, b)) {
                            return Ok(Some(model.0.shared.nodes[node].clone()));
                        }
                    }
                    first = last + 1;
                }
            }
            Ok(None)
        })
    }

    /// The results of as many nodes from the node `first` on as one run returns.
    async fn probe(
        &self,
        (entry, sources): &Launch,
        first: usize,
        location: CallSite,
    ) -> Result<BTreeMap<usize, Vec<Array>>, Error> {
        let (dispatcher, piece) = (&self.0.shared.dispatcher, &entry.key.piece);
        let launch = dispatcher
            .graph(self.caller(location), piece, sources.clone(), Some(first), false)
            .await?;
        let run = self.prepare(&launch, location).await?;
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

    /// Checks `inputs`, and calls `body` once the run is polled.
    #[track_caller]
    fn start<T, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
        body: impl FnOnce(Self, Bound, CallSite) -> F + Send + 'static,
    ) -> Run<T> {
        let (bound, model, location) = (self.bind(inputs), self.clone(), Location::caller());
        Run::new(async move { body(model, bound?, location).await })
    }

    fn bind(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Result<Bound, Error> {
        self.0.shared.signature.bind(inputs.into_iter().map(|(name, input)| (name, input.into().0)))
    }

    fn caller(&self, location: CallSite) -> Caller<'_> {
        Caller {
            scope: &self.0.scope,
            has_own_scope: self.0.has_own_scope,
            may_wait: true,
            location,
        }
    }

    /// Runs the model, alone or in a batch.
    pub(crate) async fn dispatch(
        &self,
        bound: Bound,
        deliveries: &Arc<[Delivery]>,
        location: CallSite,
    ) -> Result<Outputs, Error> {
        let (Shared { signature, dispatcher, .. }, caller) =
            (&*self.0.shared, self.caller(location));
        let Plan::Whole(piece) = bound.optional.as_ref().map_or(&signature.plans.usual, |it| &it.0)
        else {
            return Ok(Box::pin(self.follow_plan(bound, deliveries, caller, None)).await?.0);
        };
        let (entry, sources) = dispatcher.graph(caller, piece, bound.sources, None, true).await?;
        dispatcher.run(caller, entry, sources, deliveries).await
    }

    /// The graphs that a run takes, each with its inputs.
    async fn launches(&self, bound: Bound, location: CallSite) -> Result<Vec<Launch>, Error> {
        let Shared { signature, dispatcher, .. } = &*self.0.shared;
        let caller = Caller { may_wait: false, ..self.caller(location) };
        let Plan::Whole(piece) = bound.optional.as_ref().map_or(&signature.plans.usual, |it| &it.0)
        else {
            let nowhere = vec![Delivery::Nowhere; signature.outputs.len()];
            return Ok(self.follow_plan(bound, &nowhere, caller, Some(Vec::new())).await?.1);
        };
        Ok(vec![dispatcher.graph(caller, piece, bound.sources, None, false).await?])
    }

    /// Runs a model that is cut into pieces. See [`Flow::launches`].
    async fn follow_plan(
        &self,
        Bound { sources, optional }: Bound,
        deliveries: &[Delivery],
        caller: Caller<'_>,
        launches: Option<Vec<Launch>>,
    ) -> Result<(Outputs, Vec<Launch>), Error> {
        let Shared { signature, dispatcher, draws, .. } = &*self.0.shared;
        let (plan, further) =
            optional.as_ref().map_or((&signature.plans.usual, &[][..]), |it| (&it.0, &it.1));
        let Plan::Cut(body, constants) = plan else { unreachable!("a whole model needs no flow") };
        let elements =
            signature.inputs.iter().map(Port::element_type).chain(further.iter().copied());
        let inputs = Vec::from_iter(sources.into_iter().zip(elements));
        let mut flow = Flow::new(dispatcher, &signature.plans.network, draws, caller);
        flow.launches = launches;
        Ok((
            flow.run((body, constants), inputs, deliveries).await?,
            flow.launches.unwrap_or_default(),
        ))
    }

    /// Uploads the inputs that a graph reads.
    async fn prepare(
        &self,
        (entry, sources): &Launch,
        location: CallSite,
    ) -> Result<Prepared, Error> {
        let scope = self.0.scope.called_from(location);
        self.0.shared.dispatcher.prepare(&scope, entry, sources, HostBudget::NONE).await
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Model").field("inputs", &self.inputs()).field("outputs", &self.outputs()))
            .finish_non_exhaustive()
    }
}
