//! Pinned memory that callers fill, and that the GPU therefore reads without staging.
//!
//! Pinning takes half a millisecond for each MiB, and freeing may wait for the GPU. So a block that is dropped is
//! kept for the next request of its size.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{ptr, slice};

use parking_lot::RwLock;

use super::driver::Context;
use super::memory::PinnedBuffer;
use crate::background::ThreadPool;
use crate::error::DeviceError;
use crate::fork::Process;

/// The idle blocks are freed before more memory is pinned, if they take more than this.
const MAX_IDLE_BYTES: usize = 256 << 20;
const PAGE: usize = 4096;

/// The pinned blocks of one GPU.
pub struct PinnedPool {
    state: RwLock<State>,
    /// This frees the blocks that are dropped after the pool is closed.
    free_thread: ThreadPool,
    process: Process,
}

struct State {
    /// There is none once the pool is closed.
    context: Option<Arc<Context>>,
    /// The length of each block that is in use, by its address.
    in_use: BTreeMap<usize, usize>,
    /// The idle blocks by their lengths.
    idle: BTreeMap<usize, Vec<PinnedBuffer>>,
    idle_bytes: usize,
}

/// Pinned bytes, aligned to a page. They start as zeros, or as what the block's last user left.
pub struct PinnedBlock {
    /// This is `None` only while the block is being dropped.
    buffer: Option<PinnedBuffer>,
    len: usize,
    pool: Arc<PinnedPool>,
}

/// Rounds up by less than a quarter, so that requests of similar lengths share blocks.
fn size_class(len: usize) -> Option<usize> {
    len.max(1).checked_next_multiple_of((len.checked_next_power_of_two()? / 8).max(PAGE))
}

impl PinnedPool {
    pub(super) fn new(context: &Arc<Context>) -> Arc<Self> {
        let (in_use, idle, idle_bytes) = Default::default();
        Arc::new(Self {
            state: RwLock::new(State { context: Some(context.clone()), in_use, idle, idle_bytes }),
            free_thread: ThreadPool::new("gpulanes-pinned", 1),
            process: Process::current(),
        })
    }

    /// Returns a block of at least `len` bytes. It blocks while new memory is pinned.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<PinnedBlock, DeviceError> {
        let len = size_class(len).ok_or(DeviceError::OutOfMemory { call: "pinning memory" })?;
        let mut state = self.state.write();
        let context = state.context.clone().ok_or(DeviceError::Closed)?;
        let buffer = match state.idle.get_mut(&len).and_then(Vec::pop) {
            Some(buffer) => {
                state.idle_bytes -= len;
                buffer
            }
            None => {
                let has_too_many = state.idle_bytes > MAX_IDLE_BYTES;
                drop(state);
                if has_too_many {
                    self.trim();
                }
                let buffer = PinnedBuffer::new(&context, len).or_else(|_| {
                    self.trim();
                    PinnedBuffer::new(&context, len)
                })?;
                // SAFETY: the buffer is new, and has `len` bytes.
                unsafe {
                    ptr::with_exposed_provenance_mut::<u8>(buffer.address).write_bytes(0, len)
                };
                state = self.state.write();
                buffer
            }
        };
        state.in_use.insert(buffer.address, len);
        Ok(PinnedBlock { buffer: Some(buffer), len, pool: self.clone() })
    }

    /// Returns the address at which the GPU can read `bytes` as elements of this `size`, if they lie in a block.
    pub(crate) fn address_of(&self, bytes: &[u8], size: usize) -> Option<usize> {
        let (address, state) = (bytes.as_ptr().addr(), self.state.read());
        let (start, len) = state.in_use.range(..=address).next_back()?;
        (address + bytes.len() <= start + len && address.is_multiple_of(size)).then_some(address)
    }

    /// Frees the idle blocks, which may wait for the GPU.
    pub fn trim(&self) {
        let mut state = self.state.write();
        let idle = (std::mem::take(&mut state.idle), std::mem::take(&mut state.idle_bytes));
        drop((state, idle));
    }

    /// Frees the idle blocks and refuses requests. A block that is in use stays valid until it is dropped.
    pub(crate) fn close(&self) {
        let context = self.state.write().context.take();
        self.trim();
        drop(context);
    }
}

impl PinnedBlock {
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.buffer.as_ref().expect("it is not dropped").address)
    }

    /// All bytes of the block, which may be more than were asked for.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the block owns this many initialised bytes, and the GPU only reads them.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }

    /// See [`PinnedBlock::bytes`].
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`. A task that reads the block owns or borrows it until it has finished.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        let (pool, buffer) = (&self.pool, self.buffer.take().expect("it is dropped once"));
        // In a forked child, a thread that stayed behind may hold the lock.
        if pool.process.is_current() {
            let mut state = pool.state.write();
            state.in_use.remove(&buffer.address);
            if state.context.is_some() {
                state.idle_bytes += self.len;
                return state.idle.entry(self.len).or_default().push(buffer);
            }
        }
        pool.free_thread.drop_later(buffer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_class_wastes_little_and_never_overflows() {
        let lens = [0, 4096, 4097, 602_112, (1 << 20) + 1, usize::MAX];
        let classes = [Some(4096), Some(4096), Some(8192), Some(640 << 10), Some(1280 << 10), None];
        assert_eq!(lens.map(size_class), classes);
    }
}
