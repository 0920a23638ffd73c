//! How long tasks take on the device, as far as dispatch cares.

use std::time::Duration;

use crate::backend::Timing;

/// A task that costs more outlasts the waking of another worker, and slows what runs beside it.
pub(super) const SIZEABLE: Duration = Duration::from_micros(50);
/// A lane with no more backlog than this is free, and a task that costs more is long.
pub(super) const SHORT: Duration = Duration::from_micros(400);
/// What a task counts as until it has been timed, and the most that any counts as.
pub(super) const LONG: Duration = Duration::from_secs(1);

/// The cost to expect of an op that declares none.
pub(super) fn estimate(timing: &Timing) -> Duration {
    timing.get().unwrap_or(LONG)
}

/// Takes in one run. The host sees completion late, so the least of like runs is the truest.
pub(super) fn observe(timing: &Timing, took: Duration) {
    let estimate = estimate(timing);
    if took < estimate || overruns(took, estimate) {
        timing.set(took.min(LONG));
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
        assert_eq!(estimate(&timing), LONG);
        for (took, expected) in [(30, 30), (10, 10), (300, 10), (50_000, 50_000), (12, 12)] {
            observe(&timing, Duration::from_micros(took));
            assert_eq!(estimate(&timing), Duration::from_micros(expected));
        }
    }
}
