//! Stops the workers when the process exits, before CUDA's libraries tear themselves down.
//!
//! Exit handlers and static destructors run in the reverse order of their registration, and the
//! libraries register theirs as their parts are first used. So the hook is registered again after
//! each step that may have loaded one. The main thread's own destructors run before any of those,
//! which makes a return from `main` safe whatever the order.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::dispatch::Shared;

/// How long exit waits for one device's threads. Only a stuck custom task takes that long.
const PATIENCE: Duration = Duration::from_secs(10);

static RUNNING: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

struct MainThread;

impl Drop for MainThread {
    fn drop(&mut self) {
        stop_all();
    }
}

thread_local! {
    static MAIN_THREAD: MainThread = const { MainThread };
}

pub(crate) fn stop_at_exit(device: &Arc<Shared>) {
    let mut running = RUNNING.lock();
    running.retain(|device| device.strong_count() > 0);
    running.push(Arc::downgrade(device));
    drop(running);
    if is_main_thread() {
        // This fails only while the thread is ending, and the handler below then serves.
        MAIN_THREAD.try_with(|_| ()).unwrap_or_default();
    }
    rearm_exit_hook();
}

pub(crate) fn rearm_exit_hook() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let calls = CALLS.fetch_add(1, Ordering::Relaxed);
    // A handler can never be removed, so a long-lived process registers ever more rarely.
    // SAFETY: `stop_all` takes no arguments and does not unwind.
    if (calls < 256 || calls.is_power_of_two()) && unsafe { libc::atexit(stop_all) } != 0 {
        tracing::warn!("no exit handler could be registered");
    }
}

extern "C" fn stop_all() {
    let running = std::mem::take(&mut *RUNNING.lock());
    for device in running.iter().filter_map(Weak::upgrade) {
        device.abandon(PATIENCE);
    }
}

#[cfg(target_os = "linux")]
fn is_main_thread() -> bool {
    // SAFETY: both only read an identifier.
    unsafe { libc::gettid() == libc::getpid() }
}

#[cfg(not(target_os = "linux"))]
fn is_main_thread() -> bool {
    false
}
