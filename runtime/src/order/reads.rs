//! The tasks that may still be reading a buffer.

use std::sync::Arc;

use gpulanes_device::TaskId;
use smallvec::SmallVec;

use super::area::Area;
use super::index::Index;

/// At least this many reads are added or visited between two removals of the finished ones.
const MIN_BUDGET: usize = 8;

/// In the methods of this type, an area of `None` is the whole buffer.
pub(super) struct Reads {
    /// Most reads are of the whole buffer. They overlap every write, so they need no index.
    whole: SmallVec<[TaskId; 1]>,
    partial: Index<TaskId>,
    /// How many more reads may be added or visited before the finished ones are removed. It starts
    /// from the number of reads, which keeps the amortised cost of removing them constant.
    budget: usize,
}

impl Default for Reads {
    #[inline]
    fn default() -> Self {
        Self { whole: SmallVec::new(), partial: Index::default(), budget: MIN_BUDGET }
    }
}

impl Reads {
    pub(super) fn len(&self) -> usize {
        self.whole.len() + self.partial.len()
    }

    #[inline]
    pub(super) fn add(&mut self, area: Option<&Arc<Area>>, task: TaskId) {
        self.budget = self.budget.saturating_sub(1);
        match area {
            None => self.whole.push(task),
            Some(area) => self.partial.push(area.clone(), task),
        }
    }

    /// Moves the reads of `other` here.
    pub(super) fn append(&mut self, other: &mut Self) {
        let Self { whole, partial, .. } = std::mem::take(other);
        whole.into_iter().for_each(|task| self.add(None, task));
        partial.iter().for_each(|(area, task)| self.add(Some(area), *task));
    }

    /// Visits the readers of any element of `area`, until `visit` fails.
    pub(super) fn try_for_each<E>(
        &mut self,
        area: Option<&Arc<Area>>,
        mut visit: impl FnMut(TaskId) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut visit = |&task: &TaskId| {
            self.budget = self.budget.saturating_sub(1);
            visit(task)
        };
        self.whole.iter().try_for_each(&mut visit)?;
        match area {
            None => self.partial.iter().try_for_each(|(_, task)| visit(task)),
            Some(area) => self.partial.overlapping(area).try_for_each(|(_, task)| visit(task)),
        }
    }

    /// Forgets the reads that lie wholly inside `area`.
    pub(super) fn remove_inside(&mut self, area: Option<&Arc<Area>>) {
        match area {
            None => {
                self.whole.clear();
                self.partial.clear();
            }
            Some(area) => self.partial.remove_inside(area),
        }
    }

    /// Removes the finished reads, if it is time to.
    #[inline]
    pub(super) fn prune(&mut self, is_pending: impl Fn(TaskId) -> bool) {
        if self.budget == 0 {
            self.whole.retain(|task| is_pending(*task));
            self.partial.retain(|task| is_pending(*task));
            self.budget = MIN_BUDGET + self.len();
        }
    }
}
