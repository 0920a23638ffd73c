//! Edges between devices (rule 10), and the spreading of urgency to a task's predecessors (rule 9).

use std::task::{Poll, Wake, Waker};

use super::ready::LaneKind;
use super::task::{ReadyTasks, RemoteTask, Task};
use crate::sync::Arc;

impl RemoteTask {
    /// The task.
    pub fn task(&self) -> &Task {
        &self.task
    }

    /// Whether the task has completed. If it has not, `waker` is woken when it does.
    pub fn poll(&self, waker: &Waker) -> Poll<()> {
        self.task.poll(&self.ready, waker)
    }

    /// Holds this task back until `other` is complete. This task's submitter must not have released
    /// it yet.
    pub(super) fn wait_for(&self, other: &Self) {
        self.task.block();
        let waker = Waker::from(Arc::new(EdgeWaker(self.clone())));
        if other.poll(&waker).is_ready() {
            waker.wake();
        }
    }

    /// Makes every task urgent that this one waits for, directly or indirectly.
    pub(super) fn propagate_urgency(self) {
        let mut unsorted = Vec::<(Arc<ReadyTasks>, LaneKind)>::new();
        let mut tasks = vec![self];
        while let Some(Self { ready, task }) = tasks.pop() {
            let (local, remote) = task.predecessors();
            let local = local.into_iter().map(|task| Self { ready: ready.clone(), task });
            for earlier in local.chain(remote) {
                let Some(was_ready) = earlier.task.make_urgent() else {
                    continue;
                };
                let kind = earlier.task.0.kind;
                let is_its_queue =
                    |known: &(_, _)| Arc::ptr_eq(&known.0, &earlier.ready) && known.1 == kind;
                if was_ready && !unsorted.iter().any(is_its_queue) {
                    unsorted.push((earlier.ready.clone(), kind));
                }
                tasks.push(earlier);
            }
        }
        unsorted.into_iter().for_each(|(ready, kind)| ready.promote(kind));
    }
}

/// Releases one of a task's edges when it is woken, which happens exactly once.
struct EdgeWaker(RemoteTask);

impl Wake for EdgeWaker {
    fn wake(self: Arc<Self>) {
        self.0.task.clone().release(&self.0.ready);
    }
}
