//! A copy lane's pinned memory. Transfers go through it in pieces, since a copy to or from pageable
//! memory would block the worker and can block other lanes' launches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{ptr, slice};

use super::driver::Context;
use super::memory::PinnedBuffer;
use crate::backend::EVENTS_PER_LANE;
use crate::error::DeviceError;

/// The pinned bytes of each copy lane.
const CAPACITY: usize = 8 << 20;
/// The most that one piece holds, so that the host fills or empties one while others are in flight.
pub(crate) const PIECE: usize = CAPACITY / 8;

/// Where the pieces of a download go, in order.
pub(crate) trait Sink: Send + Sync {
    /// `bytes` is aligned for any element.
    fn append(&self, bytes: &[u8]);
}

/// Hands out bytes first in, first out. Positions count all bytes ever taken.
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

struct Delivery {
    /// The ring's position just after the piece.
    position: usize,
    address: usize,
    len: usize,
    sink: Arc<dyn Sink>,
}

pub(crate) struct Staging {
    buffer: PinnedBuffer,
    ring: Ring,
    /// How much had been taken when each event was recorded.
    taken_before: [usize; EVENTS_PER_LANE],
    deliveries: VecDeque<Delivery>,
}

impl Staging {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Ok(Self {
            buffer: PinnedBuffer::new(context, CAPACITY)?,
            ring: Ring::default(),
            taken_before: [0; EVENTS_PER_LANE],
            deliveries: VecDeque::new(),
        })
    }

    /// Copies `bytes` into a piece, if there is room, and returns its address. The piece is kept
    /// until the lane's next event has finished.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> Option<usize> {
        let address = self.buffer.address + self.ring.take(bytes.len())?;
        let piece = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the piece lies in the buffer, and the device has finished with its last content.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), piece, bytes.len()) };
        Some(address)
    }

    /// Takes a piece for the device to fill, if there is room, and returns its address. It goes to
    /// `sink` when the lane's next event has finished.
    pub(crate) fn receive(&mut self, len: usize, sink: Arc<dyn Sink>) -> Option<usize> {
        let address = self.buffer.address + self.ring.take(len)?;
        self.deliveries.push_back(Delivery { position: self.ring.taken, address, len, sink });
        Some(address)
    }

    pub(super) fn recorded(&mut self, event: usize) {
        self.taken_before[event] = self.ring.taken;
    }

    pub(super) fn finished(&mut self, event: usize) {
        let position = self.taken_before[event];
        while self.deliveries.front().is_some_and(|next| next.position <= position)
            && let Some(piece) = self.deliveries.pop_front()
        {
            let start = ptr::with_exposed_provenance(piece.address);
            // SAFETY: the piece lies in the buffer, and the device has finished writing it.
            piece.sink.append(unsafe { slice::from_raw_parts(start, piece.len) });
        }
        self.ring.released = position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
