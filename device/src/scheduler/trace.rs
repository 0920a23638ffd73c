//! Notes when and where each task ran, while someone asks for that.

use std::panic::Location;
use std::time::{Duration, Instant};

use gpulanes_pool::Pool;

use super::admission::WaitReason;
use super::handle::Scheduler;
use crate::sync::{Arc, Mutex};

/// A log keeps this many tasks, and counts the rest.
const MAX_SPANS: usize = 1_000_000;

/// How long a task's submitter waited for each [`WaitReason`], in microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitTimes([u32; 3]);

impl WaitTimes {
    /// Counts `time` more.
    pub fn add(&mut self, want: WaitReason, time: Duration) {
        let micros = u32::try_from(time.as_nanos().div_ceil(1000)).unwrap_or(u32::MAX);
        self.0[want as usize] = self.0[want as usize].saturating_add(micros);
    }

    /// The time counted so far.
    pub fn of(&self, want: WaitReason) -> Duration {
        Duration::from_micros(self.0[want as usize].into())
    }
}

/// One task that has completed.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its place in the order of submission.
    pub place: u64,
    /// The name of its op.
    pub name: String,
    /// Where it was submitted.
    pub location: &'static Location<'static>,
    /// The places of the tasks that it had to follow.
    pub after: Vec<u64>,
    /// The waits before it had its place.
    pub waited: WaitTimes,
    /// When it got its place.
    pub submitted: Instant,
    /// The lane that ran it.
    pub lane: usize,
    /// When the device got to it.
    pub start: Instant,
    /// When the device had finished it.
    pub end: Instant,
    /// It failed or was skipped.
    pub failed: bool,
}

/// What a trace has seen.
#[derive(Clone, Debug, Default)]
pub struct TraceLog {
    /// In the order of completion.
    pub spans: Vec<Span>,
    /// The pool's live and retired bytes, at each submit and at the end.
    pub memory: Vec<(Instant, [usize; 2])>,
    /// Tasks for which there was no room.
    pub omitted: usize,
}

pub(super) type SharedLog = Arc<Mutex<TraceLog>>;

impl TraceLog {
    fn sample(&mut self, pool: &Pool) -> Instant {
        let (now, stats) = (Instant::now(), pool.stats());
        self.memory.push((now, [stats.live, stats.retired]));
        now
    }
}

/// What a traced task carries from its submitter to its worker.
pub(super) struct Ticket {
    pub(super) log: SharedLog,
    pub(super) after: Vec<u64>,
    pub(super) waited: WaitTimes,
    pub(super) submitted: Instant,
}

impl Ticket {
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

/// Tasks are traced for as long as this lives.
pub struct Tracer {
    device: Scheduler,
    log: SharedLog,
}

impl Tracer {
    /// `None` if the device is being traced already. [`Backend::set_clock`](crate::Backend::set_clock) has succeeded.
    pub fn start(device: &Scheduler) -> Option<Self> {
        let mut ledger = device.shared().ledger();
        let log =
            ledger.trace.is_none().then(|| ledger.trace.insert(SharedLog::default()).clone())?;
        Some(Self { device: device.clone(), log })
    }

    /// The tasks that have completed so far.
    pub fn finish(self) -> TraceLog {
        let ledger = self.device.shared().ledger();
        let mut log = self.log.lock();
        log.sample(&ledger.pool);
        let taken = std::mem::take(&mut *log);
        drop((log, ledger));
        taken
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.device.shared().ledger().trace = None;
    }
}
