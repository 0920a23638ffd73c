//! Edges between devices (rule 10), and the urgency that spreads back along all edges (rule 9).

use std::task::{Poll, Wake, Waker};

use super::board::{Board, LaneKind};
use super::task::Task;
use crate::sync::Arc;

/// A task with its device, which it does not keep open.
#[derive(Clone)]
pub struct RemoteTask {
    pub(super) board: Arc<Board>,
    pub(super) task: Task,
}

impl RemoteTask {
    /// The task.
    pub fn task(&self) -> &Task {
        &self.task
    }

    /// Whether it has completed. If not, `waker` is woken when it does.
    pub fn poll(&self, waker: &Waker) -> Poll<()> {
        self.task.poll(&self.board, waker)
    }

    /// Holds this task, which its submitter has not released, back until `other` is complete.
    pub(super) fn follow(&self, other: &Self) {
        self.task.block();
        let relay = Waker::from(Arc::new(Relay(self.clone())));
        if other.poll(&relay).is_ready() {
            relay.wake();
        }
    }

    /// Makes all that this task waits for urgent, at any remove.
    pub(super) fn hasten_predecessors(self) {
        let mut unsorted = Vec::<(Arc<Board>, LaneKind)>::new();
        let mut tasks = vec![self];
        while let Some(Self { board, task }) = tasks.pop() {
            let (local, remote) = task.predecessors();
            let local = local.into_iter().map(|task| Self { board: board.clone(), task });
            for earlier in local.chain(remote) {
                let Some(was_ready) = earlier.task.make_urgent() else {
                    continue;
                };
                let kind = earlier.task.0.kind;
                let is_its_queue =
                    |known: &(_, _)| Arc::ptr_eq(&known.0, &earlier.board) && known.1 == kind;
                if was_ready && !unsorted.iter().any(is_its_queue) {
                    unsorted.push((earlier.board.clone(), kind));
                }
                tasks.push(earlier);
            }
        }
        unsorted.into_iter().for_each(|(board, kind)| board.promote(kind));
    }
}

/// Releases one of a task's edges. It is woken once.
struct Relay(RemoteTask);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.0.board.release(self.0.task.clone());
    }
}
