//! The pool's policy: the states of a block, and what to do when no free block fits a request.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::arena::{Arena, Unused};
use crate::block::{ArenaKind, Block, BlockId, Hold, Unheld};
use crate::spread::{Exemption, Spread};
use crate::{ALIGNMENT, placement};

/// The small arena is this many times the limit. A small block needs a gap of at most two pages, which
/// is certain to exist while only a third of the pages are mapped.
const SMALL_ADDRESSES_PER_LIMIT: usize = 3;
/// Blocks of at least this many pages are large.
const LARGE_PAGES: usize = 2;
/// When the pool grows, it maps up to this many pages more than the request needs.
const MAX_SPARE_PAGES: usize = 32;

/// Whole pages that the caller is to map or unmap, and then pass to [`Pool::finish_mapping`].
#[derive(Debug)]
#[must_use]
pub struct Extent {
    size: ArenaKind,
    key: u32,
    was_mapped: bool,
    range: Range<usize>,
}

impl Extent {
    /// The offsets of the pages.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

/// The pages to unmap and to map before a request is made again.
#[derive(Debug)]
pub struct Remap {
    /// The pages to unmap first.
    pub unmap: Vec<Extent>,
    /// The pages to map afterwards. There are none if a long enough gap must first be made by
    /// unmapping.
    pub map: Option<Extent>,
    /// The bytes at the front of `map` that the request needs. The rest are spare.
    pub needed: usize,
}

/// What to do about a request that no free block fits.
#[derive(Debug)]
pub enum Shortage {
    /// The caller should unmap and map these pages, and then ask again.
    Remap(Remap),
    /// The caller should ask again once a task has ended its holds or a remap has finished.
    Wait,
    /// As `Wait`, but the request is held back by rule 6 and lacks no memory.
    Throttled,
    /// The request cannot fit beside the live blocks.
    Exhausted,
}

/// The pool's byte counts. Every block counts at its rounded length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// The most bytes that may be mapped.
    pub limit: usize,
    /// The bytes that are mapped now.
    pub mapped: usize,
    /// The most bytes that were ever mapped at once.
    pub peak_mapped: usize,
    /// The bytes in blocks that have an owner.
    pub live: usize,
    /// The bytes in released blocks that tasks still hold.
    pub retired: usize,
    /// The part of `retired` that was given to [`Pool::mark_overtaking`].
    pub retired_overtaking: usize,
    /// The other bytes of the pages that live small blocks lie on.
    pub wasted: usize,
}

#[derive(Default)]
struct BlockState {
    is_retired: bool,
    /// The exemption that the block needed, if any.
    exemption: Option<Exemption>,
    is_overtaking: bool,
}

/// An allocator of offsets. The [crate documentation](crate) gives its rules.
pub struct Pool {
    arenas: [Arena<BlockState>; 2],
    /// The offset of the large arena, which follows the small one.
    large_start: usize,
    address_range: usize,
    page: usize,
    limit: usize,
    mapped: usize,
    peak_mapped: usize,
    live: usize,
    retired: usize,
    retired_overtaking: usize,
    spread: Spread,
    pending_extents: usize,
    /// A value of `mapped` that the limit allowed, but that the system had too little memory for.
    failed_at: Option<usize>,
}

impl Pool {
    /// A pool with nothing mapped. `limit` is rounded down to whole pages.
    ///
    /// # Panics
    /// If `page` is not a multiple of [`ALIGNMENT`], or `limit` is under one page.
    pub fn new(limit: usize, page: usize) -> Self {
        Self::within(limit, page, usize::MAX)
    }

    /// Like [`Pool::new`], for an owner that can reserve only `max_addresses` bytes of addresses. Each
    /// of the two arenas gets at most half of them, but at least a page. The limit is lowered to that
    /// half if it is more.
    pub fn within(limit: usize, page: usize, max_addresses: usize) -> Self {
        assert!(page.is_multiple_of(ALIGNMENT) && (1..=limit).contains(&page));
        let half = (max_addresses / 2 / page).max(1) * page;
        let limit = half.min(limit / page * page);
        let small = half.min(limit.saturating_mul(SMALL_ADDRESSES_PER_LIMIT));
        let large = half.min(placement::ceiling(limit, page, limit)).next_multiple_of(page);
        Self {
            arenas: [Arena::new(0..small), Arena::new(small..small + large)],
            large_start: small,
            address_range: small + large,
            page,
            limit,
            mapped: 0,
            peak_mapped: 0,
            live: 0,
            retired: 0,
            retired_overtaking: 0,
            spread: Spread::new(limit, page),
            pending_extents: 0,
            failed_at: None,
        }
    }

