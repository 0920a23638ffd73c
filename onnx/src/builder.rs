//! Loads a model with its settings.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gpulanes::{DType, Layout, Scope};

use crate::dispatch::Limits;
use crate::element::ElementType;
use crate::error::Error;
use crate::file;
use crate::ir::Settings;
use crate::model::Model;
use crate::operators::Network;

const MAX_BATCH: usize = 1024;
const MAX_WAIT: Duration = Duration::from_secs(3600);

impl Model {
    /// Loads the model at `path` with default settings. See [`ModelBuilder::load`].
    pub fn load(scope: &Scope, path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder().load(scope, path)
    }

    /// Returns a builder with the default settings.
    pub fn builder() -> ModelBuilder {
        ModelBuilder::default()
    }
}

/// The settings with which a model is loaded. See [`Model::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelBuilder {
    dtype: DType,
    pinned: Vec<String>,
    layout: Option<Layout>,
    graph_limit: usize,
    single_chain: bool,
    max_batch: usize,
    max_wait: Duration,
    match_named_dimensions: bool,
}

impl Default for ModelBuilder {
    fn default() -> Self {
        Self {
            dtype: DType::F32,
            pinned: Vec::new(),
            layout: None,
            graph_limit: 16,
            single_chain: false,
            max_batch: 64,
            max_wait: Duration::ZERO,
            match_named_dimensions: true,
        }
    }
}

impl ModelBuilder {
    /// What the model's `float32` is computed in: `F32`, which is the default, `F16` or `BF16`.
    ///
    /// Values that could overflow 16 bits, underflow them or need more digits stay in `f32`.
    /// Outputs keep the types that the model declares. An input may have either type.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = dtype;
        self
    }

    /// Keeps the node with this name in `f32`, whatever the [`dtype`](Self::dtype). Call it once for
    /// each node. A node without a name goes by that of its first output, as in a profile.
    ///
    /// Loading fails if no output of the model depends on a node of this name.
    pub fn keep_f32(mut self, node: impl Into<String>) -> Self {
        self.pinned.push(node.into());
        self
    }

    /// The memory layout of convolutions. The default is channels-last for 16-bit types, and otherwise
    /// row-major. Choose channels-last if the runtime uses TF32.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = Some(layout);
        self
    }

    /// How many sets of input shapes keep their graph. The least recently used graph is evicted.
    /// The default is 16. In a model of several graphs, each has this limit, or 16 times this limit inside a loop.
    pub fn graph_limit(mut self, graphs: usize) -> Self {
        self.graph_limit = graphs;
        self
    }

    /// Whether a run's tasks follow each other even where they could overlap. It is off by default.
    pub fn single_chain(mut self, single_chain: bool) -> Self {
        self.single_chain = single_chain;
        self
    }

    /// How many runs with equal input shapes may share one replay, up to 1,024. The default is 64, and 1
    /// turns batching off. A runtime in deterministic mode never batches.
    pub fn max_batch(mut self, runs: usize) -> Self {
        self.max_batch = runs;
        self
    }

    /// How long a run waits for a full batch although the device has room for it, up to an hour. The
    /// default is zero, so that runs are batched only when there are many. An urgent run never waits.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.max_wait = wait;
        self
    }

    /// Whether a run is refused if two dimensions of its inputs have one name but different extents. It is on by
    /// default. ONNX Runtime makes no such check, so some models give one name to dimensions that may differ.
    pub fn match_named_dimensions(mut self, must_match: bool) -> Self {
        self.match_named_dimensions = must_match;
        self
    }

    /// Reads and checks the model at `path`, with any weights that it keeps in its folder.
    ///
    /// The model runs on `scope`'s device. The first run uploads the weights through `scope`, and batches
    /// run in it, so it must not be cancelled or have a deadline while the model is in use. See [`Model::within`].
    pub fn load(self, scope: &Scope, path: impl AsRef<Path>) -> Result<Model, Error> {
        self.build(scope, || file::load(path.as_ref()))
    }

    /// Like [`load`](Self::load), for a model in memory, which can have no external weights.
    pub fn parse(
        self,
        scope: &Scope,
        bytes: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Model, Error> {
        self.build(scope, || file::parse(Bytes::from_owner(bytes)))
    }

    fn build(
        self,
        scope: &Scope,
        read: impl FnOnce() -> Result<file::Graph, Error>,
    ) -> Result<Model, Error> {
        let Self { dtype, pinned, layout, graph_limit, single_chain, max_batch, max_wait, .. } =
            self;
        if !(1..=MAX_BATCH).contains(&max_batch) {
            return Err(Error::argument(format_args!(
                "the largest batch is {max_batch}, but must be from 1 to {MAX_BATCH}"
            )));
        }
        if max_wait > MAX_WAIT {
            return Err(Error::argument(format_args!(
                "the wait for a batch is {max_wait:?}, and the limit is {MAX_WAIT:?}"
            )));
        }
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            return Err(Error::argument(format_args!(
                "a model runs in f32, f16 or bf16, not {dtype}"
            )));
        }
        let graph_limit = NonZeroUsize::new(graph_limit)
            .ok_or_else(|| Error::argument("the graph limit is 0, but a run needs a graph"))?;
        let network = Network::new(read()?)?;
        let (float, is_pinned) = (ElementType::from(dtype), pinned_nodes(&network, &pinned)?);
        let settings = Settings { float, is_pinned, probes_from: None, layout, single_chain };
        let limits = Limits { max_batch, max_wait, lanes: scope.lanes() };
        Model::new(scope, network, settings, graph_limit, limits, self.match_named_dimensions)
    }
}

/// Whether each node has one of the `names`, which ONNX lets several nodes share. A random node is pinned too,
/// because rounding would change its distribution.
fn pinned_nodes(network: &Network, names: &[String]) -> Result<Arc<[bool]>, Error> {
    let nodes = || network.graph.nodes.iter().map(|node| &node.name);
    let pinned: HashSet<_> = names.iter().collect();
    let found: HashSet<_> = nodes().filter(|name| pinned.contains(name)).collect();
    match names.iter().find(|name| !found.contains(name)) {
        Some(name) => Err(Error::argument(format_args!(
            "{name:?} cannot be kept in f32, because the model runs no node of that name"
        ))),
        None => Ok(nodes()
            .zip(&network.operators)
            .map(|(name, it)| pinned.contains(name) || it.is_random)
            .collect()),
    }
}
