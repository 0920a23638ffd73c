//! What a new task must wait for, and how it is linked to its predecessors (rule 2).

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::config::Config;
use super::failure::InputCheck;
use super::ready::Queued;
use super::task::{Predecessors, ReadyTasks, RemoteTask, Task, TaskId, Tasks};
use crate::sync::Arc;

/// What a new task must wait for.
#[derive(Default)]
pub struct Edges {
    /// The predecessors on the task's own device, some of which may be complete.
    pub(super) after: SmallVec<[TaskId; 4]>,
    /// Those of `after` that may still be running.
    pending: Tasks,
    sources: Tasks,
    checks: Vec<InputCheck>,
    remote: Vec<RemoteTask>,
    /// While a trace is on, the sources that need no edge because they have already succeeded.
    pub(super) finished: Option<Vec<TaskId>>,
}

impl Edges {
    /// Whether [`Edges::reads_from`] has an effect even for a task that has succeeded.
    #[inline]
    pub fn is_traced(&self) -> bool {
        self.finished.is_some()
    }

    /// Makes the new task run after `task`, whether or not that succeeds.
    #[inline]
    pub fn after(&mut self, task: &Task) {
        self.after_id(task.id(), (!task.is_complete()).then_some(task));
    }

    /// Makes the new task run after `task`. It is skipped if `check`, which is called once `task` is
    /// issued, returns a failure.
    pub fn after_checking(&mut self, task: &Task, check: InputCheck) {
        self.after(task);
        self.checks.push(check);
    }

    /// Makes the new task run after `task`, whose output it reads. It is skipped if `task` fails.
    pub fn reads_from(&mut self, task: &Task) {
        if !task.succeeded() {
            self.after(task);
            self.sources.push(task.clone());
        } else if let Some(finished) = &mut self.finished {
            finished.push(task.id());
        }
    }

    /// Makes the new task run after the task `id`, which is either `pending` or complete.
    #[inline]
    pub(super) fn after_id(&mut self, id: TaskId, pending: Option<&Task>) {
        self.after.push(id);
        if let Some(task) = pending {
            self.pending.push(task.clone());
        }
    }

    /// Makes the new task, whose device has the queues `ready`, run after `other` on any device.
    pub(super) fn add_remote(&mut self, ready: &Arc<ReadyTasks>, other: &RemoteTask, reads: bool) {
        match (Arc::ptr_eq(&other.ready, ready), reads) {
            (true, true) => self.reads_from(&other.task),
            (true, false) => self.after(&other.task),
            (false, _) if other.task.succeeded() => {}
            (false, _) => {
                self.remote.push(other.clone());
                self.sources.extend(reads.then(|| other.task.clone()));
            }
        }
    }

    /// Whether the new task runs directly after the task with this sequence number.
    #[inline]
    pub(super) fn follows(&self, sequence: u64) -> bool {
        self.after.iter().any(|task| task.sequence == sequence)
    }

    pub(super) fn has_remote(&self) -> bool {
        !self.remote.is_empty()
    }

    /// Whether the new task waits for no other.
    pub(super) fn is_independent(&self) -> bool {
        self.remote.is_empty() && self.pending.is_empty()
    }

    /// Makes `task` wait for these edges, and returns whether it is the same-lane successor of another.
    #[inline]
    pub(super) fn link(&mut self, task: &mut Task, config: &Config, ready: &ReadyTasks) -> bool {
        if self.after.is_empty() && self.remote.is_empty() {
            return false;
        }
        self.keep_frontier();
        let (kind, is_urgent) = (task.kind(), task.is_urgent());
        let may_share_a_lane = |task: &Task| {
            !config.serial
                && task.0.kind == kind
                && (config.lanes.reserved == 0 || task.is_urgent() == is_urgent)
        };
        let parent = self.pending.iter().find(|it| may_share_a_lane(it) && it.continue_chain());
        task.link(Predecessors {
            parent: parent.cloned(),
            waits: self.pending.clone(),
            sources: std::mem::take(&mut self.sources),
            checks: std::mem::take(&mut self.checks),
            remote: std::mem::take(&mut self.remote),
        });
        for predecessor in &self.pending {
            if Some(predecessor) == parent {
                predecessor.add_same_lane_successor(task);
            } else {
                predecessor.add_cross_lane_successor(ready, task);
            }
        }
        parent.is_some()
    }

    /// Keeps the pending tasks that need an edge, latest first. Among several in one chain, an edge to the
    /// latest is enough.
    fn keep_frontier(&mut self) {
        if self.pending.len() > 1 {
            self.pending.sort_unstable_by_key(|task| (task.0.chain, Reverse(task.id())));
            self.pending.dedup_by_key(|task| task.0.chain);
            self.pending.sort_unstable_by_key(|task| Reverse(task.id()));
        }
    }
}