    /// How many bytes of addresses the owner must reserve.
    pub fn address_range(&self) -> usize {
        self.address_range
    }

    /// Allocates a free block of at least `bytes`. If there is none, [`Pool::make_room`] says what
    /// to do.
    pub fn allocate(&mut self, bytes: usize, exemption: Option<Exemption>) -> Option<Block> {
        let (size, len) =
            self.round(bytes).filter(|&(size, _)| !self.throttles(size, exemption))?;
        let free = self.find(size, len, len, Unused::Free)?;
        let arena = &mut self.arenas[size as usize];
        let key = arena.take(free, len);
        let exemption = exemption.filter(|_| self.spread.is_spread());
        *arena.data(key) = BlockState { exemption, ..BlockState::default() };
        let block = Block::new(BlockId { size, key }, arena.range(key).start, len);
        self.add_live(&block);
        Some(block)
    }

    /// The bytes that blocks of these `sizes` count as together.
    pub fn rounded(&self, sizes: &[usize]) -> usize {
        let len = |&bytes| self.round(bytes).map_or(bytes, |(_, len)| len);
        sizes.iter().map(len).fold(0, usize::saturating_add)
    }

    /// As [`Pool::rounded`], with room for small blocks to lie on pages of their own.
    pub fn rounded_to_pages(&self, sizes: &[usize]) -> usize {
        let has_small = sizes.iter().any(|&bytes| bytes < LARGE_PAGES * self.page);
        (self.rounded(sizes).div_ceil(self.page) + usize::from(has_small)).saturating_mul(self.page)
    }

    /// Allocates a block for each of `sizes`, or none at all. For each size it first calls `reuse`,
    /// which may supply a retired block.
    pub fn allocate_all(
        &mut self,
        sizes: &[usize],
        exemption: Option<Exemption>,
        mut reuse: impl FnMut(&mut Self, usize) -> Option<Block>,
    ) -> Result<SmallVec<[Block; 2]>, Shortage> {
        let mut take = |pool: &mut Self, bytes| {
            (reuse(pool, bytes).or_else(|| pool.allocate(bytes, exemption)))
                .ok_or_else(|| pool.make_room(bytes, exemption))
        };
        match *sizes {
            [] => return Ok(SmallVec::new()),
            [bytes] => return Ok(smallvec![take(self, bytes)?]),
            _ => {}
        }
        // The largest block comes first. Otherwise a smaller one could keep taking the pages that
        // were just mapped for a larger one.
        let mut order: SmallVec<[usize; 4]> = (0..sizes.len()).collect();
        order.sort_by_key(|&index| Reverse(sizes[index]));
        let mut blocks = SmallVec::<[(usize, Block); 2]>::new();
        for index in order {
            // The other blocks stay allocated while a shortage is worked out, so that its remedy
            // makes room for all of them together.
            let block = take(self, sizes[index])
                .inspect_err(|_| blocks.drain(..).for_each(|(_, block)| self.release(block)))?;
            blocks.push((index, block));
        }
        blocks.sort_by_key(|&(index, _)| index);
        Ok(blocks.into_iter().map(|(_, block)| block).collect())
    }

    /// Makes the block of `hold` live again if it is retired, for a new owner whose first task runs after
    /// `holder`. Returns `None` unless the block has the right length and `holder` runs after all
    /// its other holders (rule 2).
    pub fn reuse_retired(&mut self, hold: &Hold, bytes: usize, holder: u64) -> Option<Block> {
        if !self.state(hold.id()).is_retired {
            return None;
        }
        let block = hold.reuse(self.round(bytes)?.1, holder)?;
        self.remove_retired(block.id());
        self.add_live(&block);
        Some(block)
    }

    /// Marks a block that was just allocated as having gone ahead of a request that waits.
    pub fn mark_overtaking(&mut self, block: &Block) {
        self.state(block.id()).is_overtaking = true;
    }

