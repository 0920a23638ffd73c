//! Hands released blocks to new owners without the pool, so that threads need not share a lock (rule 7).

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;

use crate::block::{Block, Hold, Unheld};
use crate::pool::{Pool, round};

/// A cache is full once it has one part in this many of the limit.
const SHARE_OF_LIMIT: usize = 512;
/// A request looks at this many of the oldest blocks of its length, and at as many of the newest.
const CANDIDATES: usize = 4;

/// Blocks whose owners have given them up, and that the pool still counts as live.
pub struct BlockCache {
    /// The blocks of each length, oldest first.
    by_len: BTreeMap<usize, VecDeque<Block>>,
    /// The retired blocks whose last hold has ended here.
    unheld: Vec<Unheld>,
    bytes: usize,
    max_bytes: usize,
    page: usize,
}

impl BlockCache {
    /// An empty cache for the blocks of `pool`.
    pub fn new(pool: &Pool) -> Self {
        let (max_bytes, page) = (pool.stats().limit / SHARE_OF_LIMIT, pool.page());
        Self { by_len: BTreeMap::new(), unheld: Vec::new(), bytes: 0, max_bytes, page }
    }

    /// Whether it is time to call [`BlockCache::flush`].
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes > self.max_bytes
    }

    /// Takes a block from its owner.
    #[inline]
    pub fn release(&mut self, block: Block) {
        self.list_for(&block).push_back(block);
    }

    /// Ends a hold on any block of the pool.
    #[inline]
    pub fn end_hold(&mut self, hold: Hold) {
        if let Some(block) = hold.end() {
            self.unheld.push(block);
        }
    }

    /// Takes a block for each of `sizes`, or none at all. `follows` says whether the new owners' first task
    /// runs after the task that it is given (rule 2).
    #[inline]
    pub fn allocate_all(
        &mut self,
        sizes: &[usize],
        follows: impl Fn(u64) -> bool,
    ) -> Option<SmallVec<[Block; 2]>> {
        let mut blocks = SmallVec::<[Block; 2]>::new();
        for &bytes in sizes {
            let Some(block) = self.allocate(bytes, &follows) else {
                blocks.into_iter().for_each(|block| self.release(block));
                return None;
            };
            blocks.push(block);
        }
        Some(blocks)
    }

    /// Gets a block for each of `sizes` from `pool`. Returns false if they are too large for a cache, or if
    /// one of them is not free.
    pub fn refill(&mut self, pool: &mut Pool, sizes: &[usize]) -> bool {
        let bytes = pool.rounded(sizes);
        if bytes > self.max_bytes {
            return false;
        }
        if self.bytes + bytes > self.max_bytes {
            self.flush(pool);
        }
        self.unheld.drain(..).for_each(|block| pool.free_retired(block));
        sizes.iter().all(|&bytes| {
            pool.allocate(bytes, None).map(|it| self.list_for(&it).push_front(it)).is_some()
        })
    }

    /// Gives everything to `pool`, whose counts are then exact as far as this cache goes.
    pub fn flush(&mut self, pool: &mut Pool) {
        self.unheld.drain(..).for_each(|block| pool.free_retired(block));
        if !self.by_len.is_empty() {
            std::mem::take(&mut self.by_len)
                .into_values()
                .flatten()
                .for_each(|it| pool.release(it));
            self.bytes = 0;
        }
    }

    /// The oldest blocks are the likeliest to have no holder, and the newest to be a predecessor's.
    #[inline]
    fn allocate(&mut self, bytes: usize, follows: impl Fn(u64) -> bool) -> Option<Block> {
        let blocks = self.by_len.get_mut(&round(bytes, self.page)?.1)?;
        let position = blocks.iter_mut().take(CANDIDATES).position(Block::reset).or_else(|| {
            let mut newest = (0..blocks.len()).rev().take(CANDIDATES);
            newest.find(|&position| blocks[position].is_held_only_before(&follows))
        })?;
        blocks.remove(position).inspect(|block| self.bytes -= block.bytes())
    }

    /// Counts `block` as cached, and returns the list that the caller must put it on.
    #[inline]
    fn list_for(&mut self, block: &Block) -> &mut VecDeque<Block> {
        self.bytes += block.bytes();
        self.by_len.entry(block.bytes()).or_default()
    }
}
