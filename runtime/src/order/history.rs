//! Which task last wrote each part of a buffer, and which tasks may still be reading it.

use gpulanes_device::{Access, Edges, Task, TaskId, prefetch};
use smallvec::SmallVec;

use super::area::Area;
use super::footprint::Footprint;

/// Lists shorter than this are not worth compacting.
const MIN_LEN_TO_COMPACT: usize = 8;

/// A task as a history stores it: a submitted task, or the index of a recorded one.
pub(crate) trait Writer: Clone {
    /// How a history refers to a task that reads.
    type Id: Copy;
    /// The collection of a new task's edges.
    type Edges;

    fn id(&self) -> Self::Id;
    fn succeeded(&self) -> bool;
    fn add_order_edge(edges: &mut Self::Edges, task: Self::Id);
    fn add_data_edge(&self, edges: &mut Self::Edges);
}

impl Writer for Task {
    type Id = TaskId;
    type Edges = Edges;

    fn id(&self) -> TaskId {
        Task::id(self)
    }

    fn succeeded(&self) -> bool {
        Task::succeeded(self)
    }

    fn add_order_edge(edges: &mut Edges, task: TaskId) {
        edges.after(task);
    }

    fn add_data_edge(&self, edges: &mut Edges) {
        edges.reads_from(self);
    }
}

impl Writer for usize {
    type Id = usize;
    type Edges = Vec<usize>;

    fn id(&self) -> usize {
        *self
    }

    fn succeeded(&self) -> bool {
        false
    }

    fn add_order_edge(edges: &mut Vec<usize>, step: usize) {
        edges.push(step);
    }

    fn add_data_edge(&self, edges: &mut Vec<usize>) {
        edges.push(*self);
    }
}

struct Write<W> {
    area: Area,
    /// The task that wrote the box, or `None` if nobody needs to wait for it.
    task: Option<W>,
}

/// Some elements have no writer.
pub(crate) struct NeverWritten;

/// The accesses to one buffer. It changes only under the admission lock or a recording's lock, so
/// it follows the order of submission.
pub(crate) struct History<W: Writer = Task> {
    /// The boxes are disjoint. Elements that they do not cover have never been written.
    writes: SmallVec<[Write<W>; 1]>,
    reads: SmallVec<[(Area, W::Id); 1]>,
    /// Each list's length after it was last compacted. A list is compacted again when it has
    /// doubled, which keeps the amortised cost of an entry constant.
    compacted_writes: usize,
    compacted_reads: usize,
}

impl<W: Writer> Default for History<W> {
    fn default() -> Self {
        Self {
            writes: SmallVec::new(),
            reads: SmallVec::new(),
            compacted_writes: 0,
            compacted_reads: 0,
        }
    }
}

impl<W: Writer> History<W> {
    /// Adds an edge to every task that a task with this access must wait for. The edges are added
    /// even if the result is an error.
    pub(crate) fn find_edges(
        &self,
        footprint: &Footprint,
        access: Access,
        edges: &mut W::Edges,
    ) -> Result<(), NeverWritten> {
        if access == Access::Read {
            // [`History::add_read`] is about to write the entry after the last one.
            self.reads.last().into_iter().for_each(prefetch);
        } else {
            let reads = self.reads.iter().filter(|(area, _)| footprint.overlap_len(area) > 0);
            reads.for_each(|&(_, task)| W::add_order_edge(edges, task));
        }
        if footprint.is_read_by(access) {
            return self.for_each_writer(footprint, |task| task.add_data_edge(edges));
        }
        let writes = self.writes.iter().filter(|write| footprint.overlap_len(&write.area) > 0);
        writes
            .filter_map(|write| write.task.as_ref())
            .for_each(|task| W::add_order_edge(edges, task.id()));
        Ok(())
    }

    /// Visits the tasks that wrote these elements, unless they are known to have succeeded.
    pub(crate) fn for_each_writer(
        &self,
        footprint: &Footprint,
        mut visit: impl FnMut(&W),
    ) -> Result<(), NeverWritten> {
        if let ([write], [area]) = (&self.writes[..], &footprint.areas[..])
            && write.area.ptr_eq(area)
        {
            write.task.iter().for_each(visit);
            return Ok(());
        }
        let mut unwritten = footprint.len();
        for write in &self.writes {
            let common = footprint.overlap_len(&write.area);
            unwritten -= common;
            if let Some(task) = write.task.as_ref().filter(|_| common > 0) {
                visit(task);
            }
        }
        if unwritten == 0 { Ok(()) } else { Err(NeverWritten) }
    }

    /// The part of `footprint` that has no writer.
    pub(crate) fn unwritten(&self, footprint: &Footprint) -> Footprint {
        let mut areas = footprint.areas.clone();
        for Write { area: hole, .. } in
            self.writes.iter().filter(|write| footprint.overlap_len(&write.area) > 0)
        {
            for area in std::mem::take(&mut areas) {
                match area.overlap_len(hole) {
                    0 => areas.push(area),
                    _ => area.subtract(hole, |piece| areas.push(piece)),
                }
            }
        }
        Footprint { areas, exact: true }
    }

    /// Everything that has been written, merged into few boxes.
    pub(crate) fn into_written(mut self) -> Footprint {
        self.writes.iter_mut().for_each(|write| write.task = None);
        self.merge_finished_writes();
        Footprint { areas: self.writes.into_iter().map(|write| write.area).collect(), exact: true }
    }

    pub(crate) fn add_read(
        &mut self,
        footprint: &Footprint,
        task: W::Id,
        is_pending: impl Fn(W::Id) -> bool,
    ) {
        if self.reads.len() >= MIN_LEN_TO_COMPACT + 2 * self.compacted_reads {
            self.reads.retain(|(_, task)| is_pending(*task));
            self.compacted_reads = self.reads.len();
        }
        footprint.areas.iter().for_each(|area| self.reads.push((area.clone(), task)));
    }

    /// Records a write. `task` runs after all the tasks that [`History::find_edges`] found, so it
    /// replaces their entries.
    pub(crate) fn add_write(&mut self, footprint: &Footprint, task: Option<&W>) {
        for area in &footprint.areas {
            self.reads.retain(|(read, _)| !area.contains(read));
            for index in (0..self.writes.len()).rev() {
                if self.writes[index].area.overlap_len(area) > 0 {
                    let Write { area: old, task } = self.writes.swap_remove(index);
                    old.subtract(area, |area| self.writes.push(Write { area, task: task.clone() }));
                }
            }
            let (area, task) = (area.clone(), task.cloned());
            self.writes.push(Write { area, task });
        }
        if self.writes.len() >= MIN_LEN_TO_COMPACT + 2 * self.compacted_writes {
            self.merge_finished_writes();
            self.compacted_writes = self.writes.len();
        }
    }

    /// Merges adjacent boxes whose writers have succeeded, so that a buffer that is written row by
    /// row does not keep an entry for each row.
    fn merge_finished_writes(&mut self) {
        for write in &mut self.writes {
            write.task.take_if(|task| task.succeeded());
        }
        for axis in (0..self.writes.first().map_or(0, |write| write.area.0.len())).rev() {
            self.writes.sort_by_cached_key(|write| {
                let mut key = write.area.0.to_vec();
                key[axis..].rotate_left(1);
                key
            });
            self.writes.dedup_by(|next, write| {
                write.task.is_none() && next.task.is_none() && write.area.merge(&next.area, axis)
            });
        }
    }

    #[cfg(test)]
    pub(crate) fn entries(&self) -> usize {
        self.writes.len() + self.reads.len()
    }
}
