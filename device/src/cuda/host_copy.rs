//! Copies from ordinary memory into pinned memory. One core moves about a fifth of what the bus can, so
//! helper threads share a large copy.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::pinned::PinnedBlock;
use crate::threads;

/// A smaller copy is done before a sleeping helper has woken.
const MIN_SHARED_BYTES: usize = 256 << 10;
/// The threads take turns in claiming this many bytes.
const CHUNK: usize = 16 << 10;
/// This many helpers and their caller fill a bus of PCIe 5.
const MAX_HELPERS: usize = 6;
/// A helper spins for this long before it sleeps, which is enough for a transfer's next piece to come.
const SPIN: Duration = Duration::from_micros(50);

/// The helpers of one GPU. They start with the first large copy, and are joined when this is dropped.
pub(crate) struct HostCopier {
    shared: Arc<Shared>,
    max_helpers: usize,
    helpers: OnceLock<Vec<JoinHandle<()>>>,
}

/// This uses the standard library's condition variable, which wakes all waiters in one system call.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_news: Condvar,
    /// How often there has been news. It changes under the lock.
    offers: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// The copy that was offered last, which may have finished.
    latest: Option<Arc<Job>>,
    /// Whether a helper has gone to sleep since they were last woken.
    has_sleepers: bool,
    is_closed: bool,
}

/// One copy. Its addresses are used only for a claimed chunk, and its caller waits for every chunk.
struct Job {
    from: usize,
    to: usize,
    len: usize,
    claimed: AtomicUsize,
    copied: AtomicUsize,
}

impl HostCopier {
    /// Half of the cores are left to the lanes and to the rest of the program.
    pub(super) fn new() -> Self {
        Self::with_helpers((*threads::CORES / 2).saturating_sub(1).min(MAX_HELPERS))
    }

    fn with_helpers(max_helpers: usize) -> Self {
        Self { shared: Arc::default(), max_helpers, helpers: OnceLock::new() }
    }

    /// # Safety
    /// `to` is aligned to 32 bytes, and may be written for the length of `bytes`.
    pub(super) unsafe fn copy(&self, bytes: &[u8], to: usize) {
        if !Self::shares(bytes.len()) || self.helpers.get_or_init(|| self.start()).is_empty() {
            // SAFETY: the caller meets this function's contract.
            return unsafe { copy_non_temporal(bytes, ptr::with_exposed_provenance_mut(to)) };
        }
        let (from, len) = (bytes.as_ptr().expose_provenance(), bytes.len());
        let job = Arc::new(Job { from, to, len, claimed: 0.into(), copied: 0.into() });
        self.shared.announce(|state| state.latest = Some(job.clone()));
        job.work();
        // A helper that is still at work after so long has lost its core.
        let until = Instant::now() + SPIN;
        while job.copied.load(Ordering::Acquire) < len {
            threads::relax(Instant::now() < until);
        }
    }

    /// Copies `bytes` to the start of `block`, which must have room for them.
    pub(crate) fn fill(&self, block: &mut PinnedBlock, bytes: &[u8]) {
        let start = block.bytes_mut()[..bytes.len()].as_mut_ptr().expose_provenance();
        // SAFETY: a block is aligned to a page, and the slice above shows that it is long enough.
        unsafe { self.copy(bytes, start) };
    }

    /// Whether the helpers take part in a copy of `len` bytes.
    pub(crate) fn shares(len: usize) -> bool {
        len >= MIN_SHARED_BYTES
    }

    /// Wakes the helpers for a copy that is about to come. That takes half as long as the smallest shared copy, so
    /// it is best done by another thread than the one that copies.
    pub(crate) fn wake_helpers(&self) {
        self.shared.announce(|_| ());
    }

    /// A helper that cannot start only makes copies slower.
    fn start(&self) -> Vec<JoinHandle<()>> {
        let helper = |_| {
            let shared = self.shared.clone();
            let warn = |error: &_| tracing::warn!(%error, "uploads will use fewer threads");
            threads::spawn("gpulanes-stage".into(), move || shared.help()).inspect_err(warn).ok()
        };
        (0..self.max_helpers).map_while(helper).collect()
    }
}

