//! Which task last wrote each element of a buffer.
//!
//! A write goes into a log, where it hides older writes without cutting them into pieces. Writes
//! that have completed are *settled* from time to time: they leave the log and are applied to the
//! buffer's [`Outcome`]. For each element, every settled write is older than every logged one.
//!
//! A write that would cut the outcome into too many pieces stays in the log until later writes hide
//! it. A call that accepts old contents is logged and settled like a write, but has no task.

use std::cmp::Reverse;
use std::sync::Arc;

use gpulanes_device::{Edges, Task};
use smallvec::SmallVec;

use super::area::Area;
use super::index::Index;
use super::outcome::{Outcome, was_not_launched};
use super::writer::{Accepted, Writer};

/// A log shorter than this is not worth settling.
const MIN_LEN_TO_SETTLE: usize = 8;

/// Some elements have no writer.
pub(crate) struct NeverWritten;

/// Which entries of the log an index holds.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    /// The writes, without some that later writes hide.
    Writes,
    AllWrites,
    /// The accepts, without those that a later one contains.
    Accepts,
}

/// The positions of those among the first `len` entries of the log that belong to one [`Listing`].
#[derive(Default)]
struct LogIndex {
    positions: Index<usize>,
    len: usize,
}

impl LogIndex {
    /// Follows the log after some entries have left it. `kept` are the old positions of the others.
    fn renumber(&mut self, kept: &[usize]) {
        self.positions.retain(|old| kept.binary_search(old).map(|new| *old = new).is_ok());
        self.len = kept.partition_point(|&old| old < self.len);
    }
}

pub(super) struct Writes {
    /// The number of elements in the buffer.
    len: usize,
    /// The writes and accepts that are not settled, oldest first. An accept has no task.
    log: SmallVec<[(Arc<Area>, Option<Task>); 1]>,
    /// There is one for each [`Listing`], which only the searches that need it bring up to date. A short log
    /// has none: it is searched directly, and that finds writes whose entries newer ones have replaced.
    indexes: Option<Box<[LogIndex; 3]>>,
    /// If this is false, the log holds only writes.
    has_accepts: bool,
    outcome: Outcome,
    /// How many more entries may be added or visited before the log is settled. It starts from the
    /// log's length, which keeps the amortised cost of settling constant.
    budget: usize,
    /// How many entries [`Writes::prune`] last kept, or zero if the outcome refuses none.
    pruned_len: usize,
}

impl Writes {
    /// The writes of a buffer of `len` elements, of which there is at most a `first` one so far.
    #[inline]
    pub(super) fn new(len: usize, first: Option<(&Arc<Area>, &Task)>) -> Self {
        let log = first.map_or_else(SmallVec::new, |(area, task)| {
            SmallVec::from_buf([(area.clone(), Some(task.clone()))])
        });
        let outcome = Outcome::Unwritten(len);
        Self { len, log, indexes: None, has_accepts: false, outcome, budget: 0, pruned_len: 0 }
    }

    #[inline]
    pub(super) fn is_whole(&self, area: &Area) -> bool {
        area.len() == self.len
    }

    #[inline]
    pub(super) fn push(&mut self, area: &Arc<Area>, task: &Task) {
        if self.is_whole(area) && self.forget_all_but_final() {
            self.log.clear();
        }
        self.log.push((area.clone(), Some(task.clone())));
        self.spend(1);
    }

    /// Returns whether the last write was of the whole buffer and has succeeded. If so, the older ones no
    /// longer matter.
    #[inline]
    pub(super) fn forget_all_but_final(&mut self) -> bool {
        let is_final = matches!(self.log.last(), Some((area, Some(task))) if self.is_whole(area) && task.succeeded());
        if is_final {
            self.log.drain(..self.log.len() - 1);
            (self.indexes, self.outcome, self.budget) = (None, Outcome::Valid, 0);
        }
        is_final
    }

    /// Makes a new task read what the last writers of these elements wrote.
    #[inline]
    pub(super) fn add_data_edges(
        &mut self,
        area: &Arc<Area>,
        edges: &mut Edges,
    ) -> Result<(), NeverWritten> {
        let Some(writer) = self.sole_writer(area) else {
            return self.search(area, &mut |writer| writer.add_data_edge(edges));
        };
        edges.reads_from(writer);
        self.spend(1);
        Ok(())
    }

