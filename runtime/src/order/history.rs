//! Who last wrote each part of a buffer, and who may still be reading.

use gpulanes_device::{Access, Edges, Task, TaskId};
use smallvec::SmallVec;

use super::area::Area;
use super::footprint::Footprint;

/// Lists shorter than this are not worth tidying.
const SHORT: usize = 8;

struct Write {
    area: Area,
    /// `None` once it is known to have succeeded.
    task: Option<Task>,
}

/// Some elements have no writer.
pub(crate) struct NeverWritten;

/// Changed only under the intake lock, so it follows the order of submission.
#[derive(Default)]
pub(crate) struct History {
    /// Disjoint. What they do not cover has never been written.
    writes: SmallVec<[Write; 1]>,
    reads: SmallVec<[(Area, TaskId); 1]>,
    /// Each list is tidied when it has doubled, which keeps the cost of an entry constant.
    tidy_writes: usize,
    tidy_reads: usize,
}

impl History {
    /// Adds what a task with this access must wait for.
    pub(crate) fn find_edges(
        &self,
        footprint: &Footprint,
        access: Access,
        edges: &mut Edges,
    ) -> Result<(), NeverWritten> {
        // An inexact write takes over the gaps in its view too, with whatever error they hold.
        if access == Access::Overwrite && footprint.exact {
            let writes = self.writes.iter().filter(|write| footprint.shared(&write.area) > 0);
            writes.filter_map(|write| write.task.as_ref()).for_each(|task| edges.after(task.id()));
        } else {
            self.for_each_writer(footprint, |task| edges.reads_from(task))?;
        }
        if access != Access::Read {
            let reads = self.reads.iter().filter(|(area, _)| footprint.shared(area) > 0);
            reads.for_each(|&(_, task)| edges.after(task));
        }
        Ok(())
    }

    /// Visits the tasks that wrote these elements, unless they are known to have succeeded.
    pub(crate) fn for_each_writer(
        &self,
        footprint: &Footprint,
        mut visit: impl FnMut(&Task),
    ) -> Result<(), NeverWritten> {
        if let ([write], [area]) = (&self.writes[..], &footprint.areas[..])
            && write.area.is(area)
        {
            write.task.iter().for_each(visit);
            return Ok(());
        }
        let mut unwritten: usize = footprint.areas.iter().map(Area::volume).sum();
        for write in &self.writes {
            let shared = footprint.shared(&write.area);
            unwritten -= shared;
            if let Some(task) = write.task.as_ref().filter(|_| shared > 0) {
                visit(task);
            }
        }
        if unwritten == 0 { Ok(()) } else { Err(NeverWritten) }
    }

    pub(crate) fn add_read(
        &mut self,
        footprint: &Footprint,
        task: TaskId,
        is_pending: impl Fn(TaskId) -> bool,
    ) {
        if self.reads.len() >= SHORT + 2 * self.tidy_reads {
            self.reads.retain(|(_, task)| is_pending(*task));
            self.tidy_reads = self.reads.len();
        }
        footprint.areas.iter().for_each(|area| self.reads.push((area.clone(), task)));
    }

    /// `task` follows all that [`History::find_edges`] found, so it now stands for them.
    pub(crate) fn add_write(&mut self, footprint: &Footprint, task: &Task) {
        for area in &footprint.areas {
            self.reads.retain(|(read, _)| !area.contains(read));
            for index in (0..self.writes.len()).rev() {
                if self.writes[index].area.shared(area) > 0 {
                    let Write { area: old, task } = self.writes.swap_remove(index);
                    old.subtract(area, |area| self.writes.push(Write { area, task: task.clone() }));
                }
            }
            let (area, task) = (area.clone(), Some(task.clone()));
            self.writes.push(Write { area, task });
        }
        if self.writes.len() >= SHORT + 2 * self.tidy_writes {
            self.join_finished_writes();
            self.tidy_writes = self.writes.len();
        }
    }

    /// Keeps a buffer that is written row by row from having an entry for each row.
    fn join_finished_writes(&mut self) {
        for write in &mut self.writes {
            write.task.take_if(|task| task.succeeded());
        }
        for axis in (0..self.writes[0].area.0.len()).rev() {
            self.writes.sort_by_cached_key(|write| {
                let mut key = write.area.0.to_vec();
                key[axis..].rotate_left(1);
                key
            });
            self.writes.dedup_by(|next, write| {
                write.task.is_none() && next.task.is_none() && write.area.absorb(&next.area, axis)
            });
        }
    }

    #[cfg(test)]
    pub(crate) fn entries(&self) -> usize {
        self.writes.len() + self.reads.len()
    }
}
