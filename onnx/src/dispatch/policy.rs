//! Decides when the requests that wait are started, and how many go together.

use std::time::Duration;

/// Below this many requests in flight, a small batch would not repay the trip through the model's thread.
const MIN_BUSY_REQUESTS: usize = 16;

/// A model's settings for batching.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) max_batch: usize,
    /// How long a request waits for others although the device has room for it.
    pub(crate) max_wait: Duration,
    pub(crate) lanes: usize,
}

/// The work of one queue that has been started and has not finished.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub(super) replays: usize,
    pub(super) requests: usize,
}

impl Limits {
    /// The largest size of a batch that is at most `count`, which is not zero. Graphs are made only for
    /// these sizes: the powers of two, and the limit itself.
    pub(super) fn size_within(&self, count: usize) -> usize {
        if count >= self.max_batch { self.max_batch } else { 1 << count.ilog2() }
    }

    /// This many replays keep the device busy: one that runs on each lane, and one behind it.
    fn slots(&self) -> usize {
        2 * self.lanes
    }

    /// Whether the device may be short of work.
    pub(super) fn has_room(&self, load: Load) -> bool {
        load.requests < self.slots().max(MIN_BUSY_REQUESTS)
    }

    /// Whether a batch of this `size` starts now, if none may be larger than `ceiling`.
    ///
    /// On a busy device a request loses little by waiting, so a batch first grows to half of what is in
    /// flight. Clients that wait for their results then settle into a few large batches, of which one is
    /// collected while the others run.
    pub(super) fn may_start(&self, size: usize, ceiling: usize, load: Load) -> bool {
        let is_worthwhile = size > 1 && size >= ceiling.min(load.requests / 2);
        ceiling == 1 || self.has_room(load) || (is_worthwhile && load.replays < self.slots())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { max_batch: 48, max_wait: Duration::ZERO, lanes: 2 };

    #[test]
    fn sizes_are_powers_of_two_and_the_limit() {
        assert_eq!(
            [1, 3, 16, 47, 48, 500].map(|it| LIMITS.size_within(it)),
            [1, 2, 16, 32, 48, 48]
        );
    }

    #[test]
    fn a_busy_device_takes_only_batches_that_are_large_beside_its_load() {
        let starts =
            |size, replays, requests| LIMITS.may_start(size, 48, Load { replays, requests });
        assert!(starts(1, 0, 0) && starts(1, 15, 15) && !starts(1, 1, 16));
        assert!(starts(16, 1, 32) && !starts(8, 1, 32));
        assert!(starts(48, 3, 144) && !starts(48, 4, 192));
    }
}
