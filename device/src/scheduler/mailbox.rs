//! Messages to one lane's worker, and the progress that the lane publishes to the others.

use crate::sync::handshake::{AtomicU8, AtomicU64, Unparker};
use crate::sync::{CachePadded, Ordering};

/// The messages that a worker can get, as bits.
pub(super) struct Message;

impl Message {
    /// The last task that the lane issued has a same-lane successor that is ready.
    pub(super) const SUCCESSOR: u8 = 1;
    /// Someone waits for a task that the lane has issued.
    pub(super) const WAITER: u8 = 2;
}

/// The part of a lane that other threads can reach.
pub(super) struct Mailbox {
    messages: CachePadded<AtomicU8>,
    /// The number of the lane's latest complete batch.
    completed: CachePadded<AtomicU64>,
    unparker: Unparker,
}

impl Mailbox {
    pub(super) fn new(unparker: Unparker) -> Self {
        Self { messages: CachePadded::default(), completed: CachePadded::default(), unparker }
    }

    /// Leaves a message and wakes the worker.
    pub(super) fn post(&self, messages: u8) {
        // If there is an unread message, its sender has woken the worker already.
        if self.messages.fetch_or(messages, Ordering::AcqRel) == 0 {
            self.wake();
        }
    }

    /// Takes all unread messages. While there are none, it does not write to the cache line.
    pub(super) fn take(&self) -> u8 {
        match self.messages.load(Ordering::Relaxed) {
            0 => 0,
            _ => self.messages.swap(0, Ordering::AcqRel),
        }
    }

    pub(super) fn wake(&self) {
        self.unparker.unpark();
    }

    pub(super) fn completed(&self) -> u64 {
        self.completed.load(Ordering::Acquire)
    }

    pub(super) fn set_completed(&self, batch: u64) {
        self.completed.store(batch, Ordering::Release);
    }
}
