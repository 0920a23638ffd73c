//! The log of when and where each task ran, which is kept while a trace is on.

use std::panic::Location;
use std::time::{Duration, Instant};

use gpulanes_pool::Pool;

use super::error::WaitReason;
use crate::sync::{Arc, Mutex};

/// A log keeps this many tasks, and counts the rest.
const MAX_SPANS: usize = 1_000_000;

/// How long a task's submitter waited for each [`WaitReason`], in microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitTimes([u32; 3]);

impl WaitTimes {
    /// Adds `time` to the wait for `reason`.
    pub fn add(&mut self, reason: WaitReason, time: Duration) {
        let micros = u32::try_from(time.as_nanos().div_ceil(1000)).unwrap_or(u32::MAX);
        self.0[reason as usize] = self.0[reason as usize].saturating_add(micros);
    }

    /// The time spent waiting for `reason`.
    pub fn of(&self, reason: WaitReason) -> Duration {
        Duration::from_micros(self.0[reason as usize].into())
    }
}

/// One task that has completed.
#[derive(Clone, Debug)]
pub struct Span {
    /// The task's sequence number.
    pub sequence: u64,
    /// The name of the task's op.
    pub name: String,
    /// Where the task was submitted.
    pub location: &'static Location<'static>,
    /// The sequence numbers of the tasks that it had to run after.
    pub after: Vec<u64>,
    /// How long its submitter waited before it was admitted.
    pub waited: WaitTimes,
    /// When the task was admitted.
    pub submitted: Instant,
    /// The lane that ran it.
    pub lane: usize,
    /// When the device started it.
    pub start: Instant,
    /// When the device had finished it.
    pub end: Instant,
    /// Whether it failed or was skipped.
    pub failed: bool,
}

/// What a trace has recorded.
#[derive(Clone, Debug, Default)]
pub struct TraceLog {
    /// The tasks, in the order of their completion.
    pub spans: Vec<Span>,
    /// The pool's live and retired bytes, at each submit and at the end.
    pub memory: Vec<(Instant, [usize; 2])>,
    /// How many tasks were left out because the log was full.
    pub omitted: usize,
}

pub(super) type SharedLog = Arc<Mutex<TraceLog>>;

impl TraceLog {
    /// Records the pool's use, and returns the current time.
    pub(super) fn sample(&mut self, pool: &Pool) -> Instant {
        let (now, stats) = (Instant::now(), pool.stats());
        self.memory.push((now, [stats.live, stats.retired]));
        now
    }
}

/// What a traced task carries from its submitter to its worker.
pub(super) struct TraceContext {
    pub(super) log: SharedLog,
    pub(super) after: Vec<u64>,
    pub(super) waited: WaitTimes,
    pub(super) submitted: Instant,
}

impl TraceContext {
    pub(super) fn new(
        log: &SharedLog,
        pool: &Pool,
        mut after: Vec<u64>,
        waited: WaitTimes,
    ) -> Option<Box<Self>> {
        let mut locked = log.lock();
        if locked.memory.len() >= MAX_SPANS {
            locked.omitted += 1;
            return None;
        }
        after.sort_unstable();
        after.dedup();
        Some(Box::new(Self { log: log.clone(), after, waited, submitted: locked.sample(pool) }))
    }
}
