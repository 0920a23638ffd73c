//! The service thread for slow work that precedes tasks: it chooses engines, tunes and captures.

use crossbeam::channel::{self, Receiver, Sender};

use super::device::Shared;
use crate::backend::Backend;
use crate::error::shielded;
use crate::sync::{Arc, Mutex};
use crate::tune::Tuner;

/// What an errand may use.
pub(crate) struct Planning<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) backend: &'a dyn Backend,
    pub(crate) tuner: Option<Tuner>,
}

type Errand = Box<dyn FnOnce(&mut Planning<'_>) + Send>;

/// A handle on the planner. It holds no sender once the device closes.
#[derive(Clone)]
pub(crate) struct Planner(Arc<Mutex<Option<Sender<Errand>>>>);

impl Planner {
    pub(super) fn new() -> (Self, Receiver<Errand>) {
        let (sender, errands) = channel::unbounded();
        (Self(Arc::new(Mutex::new(Some(sender)))), errands)
    }

    /// Has the planner run `errand`, and then wake blocked submitters. After the device has closed,
    /// the errand is dropped.
    pub(crate) fn delegate(&self, errand: impl FnOnce(&mut Planning<'_>) + Send + 'static) {
        let sender = self.0.lock().clone();
        if let Some(sender) = sender {
            drop(sender.send(Box::new(errand)));
        }
    }

    /// How many errands are waiting, unless the device has closed.
    pub(crate) fn backlog(&self) -> Option<usize> {
        self.0.lock().as_ref().map(Sender::len)
    }

    /// Ends the planner after the errand that it is on.
    pub(super) fn close(&self) {
        let sender = self.0.lock().take();
        drop(sender);
    }
}

pub(super) fn serve(shared: &Shared, backend: &dyn Backend, errands: Receiver<Errand>) {
    let tuning = shared.config.tuning.as_ref().zip(backend.as_gpu());
    let mut planning =
        Planning { shared, backend, tuner: tuning.map(|(tuning, gpu)| Tuner::new(tuning, gpu)) };
    for errand in errands {
        shielded(|| {
            if shared.planner.backlog().is_some() {
                errand(&mut planning);
            }
        });
        shared.board.room.raise();
    }
    shared.board.room.raise();
}
