//! The pool's policy: the life of a block, and what to do when none fits.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::ALIGNMENT;
use crate::arena::{Arena, Vacancy};

/// Each arena spans this many times the limit, so that addresses run out long after pages do.
const ADDRESSES_PER_LIMIT: usize = 8;
/// Blocks of at least this many pages are large.
const LARGE_PAGES: usize = 2;
/// Growth maps up to this many pages more than was asked for.
const MAX_SPARE_PAGES: usize = 32;
/// Small requests wait while more than one part in this many of the limit is in retired small blocks.
/// Otherwise a submitter far ahead of the device would scatter its survivors over every page.
const SMALL_RETIRED_SHARE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Size {
    Small,
    Large,
}

/// Names a block until it is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockId {
    size: Size,
    key: u32,
    generation: u32,
}

/// Bytes handed out.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Its name in later calls.
    pub id: BlockId,
    /// Where it starts in the address range.
    pub offset: usize,
}

/// Whole pages on their way into or out of memory. Hand it back to [`Pool::settle`].
#[derive(Debug)]
#[must_use]
pub struct Extent {
    size: Size,
    key: u32,
    was_mapped: bool,
    range: Range<usize>,
}

impl Extent {
    /// Its offsets.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

/// The page moves after which a request fits.
#[derive(Debug)]
pub struct Remap {
    /// To unmap first.
    pub unmap: Vec<Extent>,
    /// To map then.
    pub map: Extent,
    /// The bytes at the front of `map` that the request needs. The rest are spare.
    pub needed: usize,
}

/// What to do about a request that no free block fits.
#[derive(Debug)]
pub enum Shortage {
    /// Move these pages, then ask again.
    Remap(Remap),
    /// Ask again once a task has let go of its blocks or pages have settled.
    Wait,
    /// It cannot fit beside the live blocks.
    Exhausted,
}

/// Byte counts, with every block at its rounded length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// The most that may be mapped.
    pub limit: usize,
    /// Mapped now.
    pub mapped: usize,
    /// The most that was ever mapped.
    pub peak_mapped: usize,
    /// In blocks that have an owner.
    pub live: usize,
    /// In released blocks that tasks still hold.
    pub retired: usize,
}

#[derive(Default)]
struct Tenancy {
    /// Zero while the segment is not a block.
    generation: u32,
    holds: u32,
    released: bool,
    last_holder: Option<u64>,
    /// Some holder may still be running after `last_holder` has finished.
    forked: bool,
}

/// An allocator of offsets. The [crate documentation](crate) gives its rules.
///
/// A stale [`BlockId`] is a bug in the caller, and panics rather than free another owner's bytes.
pub struct Pool {
    arenas: [Arena<Tenancy>; 2],
    page: usize,
    limit: usize,
    mapped: usize,
    peak_mapped: usize,
    live: usize,
    retired: [usize; 2],
    unsettled_extents: usize,
    /// The system would not let `mapped` reach this, although the limit allowed it.
    refused: Option<usize>,
    generation: u32,
}

impl Pool {
    /// A pool with nothing mapped. `limit` is rounded down to whole pages.
    ///
    /// # Panics
    /// If `page` is not a multiple of [`ALIGNMENT`], or `limit` is under one page.
    pub fn new(limit: usize, page: usize) -> Self {
        assert!(page.is_multiple_of(ALIGNMENT) && (1..=limit).contains(&page));
        let end = Self::address_range(limit, page);
        Self {
            arenas: [Arena::new(0..end / 2), Arena::new(end / 2..end)],
            page,
            limit: limit / page * page,
            mapped: 0,
            peak_mapped: 0,
            live: 0,
            retired: [0; 2],
            unsettled_extents: 0,
            refused: None,
            generation: 0,
        }
    }

    /// How many bytes of addresses such a pool needs.
    pub fn address_range(limit: usize, page: usize) -> usize {
        limit / page * page * ADDRESSES_PER_LIMIT * 2
    }

    /// A free block of at least `bytes`. After `None`, ask [`Pool::make_room`].
    pub fn allocate(&mut self, bytes: usize) -> Option<Block> {
        let (size, len) = self.round(bytes).filter(|&(size, _)| !self.would_scatter(size))?;
        let arena = &mut self.arenas[size as usize];
        let key = arena.take(len, Vacancy::Free)?;
        self.generation = self.generation.wrapping_add(1).max(1);
        let generation = self.generation;
        arena.tenant(key).generation = generation;
        self.live += len;
        Some(Block { id: BlockId { size, key, generation }, offset: arena.range(key).start })
    }

    /// Whether [`Pool::allocate`] would find a block.
    pub fn has_free(&self, bytes: usize) -> bool {
        let is_free = |(size, len)| {
            !self.would_scatter(size)
                && self.arenas[size as usize].find(len, Vacancy::Free).is_some()
        };
        self.round(bytes).is_some_and(is_free)
    }

