//! Chooses among a problem's candidates by timing them, and remembers the choice between runs.

mod cache;
mod key;
mod trial;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use self::cache::{Cache, DEFAULT_FILE_NAME};
pub(crate) use self::key::comma_separated;
#[cfg(test)]
pub(crate) use self::key::describe;
use self::key::{TuningKey, library_version};
use self::trial::{Benchmark, TuningResult};
use super::algorithm::{Candidate, Objective, Plan, Problem, Target};
use super::choice::{by_estimate, candidates, unless_fatal};
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::scheduler::SchedulerHandle;

/// The tuner's settings.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// What the tuner optimises for.
    pub objective: Objective,
    /// The file in which choices are kept. If this is `None`, they are kept in the user's cache
    /// folder.
    pub cache: Option<PathBuf>,
}

/// Chooses plans by timing. Many threads use it at once: they list and build their candidates in
/// parallel, and only the trials run one at a time.
pub(super) struct Tuner {
    settings: Tuning,
    /// The cache file is read when the first problem is tuned.
    cache: OnceLock<Mutex<Cache>>,
    trials: AtomicUsize,
}

impl Tuner {
    pub(super) fn new(settings: Tuning) -> Self {
        Self { settings, cache: OnceLock::new(), trials: AtomicUsize::new(0) }
    }

    /// Returns how many candidates have been timed.
    pub(super) fn trials(&self) -> usize {
        self.trials.load(Ordering::Relaxed)
    }

    pub(super) fn plan<P: Problem>(
        &self,
        problem: &P,
        target: Target<'_>,
        scheduler: &SchedulerHandle,
    ) -> Result<Plan, DeviceError> {
        let (listed, shorter) = (candidates(problem, target)?, problem.for_trials());
        if listed.len() < 2 {
            return by_estimate(problem, target);
        }
        let for_trials = shorter.as_ref().unwrap_or(problem);
        let key = TuningKey::new(for_trials, &listed, self.settings.objective, target);
        // Trials take time, in which other tasks may take memory.
        let spare = || {
            let pool = scheduler.pool_stats();
            pool.limit - pool.live
        };
        // This returns `None` if the named candidate cannot run the problem in the memory that is left.
        let adopt = |name: &str| {
            let Some(candidate) = listed.iter().find(|it| it.name == name) else { return Ok(None) };
            match unless_fatal(name, candidate.build())?.ok().filter(|it| it.scratch <= spare()) {
                Some(plan) if candidate.needs_graph => Ok(Some(Plan {
                    launch_bound: plan.launch_bound,
                    for_graphs: Some(Arc::new(plan)),
                    ..by_estimate(problem, target)?
                })),
                plan => Ok::<_, DeviceError>(plan),
            }
        };
        let saved = self.cache(target.gpu).get(&key).map(str::to_owned);
        if let Some(plan) = saved.as_deref().map(adopt).transpose()?.flatten() {
            return Ok(plan);
        }

        let shorter_listed = shorter.as_ref().map(|it| candidates(it, target)).transpose()?;
        let (start, objective) = (Instant::now(), self.settings.objective);
        let plans = build_all(shorter_listed.as_ref().unwrap_or(&listed), objective, scheduler)?;
        if plans.len() < 2 {
            return by_estimate(problem, target);
        }
        let (building, trials) = (start.elapsed(), &self.trials);
        let benchmark = Benchmark { operands: for_trials.operands(), objective, scheduler, trials };
        let TuningResult { winner, is_final, time } =
            target.gpu.with_trial_lane(|lane| benchmark.run(&plans, lane))?;
        tracing::debug!(key.problem, winner, is_final, ?building, trials = ?time, "tuned");
        if let Some(winner) = winner.filter(|_| is_final) {
            self.cache(target.gpu).put(key, winner);
        }
        // Unlike the default plan, a candidate has nothing to fall back on if the library refuses it at
        // launch. So an untimed candidate is used only when the first needs too much memory.
        let fitting = plans.iter().position(|(_, plan)| plan.scratch <= spare());
        let name = winner.or(fitting.filter(|&index| index > 0).map(|index| plans[index].0));
        name.map(adopt).transpose()?.flatten().map_or_else(|| by_estimate(problem, target), Ok)
    }

    fn cache(&self, gpu: &GpuDevice) -> MutexGuard<'_, Cache> {
        let open = || {
            let default = || Some(crate::folders::cache()?.join(DEFAULT_FILE_NAME));
            let cache = Cache::open(self.settings.cache.clone().or_else(default));
            let libraries = ["cuBLAS", "cuDNN"].map(|name| library_version(gpu, name));
            cache.warn_if_stale(&gpu.info().name, &libraries);
            Mutex::new(cache)
        };
        self.cache.get_or_init(open).lock()
    }
}

/// Returns the name and the plan of each candidate that is worth timing and can be built.
fn build_all<'a>(
    candidates: &'a [Candidate<'_>],
    objective: Objective,
    scheduler: &SchedulerHandle,
) -> Result<Vec<(&'a str, Plan)>, DeviceError> {
    let candidates = candidates.iter().filter(|candidate| candidate.timed_for.contains(&objective));
    candidates.clone().for_each(|candidate| (candidate.prefetch)());
    let mut plans = Vec::new();
    for candidate in candidates {
        if scheduler.is_closing() {
            return Err(DeviceError::Closed);
        }
        let plan = unless_fatal(&candidate.name, candidate.build())?;
        plans.extend(plan.map(|plan| (&*candidate.name, plan)));
    }
    Ok(plans)
}
