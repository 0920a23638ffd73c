//! Waits for futures without the GIL, and runs those that nobody waits for.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::errors::{Failure, OrRaise, raised};

/// How soon a waiting thread handles a signal, such as that of Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a thread spins before it sleeps. A sleep and a wake-up cost more than a small model does.
const SPIN: Duration = Duration::from_micros(200);
/// The futures only pass work on to the lanes, so a few threads keep up with one interpreter.
const EXECUTOR_THREADS: usize = 2;

/// How many more threads may spin. The other cores are left to the lanes and the interpreter.
static SPARE_CORES: LazyLock<AtomicUsize> = LazyLock::new(|| {
    AtomicUsize::new(thread::available_parallelism().map_or(0, |cores| (cores.get() + 2) / 4))
});

struct ThreadWaker {
    is_woken: AtomicBool,
    thread: Thread,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

impl ThreadWaker {
    /// Returns whether the thread was woken before `deadline`.
    fn wait(&self, deadline: Instant) -> bool {
        let take_core = |spare: usize| spare.checked_sub(1);
        if SPARE_CORES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_core).is_ok() {
            let until = Instant::now() + SPIN;
            while !self.is_woken.load(Ordering::Relaxed) && Instant::now() < until {
                std::hint::spin_loop();
            }
            SPARE_CORES.fetch_add(1, Ordering::Relaxed);
        }
        while !self.is_woken.swap(false, Ordering::Acquire) {
            match deadline.checked_duration_since(Instant::now()) {
                Some(left) => thread::park_timeout(left),
                None => return false,
            }
        }
        true
    }

    /// Polls `future` whenever it is woken, until `deadline`.
    fn drive<F: Future>(
        self: &Arc<Self>,
        mut future: Pin<&mut F>,
        deadline: Instant,
    ) -> Poll<F::Output> {
        let waker = Waker::from(self.clone());
        loop {
            let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
            if poll.is_ready() || !self.wait(deadline) || Instant::now() >= deadline {
                return poll;
            }
        }
    }
}

/// Runs `future` on this thread, without the GIL. It is dropped if a signal's handler raises an exception.
pub(crate) fn block<T: Send, E: Into<Failure> + Send>(
    py: Python<'_>,
    future: impl Future<Output = Result<T, E>> + Send,
) -> PyResult<T> {
    let waker = Arc::new(ThreadWaker { is_woken: false.into(), thread: thread::current() });
    let mut future = pin!(future);
    loop {
        let poll = py.detach(|| waker.drive(future.as_mut(), Instant::now() + SIGNAL_INTERVAL));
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
    static EXECUTOR: Mutex<Option<(u32, &Runtime)>> = Mutex::new(None);
    let (mut executor, process) = (EXECUTOR.lock(), std::process::id());
    if let Some((_, executor)) = executor.filter(|it| it.0 == process) {
        return Ok(executor);
    }
    let started = Builder::new_multi_thread()
        .worker_threads(EXECUTOR_THREADS)
        .thread_name("gpulanes-python")
        .build();
    match started {
        Ok(started) => Ok(executor.insert((process, Box::leak(Box::new(started)))).1),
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
