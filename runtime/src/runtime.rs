//! A running device, and its upkeep.

use std::ops::Deref;
use std::sync::Arc;

use gpulanes_device::ops::Numerics;
use gpulanes_device::{Device, Group};

use crate::derived::DerivedCopies;
use crate::graph::RnnGraphs;
use crate::{DeviceKind, Error, RuntimeBuilder, Scope};

/// What every handle on one runtime shares.
pub(crate) struct Core {
    pub(crate) device: Device,
    /// The group of the outermost scope.
    pub(crate) everything: Arc<Group>,
    pub(crate) numerics: Numerics,
    pub(crate) persistent_rnns: bool,
    pub(crate) rnn_graphs: RnnGraphs,
    pub(crate) derived: DerivedCopies,
    pub(crate) kind: DeviceKind,
    pub(crate) fallback: Option<Error>,
}

/// A device with its lanes, its workers and its memory pool. It dereferences to a [`Scope`], which
/// has the ops.
///
/// The device lives until the last runtime, scope, tensor and future on it is dropped. It then
/// finishes its queue and frees everything in the background; [`Runtime::shutdown`] waits for that.
#[derive(Clone, Debug)]
pub struct Runtime(Scope);

/// A runtime's counts at one moment. Blocks count at their rounded size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The most that the pool may take from the system.
    pub memory_limit: usize,
    /// What it has taken.
    pub reserved_bytes: usize,
    /// The most that it ever held.
    pub peak_reserved_bytes: usize,
    /// In tensors that have a handle, in cached copies of filters, and in instances of graphs.
    pub live_bytes: usize,
    /// In scratch memory and dropped tensors that unfinished tasks still use.
    pub retired_bytes: usize,
    /// Device memory outside the limit that the streams and library handles took when they were made.
    pub library_bytes: usize,
    /// Tasks that are submitted and not finished.
    pub pending_tasks: usize,
    /// Convolution, GEMM and RNN shapes in the plan cache.
    pub cached_plans: usize,
    /// Instances of graphs, those of repeated RNN calls included.
    pub graph_instances: usize,
    /// Candidates that the tuner has timed.
    pub tuning_trials: usize,
}

impl Runtime {
    /// Starts from the default settings.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    pub(crate) fn new(core: Core) -> Self {
        Self(Scope::root(Arc::new(core)))
    }

    /// The device that it runs on, which is never [`DeviceKind::Auto`].
    pub fn device_kind(&self) -> DeviceKind {
        self.core.kind
    }

    /// The device's name, for people.
    pub fn device_name(&self) -> &str {
        self.device().name()
    }

    /// Why [`DeviceKind::Auto`] chose the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.core.fallback.as_ref()
    }

    /// How many lanes run kernels.
    pub fn lanes(&self) -> usize {
        self.device().config().lanes.compute
    }

    /// The counts as they stand.
    pub fn stats(&self) -> Stats {
        let stats = self.device().stats();
        Stats {
            memory_limit: stats.pool.limit,
            reserved_bytes: stats.pool.mapped,
            peak_reserved_bytes: stats.pool.peak_mapped,
            live_bytes: stats.pool.live,
            retired_bytes: stats.pool.retired,
            library_bytes: stats.library_bytes,
            pending_tasks: stats.pending_tasks,
            cached_plans: stats.plans,
            graph_instances: stats.graph_instances,
            tuning_trials: stats.trials,
        }
    }

    /// Drops the spare instances of graphs and the cached copies of filters, gives the pool's unused
    /// pages back to the system, and returns how many bytes that was. It blocks until they are unmapped.
    pub fn trim(&self) -> Result<usize, Error> {
        self.core.derived.evict();
        self.device().trim().map_err(Error::would_deadlock)
    }

    /// Finishes the queued tasks, joins the workers and frees all device resources, blocking until
    /// that is done. Handles that remain are safe to use, and refuse new tasks.
    pub fn shutdown(&self) -> Result<(), Error> {
        self.device().shutdown().map_err(Error::would_deadlock)
    }
}

impl Deref for Runtime {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.0
    }
}