    /// Makes a new task run after every write of these elements, whether or not that succeeds.
    #[inline]
    pub(super) fn add_order_edges(&mut self, area: &Arc<Area>, edges: &mut Edges) {
        if let Some(writer) = self.sole_writer(area) {
            return edges.after(writer);
        }
        let positions = self.overlapping(area, Listing::Writes);
        positions.iter().flat_map(|&at| &self.log[at].1).for_each(|task| edges.after(task));
        self.spend(positions.len());
    }

    /// Visits the last writer of each of these elements, unless it is known to have succeeded.
    #[inline]
    pub(super) fn for_each_writer(
        &mut self,
        area: &Arc<Area>,
        mut visit: impl FnMut(&Writer),
    ) -> Result<(), NeverWritten> {
        let Some(writer) = self.sole_writer(area) else { return self.search(area, &mut visit) };
        visit(&Writer::of(writer));
        // Without this, a buffer that is only read from now on would keep its old tasks alive.
        self.spend(1);
        Ok(())
    }

    /// Lets later readers of `area` ignore the writes so far that are never launched, wherever the
    /// memory is intact. Returns whether that can make a difference to a reader.
    pub(super) fn accept(&mut self, area: &Arc<Area>) -> bool {
        let is_pending = self.log.iter().rev().any(|(written, task)| {
            task.as_ref().is_some_and(|task| !task.is_complete()) && written.overlaps(area)
        });
        // An accept is needed only if a write may have been skipped since the last accept of `area`.
        let newest = self.log.iter().rev().find(|(other, task)| match task {
            Some(task) => !task.succeeded() && other.overlaps(area),
            None => other.contains(area),
        });
        let is_needed = match newest {
            Some((_, task)) => task.is_some(),
            None => self.outcome.skipped(area).next().is_some(),
        };
        if is_needed {
            self.log.push((area.clone(), None));
            self.has_accepts = true;
        }
        match is_pending {
            true => self.spend(1),
            false => self.settle(0),
        }
        is_needed || is_pending
    }

    /// The newest write, if it is easy to see that it covers `area`.
    #[inline]
    fn sole_writer(&self, area: &Arc<Area>) -> Option<&Task> {
        let (last, task) = self.log.last()?;
        task.as_ref().filter(|_| Arc::ptr_eq(last, area) || self.is_whole(last))
    }

    fn search(&mut self, area: &Area, visit: &mut dyn FnMut(&Writer)) -> Result<(), NeverWritten> {
        let mut positions = self.overlapping(area, Listing::Writes);
        if self.has_accepts {
            positions.extend(self.overlapping(area, Listing::Accepts));
        }
        positions.sort_unstable_by_key(|&position| Reverse(position));
        // `newer` holds the writes so far, and `masks` holds those and the accepts.
        let (mut newer, mut masks) = (Index::default(), Index::default());
        let (mut accepted, mut is_covered, mut found) = (Vec::new(), false, Ok(()));
        for (written, task) in positions.iter().map(|&position| &self.log[position]) {
            let Some(task) = task else {
                masks.push(written.clone(), ());
                continue;
            };
            if !newer.covers_common(written, area) {
                match masks.len() > newer.len()
                    && !task.succeeded()
                    && masks.covers_common(written, area)
                {
                    true => accepted.push(task.clone()),
                    false => visit(&Writer::of(task)),
                }
                newer.push(written.clone(), ());
                masks.push(written.clone(), ());
            } else if let Some(indexes) = self.indexes.as_mut().filter(|_| area.contains(written)) {
                // Proving that several writes together hide this one is too slow to repeat.
                indexes[Listing::Writes as usize].positions.remove_equal(written);
            }
            is_covered = written.contains(area);
            if is_covered {
                break;
            }
        }
        if !is_covered {
            self.outcome.for_each_damaged(area, |piece, writer| match writer {
                _ if newer.covers(piece) => {}
                Some(task) => visit(&Writer::of(task)),
                None => found = Err(NeverWritten),
            });
            for (skipped, task) in self.outcome.skipped(area) {
                if !masks.covers_common(skipped, area) {
                    visit(&Writer::of(task));
                }
            }
        }
        let mut check = (!accepted.is_empty()).then(|| self.memory_check(area));
        for task in accepted {
            visit(&Writer { task, accepted: Some(Arc::new(check.take().unwrap_or_default())) });
        }
        self.spend(positions.len());
        found
    }

