//! Starts the runtime's own threads, which must never block on the runtime, and blocks on futures
//! on any other thread.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::error::DeviceError;
use crate::sync::{Arc, AtomicBool, Ordering};

/// How long a blocked caller spins before it sleeps. A sleep and a wake-up cost more than a small
/// kernel does.
const SPIN: Duration = Duration::from_micros(200);
/// How long a thread spins where every core is needed for work.
pub(crate) const CONTENDED_SPIN: Duration = Duration::from_micros(20);

/// The cores that this process may use.
pub(crate) static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// How many blocked callers are spinning.
static SPINNING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_RUNTIME_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The error for a thread of the runtime that was about to wait for work that may need that same
/// thread.
#[derive(Clone, Copy, Debug)]
pub struct WouldDeadlock;

/// Starts a thread that may never block on the runtime.
pub(crate) fn spawn(
    name: String,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, DeviceError> {
    let marked = || {
        IS_RUNTIME_THREAD.set(true);
        body();
    };
    (thread::Builder::new().name(name).spawn(marked))
        .map_err(|error| DeviceError::from_os("starting a thread", &error))
}

/// Runs `body`, during which the calling thread does a worker's job and so may not block on the runtime.
pub(crate) fn as_runtime_thread<T>(body: impl FnOnce() -> T) -> T {
    let was_marked = IS_RUNTIME_THREAD.replace(true);
    let outcome = body();
    IS_RUNTIME_THREAD.set(was_marked);
    outcome
}

/// Fails if the calling thread was started by a runtime.
pub fn may_block() -> Result<(), WouldDeadlock> {
    if IS_RUNTIME_THREAD.get() {
        return Err(WouldDeadlock);
    }
    Ok(())
}

/// Returns whether `threads` can spin at once and leave cores for the rest of the program.
pub(crate) fn has_cores_for(threads: usize) -> bool {
    *CORES >= threads + 2
}

/// Returns whether `threads` that yield while they spin still get a core soon.
pub(crate) fn has_shared_cores_for(threads: usize) -> bool {
    has_cores_for(threads / 2)
}

/// Pauses for one iteration of a spin loop.
pub(crate) fn relax(has_own_core: bool) {
    if has_own_core {
        (0..4).for_each(|_| std::hint::spin_loop());
    } else {
        thread::yield_now();
    }
}

/// Runs `future` to its end on this thread. On a thread of the runtime, it fails unless the future
/// is ready at once.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T, WouldDeadlock> {
    if let Err(error) = may_block() {
        return match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => Ok(value),
            Poll::Pending => Err(error),
        };
    }
    Ok(block_on_unchecked(future))
}

/// Runs `future` to its end like [`block_on`], but without checking the thread. No task may depend
/// on the calling thread.
pub(crate) fn block_on_unchecked<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = poll_until(future.as_mut(), None) {
            return value;
        }
    }
}

/// Polls `future` on this thread whenever it is woken, until it is ready or `deadline` has passed. No task
/// may depend on the calling thread.
pub fn poll_until<F: Future>(
    mut future: Pin<&mut F>,
    deadline: Option<Instant>,
) -> Poll<F::Output> {
    let signal = Arc::new(ThreadWaker { woken: AtomicBool::new(false), thread: thread::current() });
    let waker = Waker::from(signal.clone());
    loop {
        let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
        if poll.is_ready() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return poll;
        }
        signal.wait(deadline);
    }
}

struct ThreadWaker {
    woken: AtomicBool,
    thread: Thread,
}

impl ThreadWaker {
    /// Returns once the thread has been woken, or `deadline` has passed.
    fn wait(&self, deadline: Option<Instant>) {
        // Callers may spin on half of the cores, which leaves the others to the lanes.
        let has_own_core =
            SPINNING.fetch_add(1, Ordering::Relaxed) < *CORES / 2 && has_cores_for(2);
        let until = Instant::now() + if has_own_core { SPIN } else { CONTENDED_SPIN };
        while !self.woken.load(Ordering::Relaxed) && Instant::now() < until {
            relax(has_own_core);
        }
        SPINNING.fetch_sub(1, Ordering::Relaxed);
        while !self.woken.swap(false, Ordering::Acquire) {
            match deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
                None => thread::park(),
                Some(Some(left)) => thread::park_timeout(left),
                Some(None) => return,
            }
        }
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}