    /// A block for each of `sizes`, or none at all. `inherit` gets the first chance at each.
    pub fn allocate_all(
        &mut self,
        sizes: &[usize],
        mut inherit: impl FnMut(&mut Self, usize) -> Option<Block>,
    ) -> Result<SmallVec<[Block; 2]>, Shortage> {
        let mut take = |pool: &mut Self, bytes| {
            inherit(pool, bytes)
                .or_else(|| pool.allocate(bytes))
                .ok_or_else(|| pool.make_room(bytes))
        };
        match *sizes {
            [] => return Ok(SmallVec::new()),
            [bytes] => return Ok(smallvec![take(self, bytes)?]),
            _ => {}
        }
        // Largest first, or a smaller block could keep taking the pages just mapped for a larger.
        let mut order: SmallVec<[usize; 4]> = (0..sizes.len()).collect();
        order.sort_by_key(|&index| Reverse(sizes[index]));
        let mut blocks = SmallVec::<[(usize, Block); 2]>::new();
        for index in order {
            // A shortage is judged while the other blocks are taken, so that all fit together later.
            let block = take(self, sizes[index])
                .inspect_err(|_| blocks.iter().for_each(|(_, block)| self.release(block.id)))?;
            blocks.push((index, block));
        }
        blocks.sort_by_key(|&(index, _)| index);
        Ok(blocks.into_iter().map(|(_, block)| block).collect())
    }

    /// Revives `id` for a new owner whose first task runs after `holder`, if the block is retired,
    /// has the right length, and `holder` runs after all its other holders (rule 2).
    pub fn inherit(&mut self, id: BlockId, bytes: usize, holder: u64) -> Option<Block> {
        let (size, len) = self.round(bytes)?;
        let range = self.arenas[id.size as usize].range(id.key);
        let tenancy = self.tenancy(id);
        let fits = id.size == size && range.len() == len;
        if !fits || !tenancy.released || tenancy.forked || tenancy.last_holder != Some(holder) {
            return None;
        }
        tenancy.released = false;
        self.retired[size as usize] -= len;
        self.live += len;
        Some(Block { id, offset: range.start })
    }

    /// Keeps `id` from being freed until [`Pool::let_go`]. `follows` says whether the task
    /// `holder` runs after another.
    pub fn hold(&mut self, id: BlockId, holder: u64, follows: impl FnOnce(u64) -> bool) {
        let tenancy = self.tenancy(id);
        let in_line = |last| last == holder || follows(last);
        tenancy.forked =
            tenancy.holds > 0 && (tenancy.forked || !tenancy.last_holder.is_some_and(in_line));
        tenancy.last_holder = Some(holder);
        tenancy.holds += 1;
    }

    /// Ends one [`Pool::hold`].
    pub fn let_go(&mut self, id: BlockId) {
        let tenancy = self.tenancy(id);
        tenancy.holds -= 1;
        if tenancy.holds == 0 && tenancy.released {
            self.retired[id.size as usize] -= self.len(id);
            self.free(id);
        }
    }

    /// The owner is done with `id`. It is free once no task holds it.
    pub fn release(&mut self, id: BlockId) {
        let len = self.len(id);
        let tenancy = self.tenancy(id);
        assert!(!tenancy.released, "{id:?} was released twice");
        tenancy.released = true;
        if tenancy.holds == 0 {
            self.free(id);
        } else {
            self.retired[id.size as usize] += len;
        }
        self.live -= len;
    }

    /// Decides what to do after [`Pool::allocate`] found nothing for `bytes`.
    pub fn make_room(&mut self, bytes: usize) -> Shortage {
        let Some((size, len)) =
            (self.round(bytes)).filter(|(_, len)| self.live + len <= self.limit)
        else {
            return Shortage::Exhausted;
        };
        if self.is_remapping() || self.would_scatter(size) {
            return Shortage::Wait;
        }
        let needed = len.next_multiple_of(self.page);
        if let Some(remap) = self.plan_remap(size, needed) {
            return Shortage::Remap(remap);
        }
        if self.retired != [0; 2] {
            return Shortage::Wait;
        }
        // The system may have more to give by the time of the next request.
        self.refused = None;
        Shortage::Exhausted
    }

    /// Takes every page that no block touches, for the caller to unmap.
    pub fn trim(&mut self) -> Vec<Extent> {
        self.take_free_pages(usize::MAX)
    }

