//! The requests that other threads make of a device's service thread, and waiting for its end.

use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use gpulanes_pool::Remap;

use super::status::Status;
use crate::cuda::StopAtExit;
use crate::error::DeviceError;
use crate::sync::{Arc, Condvar, Mutex};

pub(super) enum Request {
    /// Unmap and map these pages.
    Remap(Remap),
    /// Unmap all unused pages, and answer with the number of bytes.
    Trim(Sender<usize>),
    /// Read [`ServiceLink::alarm`] again.
    SetAlarm,
    /// Finish the pending tasks and free everything.
    Close,
}

/// What the service thread shares with the threads that use it.
pub(super) struct ServiceLink {
    requests: Sender<Request>,
    /// When the service thread is to wake blocked submitters: the earliest of their deadlines.
    pub(super) alarm: Mutex<Option<Instant>>,
    status: Arc<Status>,
    has_ended: Mutex<bool>,
    ended: Condvar,
}

impl ServiceLink {
    pub(super) fn new(status: Arc<Status>) -> (Self, Receiver<Request>) {
        let (requests, receiver) = channel::unbounded();
        let (alarm, has_ended, ended) = Default::default();
        (Self { requests, alarm, status, has_ended, ended }, receiver)
    }

    pub(super) fn send(&self, request: Request) {
        // If the thread has ended, or stayed behind in a fork's parent, there is nothing to map, trim
        // or close.
        if self.status.process.is_current() {
            drop(self.requests.send(request));
        }
    }

    /// Has the service thread wake blocked submitters no later than `time`.
    pub(super) fn set_alarm(&self, time: Instant) {
        let mut alarm = self.alarm.lock();
        if alarm.is_none_or(|alarm| time < alarm) {
            *alarm = Some(time);
            self.send(Request::SetAlarm);
        }
    }

    /// The service thread calls this when it has freed everything.
    pub(super) fn set_ended(&self) {
        *self.has_ended.lock() = true;
        self.ended.notify_all();
    }

    /// Blocks until the service thread has freed everything. Returns false if `deadline` comes first.
    pub(super) fn wait_for_end(&self, deadline: Option<Instant>) -> bool {
        let (mut has_ended, is_running) = (self.has_ended.lock(), |ended: &mut bool| !*ended);
        match deadline {
            Some(deadline) => _ = self.ended.wait_while_until(&mut has_ended, is_running, deadline),
            None => self.ended.wait_while(&mut has_ended, is_running),
        }
        *has_ended
    }
}

impl StopAtExit for ServiceLink {
    fn abandon(&self) {
        self.status.lose(DeviceError::Exiting);
        self.send(Request::Close);
    }

    fn await_end(&self, timeout: Duration) {
        self.wait_for_end(Some(Instant::now() + timeout));
    }
}
