//! The end of a device, and the tasks that may have caused it.

use std::time::Duration;

use super::failure::TaskLabel;
use crate::error::DeviceError;
use crate::sync::{Arc, Condvar, Mutex};

/// How long a lane holds its failures back for the others' suspects. Only a lane that is stuck in a
/// task's body takes that long.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Inquest {
    suspects: Arc<[TaskLabel]>,
    unheard_lanes: usize,
}

/// Why nothing will work on a device again.
#[derive(Debug)]
pub struct DeviceLoss {
    /// What the backend said first.
    pub error: DeviceError,
    inquest: Mutex<Inquest>,
    heard: Condvar,
}

impl DeviceLoss {
    pub(super) fn new(error: DeviceError, lanes: usize) -> Self {
        let inquest = Mutex::new(Inquest { suspects: Arc::default(), unheard_lanes: lanes });
        Self { error, inquest, heard: Condvar::new() }
    }

    /// The tasks that were launched and not seen to finish, lane by lane. A GPU reports a fault to
    /// whichever call comes next, so no more is known.
    pub fn suspects(&self) -> Arc<[TaskLabel]> {
        self.inquest.lock().suspects.clone()
    }

    /// Each lane calls this once, before it completes another task. It returns when all have.
    pub(super) fn testify(&self, suspects: impl Iterator<Item = TaskLabel>) {
        if let DeviceError::Exiting = self.error {
            return;
        }
        let mut inquest = self.inquest.lock();
        inquest.suspects = inquest.suspects.iter().cloned().chain(suspects).collect();
        inquest.unheard_lanes -= 1;
        self.heard.notify_all();
        self.heard.wait_while_for(&mut inquest, |inquest| inquest.unheard_lanes > 0, PATIENCE);
    }
}
