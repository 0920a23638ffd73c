//! Which shard of a device's admission state each thread uses (rule 14).

use std::sync::atomic::{AtomicU8, Ordering};

/// How many threads can admit tasks on one device at the same time.
pub const SHARDS: usize = 16;

/// Names one of the [`SHARDS`] shards of any device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShardId(u8);

impl ShardId {
    /// The calling thread's shard. Threads get the shards in turn, as each first asks.
    #[inline]
    pub fn current() -> Self {
        static THREADS: AtomicU8 = AtomicU8::new(0);
        thread_local! {
            static CURRENT: ShardId = ShardId::new(THREADS.fetch_add(1, Ordering::Relaxed));
        }
        CURRENT.with(|shard| *shard)
    }

    /// The shard with this number, modulo [`SHARDS`].
    #[inline]
    pub fn new(number: u8) -> Self {
        Self(number % SHARDS as u8)
    }

    /// The shard's number, which is less than [`SHARDS`].
    #[inline]
    pub fn number(self) -> u8 {
        self.0
    }

    /// The same number, as an index.
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0) % SHARDS
    }
}
