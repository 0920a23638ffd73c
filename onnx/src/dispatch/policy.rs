//! Decides which requests wait, when they are started, and how many go together.

use std::time::Duration;

/// Up to this many requests at once run as fast on the lanes as in batches.
pub(super) const MAX_UNBATCHED: usize = 16;
/// A batch of this size costs the host little more for each request than any larger one.
const SMALL_BATCH: usize = 32;
/// The requests between probes, which double for as long as the probes find no more callers. At the limit, under
/// one request in a hundred takes the detour.
const MIN_PROBE_INTERVAL: usize = 64;
const MAX_PROBE_INTERVAL: usize = 4096;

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

/// Estimates how many callers a queue has. The estimate rises to the number of requests that are seen at once, and
/// is halved whenever the device has run out of work and few have come.
///
/// If the device is faster than the thread that submits, few requests are in flight although many callers wait
/// for that thread. So while requests overlap, a *probe* now and then holds them in the queue for as long as more
/// keep coming.
#[derive(Debug, Default)]
pub(super) struct Demand {
    callers: usize,
    /// How many requests in a row have overlapped with others since the last probe.
    overlapping: usize,
    probe_interval: usize,
    is_probing: bool,
}

impl Demand {
    /// Notes a request that arrives beside this many `others`, and returns whether it is to be queued.
    pub(super) fn add_request(&mut self, others: usize) -> bool {
        self.observe(others + 1);
        self.overlapping += 1;
        let interval = self.probe_interval.max(MIN_PROBE_INTERVAL);
        if others == 0 {
            self.overlapping = 0;
            self.callers -= self.callers.div_ceil(16);
        } else if self.overlapping > interval && !self.is_very_high() {
            (self.overlapping, self.is_probing) = (0, true);
            self.probe_interval = MAX_PROBE_INTERVAL.min(2 * interval);
        }
        others > 0 && (self.is_probing || self.is_high())
    }

    /// Notes that there are this many `requests` at once.
    pub(super) fn observe(&mut self, requests: usize) {
        if requests > self.callers {
            self.callers = requests;
            if self.is_very_high() {
                (self.probe_interval, self.is_probing) = (0, false);
            }
        }
    }

    /// Notes that no more requests have come, while there are this many in all.
    pub(super) fn end_wait(&mut self, requests: usize) {
        (self.callers, self.is_probing) = (requests.max(self.callers / 2), false);
    }

    pub(super) fn is_probing(&self) -> bool {
        self.is_probing
    }

    /// Whether there are enough callers for batches to pay.
    pub(super) fn is_high(&self) -> bool {
        self.callers > MAX_UNBATCHED
    }

    /// Whether there are so many that neither a probe nor an exact count would change much.
    pub(super) fn is_very_high(&self) -> bool {
        self.callers >= 2 * SMALL_BATCH
    }

    /// How many requests a batch is to wait for. Callers that await their results then form several batches, of
    /// which one is collected while the others run. With three the device stays busy, but small batches gain more
    /// from their size than from that.
    pub(super) fn target(&self) -> usize {
        if self.is_high() { (self.callers / 3).max(SMALL_BATCH.min(self.callers / 2)) } else { 1 }
    }
}

impl Limits {
    /// The largest size of a batch that is at most `count`, which is not zero. Graphs are made only for
    /// these sizes: the powers of two, and the limit itself.
    pub(super) fn size_within(&self, count: usize) -> usize {
        if count >= self.max_batch { self.max_batch } else { 1 << count.ilog2() }
    }

    /// Whether a replay of this `size` may be added to `load`. Two for each lane keep the device busy, and
    /// requests that went beyond those could no longer join a batch.
    pub(super) fn has_room(&self, size: usize, load: Load) -> bool {
        load.replays < 2 * self.lanes || load.requests + size <= MAX_UNBATCHED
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
    fn a_device_takes_two_replays_a_lane_or_a_few_requests() {
        let fits = |size, replays, requests| LIMITS.has_room(size, Load { replays, requests });
        assert!(fits(1, 15, 15) && !fits(1, 16, 16) && fits(48, 3, 144) && !fits(48, 4, 192));
    }

    #[test]
    fn few_callers_are_seldom_queued_and_a_lone_one_never() {
        let queued = |others| {
            let mut demand = Demand::default();
            let mut is_queued = || (demand.add_request(others), demand.end_wait(others + 1)).0;
            (0..100_000).filter(|_| is_queued()).count()
        };
        assert_eq!([0, MAX_UNBATCHED].map(queued), [0, 100_000]);
        assert!(
            [1, MAX_UNBATCHED - 1]
                .map(queued)
                .iter()
                .all(|count| (1..1000 / MAX_UNBATCHED).contains(count))
        );
    }

    #[test]
    fn a_probe_holds_requests_until_it_has_found_many_callers() {
        let mut demand = Demand::default();
        assert_eq!((1..).find(|_| demand.add_request(3)), Some(MIN_PROBE_INTERVAL + 1));
        assert!((4..63).all(|others| demand.add_request(others) && demand.is_probing()));
        assert!(demand.add_request(63) && !demand.is_probing() && demand.target() == SMALL_BATCH);
    }

    #[test]
    fn the_target_follows_the_callers_up_at_once_and_down_in_a_few_steps() {
        let mut demand = Demand::default();
        assert!(demand.add_request(199) && !demand.add_request(0) && demand.add_request(1));
        for expected in [62, 32, 23, 11, 1] {
            assert_eq!(demand.target(), expected);
            demand.end_wait(2);
        }
        demand.observe(1000);
        assert!((0..64).all(|_| !demand.add_request(0)) && !demand.is_high());
    }
}