    /// Ends a hold, and frees the block if nothing else keeps it.
    #[inline]
    pub fn end_hold(&mut self, hold: Hold) {
        hold.end().into_iter().for_each(|block| self.free_retired(block));
    }

    /// Ends the ownership of `block`, which becomes free once no task holds it.
    pub fn release(&mut self, block: Block) {
        let (id, range) = (block.id(), block.offset()..block.offset() + block.bytes());
        match block.end() {
            Some(block) => self.free(block),
            None => self.add_retired(id),
        }
        self.live -= range.len();
        if id.size == ArenaKind::Small {
            self.spread.remove_live(range);
        }
    }

    pub(crate) fn free_retired(&mut self, block: Unheld) {
        self.remove_retired(block.id);
        self.free(block);
    }

    pub(crate) fn page(&self) -> usize {
        self.page
    }

    /// Decides what to do after [`Pool::allocate`] found nothing for `bytes`.
    pub fn make_room(&mut self, bytes: usize, exemption: Option<Exemption>) -> Shortage {
        let Some((size, len)) =
            (self.round(bytes)).filter(|(_, len)| self.live + len <= self.limit)
        else {
            return Shortage::Exhausted;
        };
        if self.throttles(size, exemption) {
            return Shortage::Throttled;
        }
        if self.is_remapping() {
            return Shortage::Wait;
        }
        let needed = len.next_multiple_of(self.page);
        if let Some(remap) = self.plan_remap(size, needed) {
            return Shortage::Remap(remap);
        }
        if self.retired > 0 {
            return Shortage::Wait;
        }
        // The system may have more free memory by the time of the next request.
        self.failed_at = None;
        Shortage::Exhausted
    }

    /// Takes every mapped page that holds no block, for the caller to unmap.
    pub fn trim(&mut self) -> Vec<Extent> {
        self.take_free_pages(usize::MAX)
    }

    /// Reports that the first `mapped` bytes of `extent` are mapped now, and the rest are not.
    pub fn finish_mapping(&mut self, extent: Extent, mapped: usize) {
        let arena = &mut self.arenas[extent.size as usize];
        if mapped == 0 {
            arena.put_back(extent.key, Unused::Unmapped);
        } else {
            if mapped < extent.range.len() {
                let rest = arena.split(extent.key, extent.range.start + mapped);
                arena.put_back(rest, Unused::Unmapped);
            }
            arena.put_back(extent.key, Unused::Free);
        }
        if extent.was_mapped {
            self.mapped -= extent.range.len();
        }
        self.mapped += mapped;
        self.peak_mapped = self.peak_mapped.max(self.mapped);
        self.pending_extents -= 1;
    }

    /// Reports that the system had too little memory to map `bytes` more.
    pub fn report_out_of_memory(&mut self, bytes: usize) {
        self.failed_at = Some(self.mapped + bytes);
    }

    /// Whether the caller is still mapping or unmapping any pages.
    pub fn is_remapping(&self) -> bool {
        self.pending_extents > 0
    }

    /// The current byte counts.
    pub fn stats(&self) -> Stats {
        Stats {
            limit: self.limit,
            mapped: self.mapped,
            peak_mapped: self.peak_mapped,
            live: self.live,
            retired: self.retired,
            retired_overtaking: self.retired_overtaking,
            wasted: self.spread.wasted(),
        }
    }

    fn throttles(&self, size: ArenaKind, exemption: Option<Exemption>) -> bool {
        size == ArenaKind::Small && self.spread.throttles(exemption)
    }

    /// Finds an unused segment of at least `room` bytes, at whose start a block of `len` may lie.
    #[inline]
    fn find(&self, size: ArenaKind, room: usize, len: usize, from: Unused) -> Option<u32> {
        self.arenas[size as usize].find(room, from, |offset| {
            size == ArenaKind::Small
                || placement::is_allowed(offset - self.large_start, len, self.page, self.limit)
        })
    }

    fn add_live(&mut self, block: &Block) {
        self.live += block.bytes();
        if block.id().size == ArenaKind::Small {
            self.spread.add_live(block.offset()..block.offset() + block.bytes());
        }
    }

