//! Turns tracing on and off.

use super::handle::Scheduler;
use super::trace::{SharedLog, TraceLog};

/// Tasks are traced for as long as this lives.
pub struct Tracer {
    scheduler: Scheduler,
    log: SharedLog,
}

impl Tracer {
    /// Starts a trace, or returns `None` if one is already on.
    /// [`Backend::set_clock`](crate::Backend::set_clock) must have succeeded first.
    pub fn start(scheduler: &Scheduler) -> Option<Self> {
        let mut state = scheduler.0.core.admission.lock();
        let log =
            state.trace.is_none().then(|| state.trace.insert(SharedLog::default()).clone())?;
        Some(Self { scheduler: scheduler.clone(), log })
    }

    /// Ends the trace, and returns the tasks that have completed so far.
    pub fn finish(self) -> TraceLog {
        let state = self.scheduler.0.core.admission.lock();
        let mut log = self.log.lock();
        log.sample(&state.pool);
        let taken = std::mem::take(&mut *log);
        drop((log, state));
        taken
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.scheduler.0.core.admission.lock().trace = None;
    }
}
