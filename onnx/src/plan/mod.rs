//! Cuts a network into pieces, wherever the host must see a value before it can go on.
//!
//! # Rules
//!
//! 1. Whatever a node needs on the host is known when the node's piece is lowered. It is either an input of the piece,
//!    whose elements are then part of the graph's key, or computed from such inputs, shapes and constants.
//! 2. Each node goes into the earliest piece that can have it. So the layers of a model come before the pieces whose
//!    shapes change from run to run, and the values that are read at one cut are read together.
//! 3. Nodes that depend on constants alone are repeated in each piece that needs them, so weights stay constants.
//! 4. Loops, sequences and each `If` on data are instructions between the pieces. Their bodies are cut in the same way.

mod block;
mod cut;
mod origins;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

pub(crate) use self::block::{Action, Block, Plan};
use crate::error::Error;
use crate::operators::{Network, Piece};

/// How many sets of optional inputs keep their plan.
const MAX_PLANS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// The plans of a network. An optional input is a constant unless it is fed, so each set of those has its own.
pub(crate) struct Plans {
    pub(crate) network: Arc<Network>,
    pub(crate) usual: Plan,
    others: Mutex<LruCache<Vec<usize>, Arc<Plan>>>,
}

impl Plans {
    pub(crate) fn new(network: Arc<Network>) -> Result<Self, Error> {
        Ok(Self {
            usual: cut::plan(&network, &[])?,
            network,
            others: Mutex::new(LruCache::new(MAX_PLANS)),
        })
    }

    /// The plan whose inputs are the model's, followed by the optional ones at these positions.
    pub(crate) fn with_inputs(&self, optional: Vec<usize>) -> Result<Arc<Plan>, Error> {
        let plan = |optional: &Vec<usize>| cut::plan(&self.network, optional).map(Arc::new);
        self.others.lock().try_get_or_insert_with_key(optional, plan).cloned()
    }

    /// For each of the model's inputs, a node that has a graph for each set of the input's values, if any has.
    pub(crate) fn nodes_shaped_by_inputs(&self) -> Vec<Option<usize>> {
        let mut needed_by = HashMap::new();
        let mut note = |piece: &Piece| {
            needed_by.extend(
                piece.inputs.iter().filter_map(|it| Some((it.value, it.needed_on_host_by?))),
            );
        };
        match &self.usual {
            Plan::Whole(piece) => note(piece),
            Plan::Cut(block, _) => block.for_each_piece(&mut note),
        }
        self.network.graph.body.inputs.iter().map(|input| needed_by.get(input).copied()).collect()
    }
}
