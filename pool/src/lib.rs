//! A memory pool that decides which bytes each request gets, and when they may be reused.
//!
//! **Internal to `gpulanes`**: this crate changes without notice.
//!
//! The pool deals in offsets into an address range much larger than its limit, and the limit counts
//! the pages mapped into that range. It touches no memory itself: it tells its caller which pages
//! to map or unmap, and the caller reports the outcome.
//!
//! # Rules
//!
//! 1. A block is *live* until its owner releases it. It is then *retired* until every task that
//!    uses it has ended its hold ([`Pool::end_hold`]), and only then *free*.
//! 2. A retired block is reused before it is free in one case: the new owner's first task already
//!    runs after every task that holds the block ([`Pool::reuse_retired`]). So reuse never adds a
//!    dependency.
//! 3. A request that will fit once retired blocks are free gets [`Shortage::Wait`]. A request fails
//!    only when no amount of waiting would help.
//! 4. Large blocks are whole pages, so they cannot fragment mapped memory: any free page can be
//!    mapped again elsewhere. They are placed so that the addresses cannot run out either. Small
//!    blocks share pages, in an arena of their own.
//! 5. Mapped bytes never exceed the limit, provided that a [`Remap`] unmaps before it maps.
//! 6. While small blocks are spread thinly and many more are retired, a small request gets
//!    [`Shortage::Throttled`], unless it has an [`Exemption`].
//! 7. A block may be released to a [`BlockCache`] instead, which reuses it by rules 1 and 2. The pool counts
//!    it as live until the cache is flushed, so rules 3 and 6 hold only once all caches have been flushed.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used)]

mod arena;
mod block;
mod cache;
mod classes;
mod placement;
mod pool;
mod spread;

pub use block::{Block, Hold};
pub use cache::BlockCache;
pub use pool::{Extent, Pool, Remap, Shortage, Stats};
pub use spread::Exemption;

/// The offset and the length of every block are multiples of this.
pub const ALIGNMENT: usize = 256;
