//! The name, health and statistics of a scope's device.

use std::time::Duration;

use gpulanes_device::{CacheStats, LaneCounts};

use crate::{DeviceKind, Error, Scope};

/// A device's statistics at one moment. Blocks of memory count at their rounded size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The most bytes that the pool may take from the system.
    pub memory_limit: usize,
    /// The bytes that the pool has taken from the system.
    pub reserved_bytes: usize,
    /// The most bytes that the pool has held at once.
    pub peak_reserved_bytes: usize,
    /// The bytes in tensors that have a handle, in cached copies of tensors, and in instances of
    /// graphs.
    pub live_bytes: usize,
    /// The bytes in scratch memory and dropped tensors that unfinished tasks still use.
    pub retired_bytes: usize,
    /// Device memory outside the limit that the streams and library handles took when they were made.
    pub library_bytes: usize,
    /// Tasks that are submitted and not finished. The queue's capacity bounds these.
    pub pending_tasks: usize,
    /// The pending tasks that are still on the host, waiting for a lane or for other tasks.
    pub queued_tasks: usize,
    /// Tasks so far that were cancelled, missed their deadline, or read the output of such a task.
    pub cancelled_tasks: u64,
    /// Tasks so far that failed, or were skipped for a failure.
    pub failed_tasks: u64,
    /// Tasks so far that shared a kernel launch with other tasks.
    pub shared_tasks: u64,
    /// The lanes that run kernels of any priority.
    pub lanes: Vec<LaneStats>,
    /// The lanes that are reserved for urgent kernels.
    pub urgent_lanes: Vec<LaneStats>,
    /// The lanes for transfers.
    pub copy_lanes: Vec<LaneStats>,
    /// The plans of convolution, GEMM and RNN shapes.
    pub plans: CacheStats,
    /// The built-in kernels that are loaded on a GPU. Each miss was compiled, or read from the disk.
    pub kernels: CacheStats,
    /// Those plans that are still being made or tuned.
    pub pending_plans: usize,
    /// The graphs of repeated RNN calls.
    pub rnn_graphs: CacheStats,
    /// Cached copies of filters in the layout that their convolution needs.
    pub layout_copies: CacheStats,
    /// Copies of tensors that live on other devices. Each miss is one transfer.
    pub replicas: CacheStats,
    /// Instances of graphs, those of repeated RNN calls included.
    pub graph_instances: usize,
    /// Candidates that the tuner has timed.
    pub tuning_trials: usize,
}

/// One lane's counts since the runtime started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneStats {
    /// How many tasks the lane has taken.
    pub tasks: u64,
    /// For how long the lane had a task that was not seen to finish. The growth of this over an
    /// interval, divided by that interval, is the lane's utilisation.
    pub busy: Duration,
}

impl Scope {
    /// The device that this scope submits to, which is never [`DeviceKind::Auto`].
    pub fn device_kind(&self) -> DeviceKind {
        self.core.kind
    }

    /// The device's name, for display.
    pub fn device_name(&self) -> &str {
        self.device().name()
    }

    /// Why [`DeviceKind::Auto`] chose the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.core.fallback.as_ref()
    }

    /// How many of the device's lanes run kernels of any priority.
    pub fn lanes(&self) -> usize {
        self.device().config().lanes.compute
    }

    /// Fails with [`Error::DeviceLost`] or [`Error::ShutDown`] if the device takes no more tasks. A
    /// failed task leaves the device healthy. A loss is noticed only when a task runs into it.
    pub fn device_health(&self) -> Result<(), Error> {
        self.device().health().map_err(Error::of_submit_error)
    }

    /// The device's current statistics, for the tasks of all scopes.
    pub fn stats(&self) -> Stats {
        let (core, stats) = (&self.core, self.device().stats());
        let (lanes, counts) = (core.device.config().lanes, &stats.scheduler);
        let of_lanes = |lanes: &[LaneCounts]| {
            lanes.iter().map(|lane| LaneStats { tasks: lane.tasks, busy: lane.busy }).collect()
        };
        Stats {
            memory_limit: counts.pool.limit,
            reserved_bytes: counts.pool.mapped,
            peak_reserved_bytes: counts.pool.peak_mapped,
            live_bytes: counts.pool.live,
            retired_bytes: counts.pool.retired,
            library_bytes: stats.library_bytes,
            pending_tasks: counts.pending_tasks,
            queued_tasks: counts.queued_tasks,
            cancelled_tasks: counts.lanes.iter().map(|lane| lane.cancelled).sum(),
            failed_tasks: counts.lanes.iter().map(|lane| lane.failed).sum(),
            shared_tasks: counts.lanes.iter().map(|lane| lane.shared).sum(),
            lanes: of_lanes(&counts.lanes[..lanes.compute]),
            urgent_lanes: of_lanes(&counts.lanes[lanes.compute..lanes.for_kernels()]),
            copy_lanes: of_lanes(&counts.lanes[lanes.for_kernels()..]),
            plans: stats.plans,
            kernels: stats.kernels,
            pending_plans: stats.pending_plans,
            rnn_graphs: core.rnn_graphs.stats(),
            layout_copies: core.layout_copies.stats(),
            replicas: core.replicas.stats(),
            graph_instances: stats.graph_instances,
            tuning_trials: stats.trials,
        }
    }
}
