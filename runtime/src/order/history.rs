//! The accesses to one buffer that a new task may have to wait for.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use gpulanes_device::{
    Access, Admit, CachePadded, Edges, SHARDS, ShardAdmission, SubmitError, Task,
};
use parking_lot::Mutex;

use super::area::Area;
use super::footprint::Footprint;
use super::home::Home;
use super::reads::Reads;
use super::writer::Writer;
use super::writes::{NeverWritten, Writes};

/// Which task last wrote each element of a buffer, and which tasks may still be reading it. Edges are found
/// and accesses are added in one admission, which its [`Home`] keeps apart from any that conflicts with it.
pub(crate) struct History {
    accesses: Mutex<Accesses>,
    /// The reads that each shard has admitted while the buffer is shared. Keeping them apart lets threads
    /// read it without meeting.
    shared_reads: OnceLock<Box<[CachePadded<Mutex<Reads>>; SHARDS]>>,
    home: Home,
    /// If this is set, the last write was of the whole buffer and has succeeded, as it is for weights.
    /// Readers then need no edge.
    is_final: AtomicBool,
    /// The number of elements in the buffer.
    len: usize,
}

struct Accesses {
    writes: Writes,
    reads: Reads,
}

/// Why a task's edges are not all known.
pub(crate) enum EdgeError {
    NeverWritten,
    Admission(SubmitError),
}

impl History {
    /// The history of a buffer of `len` elements. If there is a `writer`, it writes `whole`, which
    /// must be all of them.
    #[inline]
    pub(crate) fn new(len: usize, whole: &Footprint, writer: Option<&Task>) -> Self {
        let writes = Writes::new(len, whole.0.as_ref().zip(writer));
        Self {
            accesses: Mutex::new(Accesses { writes, reads: Reads::default() }),
            shared_reads: OnceLock::new(),
            home: Home::new(),
            is_final: AtomicBool::new(false),
            len,
        }
    }

    /// Returns whether a task with this access may be admitted under a shard's lock. Without the admission
    /// lock, this must succeed before edges are found.
    #[inline]
    pub(crate) fn claim(&self, access: Access, admission: &ShardAdmission<'_>) -> bool {
        self.home.claim(access, admission)
    }

    /// Adds an edge to every task that a task with this access must wait for.
    #[inline]
    pub(crate) fn find_edges(
        &self,
        footprint: &Footprint,
        access: Access,
        edges: &mut Edges,
        admission: &impl Admit,
    ) -> Result<(), EdgeError> {
        match access == Access::Read && self.is_final.load(Ordering::Acquire) && !edges.is_traced()
        {
            true => Ok(()),
            false => self.search(footprint, access, edges, admission),
        }
    }

    fn search(
        &self,
        footprint: &Footprint,
        access: Access,
        edges: &mut Edges,
        admission: &impl Admit,
    ) -> Result<(), EdgeError> {
        let Some(area) = &footprint.0 else { return Ok(()) };
        let Accesses { writes, reads } = &mut *self.accesses.lock();
        if access == Access::Read {
            self.is_final.store(writes.forget_all_but_final(), Ordering::Release);
        } else {
            self.collect_shared_reads(reads);
            let add_edge = |task| admission.add_edge_after(edges, task);
            reads.try_for_each(self.part(area), add_edge).map_err(EdgeError::Admission)?;
        }
        if access == Access::Overwrite {
            writes.add_order_edges(area, edges);
            return Ok(());
        }
        writes.add_data_edges(area, edges).map_err(|NeverWritten| EdgeError::NeverWritten)
    }

    /// Visits the last writers of these elements, unless they are known to have succeeded.
    pub(crate) fn for_each_writer(
        &self,
        footprint: &Footprint,
        visit: impl FnMut(&Writer),
    ) -> Result<(), NeverWritten> {
        let Some(area) = &footprint.0 else { return Ok(()) };
        self.accesses.lock().writes.for_each_writer(area, visit)
    }

    /// Records an access by `task`, which runs after all the tasks that [`History::find_edges`]
    /// found.
    #[inline]
    pub(crate) fn add(
        &self,
        footprint: &Footprint,
        access: Access,
        task: &Task,
        admission: &impl Admit,
    ) {
        let Some(area) = &footprint.0 else { return };
        let (part, is_pending) = (self.part(area), |task| admission.is_pending(task));
        if access == Access::Read && self.home.is_shared() {
            let shards = self.shared_reads.get_or_init(Box::default);
            let mut reads = shards[admission.shard().index()].lock();
            reads.prune(is_pending);
            return reads.add(part, task.id());
        }
        let Accesses { writes, reads } = &mut *self.accesses.lock();
        reads.prune(is_pending);
        if access == Access::Read {
            return reads.add(part, task.id());
        }
        // The task itself may have read another part while the buffer was still shared.
        self.collect_shared_reads(reads);
        reads.remove_inside(part);
        self.is_final.store(false, Ordering::Release);
        self.home.note_write(admission.shard());
        writes.push(area, task);
    }

    /// See [`Writes::accept`]. The caller must hold the admission lock.
    pub(crate) fn accept_old_contents(&self, footprint: &Footprint) -> bool {
        footprint.0.as_ref().is_some_and(|area| self.accesses.lock().writes.accept(area))
    }

    /// Moves the shards' reads to `reads` for a writer, which has the admission lock if the buffer is shared.
    #[inline]
    fn collect_shared_reads(&self, reads: &mut Reads) {
        if let Some(shards) = self.shared_reads.get().filter(|_| self.home.is_shared()) {
            shards.iter().for_each(|shard| reads.append(&mut shard.lock()));
        }
    }

    /// `area`, unless it is the whole buffer.
    #[inline]
    fn part<'a>(&self, area: &'a Arc<Area>) -> Option<&'a Arc<Area>> {
        Some(area).filter(|area| area.len() != self.len)
    }

    #[cfg(test)]
    pub(crate) fn entries(&self) -> usize {
        let Accesses { writes, reads } = &*self.accesses.lock();
        let shards = self.shared_reads.get().into_iter().flat_map(|shards| shards.iter());
        writes.entries() + reads.len() + shards.map(|reads| reads.lock().len()).sum::<usize>()
    }

    #[cfg(test)]
    pub(crate) fn is_shared(&self) -> bool {
        self.home.is_shared()
    }
}
