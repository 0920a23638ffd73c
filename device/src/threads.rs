//! The runtime's own threads, and blocking on every other thread.

use std::cell::Cell;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::error::DeviceError;
use crate::sync::{Arc, AtomicBool, Ordering};

/// How long a caller watches for its wake-up before it sleeps. A sleep and a wake-up cost more than
/// a small kernel does.
const SPIN: Duration = Duration::from_micros(200);
/// The same where every core is needed for work.
pub(crate) const CROWDED_SPIN: Duration = Duration::from_micros(20);

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

thread_local! {
    static IS_RUNTIME_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// A thread of the runtime was about to wait for work that may need that very thread.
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

/// Fails on a thread of a runtime.
pub fn may_block() -> Result<(), WouldDeadlock> {
    if IS_RUNTIME_THREAD.get() {
        return Err(WouldDeadlock);
    }
    Ok(())
}

/// Whether `threads` can spin at once and leave cores for the rest of the program.
pub(crate) fn has_cores_for(threads: usize) -> bool {
    *CORES >= threads + 2
}

/// Whether `threads` that yield while they spin still get a core soon.
pub(crate) fn has_shared_cores_for(threads: usize) -> bool {
    has_cores_for(threads / 2)
}

/// One turn of a spin loop.
pub(crate) fn relax(has_own_core: bool) {
    if has_own_core {
        (0..4).for_each(|_| std::hint::spin_loop());
    } else {
        thread::yield_now();
    }
}

/// Drives `future` on this thread. On a thread of the runtime, it must be ready at once.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T, WouldDeadlock> {
    if let Err(refusal) = may_block() {
        return match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => Ok(value),
            Poll::Pending => Err(refusal),
        };
    }
    Ok(drive(future))
}

/// [`block_on`] for a thread that no task depends on.
pub(crate) fn drive<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let alarm = Arc::new(Alarm { rung: AtomicBool::new(false), thread: thread::current() });
    let waker = Waker::from(alarm.clone());
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        alarm.wait();
    }
}

struct Alarm {
    rung: AtomicBool,
    thread: Thread,
}

impl Alarm {
    fn wait(&self) {
        let has_own_core = has_cores_for(2);
        let until = Instant::now() + if has_own_core { SPIN } else { CROWDED_SPIN };
        while !(self.rung.load(Ordering::Relaxed) && self.rung.swap(false, Ordering::Acquire)) {
            if Instant::now() < until {
                relax(has_own_core);
            } else {
                thread::park();
            }
        }
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, Ordering::Release);
        self.thread.unpark();
    }
}
