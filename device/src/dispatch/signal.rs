//! Tells blocked submitters to try again. Costs a fence when nobody listens.

use std::task::Poll;

use tokio::sync::Notify;

use crate::error::shielded;
use crate::sync::{AtomicUsize, Ordering, fence};

#[derive(Default)]
pub(crate) struct Signal {
    listeners: AtomicUsize,
    notify: Notify,
}

impl Signal {
    /// Call after the change that listeners may be waiting for (rule 7).
    pub(crate) fn raise(&self) {
        fence(Ordering::SeqCst);
        if self.listeners.load(Ordering::Acquire) > 0 {
            shielded(|| self.notify.notify_waiters());
        }
    }

    /// Repeats `attempt` after each raise until it is ready.
    pub(crate) async fn until<T>(&self, mut attempt: impl FnMut() -> Poll<T>) -> T {
        loop {
            let raised = self.notify.notified();
            let _listening = Listening::to(self);
            if let Poll::Ready(value) = attempt() {
                return value;
            }
            raised.await;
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
