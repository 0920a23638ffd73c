//! Estimates of how long tasks take on the device. The scheduler only needs to tell short tasks
//! from long ones.

use std::time::Duration;

use crate::backend::Timing;

/// A task that costs more than this is *heavy*: it takes longer than waking another worker does,
/// and slows the tasks that run beside it.
pub(super) const HEAVY: Duration = Duration::from_micros(50);
/// A lane with no more backlog than this is free, and a task that costs more is long.
pub(super) const SHORT: Duration = Duration::from_micros(400);
/// The cost of a task that has not been timed yet, and the cap on every task's cost.
pub(super) const LONG: Duration = Duration::from_secs(1);

/// The cost to expect of an op that declares none.
pub(super) fn estimate(timing: &Timing) -> Duration {
    timing.get().unwrap_or(LONG)
}

/// Updates the estimate with one run. The host sees a completion late, so among similar runs the
/// shortest is the most accurate.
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