    /// Reports that the first `mapped` bytes of `extent` are mapped now, and the rest are not.
    pub fn settle(&mut self, extent: Extent, mapped: usize) {
        let arena = &mut self.arenas[extent.size as usize];
        if mapped == 0 {
            arena.vacate(extent.key, Vacancy::Unmapped);
        } else {
            if mapped < extent.range.len() {
                let rest = arena.split(extent.key, extent.range.start + mapped);
                arena.vacate(rest, Vacancy::Unmapped);
            }
            arena.vacate(extent.key, Vacancy::Free);
        }
        if extent.was_mapped {
            self.mapped -= extent.range.len();
        }
        self.mapped += mapped;
        self.peak_mapped = self.peak_mapped.max(self.mapped);
        self.unsettled_extents -= 1;
    }

    /// Reports that the system has no `bytes` to give.
    pub fn refuse(&mut self, bytes: usize) {
        self.refused = Some(self.mapped + bytes);
    }

    /// Whether pages are on their way into or out of memory.
    pub fn is_remapping(&self) -> bool {
        self.unsettled_extents > 0
    }

    /// The counts as they stand.
    pub fn stats(&self) -> Stats {
        Stats {
            limit: self.limit,
            mapped: self.mapped,
            peak_mapped: self.peak_mapped,
            live: self.live,
            retired: self.retired.iter().sum(),
        }
    }

    fn would_scatter(&self, size: Size) -> bool {
        size == Size::Small && self.retired[size as usize] > self.limit / SMALL_RETIRED_SHARE
    }

    fn plan_remap(&mut self, size: Size, needed: usize) -> Option<Remap> {
        let headroom = self.limit - self.mapped;
        let free = || self.free_pages().map(|run| run.2.len()).sum::<usize>();
        let mut missing = needed.saturating_sub(headroom);
        if self.refused.is_some_and(|refused| self.mapped + needed >= refused) {
            // Something else has the memory that the limit promised, so give back all that we can.
            missing = missing.max(free()).max(self.page);
        }
        if missing > 0 && free() < missing {
            return None;
        }
        let spare = (self.mapped / 4 / self.page).min(MAX_SPARE_PAGES) * self.page;
        let generous = spare.min(headroom).max(needed);
        let arena = &mut self.arenas[size as usize];
        let key = (arena.take(generous, Vacancy::Unmapped))
            .or_else(|| arena.take(needed, Vacancy::Unmapped))?;
        Some(Remap {
            map: self.extent(size, key, false),
            unmap: self.take_free_pages(missing),
            needed,
        })
    }

    /// The whole pages inside each free segment.
    fn free_pages(&self) -> impl Iterator<Item = (Size, u32, Range<usize>)> {
        let page = self.page;
        [Size::Large, Size::Small].into_iter().flat_map(move |size| {
            let arena = &self.arenas[size as usize];
            arena.free_segments(page).filter_map(move |key| {
                let range = arena.range(key);
                let pages = range.start.next_multiple_of(page)..range.end / page * page;
                (!pages.is_empty()).then_some((size, key, pages))
            })
        })
    }

    fn take_free_pages(&mut self, mut bytes: usize) -> Vec<Extent> {
        let mut extents = Vec::new();
        if bytes == 0 {
            return extents;
        }
        for (size, key, pages) in self.free_pages().collect::<Vec<_>>() {
            let len = pages.len().min(bytes);
            let key = self.arenas[size as usize].carve(key, pages.end - len..pages.end);
            extents.push(self.extent(size, key, true));
            bytes -= len;
            if bytes == 0 {
                break;
            }
        }
        extents
    }

    fn extent(&mut self, size: Size, key: u32, was_mapped: bool) -> Extent {
        self.unsettled_extents += 1;
        Extent { size, key, was_mapped, range: self.arenas[size as usize].range(key) }
    }

    fn free(&mut self, id: BlockId) {
        // A block that no task held was only borrowed by a request that then had to wait. It says
        // nothing about the system's memory.
        if self.tenancy(id).last_holder.is_some() {
            self.refused = None;
        }
        self.arenas[id.size as usize].vacate(id.key, Vacancy::Free);
    }

    /// The arena and block length for `bytes`, unless they exceed the limit.
    fn round(&self, bytes: usize) -> Option<(Size, usize)> {
        if bytes > self.limit {
            None
        } else if bytes < LARGE_PAGES * self.page {
            Some((Size::Small, bytes.max(1).next_multiple_of(ALIGNMENT)))
        } else {
            Some((Size::Large, bytes.next_multiple_of(self.page)))
        }
    }

    /// The rounded length of a block.
    pub fn len(&self, id: BlockId) -> usize {
        self.arenas[id.size as usize].range(id.key).len()
    }

    fn tenancy(&mut self, id: BlockId) -> &mut Tenancy {
        let tenancy = self.arenas[id.size as usize].tenant(id.key);
        assert_eq!(tenancy.generation, id.generation, "{id:?} is stale");
        tenancy
    }
}

#[cfg(test)]
mod tests;
