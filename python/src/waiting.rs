//! Waits for futures without the GIL, and runs those that nobody waits for.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use gpulanes_device::{Process, poll_until};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::errors::{Failure, OrRaise, raised};

/// How soon a waiting thread handles a signal, such as that of Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// The futures only pass work on to the lanes, so a few threads keep up with one interpreter.
const EXECUTOR_THREADS: usize = 2;

/// Runs `future` on this thread, without the GIL. It is dropped if a signal's handler raises an exception.
pub(crate) fn block<T: Send, E: Into<Failure> + Send>(
    py: Python<'_>,
    future: impl Future<Output = Result<T, E>> + Send,
) -> PyResult<T> {
    let mut future = pin!(future);
    loop {
        let poll =
            py.detach(|| poll_until(future.as_mut(), Some(Instant::now() + SIGNAL_INTERVAL)));
        crate::dlpack::release_imports(py);
        match poll {
            Poll::Ready(outcome) => return outcome.or_raise(),
            Poll::Pending => py.check_signals()?,
        }
    }
}

/// Like [`block`], for the submission of a task. That seldom waits, and a thread that gives up the GIL may
/// need milliseconds to get it back, so the first attempt keeps it.
pub(crate) fn submit<T: Send>(
    py: Python<'_>,
    submission: impl Future<Output = Result<T, gpulanes::Error>> + Send,
) -> PyResult<T> {
    let mut submission = pin!(submission);
    match submission.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome.or_raise(),
        Poll::Pending => block(py, submission),
    }
}

/// The threads that run futures in the background. They last as long as the process.
pub(crate) fn executor(_: Python<'_>) -> PyResult<&'static Runtime> {
    // Only a thread with the GIL takes the lock, so it is never held at a fork. A child has none of its parent's
    // threads, and starts its own.
    static EXECUTOR: Mutex<Option<(Process, &Runtime)>> = Mutex::new(None);
    let mut executor = EXECUTOR.lock();
    if let Some((_, executor)) = executor.filter(|it| it.0.is_current()) {
        return Ok(executor);
    }
    let started = Builder::new_multi_thread()
        .worker_threads(EXECUTOR_THREADS)
        .thread_name("gpulanes-python")
        .build();
    match started {
        Ok(started) => Ok(executor.insert((Process::current(), Box::leak(Box::new(started)))).1),
        Err(error) => {
            drop(executor);
            Err(raised("Unavailable", format_args!("no thread can be started: {error}")))
        }
    }
}

/// Converts a time in seconds, where `name` is the argument that gave it.
pub(crate) fn duration(name: &str, seconds: f64) -> PyResult<Duration> {
    /// Any longer time could overflow an `Instant`.
    const CENTURY: f64 = 3.2e9;
    if seconds.is_nan() {
        return Err(crate::errors::invalid(format_args!("{name} is NaN, but must be in seconds")));
    }
    Ok(Duration::from_secs_f64(seconds.clamp(0.0, CENTURY)))
}
