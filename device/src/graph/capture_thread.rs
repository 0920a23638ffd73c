//! The thread on which a device's graphs are captured and freed.

use std::sync::Arc;

use crate::background::{Deferred, ThreadPool};
use crate::error::DeviceError;

/// A handle on the thread. There is only one, because only one capture can run at a time anyway.
#[derive(Clone)]
pub(super) struct CaptureThread {
    pool: ThreadPool,
    /// Each unfinished job holds a weak reference to this.
    jobs: Arc<()>,
}

impl CaptureThread {
    pub(super) fn new() -> Self {
        Self { pool: ThreadPool::new("gpulanes-graphs", 1), jobs: Arc::default() }
    }

    /// Queues `capture`. It leaves the backlog before anyone can see its outcome.
    pub(super) fn start<T: Clone + Send + Sync + 'static>(
        &self,
        capture: impl FnOnce() -> Result<T, DeviceError> + Send + 'static,
    ) -> Deferred<T> {
        let job = Arc::downgrade(&self.jobs);
        let outcome = Deferred::new(move || {
            let _job = job;
            capture()
        });
        outcome.start_on(&self.pool);
        outcome
    }

    /// Runs `job` after the jobs that are queued, unless the thread is closed by then.
    pub(super) fn run_later(&self, job: impl FnOnce() + Send + 'static) {
        let counted = Arc::downgrade(&self.jobs);
        self.pool.spawn(move |permit| {
            let _counted = counted;
            if permit.is_ok() {
                job();
            }
        });
    }

    pub(super) fn drop_later(&self, value: impl Send + 'static) {
        self.pool.drop_later((value, Arc::downgrade(&self.jobs)));
    }

    /// Returns how many jobs are queued or running.
    pub(super) fn backlog(&self) -> usize {
        Arc::weak_count(&self.jobs)
    }

    /// Refuses jobs, and waits for the one that is running.
    pub(super) fn close(&self) {
        self.pool.close();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::task::Wake;

    use super::*;

    struct ReportBacklog(CaptureThread, mpsc::Sender<usize>);

    impl Wake for ReportBacklog {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.backlog()).unwrap();
        }
    }

    #[test]
    fn a_capture_has_left_the_backlog_when_its_waiter_is_woken() {
        let (thread, (open, gate)) = (CaptureThread::new(), mpsc::channel::<()>());
        let outcome = thread.start(move || Ok(gate.recv().is_ok()));
        thread.drop_later(());
        assert_eq!(thread.backlog(), 2);
        let (report, backlog) = mpsc::channel();
        assert!(outcome.poll(&Arc::new(ReportBacklog(thread.clone(), report)).into()).is_pending());
        drop(open);
        assert_eq!(backlog.recv(), Ok(1));
        thread.close();
        assert_eq!(thread.backlog(), 0);
    }
}
