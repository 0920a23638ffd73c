//! How long tasks take on the device, as far as dispatch cares.

use std::time::Duration;

use crate::sync::{AtomicU64, Ordering};

/// A task that costs more outlasts the waking of another worker, and slows what runs beside it.
pub(super) const SIZEABLE: Duration = Duration::from_micros(50);
/// A lane with no more backlog than this is free, and a task that costs more is long.
pub(super) const SHORT: Duration = Duration::from_micros(400);
/// What a task counts as until it has been timed, and the most that any counts as.
pub(super) const LONG: Duration = Duration::from_secs(1);

/// The measured cost of an op that declares none.
#[derive(Debug, Default)]
pub struct Timing {
    /// Zero until it has been measured.
    nanos: AtomicU64,
}

impl Timing {
    pub(super) fn estimate(&self) -> Duration {
        match self.nanos.load(Ordering::Relaxed) {
            0 => LONG,
            nanos => Duration::from_nanos(nanos),
        }
    }

    /// Takes in one run. The host sees completion late, so the least of like runs is the truest.
    pub(super) fn observe(&self, took: Duration) {
        let estimate = self.estimate();
        if took < estimate || overruns(took, estimate) {
            let nanos = took.min(LONG).as_nanos() as u64;
            self.nanos.store(nanos.max(1), Ordering::Relaxed);
        }
    }

    pub(super) fn forget(&self) {
        self.nanos.store(0, Ordering::Relaxed);
    }
}

/// Whether work took so much longer than `estimate` that late polling cannot explain it.
pub(super) fn overruns(took: Duration, estimate: Duration) -> bool {
    took > 2 * estimate + 4 * SHORT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_estimate_ignores_noise_but_follows_a_real_change() {
        let timing = Timing::default();
        assert_eq!(timing.estimate(), LONG);
        for (took, estimate) in [(30, 30), (10, 10), (300, 10), (50_000, 50_000), (12, 12)] {
            timing.observe(Duration::from_micros(took));
            assert_eq!(timing.estimate(), Duration::from_micros(estimate));
        }
    }
}
