//! The service thread for slow work that precedes tasks: it chooses engines, tunes and captures.

use crossbeam::channel::{self, Receiver, Sender};

use crate::backend::Backend;
use crate::cuda::GpuDevice;
use crate::error::{DeviceError, guarded, shielded};
use crate::scheduler::{SchedulerHandle, SubmitError, WaitReason};
use crate::sync::{Arc, Mutex, OnceLock};
use crate::tune::Tuner;

/// What an errand may use.
pub(crate) struct Planning<'a> {
    pub(crate) scheduler: &'a SchedulerHandle,
    pub(crate) backend: &'a dyn Backend,
    pub(crate) tuner: Option<Tuner>,
}

pub(crate) type Errand = Box<dyn FnOnce(&mut Planning<'_>) + Send>;

/// A handle on the planner. It holds no sender once the device closes.
#[derive(Clone)]
pub(crate) struct Planner(Arc<Mutex<Desk>>);

struct Desk {
    sender: Option<Sender<Errand>>,
    /// Errands that are waiting or running.
    unfinished: usize,
}

impl Planner {
    pub(crate) fn new() -> (Self, Receiver<Errand>) {
        let (sender, errands) = channel::unbounded();
        (Self(Arc::new(Mutex::new(Desk { sender: Some(sender), unfinished: 0 }))), errands)
    }

    /// Has the planner run `errand`, and then wake blocked submitters. After the device has closed,
    /// the errand is dropped.
    pub(crate) fn delegate(&self, errand: impl FnOnce(&mut Planning<'_>) + Send + 'static) {
        let mut desk = self.0.lock();
        desk.unfinished += 1;
        let sender = desk.sender.clone();
        // A refused errand is dropped, and what it owns may delegate in turn.
        drop(desk);
        if let Some(sender) = sender {
            drop(sender.send(Box::new(errand)));
        }
    }

    /// Has the planner of a GPU make something.
    pub(crate) fn ask_gpu<T: Send + Sync + 'static>(
        &self,
        make: impl FnOnce(&GpuDevice) -> Result<T, DeviceError> + Send + 'static,
    ) -> Answer<T> {
        let answer = Answer { outcome: Arc::default(), planner: self.clone() };
        let outcome = answer.outcome.clone();
        self.delegate(move |planning| {
            let gpu = planning.backend.as_gpu().ok_or_else(|| {
                DeviceError::Unsupported(
                    "CUDA kernels need a GPU, and this is the CPU device".into(),
                )
            });
            outcome.get_or_init(|| guarded(|| make(gpu?)));
        });
        answer
    }

    /// How many errands are waiting or running, unless the device has closed.
    pub(crate) fn backlog(&self) -> Option<usize> {
        let desk = self.0.lock();
        desk.sender.as_ref().map(|_| desk.unfinished)
    }

    /// Ends the planner after the errand that it is on.
    pub(crate) fn close(&self) {
        let sender = self.0.lock().sender.take();
        drop(sender);
    }
}

/// What the planner is making, or has made.
#[derive(Clone)]
pub struct Answer<T> {
    outcome: Arc<OnceLock<Result<T, DeviceError>>>,
    planner: Planner,
}

impl<T: Clone> Answer<T> {
    /// [`Scheduler::retry_until`](crate::Scheduler::retry_until) knows when to ask again.
    pub fn get(&self) -> Result<T, SubmitError> {
        match self.outcome.get() {
            Some(outcome) => outcome.clone().map_err(SubmitError::PlanFailed),
            None if self.planner.backlog().is_none() => Err(SubmitError::Closed),
            None => Err(SubmitError::WouldBlock(WaitReason::Plan)),
        }
    }
}

pub(crate) fn serve(planner: &Planner, mut planning: Planning<'_>, errands: Receiver<Errand>) {
    for errand in errands {
        shielded(|| {
            if planner.backlog().is_some() {
                errand(&mut planning);
            }
        });
        planner.0.lock().unfinished -= 1;
        planning.scheduler.wake_submitters();
    }
    planning.scheduler.wake_submitters();
}
