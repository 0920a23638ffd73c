//! Which bytes go to whom, and when they may be reused.
//!
//! **Internal to `gpulanes`**: this crate changes without notice.
//!
//! The pool deals in offsets into an address range much larger than its limit, and the limit counts
//! the pages mapped into that range. It touches no memory itself: it tells its owner which pages to
//! map or unmap, and is told how that went.
//!
//! # Rules
//!
//! 1. A block is *live* until its owner releases it, then *retired* until every task that holds it
//!    has let go, and only then *free*.
//! 2. A retired block changes hands early in one case: the new owner's first task already runs
//!    after everything that holds the block ([`Pool::inherit`]). So reuse never adds a dependency.
//! 3. A request that must wait for retired blocks is told to ([`Shortage::Wait`]). It fails only
//!    when no amount of waiting would help.
//! 4. Large blocks are whole pages, so they cannot fragment mapped memory: any free page can be
//!    mapped again elsewhere. Small blocks share pages, in an arena of their own.
//! 5. Mapped bytes never exceed the limit, provided that a [`Remap`] unmaps before it maps.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used)]

mod arena;
mod classes;
mod pool;

pub use pool::{Block, BlockId, Extent, Pool, Remap, Shortage, Stats};

/// Every block starts at a multiple of this, and is a multiple of it long.
pub const ALIGNMENT: usize = 256;
