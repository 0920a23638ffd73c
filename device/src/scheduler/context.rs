//! What the workers of one device share. It does not include the admission lock (rule 1).

use super::config::Config;
use super::counters::LaneCounters;
use super::finished::FinishedQueues;
use super::status::Status;
use super::task::ReadyTasks;
use crate::kernel::LoadLock;
use crate::sync::{Arc, CachePadded};

/// Each worker has a clone of its own.
#[derive(Clone)]
pub(super) struct WorkerContext {
    pub(super) config: Config,
    /// The index of the device in its runtime.
    pub(super) device: usize,
    /// See [`Backend::is_synchronous`](crate::Backend::is_synchronous).
    pub(super) synchronous: bool,
    /// Only a GPU has one.
    pub(super) load_lock: Option<&'static LoadLock>,
    pub(super) ready: Arc<ReadyTasks>,
    pub(super) finished: Arc<FinishedQueues>,
    pub(super) status: Arc<Status>,
    /// The counters of every lane, by its number.
    pub(super) counters: Arc<[CachePadded<LaneCounters>]>,
}
