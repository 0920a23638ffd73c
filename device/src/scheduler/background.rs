//! What the scheduler offers to background work above it, such as tuning, and what it asks in return.

use std::task::Poll;

use gpulanes_pool::{Exemption, Hold, Shortage};

use super::lock::AdmissionLock;
use super::request::{Request, ServiceLink};
use super::status::Status;
use crate::sync::Arc;
use crate::threads;

/// The holder of a borrowed block. No task gets this sequence number.
const HOLDER: u64 = u64::MAX / 2;

/// What the layers above the scheduler do when it runs short of memory or shuts down.
///
/// An implementation must not own a [`Scheduler`](super::Scheduler), which would then never close.
pub(crate) trait Hooks: Send + Sync + 'static {
    /// Gives up the pool memory that only makes things faster. Returns whether some of it is yet to
    /// be released, in which case blocked submitters must be woken once it is.
    fn evict_caches(&self) -> bool;

    /// Stops and joins background threads, and drops plans and graph instances. It is called once,
    /// after the last task has completed and before the streams are dropped.
    fn stop(&self);

    /// Frees what had to outlive the streams, such as loaded kernels. The memory and the backend are
    /// dropped afterwards. It is not called if the process is exiting.
    fn release(&self);
}

/// A handle for background work. Unlike a [`Scheduler`](super::Scheduler), it does not keep the device
/// open.
#[derive(Clone)]
pub(crate) struct SchedulerHandle {
    pub(super) admission: Arc<AdmissionLock>,
    pub(super) status: Arc<Status>,
    pub(super) service: Arc<ServiceLink>,
    /// The address of the pool's offset zero.
    pub(super) base: usize,
    pub(super) memory_limit: usize,
}

impl SchedulerHandle {
    /// Makes blocked submitters try again. Call it after finishing what they may be waiting for.
    pub(crate) fn wake_submitters(&self) {
        self.status.wake_submitters();
    }

    /// Whether the device has been closed or lost, and so admits no more tasks.
    pub(crate) fn is_closing(&self) -> bool {
        self.admission.is_closed() || self.status.lost().is_some()
    }

    /// The pool's current statistics.
    pub(crate) fn pool_stats(&self) -> gpulanes_pool::Stats {
        self.admission.lock().pool.stats()
    }

    /// The most bytes that the pool may map.
    pub(crate) fn memory_limit(&self) -> usize {
        self.memory_limit
    }

    /// Borrows `bytes` from the pool, or returns `None` if they are not free or the device is closing.
    ///
    /// It blocks while pages are mapped. It does not wait for tasks to give up their blocks, because
    /// the submitters that wait for this background work would wait that long too.
    pub(crate) fn borrow_block(&self, bytes: usize) -> Option<BorrowedBlock<'_>> {
        threads::block_on_unchecked(self.status.retry.until(|| {
            let mut state = self.admission.lock();
            if state.closed || self.status.lost().is_some() {
                return Poll::Ready(None);
            }
            match state.pool.allocate_all(&[bytes], Some(Exemption::Independent), |_, _| None) {
                Ok(mut blocks) => {
                    let block = blocks.remove(0);
                    let (address, hold) = (self.base + block.offset(), block.hold());
                    hold.assign(HOLDER, |_| false);
                    state.pool.release(block);
                    let hold = Some(hold);
                    return Poll::Ready(Some(BorrowedBlock { scheduler: self, address, hold }));
                }
                Err(Shortage::Remap(remap)) => self.service.send(Request::Remap(remap)),
                Err(Shortage::Wait) if state.pool.is_remapping() => {}
                Err(_) => return Poll::Ready(None),
            }
            Poll::Pending
        }))
    }
}

/// Pool memory that background work uses for a short time. The pool counts it as retired from the
/// start, so a submitter that needs the bytes waits for them instead of failing.
pub(crate) struct BorrowedBlock<'a> {
    scheduler: &'a SchedulerHandle,
    address: usize,
    /// Only dropping takes it.
    hold: Option<Hold>,
}

impl BorrowedBlock<'_> {
    pub(crate) fn address(&self) -> usize {
        self.address
    }
}

impl Drop for BorrowedBlock<'_> {
    fn drop(&mut self) {
        self.hold
            .take()
            .into_iter()
            .for_each(|it| self.scheduler.admission.lock().pool.end_hold(it));
        self.scheduler.wake_submitters();
    }
}
