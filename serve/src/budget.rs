//! Counts the bytes that are held for clients.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use crate::refusal::{Refusal, Result};

/// The bytes that all requests and answers may take together. Its clones are the same budget.
#[derive(Clone)]
pub(crate) struct Budget(Arc<Counts>);

struct Counts {
    held: AtomicUsize,
    limit: usize,
}

/// A part of the budget, which returns to it when this is dropped.
pub(crate) struct Share {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self(Arc::new(Counts { held: 0.into(), limit }))
    }

    pub(crate) fn held(&self) -> usize {
        self.0.held.load(Ordering::Relaxed)
    }

    /// Takes `bytes`, or refuses at once.
    pub(crate) fn take(&self, bytes: usize) -> Result<Share> {
        let mut share = self.count(0);
        share.grow(bytes)?;
        Ok(share)
    }

    /// Counts `bytes` that exist already, even if that exceeds the limit.
    pub(crate) fn count(&self, bytes: usize) -> Share {
        self.0.held.fetch_add(bytes, Ordering::Relaxed);
        Share { budget: self.clone(), bytes }
    }

    /// An empty buffer that may grow to `limit` bytes.
    pub(crate) fn buffer(&self, limit: usize) -> Buffer {
        Buffer { bytes: Vec::new(), share: self.count(0), limit }
    }
}

impl Share {
    fn grow(&mut self, more: usize) -> Result<()> {
        let Counts { held, limit } = &*self.budget.0;
        let needed = self.bytes.saturating_add(more);
        if needed > *limit {
            return Err(Refusal::too_large(format_args!(
                "the request needs {needed} bytes, and the limit for all requests is {limit}"
            )));
        }
        let add = |held: usize| Some(held + more).filter(|total| more == 0 || total <= limit);
        held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|held| {
            Refusal::unavailable(format_args!(
                "requests hold {held} of {limit} bytes, and this one needs {more} more"
            ))
        })?;
        self.bytes = needed;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.held.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// Bytes whose memory is counted before it is allocated.
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    share: Share,
    limit: usize,
}

impl Buffer {
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Makes room for `more` bytes.
    pub(crate) fn reserve(&mut self, more: usize) -> Result<()> {
        let (needed, limit) = (self.len() + more, self.limit);
        if needed > limit {
            return Err(Refusal::too_large(format_args!(
                "the body is over its limit of {limit} bytes"
            )));
        }
        if needed > self.share.bytes {
            let capacity = needed
                .max(2 * self.share.bytes)
                .min(limit)
                .min(needed.max(self.share.budget.0.limit));
            self.share.grow(capacity - self.share.bytes)?;
            self.bytes.reserve_exact(capacity - self.len());
        }
        Ok(())
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) -> Result<()> {
        self.reserve(bytes.len())?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// The bytes, which are counted for as long as any part of them is kept.
    pub(crate) fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// The bytes, which are no longer counted. An answer's are counted by its connection from then on.
    pub(crate) fn into_vec(mut self) -> Vec<u8> {
        self.bytes.shrink_to_fit();
        self.bytes
    }

    /// Lets `write` append through an encoder's or a decoder's interface. Any error but the buffer's own is a bad request.
    pub(crate) fn write_with(
        &mut self,
        write: impl FnOnce(&mut Writer<'_>) -> io::Result<()>,
    ) -> Result<()> {
        let mut writer = Writer { buffer: self, refusal: None };
        write(&mut writer)
            .map_err(|error| writer.refusal.unwrap_or_else(|| Refusal::invalid(error)))
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(crate) struct Writer<'a> {
    buffer: &'a mut Buffer,
    refusal: Option<Refusal>,
}

impl io::Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.buffer.extend(bytes).map(|()| bytes.len()).map_err(|refusal| {
            self.refusal = Some(refusal);
            io::ErrorKind::OutOfMemory.into()
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
