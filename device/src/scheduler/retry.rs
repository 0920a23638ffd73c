//! Tells blocked submitters to try again. While nobody is blocked, that costs only a fence.

use std::task::Poll;

use tokio::sync::Notify;

use crate::error::log_panic;
use crate::sync::handshake::{AtomicUsize, fence};
use crate::sync::{Arc, CachePadded, Ordering};

/// Signals that a task that had to wait might now be admitted. A task can wait for several devices,
/// so the devices of one runtime share one signal.
#[derive(Clone, Default)]
pub struct RetrySignal(Arc<CachePadded<Signal>>);

#[derive(Default)]
struct Signal {
    listeners: AtomicUsize,
    notify: Notify,
}

impl RetrySignal {
    /// Wakes all listeners. Call it after making the change that they may be waiting for (rule 7).
    pub(crate) fn notify(&self) {
        fence(Ordering::SeqCst);
        if self.0.listeners.load(Ordering::Acquire) > 0 {
            log_panic(|| self.0.notify.notify_waiters());
        }
    }

    /// Calls `attempt` now and after each notification, until it is ready.
    pub(crate) async fn until<T>(&self, mut attempt: impl FnMut() -> Poll<T>) -> T {
        loop {
            let notified = self.0.notify.notified();
            let _listening = Listening::to(&self.0);
            if let Poll::Ready(value) = attempt() {
                return value;
            }
            notified.await;
        }
    }
}

struct Listening<'a>(&'a Signal);

impl<'a> Listening<'a> {
    fn to(signal: &'a Signal) -> Self {
        signal.listeners.fetch_add(1, Ordering::Release);
        fence(Ordering::SeqCst);
        Self(signal)
    }
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.0.listeners.fetch_sub(1, Ordering::Relaxed);
    }
}
