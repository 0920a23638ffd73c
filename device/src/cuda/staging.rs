//! A copy lane's pinned memory. Transfers go through it in pieces, since a copy to or from pageable
//! memory would block the worker and can block other lanes' launches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{ptr, slice};

use super::EVENTS_PER_LANE;
use super::driver::Context;
use super::memory::PinnedBuffer;
use crate::error::DeviceError;

/// The bytes of pinned memory that each copy lane has.
const CAPACITY: usize = 8 << 20;
/// The most bytes in one piece. It is a fraction of the capacity, so that the host can fill or
/// empty one piece while others are in flight.
pub(crate) const PIECE: usize = CAPACITY / 8;

/// Receives the pieces of a download, in order.
pub(crate) trait Sink: Send + Sync {
    /// Takes the next piece. `bytes` is aligned for any element type.
    fn append(&self, bytes: &[u8]);
}

/// A ring buffer's allocator, which frees in the order in which it allocates. A position counts all
/// bytes that were ever taken, so it never wraps.
#[derive(Default)]
struct Ring {
    taken: usize,
    released: usize,
}

impl Ring {
    fn take(&mut self, len: usize) -> Option<usize> {
        assert!(len <= PIECE);
        let len = len.next_multiple_of(gpulanes_pool::ALIGNMENT);
        let start = match self.taken % CAPACITY + len > CAPACITY {
            true => self.taken.next_multiple_of(CAPACITY),
            false => self.taken,
        };
        (start + len - self.released <= CAPACITY).then(|| {
            self.taken = start + len;
            start % CAPACITY
        })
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
    ring: Ring,
    /// The ring's position at the time when each event was recorded.
    taken_before: [usize; EVENTS_PER_LANE],
    downloads: VecDeque<Download>,
}

impl Staging {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Ok(Self {
            buffer: PinnedBuffer::new(context, CAPACITY)?,
            ring: Ring::default(),
            taken_before: [0; EVENTS_PER_LANE],
            downloads: VecDeque::new(),
        })
    }

    /// Copies `bytes` into a piece, if there is room, and returns its address. The piece is kept
    /// until the lane's next event has finished.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> Option<usize> {
        let address = self.buffer.address + self.ring.take(bytes.len())?;
        let piece = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the piece is aligned, lies in the buffer, and the device has finished with its last
        // content.
        unsafe { copy_non_temporal(bytes, piece) };
        Some(address)
    }

    /// Takes a piece for the device to fill, if there is room, and returns its address. It goes to
    /// `sink` when the lane's next event has finished.
    pub(crate) fn receive(&mut self, len: usize, sink: Arc<dyn Sink>) -> Option<usize> {
        let address = self.buffer.address + self.ring.take(len)?;
        self.downloads.push_back(Download { position: self.ring.taken, address, len, sink });
        Some(address)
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
        self.ring.released = position;
    }
}

/// Copies with non-temporal stores, which bypass the CPU's caches. Only the GPU reads a piece, so
/// this halves the time of the host's copy, and also that of the GPU's, which need not fetch lines
/// from a core's cache.
///
/// # Safety
/// `to` is aligned to 16 bytes, and may be written for the length of `bytes`.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_non_temporal(bytes: &[u8], to: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let (words, rest) = bytes.as_chunks::<16>();
    // SAFETY: the caller meets this function's contract. The fence orders these stores before the
    // call that tells the GPU to read them.
    unsafe {
        for (index, &word) in words.iter().enumerate() {
            _mm_stream_si128(to.cast::<__m128i>().add(index), bytemuck::cast(word));
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(rest.as_ptr(), to.add(bytes.len() - rest.len()), rest.len());
    }
}

/// # Safety
/// `to` may be written for the length of `bytes`.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_non_temporal(bytes: &[u8], to: *mut u8) {
    // SAFETY: the caller meets this function's contract.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_writes_its_bytes_and_no_more_from_any_start() {
        #[repr(align(16))]
        struct Piece([u8; 128]);

        let source = Vec::from_iter(1..=120u8);
        for (start, len) in (0..17).flat_map(|start| (0..100).map(move |len| (start, len))) {
            let (bytes, mut piece) = (&source[start..][..len], Piece([0; 128]));
            // SAFETY: the piece is aligned, and is longer than `bytes`.
            unsafe { copy_non_temporal(bytes, piece.0.as_mut_ptr()) };
            assert_eq!(piece.0[..], [bytes, &[0; 128][len..]].concat());
        }
    }

    #[test]
    fn pieces_in_flight_never_overlap_and_an_empty_ring_has_room() {
        let mut ring = Ring::default();
        let mut in_flight = VecDeque::new();
        for len in (1..2000).map(|step| step * 104_729 % PIECE + 1) {
            let start = loop {
                match ring.take(len) {
                    Some(start) => break start,
                    None => (_, ring.released) = in_flight.pop_front().expect("it is not empty"),
                }
            };
            let apart = |old: &std::ops::Range<usize>| old.end <= start || start + len <= old.start;
            assert!(start + len <= CAPACITY && in_flight.iter().all(|(old, _)| apart(old)));
            in_flight.push_back((start..start + len, ring.taken));
        }
    }
}