    /// Hidden writes count too, because the writes that hide them may never be launched.
    fn memory_check(&mut self, area: &Area) -> Accepted {
        let mut positions = self.overlapping(area, Listing::AllWrites);
        positions.sort_unstable_by_key(|&position| Reverse(position));
        let entries = positions.iter().map(|&position| self.log[position].clone());
        let writes = entries.filter_map(|(written, task)| Some((written, task?))).collect();
        let mut damaged = Vec::new();
        self.outcome.for_each_damaged(area, |piece, _| damaged.push(piece.clone()));
        Accepted { area: Some(area.clone()), writes, damaged }
    }

    /// The positions of the entries in `listing` that overlap `area`.
    fn overlapping(&mut self, area: &Area, listing: Listing) -> SmallVec<[usize; 8]> {
        let log = &self.log;
        let is_listed = |&at: &usize| log[at].1.is_none() == (listing == Listing::Accepts);
        if log.len() < MIN_LEN_TO_SETTLE {
            return (0..log.len())
                .filter(|at| is_listed(at) && log[*at].0.overlaps(area))
                .collect();
        }
        let LogIndex { positions, len } =
            &mut self.indexes.get_or_insert_default()[listing as usize];
        for position in (*len..log.len()).filter(is_listed) {
            if listing != Listing::AllWrites {
                positions.remove_inside(&log[position].0);
            }
            positions.push(log[position].0.clone(), position);
        }
        *len = log.len();
        positions.overlapping(area).map(|&(_, position)| position).collect()
    }

    #[inline]
    fn spend(&mut self, entries: usize) {
        self.budget = self.budget.saturating_sub(entries);
        if self.budget == 0 && self.log.len() >= MIN_LEN_TO_SETTLE {
            // The newest write stays, because it answers most searches alone.
            self.settle(1);
        }
    }

    /// Settles the writes that have completed, except for the newest `keep`.
    #[cold]
    fn settle(&mut self, keep: usize) {
        let completed = |(_, task): &(_, Option<Task>)| task.as_ref().is_none_or(Task::is_complete);
        let old_len = self.log.len();
        let end = self.log[..old_len - keep].iter().rposition(completed).map_or(0, |last| last + 1);
        // Lanes report completions separately, so a write may be seen to complete before an older
        // one that it ran after. It then has to wait for its turn.
        let (mut pending, mut kept, mut has_refused) = (Index::default(), Vec::new(), false);
        for (position, entry @ (area, task)) in self.log[..end].iter().enumerate() {
            if completed(entry) && pending.overlapping(area).next().is_none() {
                let is_settled = match task {
                    Some(task) => self.outcome.apply(area, task, area.len() == self.len),
                    None => self.outcome.accept(area),
                };
                if is_settled {
                    continue;
                }
                has_refused = true;
            }
            pending.push(area.clone(), ());
            kept.push(position);
        }
        if !has_refused {
            self.pruned_len = 0;
        } else if kept.len() > 2 * self.pruned_len {
            self.prune(&mut kept);
            self.pruned_len = kept.len();
        }
        if kept.len() < end {
            kept.extend(end..old_len);
            kept.iter().enumerate().for_each(|(new, &old)| self.log.swap(new, old));
            self.log.truncate(kept.len());
            self.indexes.take_if(|_| kept.len() < MIN_LEN_TO_SETTLE);
            let indexes = self.indexes.iter_mut().flat_map(|indexes| indexes.iter_mut());
            indexes.for_each(|index| index.renumber(&kept));
            self.has_accepts = self.log.iter().any(|(_, task)| task.is_none());
        }
        self.budget = self.log.len();
    }

    /// Removes from `positions` the completed entries that later ones make irrelevant. Otherwise
    /// the log would grow without end behind a write that the outcome refuses.
    fn prune(&self, positions: &mut Vec<usize>) {
        // An entry is hidden only by those of its own level or a lower one. For example, a write
        // that was not launched leaves the values of an older one in memory.
        let mut newer: [Index<()>; 3] = Default::default();
        positions.reverse();
        positions.retain(|&position| {
            let (area, task) = &self.log[position];
            let level = match task {
                Some(task) if !task.is_complete() => return true,
                Some(task) => usize::from(was_not_launched(task)),
                None => 2,
            };
            let is_visible = !newer[level].covers(area);
            if is_visible {
                newer[level..].iter_mut().for_each(|index| index.push(area.clone(), ()));
            }
            is_visible
        });
        positions.reverse();
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.log.len() + self.outcome.pieces()
    }
}
