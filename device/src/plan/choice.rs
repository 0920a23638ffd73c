//! Ranks a problem's algorithms by their estimates.

use std::time::Duration;

use super::algorithm::{Algorithm, Candidate, Plan, Problem, Target};
use crate::backend::GpuDevice;
use crate::error::DeviceError;

/// The tuner leaves out an algorithm whose estimate is more than this many times the best.
const MAX_ESTIMATE_RATIO: u32 = 4;
/// A loaded kernel is not used if it would take this much longer than the best. A hundred such tasks would
/// outlast the compiling.
const MAX_LOSS: Duration = Duration::from_millis(1);

/// Returns the algorithms that support `problem`, with their estimates, best first.
fn ranked<P: Problem>(problem: &P, gpu: &GpuDevice) -> Vec<(Duration, &'static dyn Algorithm<P>)> {
    let supported = P::ALGORITHMS.iter().filter(|algorithm| algorithm.supports(problem, gpu));
    let mut ranked = Vec::from_iter(supported.map(|&it| (it.estimate(problem, gpu), it)));
    ranked.sort_by_key(|(estimate, _)| *estimate);
    ranked
}

/// Returns the estimate of the algorithm that [`by_estimate`] tries first.
pub(crate) fn best_estimate(problem: &impl Problem, gpu: &GpuDevice) -> Duration {
    ranked(problem, gpu).first().map_or(Duration::ZERO, |(estimate, _)| *estimate)
}

/// Builds the plan of the algorithm with the best estimate. If that cannot be built, the next one
/// is tried.
pub(crate) fn by_estimate<P: Problem>(
    problem: &P,
    target: Target<'_>,
) -> Result<Plan, DeviceError> {
    let mut failure = DeviceError::Unsupported("no algorithm supports this problem".into());
    for (_, algorithm) in ranked(problem, target.gpu) {
        match unless_fatal(algorithm.name(), algorithm.build(problem, target))? {
            Ok(plan) => return Ok(plan),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Like [`by_estimate`], for [`KernelChoice::Loaded`](super::KernelChoice::Loaded).
pub(crate) fn among_loaded<P: Problem>(
    problem: &P,
    target: Target<'_>,
) -> Result<Plan, DeviceError> {
    let ranked = ranked(problem, target.gpu);
    let loaded = ranked.iter().filter_map(|(_, algorithm)| algorithm.loaded(problem, target.gpu));
    match loaded.min_by_key(|(estimate, _)| *estimate) {
        Some((estimate, variant)) if estimate <= ranked[0].0 + MAX_LOSS => variant.build(),
        _ => by_estimate(problem, target),
    }
}

/// Returns the candidates that are worth timing. The first is the choice without timing.
pub fn candidates<'a, P: Problem>(
    problem: &'a P,
    target: Target<'a>,
) -> Result<Vec<Candidate<'a>>, DeviceError> {
    let (ranked, mut all) = (ranked(problem, target.gpu), Vec::new());
    for (estimate, algorithm) in &ranked {
        if *estimate <= MAX_ESTIMATE_RATIO * ranked[0].0 {
            let listed = unless_fatal(algorithm.name(), algorithm.candidates(problem, target))?;
            all.extend(listed.unwrap_or_default());
        }
    }
    Ok(all)
}

/// Separates the loss of the device, which ends planning, from the failure of one algorithm or candidate,
/// which it logs.
pub(super) fn unless_fatal<T>(
    name: &str,
    outcome: Result<T, DeviceError>,
) -> Result<Result<T, DeviceError>, DeviceError> {
    match outcome {
        Err(error @ (DeviceError::Fatal { .. } | DeviceError::Closed)) => Err(error),
        outcome => Ok(outcome.inspect_err(|error| tracing::debug!(name, %error, "cannot run"))),
    }
}
