//! Pool memory for the planner's own use.

use std::task::Poll;

use gpulanes_pool::{Block, Shortage};

use super::handle::Shared;
use super::keeper::Chore;
use crate::threads;

/// No task has this place.
const HOLDER: u64 = u64::MAX;

/// A block that counts as retired from the start, so a submitter that needs it waits and does not fail.
pub(crate) struct BorrowedBlock<'a> {
    shared: &'a Shared,
    block: Block,
}

impl<'a> BorrowedBlock<'a> {
    /// Waits for pages to be mapped, but not for tasks: every new shape would wait with it.
    pub(super) fn new(shared: &'a Shared, bytes: usize) -> Option<Self> {
        threads::drive(shared.board.retry.until(|| {
            let mut ledger = shared.ledger();
            if ledger.closed || shared.board.lost().is_some() {
                return Poll::Ready(None);
            }
            match ledger.pool.allocate_all(&[bytes], |_, _| None) {
                Ok(blocks) => {
                    ledger.pool.hold(blocks[0].id, HOLDER, |_| false);
                    ledger.pool.release(blocks[0].id);
                    return Poll::Ready(Some(Self { shared, block: blocks[0] }));
                }

                Err(Shortage::Remap(remap)) => shared.assign(Chore::Remap(remap)),
                Err(Shortage::Wait) if ledger.pool.is_remapping() => {}
                Err(_) => return Poll::Ready(None),
            }
            Poll::Pending
        }))
    }

    pub(crate) fn address(&self) -> usize {
        self.shared.base + self.block.offset
    }
}

impl Drop for BorrowedBlock<'_> {
    fn drop(&mut self) {
        self.shared.ledger().pool.let_go(self.block.id);
        self.shared.board.retry.notify();
    }
}
