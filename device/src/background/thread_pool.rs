//! Threads that are started when there is work, and end when there is none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{DeviceError, log_panic};
use crate::fork::Process;
use crate::threads;

/// An idle thread waits this long for another job before it ends.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// It is called exactly once: with `Ok` on a thread of the pool, or with the reason why it was refused.
type Job = Box<dyn FnOnce(Result<(), DeviceError>) + Send>;

/// A handle on a pool. The owner must call [`ThreadPool::close`] before it frees what the jobs use.
#[derive(Clone)]
pub(crate) struct ThreadPool(Arc<Inner>);

struct Inner {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    has_work: Condvar,
    process: Process,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    /// Threads that have not decided to end.
    threads: usize,
    /// Jobs that are queued or running.
    unfinished: usize,
    handles: Vec<JoinHandle<()>>,
    is_closed: bool,
}

impl ThreadPool {
    /// A pool with no thread yet. Its threads are called `name`.
    pub(crate) fn new(name: &'static str, max_threads: usize) -> Self {
        Self(Arc::new(Inner {
            name,
            max_threads,
            state: Mutex::default(),
            has_work: Condvar::new(),
            process: Process::current(),
        }))
    }

    /// A pool with a thread for each core, for jobs that keep a core busy.
    pub(crate) fn for_cores(name: &'static str) -> Self {
        /// Each compilation takes tens of megabytes, and few models have more kernels than this.
        const MAX_THREADS: usize = 32;
        // With two threads, one slow job does not hold up the rest even on a single core.
        Self::new(name, (*threads::CORES).clamp(2, MAX_THREADS))
    }

    /// Queues `job`. If the pool is closed or can start no thread, `job` gets that error at once.
    pub(crate) fn spawn(&self, job: impl FnOnce(Result<(), DeviceError>) + Send + 'static) {
        let mut state = self.0.state.lock();
        if let Err(error) = self.ensure_thread(&mut state) {
            // What the job owns may use the pool when it is dropped.
            drop(state);
            return job(Err(error));
        }
        state.queue.push_back(Box::new(job));
        state.unfinished += 1;
        self.0.has_work.notify_one();
    }

    /// Drops `value` on a thread of the pool, because that may wait for the GPU. A forked child has
    /// neither the threads nor the GPU, so it leaks the value.
    pub(crate) fn drop_later(&self, value: impl Send + 'static) {
        match self.0.process.is_current() {
            true => self.spawn(move |_| drop(value)),
            false => std::mem::forget(value),
        }
    }

    /// The most threads that it runs at once.
    pub(crate) fn max_threads(&self) -> usize {
        self.0.max_threads
    }

    /// Tells this pool from the others that are alive.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// How many jobs are queued or running.
    #[cfg(test)]
    pub(crate) fn unfinished(&self) -> usize {
        self.0.state.lock().unfinished
    }

    /// Whether it refuses jobs.
    pub(crate) fn is_closed(&self) -> bool {
        self.0.state.lock().is_closed
    }

    /// Refuses the queued jobs and all later ones. Running jobs go on.
    pub(crate) fn refuse_jobs(&self) {
        let mut state = self.0.state.lock();
        state.is_closed = true;
        let queue = std::mem::take(&mut state.queue);
        state.unfinished -= queue.len();
        drop(state);
        self.0.has_work.notify_all();
        for job in queue {
            log_panic(|| job(Err(DeviceError::Closed)));
        }
    }

    /// Refuses jobs, and waits for the running ones. It is not called from a thread of the pool.
    pub(crate) fn close(&self) {
        self.refuse_jobs();
        let handles = std::mem::take(&mut self.0.state.lock().handles);
        for handle in handles {
            if handle.join().is_err() {
                tracing::error!(pool = self.0.name, "a background thread panicked");
            }
        }
    }

    /// Starts a thread if all are busy and the limit allows. Fails if no thread would take a new job.
    fn ensure_thread(&self, state: &mut State) -> Result<(), DeviceError> {
        if state.is_closed {
            return Err(DeviceError::Closed);
        }
        if state.unfinished < state.threads || state.threads == self.0.max_threads {
            return Ok(());
        }
        let inner = self.0.clone();
        match threads::spawn(self.0.name.into(), move || inner.work()) {
            Ok(handle) => {
                state.handles.retain(|handle| !handle.is_finished());
                state.handles.push(handle);
                state.threads += 1;
                Ok(())
            }
            Err(_) if state.threads > 0 => Ok(()),
            Err(error) => Err(error),
        }
    }
}

impl Inner {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            let is_idle = |state: &mut State| state.queue.is_empty() && !state.is_closed;
            self.has_work.wait_while_for(&mut state, is_idle, KEEP_ALIVE);
            let Some(job) = state.queue.pop_front() else { break };
            MutexGuard::unlocked(&mut state, || log_panic(|| job(Ok(()))));
            state.unfinished -= 1;
        }
        state.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_blocked_job_holds_up_no_other() {
        let pool = ThreadPool::new("test", 2);
        let ((open, gate), (done, finished)) = (mpsc::channel::<()>(), mpsc::channel());
        pool.spawn(move |_| _ = gate.recv());
        for _ in 0..3 {
            let done = done.clone();
            pool.spawn(move |started| done.send(started).unwrap());
        }
        assert!(finished.iter().take(3).all(|started| started.is_ok()));
        drop(open);
        pool.close();
        assert_eq!(pool.unfinished(), 0);
    }

    #[test]
    fn closing_refuses_queued_and_later_jobs() {
        let pool = ThreadPool::new("test", 1);
        let ((open, gate), (done, finished)) = (mpsc::channel::<()>(), mpsc::channel());
        let report = || {
            let done = done.clone();
            move |started| done.send(started).unwrap()
        };
        // This job is itself refused if no thread has taken it by then.
        pool.spawn(move |started| _ = started.map(|()| gate.recv()));
        pool.spawn(report());
        pool.refuse_jobs();
        pool.spawn(report());
        assert!(finished.iter().take(2).all(|started| matches!(started, Err(DeviceError::Closed))));
        drop(open);
        pool.close();
    }
}
