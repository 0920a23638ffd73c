//! The task that a reader of some elements waits for, and the failure that the reader inherits.

use std::sync::Arc;

use gpulanes_device::{Edges, Failure, InputCheck, Task};

use super::area::Area;
use super::index::Index;
use super::outcome::was_not_launched;

/// What decides whether the memory of one read is intact, when the read ignores writes that are
/// never launched.
#[derive(Default)]
pub(super) struct Accepted {
    /// The elements that are read. Without them, there is nothing to check.
    pub(super) area: Option<Area>,
    /// The logged writes of any of those elements, newest first.
    pub(super) writes: Vec<(Arc<Area>, Task)>,
    /// The pieces of `area` that held no successful task's values before those writes.
    pub(super) damaged: Vec<Area>,
}

impl Accepted {
    /// For each element, the last task that was launched decides what the memory holds. The answer
    /// is final once all the read's writers are issued.
    fn failure(&self) -> Option<&Arc<Failure>> {
        let (area, mut launched) = (self.area.as_ref()?, Index::default());
        for (written, task) in self.writes.iter().filter(|(_, task)| !was_not_launched(task)) {
            if task.failure().is_some() && !launched.covers_common(written, area) {
                return task.failure();
            }
            launched.push(written.clone(), ());
        }
        // A piece that no write overlaps fails the read through the buffer's outcome instead.
        self.damaged.iter().filter(|piece| !launched.covers(piece)).find_map(|piece| {
            let mut writes = self.writes.iter().filter(|(written, _)| written.overlaps(piece));
            writes.find(|(_, task)| was_not_launched(task))?.1.failure()
        })
    }
}

/// The last task that writes some elements.
#[derive(Clone)]
pub(crate) struct Writer {
    pub(crate) task: Task,
    /// If this is present, it says whether the elements are valid, and the task's failure does not.
    /// The first such writer of a read answers for all of them.
    pub(super) accepted: Option<Arc<Accepted>>,
}

impl Writer {
    pub(super) fn of(task: &Task) -> Self {
        Self { task: task.clone(), accepted: None }
    }

    /// Whether a reader may succeed although the task does not.
    pub(crate) fn is_accepted(&self) -> bool {
        self.accepted.is_some()
    }

    /// Why the elements are invalid. The answer is final once all the read's writers have completed.
    pub(crate) fn failure(&self) -> Option<&Arc<Failure>> {
        self.accepted.as_ref().map_or_else(|| self.task.failure(), |accepted| accepted.failure())
    }

    /// Makes a new task read what this one wrote.
    #[inline]
    pub(super) fn add_data_edge(&self, edges: &mut Edges) {
        let Some(accepted) = self.accepted.clone() else { return edges.reads_from(&self.task) };
        let check: InputCheck = Box::new(move || accepted.failure().cloned());
        edges.after_checking(&self.task, check);
    }
}