impl Drop for HostCopier {
    fn drop(&mut self) {
        self.shared.announce(|state| state.is_closed = true);
        for helper in self.helpers.take().into_iter().flatten() {
            helper.join().unwrap_or_else(|_| tracing::error!("a staging thread panicked"));
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn announce(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        self.offers.fetch_add(1, Ordering::Relaxed);
        if std::mem::take(&mut state.has_sleepers) {
            drop(state);
            self.has_news.notify_all();
        }
    }

    fn help(&self) {
        let mut seen = 0;
        loop {
            let (until, offers) = (Instant::now() + SPIN, || self.offers.load(Ordering::Relaxed));
            while offers() == seen && Instant::now() < until {
                threads::relax(true);
            }
            let mut state = self.lock();
            while offers() == seen {
                state.has_sleepers = true;
                state = self.has_news.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
            if state.is_closed {
                return;
            }
            let latest = state.latest.clone();
            seen = offers();
            drop(state);
            latest.iter().for_each(|job| job.work());
        }
    }
}

impl Job {
    /// Copies chunks until all are claimed.
    fn work(&self) {
        let starts = std::iter::repeat_with(|| self.claimed.fetch_add(CHUNK, Ordering::Relaxed));
        for start in starts.take_while(|&start| start < self.len) {
            let len = CHUNK.min(self.len - start);
            // SAFETY: only this thread has claimed the chunk, and `HostCopier::copy` keeps its borrow of
            // both sides until the chunk is counted as copied. Chunks keep the alignment of the start.
            unsafe {
                let from = ptr::with_exposed_provenance(self.from + start);
                let to = ptr::with_exposed_provenance_mut(self.to + start);
                copy_non_temporal(std::slice::from_raw_parts(from, len), to);
            }
            self.copied.fetch_add(len, Ordering::Release);
        }
    }
}

/// Copies with non-temporal stores, which bypass the CPU's caches. Only the GPU reads a piece, so
/// this halves the time of the host's copy, and also that of the GPU's, which need not fetch lines
/// from a core's cache.
///
/// # Safety
/// `to` is aligned to 32 bytes, and may be written for the length of `bytes`.
unsafe fn copy_non_temporal(bytes: &[u8], to: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the caller meets this function's contract, and the CPU has the instructions.
        return unsafe { copy_with_avx(bytes, to) };
    }
    // SAFETY: the caller meets this function's contract.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
}

/// # Safety
/// As for [`copy_non_temporal`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_with_avx(bytes: &[u8], to: *mut u8) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    let (words, rest) = bytes.as_chunks::<32>();
    // SAFETY: the caller meets this function's contract. The fence orders these stores before the
    // call that tells the GPU to read them.
    unsafe {
        for (index, &word) in words.iter().enumerate() {
            _mm256_stream_si256(to.cast::<__m256i>().add(index), bytemuck::cast(word));
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(rest.as_ptr(), to.add(bytes.len() - rest.len()), rest.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_writes_its_bytes_and_no_more_from_any_start() {
        #[repr(align(32))]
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
    fn copies_that_share_the_helpers_are_whole_when_they_return() {
        let copier = &HostCopier::with_helpers(3);
        let copy_many = |caller: u8| {
            for round in 0..20 {
                let len = MIN_SHARED_BYTES - 1 + 7919 * round;
                let source = Vec::from_iter((0..len).map(|at| (at % 251) as u8 ^ caller));
                let mut memory = vec![0u8; len + 64];
                let start = memory.as_ptr().align_offset(32);
                let target = &mut memory[start..];
                // SAFETY: the target is aligned, and is longer than the source.
                unsafe { copier.copy(&source, target.as_mut_ptr().expose_provenance()) };
                let (copied, rest) = target.split_at(len);
                assert!(copied == source && rest.iter().all(|&byte| byte == 0));
            }
        };
        std::thread::scope(|scope| {
            for caller in 0..3 {
                scope.spawn(move || copy_many(caller));
            }
        });
    }
}
