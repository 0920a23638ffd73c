//! A lane's pinned memory. Transfers go through it, since a copy to or from pageable memory would block the
//! worker and can block other lanes' launches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{ptr, slice};

use super::EVENTS_PER_LANE;
use super::device::Gpu;
use super::host_copy::HostCopier;
use super::memory::PinnedBuffer;
use crate::error::DeviceError;

/// The most bytes in one piece, which is what one launch moves.
pub(crate) const PIECE: usize = 1 << 20;
/// A copy lane has room for many pieces, so that the host can fill or empty one while others are in flight.
pub(super) const COPY_LANE_BYTES: usize = 8 * PIECE;
/// A compute lane stages only the inputs and outputs of replays, which fit one piece each.
pub(super) const COMPUTE_LANE_BYTES: usize = 2 * PIECE;

/// Receives the pieces of a download, in order.
pub trait Sink: Send + Sync {
    /// Takes the next piece. `bytes` is aligned for any element type.
    fn append(&self, bytes: &[u8]);
}

/// A ring buffer's allocator, which frees in the order in which it allocates. A position counts all
/// bytes that were ever taken, so it never wraps.
struct Ring {
    capacity: usize,
    taken: usize,
    released: usize,
}

impl Ring {
    fn new(capacity: usize) -> Self {
        Self { capacity, taken: 0, released: 0 }
    }

    fn take(&mut self, len: usize) -> Option<usize> {
        assert!(len <= PIECE);
        let (len, capacity) = (len.next_multiple_of(gpulanes_pool::ALIGNMENT), self.capacity);
        if self.taken == self.released {
            // Lone replays then get the same addresses each time, and need not change their graph.
            self.taken = self.taken.next_multiple_of(capacity);
            self.released = self.taken;
        }
        let start = match self.taken % capacity + len > capacity {
            true => self.taken.next_multiple_of(capacity),
            false => self.taken,
        };
        (start + len - self.released <= capacity).then(|| {
            self.taken = start + len;
            start % capacity
        })
    }

    /// Frees all that was taken before `position`.
    fn release(&mut self, position: usize) {
        self.released = self.released.max(position);
    }
}

struct Download {
    /// The ring's position just after the piece.
    position: usize,
    address: usize,
    len: usize,
    sink: Arc<dyn Sink>,
}

pub(crate) struct Staging {
    buffer: PinnedBuffer,
    copier: Arc<HostCopier>,
    ring: Ring,
    /// The ring's position at the time when each event was recorded.
    taken_before: [usize; EVENTS_PER_LANE],
    downloads: VecDeque<Download>,
}

impl Staging {
    pub(super) fn new(gpu: &Gpu, capacity: usize) -> Result<Self, DeviceError> {
        Ok(Self {
            buffer: PinnedBuffer::new(gpu.context(), capacity)?,
            copier: gpu.copier.clone(),
            ring: Ring::new(capacity),
            taken_before: [0; EVENTS_PER_LANE],
            downloads: VecDeque::new(),
        })
    }

    /// Takes a piece of `len` bytes, if there is room, and returns its address. The piece is kept until the
    /// lane's next event has finished.
    pub(crate) fn take(&mut self, len: usize) -> Option<usize> {
        Some(self.buffer.address + self.ring.take(len)?)
    }

    /// Copies `bytes` to `address`, for the device to read.
    ///
    /// # Safety
    /// `address` is aligned to 32 bytes, and the bytes fit the piece that was taken last.
    pub(crate) unsafe fn send(&mut self, address: usize, bytes: &[u8]) {
        // SAFETY: the caller meets this function's contract, and the device has finished with the last content
        // of a piece that is taken.
        unsafe { self.copier.copy(bytes, address) };
    }

    /// Gives `sink` the `len` bytes at `address` when the lane's next event has finished.
    ///
    /// # Safety
    /// As for [`Staging::send`]. Work that fills those bytes is on the stream.
    pub(crate) unsafe fn receive(&mut self, address: usize, len: usize, sink: Arc<dyn Sink>) {
        self.downloads.push_back(Download { position: self.ring.taken, address, len, sink });
    }

    pub(super) fn recorded(&mut self, event: usize) {
        self.taken_before[event] = self.ring.taken;
    }

    pub(super) fn finished(&mut self, event: usize) {
        let position = self.taken_before[event];
        while self.downloads.front().is_some_and(|next| next.position <= position)
            && let Some(piece) = self.downloads.pop_front()
        {
            let start = ptr::with_exposed_provenance(piece.address);
            // SAFETY: the piece lies in the buffer, and the device has finished writing it.
            piece.sink.append(unsafe { slice::from_raw_parts(start, piece.len) });
        }
        self.ring.release(position);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_in_flight_never_overlap_and_an_empty_ring_has_room() {
        for capacity in [COMPUTE_LANE_BYTES, COPY_LANE_BYTES] {
            let (mut ring, mut in_flight) = (Ring::new(capacity), VecDeque::new());
            for len in (1..2000).map(|step| step * 104_729 % PIECE + 1) {
                let start = loop {
                    match ring.take(len) {
                        Some(start) => break start,
                        None => {
                            let (_, position) = in_flight.pop_front().expect("it is not empty");
                            ring.release(position);
                        }
                    }
                };
                let apart =
                    |old: &std::ops::Range<usize>| old.end <= start || start + len <= old.start;
                assert!(start + len <= capacity && in_flight.iter().all(|(old, _)| apart(old)));
                in_flight.push_back((start..start + len, ring.taken));
            }
        }
    }

    #[test]
    fn an_empty_ring_starts_over_and_a_late_release_frees_nothing() {
        let mut ring = Ring::new(COMPUTE_LANE_BYTES);
        ring.take(100);
        let old = ring.taken;
        ring.release(old);
        assert_eq!([ring.take(PIECE), ring.take(PIECE)], [Some(0), Some(PIECE)]);
        ring.release(old);
        assert_eq!(ring.take(1), None);
    }
}
