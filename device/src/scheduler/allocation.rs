//! The memory side of admission: who may have a block or a reservation, and who must wait (rule 11).

use gpulanes_pool::{Exemption, Shortage};

use super::admit::Requester;
use super::config::Priority;
use super::edges::Edges;
use super::error::{Need, SubmitError, WaitReason};
use super::handle::Scheduler;
use super::lease::{Lease, Leases, Reserved};
use super::lock::StateGuard;
use super::request::Request;
use super::shard_id::ShardId;
use super::state::Account;
use super::waiters::Waiters;

/// Holds the admission lock, and so keeps all other submitters out. No [`Lease`] and no op may be dropped
/// meanwhile. The locks of several devices must be taken in the order of the devices' indices.
pub struct Admission<'a> {
    pub(super) scheduler: &'a Scheduler,
    pub(super) state: StateGuard<'a>,
    pub(super) shard: ShardId,
}

impl<'a> Admission<'a> {
    /// The scheduler whose lock this holds. The reference outlives the lock.
    pub fn device(&self) -> &'a Scheduler {
        self.scheduler
    }

    /// Allocates a block that no task is using for each of `sizes`, or none at all.
    pub fn allocate(
        &mut self,
        sizes: &[usize],
        requester: Requester,
    ) -> Result<Leases, SubmitError> {
        self.allocate_in_turn(sizes, &Edges::default(), requester)
    }

    /// See [`Admit::allocate_after`](super::Admit::allocate_after).
    pub(super) fn allocate_in_turn(
        &mut self,
        sizes: &[usize],
        edges: &Edges,
        requester: Requester,
    ) -> Result<Leases, SubmitError> {
        let is_contended = self.waiters().any() || !self.state.reservations.is_empty();
        let overtakes = is_contended && !sizes.is_empty() && self.check_turn(sizes, requester)?;
        let exemption = match requester.priority {
            Priority::Urgent => Some(Exemption::Urgent),
            Priority::Normal => edges.is_independent().then_some(Exemption::Independent),
        };
        let blocks = (self.state.allocate(sizes, exemption, &edges.after))
            .map_err(|shortage| self.remedy(shortage, sizes, requester))?;
        let account = requester.reservation.map_or(Account::Plain, Account::Reserved);
        let lease = |block| {
            if overtakes {
                self.state.pool.mark_overtaking(&block);
            }
            self.state.charge(&block, account);
            Lease::new(self.scheduler, block, account, self.shard)
        };
        Ok(blocks.into_iter().map(lease).collect())
    }

    /// Allocates a block for a cache, provided that half of the limit stays free and that no task
    /// has to finish first.
    pub(crate) fn allocate_spare(&mut self, bytes: usize) -> Result<Lease, SubmitError> {
        let room = self.state.room();
        if bytes.saturating_add(room.committed + room.pool.retired) > room.pool.limit / 2 {
            return Err(self.out_of_memory(bytes));
        }
        match self.allocate(&[bytes], Requester::new(Priority::Normal)) {
            Ok(mut leases) => Ok(leases.remove(0)),
            Err(_) if self.state.pool.is_remapping() => {
                Err(SubmitError::WouldBlock(WaitReason::Memory))
            }
            Err(_) => Err(self.out_of_memory(bytes)),
        }
    }

    /// Sets memory aside for blocks of these `sizes`. Tasks may still hold it, but nobody else gets it.
    /// A requester that has a reservation gets no other, because it could wait for its own to end.
    pub fn reserve(
        &mut self,
        sizes: &[usize],
        requester: Requester,
    ) -> Result<Option<Reserved>, SubmitError> {
        if self.state.reservations.unused(requester.reservation).is_some() {
            return Ok(None);
        }
        let (room, pool) = (self.state.room(), &self.state.pool);
        let (bytes, with_slack) = (pool.rounded(sizes), pool.rounded_to_pages(sizes));
        if bytes > room.pool.limit {
            return Err(self.exhausted(sizes));
        }
        if self.waiters().any() {
            if self.waiters().is_reserving_ahead(requester.ticket) {
                return Err(SubmitError::Lacks(Need::Reservation));
            }
            self.check_claims(bytes, requester)?;
        }
        let free = room.pool.limit.saturating_sub(room.committed);
        // A reservation that is alone needs no slack, so all that fits serially is granted.
        let needed =
            if self.state.reservations.is_empty() { bytes } else { with_slack + room.pool.wasted };
        if free < needed {
            return Err(self.beside_reservations(sizes, needed - free, Need::Reservation));
        }
        let id = self.state.reservations.open(with_slack.min(free));
        Ok(Some(Reserved { scheduler: self.scheduler.clone(), id }))
    }

    /// Marks a block that was just allocated as holding a cached copy. Its owner must drop the
    /// lease when a submitter gets [`SubmitError::NeedsEviction`].
    pub fn count_as_cached(&mut self, lease: &mut Lease) {
        assert!(lease.scheduler.is(self.scheduler));
        let old_account = std::mem::replace(&mut lease.account, Account::Cached);
        self.state.refund(lease.block(), old_account);
        self.state.charge(lease.block(), Account::Cached);
    }

    pub(super) fn waiters(&self) -> &Waiters {
        &self.scheduler.0.core.status.waiters
    }

    /// Checks that the request takes nothing from waiters or from others' reservations, and returns
    /// whether it goes ahead of a waiter.
    #[cold]
    fn check_turn(&self, sizes: &[usize], requester: Requester) -> Result<bool, SubmitError> {
        let (room, bytes) = (self.state.room(), self.state.pool.rounded(sizes));
        if bytes > room.pool.limit {
            return Err(self.exhausted(sizes));
        }
        let free = room.pool.limit.saturating_sub(room.committed);
        // The waiters may be waiting for a reservation to end, so its requests never wait for them, nor
        // for other reservations.
        if let Some(unused) = self.state.reservations.unused(requester.reservation) {
            return (bytes <= unused + free).then_some(false).ok_or_else(|| self.exhausted(sizes));
        }
        let overtakes = self.waiters().any() && self.check_claims(bytes, requester)?;
        match bytes <= free {
            true => Ok(overtakes),
            false => Err(self.beside_reservations(sizes, bytes - free, Need::Unreserved)),
        }
    }

    /// Checks that `bytes` leave enough for the claims ahead, and returns whether there are any.
    fn check_claims(&self, bytes: usize, requester: Requester) -> Result<bool, SubmitError> {
        let room = self.state.room();
        match self.waiters().claimed_ahead(requester.ticket) {
            0 => Ok(false),
            claimed if room.may_overtake(claimed, bytes) => Ok(true),
            _ => Err(SubmitError::Lacks(Need::Memory { bytes })),
        }
    }

    /// The error for a request that lacks `shortfall` bytes beside the live and the reserved memory.
    fn beside_reservations(&self, sizes: &[usize], shortfall: usize, need: Need) -> SubmitError {
        let (pool, reservations) = (&self.state.pool, &self.state.reservations);
        if reservations.is_empty() {
            return self.exhausted(sizes);
        }
        let (stats, bytes) = (pool.stats(), pool.rounded(sizes));
        match (stats.live - reservations.total().used + bytes).saturating_sub(stats.limit) {
            0 => SubmitError::Reserved { shortfall, need, otherwise: None },
            shortfall => {
                let otherwise = Some(Box::new(self.out_of_memory(sizes.iter().sum())));
                SubmitError::Reserved { shortfall, need, otherwise }
            }
        }
    }

    #[cold]
    fn remedy(&self, shortage: Shortage, sizes: &[usize], requester: Requester) -> SubmitError {
        let reservations = &self.state.reservations;
        match shortage {
            Shortage::Remap(remap) => self.scheduler.0.core.service.send(Request::Remap(remap)),
            Shortage::Wait => {}
            Shortage::Throttled => return SubmitError::WouldBlock(WaitReason::Memory),
            // The pages that are missing may be pinned by the small blocks of reservations.
            Shortage::Exhausted
                if reservations.total().used > 0
                    && reservations.unused(requester.reservation).is_none() =>
            {
                return self.beside_reservations(sizes, 0, Need::Unreserved);
            }
            Shortage::Exhausted => return self.exhausted(sizes),
        }
        // While the pool can simply grow, the request competes with no other and needs no claim.
        let (stats, bytes) = (self.state.pool.stats(), self.state.pool.rounded(sizes));
        let can_grow = self.state.pool.is_remapping() && stats.mapped + bytes <= stats.limit;
        match can_grow {
            true => SubmitError::WouldBlock(WaitReason::Memory),
            false => SubmitError::Lacks(Need::Memory { bytes }),
        }
    }

    /// The error for blocks of these `sizes`, for which no amount of waiting makes room.
    fn exhausted(&self, sizes: &[usize]) -> SubmitError {
        let requested = sizes.iter().fold(0, |sum, bytes| bytes.saturating_add(sum));
        let (stats, cached) = (self.state.pool.stats(), self.state.cached_bytes);
        match cached > 0 && requested <= stats.limit - (stats.live - cached) {
            true => SubmitError::NeedsEviction,
            false => self.out_of_memory(requested),
        }
    }

    fn out_of_memory(&self, requested: usize) -> SubmitError {
        let stats = self.state.pool.stats();
        SubmitError::OutOfMemory { requested, live: stats.live, limit: stats.limit }
    }
}
