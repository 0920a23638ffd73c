//! Decides which requests wait, when they are started, and how many go together.

use std::time::{Duration, Instant};

/// Up to this many requests at once run as fast on the lanes as in batches.
pub(super) const MAX_UNBATCHED: usize = 16;
/// A batch of this size costs the host little more for each request than any larger one.
const SMALL_BATCH: usize = 32;
/// A probe follows this many requests that overlap, if they have come within this time. Slower requests leave the
/// thread that submits them idle, so no callers wait for it.
const REQUESTS_BEFORE_PROBE: usize = 64;
const MAX_TIME_BEFORE_PROBE: Duration = Duration::from_millis(2);
/// While batches are small, a probe checks this often that they still have their callers.
const REQUESTS_BETWEEN_CHECKS: usize = 1024;
/// After a probe that finds few callers, requests go uncounted for a pause. That doubles up to this many.
const MAX_PAUSE: usize = 4096;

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
/// for that thread. So when requests overlap and come fast, a *probe* holds them in the queue for as long as more
/// keep coming.
#[derive(Debug, Default)]
pub(super) struct Demand {
    callers: usize,
    /// How many requests in a row have overlapped with others since the last probe.
    overlapping: usize,
    /// When the first of those came.
    overlapping_since: Option<Instant>,
    pause: usize,
    is_probing: bool,
}

impl Demand {
    /// Notes a request that arrives beside this many `others`, and returns whether it is to be queued.
    pub(super) fn add_request(&mut self, others: usize) -> bool {
        self.observe(others + 1);
        self.overlapping += 1;
        if others == 0 {
            self.overlapping = 0;
            self.callers -= self.callers.div_ceil(16);
        } else if self.overlapping == 1 {
            self.overlapping_since = Some(Instant::now());
        } else if self.is_high() {
            if self.overlapping > REQUESTS_BETWEEN_CHECKS {
                (self.overlapping, self.is_probing) = (0, !self.is_very_high());
            }
        } else if self.overlapping > REQUESTS_BEFORE_PROBE {
            let is_fast =
                self.overlapping_since.is_some_and(|it| it.elapsed() < MAX_TIME_BEFORE_PROBE);
            (self.overlapping, self.is_probing) = (0, is_fast);
        }
        others > 0 && (self.is_probing || self.is_high())
    }

    /// Notes that there are this many `requests` at once.
    pub(super) fn observe(&mut self, requests: usize) {
        if requests > self.callers {
            self.callers = requests;
            if self.is_very_high() {
                (self.pause, self.is_probing) = (0, false);
            }
        }
    }

    /// Notes that no more requests have come, while there are this many in all. Returns how many of the next need
    /// not be counted, which saves each a few percent of its time.
    pub(super) fn end_wait(&mut self, requests: usize) -> usize {
        self.callers = requests.max(self.callers / 2);
        if !std::mem::take(&mut self.is_probing) || self.is_high() {
            return 0;
        }
        self.pause = (2 * self.pause).clamp(REQUESTS_BEFORE_PROBE, MAX_PAUSE);
        self.pause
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

    /// Adds requests beside this many `others`, which come `fast` or not, until one is queued.
    fn first_queued(demand: &mut Demand, others: usize, fast: bool) -> Option<usize> {
        let (now, long) = (Instant::now(), Duration::from_secs(60));
        (1..5000).find(|_| {
            demand.overlapping_since = if fast { Some(now + long) } else { None };
            demand.add_request(others)
        })
    }

    #[test]
    fn few_callers_are_probed_ever_more_seldom_and_slow_ones_never() {
        for (others, fast) in [(0, true), (MAX_UNBATCHED - 1, false)] {
            assert_eq!(first_queued(&mut Demand::default(), others, fast), None);
        }
        let mut demand = Demand::default();
        for pause in [64, 128, 256, 512, 1024, 2048, 4096, 4096] {
            assert_eq!(first_queued(&mut demand, 15, true), Some(REQUESTS_BEFORE_PROBE + 1));
            assert_eq!(demand.end_wait(16), pause);
        }
        assert_eq!(first_queued(&mut demand, MAX_UNBATCHED, false), Some(1));
    }

    #[test]
    fn a_probe_holds_requests_until_it_has_found_many_callers() {
        let mut demand = Demand::default();
        first_queued(&mut demand, 3, true);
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