    fn add_retired(&mut self, id: BlockId) {
        self.state(id).is_retired = true;
        let (len, &mut BlockState { exemption, is_overtaking, .. }) =
            (self.len(id), self.state(id));
        self.retired += len;
        self.retired_overtaking += if is_overtaking { len } else { 0 };
        if id.size == ArenaKind::Small {
            self.spread.add_retired(len, exemption);
        }
    }

    fn remove_retired(&mut self, id: BlockId) {
        self.state(id).is_retired = false;
        let (len, &mut BlockState { exemption, is_overtaking, .. }) =
            (self.len(id), self.state(id));
        self.retired -= len;
        self.retired_overtaking -= if is_overtaking { len } else { 0 };
        if id.size == ArenaKind::Small {
            self.spread.remove_retired(len, exemption);
        }
    }

    fn plan_remap(&mut self, size: ArenaKind, needed: usize) -> Option<Remap> {
        let headroom = self.limit - self.mapped;
        let free = || self.free_pages().map(|run| run.2.len()).sum::<usize>();
        let mut missing = needed.saturating_sub(headroom);
        if self.failed_at.is_some_and(|failed_at| self.mapped + needed >= failed_at) {
            // Something else uses memory that the limit allows the pool, so the pool unmaps all its
            // free pages first.
            missing = missing.max(free()).max(self.page);
        }
        if missing > 0 && free() < missing {
            return None;
        }
        let spare = (self.mapped / 4 / self.page).min(MAX_SPARE_PAGES) * self.page;
        let with_spare = spare.min(headroom).max(needed);
        let gap = |room| Some((self.find(size, room, needed, Unused::Unmapped)?, room));
        let Some((gap, room)) = gap(with_spare).or_else(|| gap(needed)) else {
            // No gap is long and low enough. Once the free pages are unmapped, the gaps beside them
            // merge.
            let unmap = self.trim();
            return (!unmap.is_empty()).then_some(Remap { unmap, map: None, needed });
        };
        let key = self.arenas[size as usize].take(gap, room);
        Some(Remap {
            map: Some(self.extent(size, key, false)),
            unmap: self.take_free_pages(missing),
            needed,
        })
    }

    /// The whole pages inside each free segment.
    fn free_pages(&self) -> impl Iterator<Item = (ArenaKind, u32, Range<usize>)> {
        let page = self.page;
        [ArenaKind::Large, ArenaKind::Small].into_iter().flat_map(move |size| {
            let arena = &self.arenas[size as usize];
            arena.segments_from(Unused::Free, page).filter_map(move |key| {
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
            let key = self.arenas[size as usize].take_range(key, pages.end - len..pages.end);
            extents.push(self.extent(size, key, true));
            bytes -= len;
            if bytes == 0 {
                break;
            }
        }
        extents
    }

    fn extent(&mut self, size: ArenaKind, key: u32, was_mapped: bool) -> Extent {
        self.pending_extents += 1;
        Extent { size, key, was_mapped, range: self.arenas[size as usize].range(key) }
    }

    fn free(&mut self, Unheld { id, was_held }: Unheld) {
        // A block that no task held was allocated only for a moment, by a request that then had to
        // wait. Freeing it is no reason to think that the system has more memory.
        if was_held {
            self.failed_at = None;
        }
        self.arenas[id.size as usize].put_back(id.key, Unused::Free);
    }

    /// The arena and the block length for a request of `bytes`, or `None` if it exceeds the limit.
    #[inline]
    fn round(&self, bytes: usize) -> Option<(ArenaKind, usize)> {
        round(bytes, self.page).filter(|_| bytes <= self.limit)
    }

    fn len(&self, id: BlockId) -> usize {
        self.arenas[id.size as usize].range(id.key).len()
    }

    #[inline]
    fn state(&mut self, id: BlockId) -> &mut BlockState {
        self.arenas[id.size as usize].data(id.key)
    }
}

/// The arena and the block length for a request of `bytes`, or `None` if the length overflows.
#[inline]
pub(crate) fn round(bytes: usize, page: usize) -> Option<(ArenaKind, usize)> {
    match bytes < LARGE_PAGES * page {
        true => Some((ArenaKind::Small, bytes.max(1).next_multiple_of(ALIGNMENT))),
        false => Some((ArenaKind::Large, bytes.checked_next_multiple_of(page)?)),
    }
}

#[cfg(test)]
mod tests;
