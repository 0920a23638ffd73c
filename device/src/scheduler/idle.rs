//! How an idle worker searches for ready tasks and goes to sleep without overlooking one. This is
//! the worker's half of rule 7.
//!
//! A thread that makes a task ready wakes nobody while some worker is searching. So a worker that
//! stops searching must either wake another, or look at the queues once more after announcing that
//! it sleeps.

use std::time::Duration;

use super::task::ReadyTasks;
use crate::backend::Role;
use crate::sync::handshake::Parker;

pub(super) struct IdleSearch<'a> {
    ready: &'a ReadyTasks,
    role: Role,
    lane: usize,
    parker: Parker,
    is_searching: bool,
    /// For a reserved lane, whether the other lanes were last told that it is free.
    is_free: bool,
}

impl<'a> IdleSearch<'a> {
    pub(super) fn new(ready: &'a ReadyTasks, role: Role, lane: usize, parker: Parker) -> Self {
        Self { ready, role, lane, parker, is_searching: false, is_free: true }
    }

    /// The worker calls this when it has a task to issue. It leaves any other ready tasks to its
    /// peers.
    pub(super) fn stop_searching_and_wake_peer(&mut self) {
        self.set_searching(false);
        self.ready.wake_one(self.role);
    }

    /// The worker calls this when it has nothing to issue and cannot start a chain either.
    pub(super) fn give_up_search(&mut self) {
        if self.is_searching {
            self.stop_searching_and_wake_peer();
        }
    }

    /// Tells the other lanes whether this reserved lane is free, if that has changed.
    pub(super) fn publish_free(&mut self, is_free: bool) {
        if std::mem::replace(&mut self.is_free, is_free) != is_free {
            self.ready.set_reserved_free(self.lane, is_free);
        }
    }

    /// Parks until a message arrives or `timeout` has passed. A worker that is `available` for a
    /// new chain also wakes when a task is ready. Returns whether it parked.
    pub(super) fn sleep(&mut self, available: bool, timeout: Option<Duration>) -> bool {
        self.set_searching(false);
        if available {
            self.ready.set_asleep(self.role, self.lane, true);
        }
        let parks = !(available && self.ready.has_ready(self.role));
        match timeout {
            Some(timeout) if parks => self.parker.park_timeout(timeout),
            None if parks => self.parker.park(),
            _ => {}
        }
        if available {
            // The worker may have been woken for a task, so it searches until it takes one or finds
            // none.
            self.ready.set_asleep(self.role, self.lane, false);
            self.set_searching(true);
        }
        parks
    }

    /// A worker that stops searching must go on to wake a peer or to sleep.
    pub(super) fn set_searching(&mut self, searching: bool) {
        if std::mem::replace(&mut self.is_searching, searching) != searching {
            self.ready.set_searching(self.role, searching);
        }
    }
}
