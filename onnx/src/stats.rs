//! The counters of a model.

use std::collections::BTreeMap;
use std::time::Duration;

/// What a model and its clones have done since it was loaded. See [`Model::stats`](crate::Model::stats).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelStats {
    /// For each size, how many batches of it have been submitted. A run that went alone counts as a batch
    /// of one.
    pub batches: BTreeMap<usize, u64>,
    /// The time that all runs together have waited in the model's queues.
    pub queue_time: Duration,
    /// How often the graph for a call's input shapes was there.
    pub graph_hits: u64,
    /// How often a call had to wait for that graph.
    pub graph_misses: u64,
    /// How many sets of input shapes have lost their graphs, to the limit or for lack of memory.
    pub graph_evictions: u64,
    /// How many graphs, for batches or with faster kernels, are being made in the background or wait for that.
    pub pending_graphs: usize,
    /// How often a run has waited for values from the device that decide a shape, a branch or a loop's end.
    pub host_reads: u64,
}
