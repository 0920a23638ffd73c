//! Chooses among a problem's candidates by timing them, and remembers the choice between runs.

mod cache;
mod trial;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use self::cache::{Cache, Question};
use crate::Backend;
use crate::cuda::GpuDevice;
use crate::error::DeviceError;
use crate::ops::{Candidate, PlanKey, Planned};
use crate::scheduler::SchedulerHandle;

/// What the tuner chooses engines for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Objective {
    /// The shortest time for a task that has the GPU to itself.
    Latency,
    /// The most tasks a second, with 16 running at once.
    Throughput,
}

/// The tuner's settings.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// What it chooses for.
    pub objective: Objective,
    /// Where its choices are kept, if not in the user's cache folder.
    pub cache: Option<PathBuf>,
}

pub(crate) struct Tuner {
    objective: Objective,
    cache: Cache,
    /// How many candidates have been timed.
    trials: Arc<AtomicUsize>,
}

impl Tuner {
    pub(crate) fn new(tuning: &Tuning, gpu: &GpuDevice, trials: Arc<AtomicUsize>) -> Self {
        let usual = || Some(crate::folders::cache()?.join(cache::USUAL_NAME));
        let cache = Cache::open(tuning.cache.clone().or_else(usual));
        cache.warn_if_stale(&gpu.name(), &["cuBLAS", "cuDNN"].map(|name| library(gpu, name)));
        Self { objective: tuning.objective, cache, trials }
    }

    pub(crate) fn plan(
        &mut self,
        key: &PlanKey,
        scheduler: &SchedulerHandle,
        gpu: &GpuDevice,
    ) -> Result<Planned, DeviceError> {
        let (problem, limit) = (key.problem(), scheduler.memory_limit());
        let by_heuristics = || problem.plan(Some(gpu), limit);
        // Times depend on the load, and candidates differ in their rounding.
        if problem.numerics().deterministic {
            return by_heuristics();
        }
        let named =
            |name: &str| problem.candidates(gpu, limit, Some(name)).map(|mut found| found.pop());
        let adopt = |Candidate { planned, needs_graph, .. }| match needs_graph {
            true => Ok(Planned {
                launch_bound: planned.launch_bound,
                for_graphs: Some(Arc::new(planned)),
                ..by_heuristics()?
            }),
            false => Ok(planned),
        };
        let (for_trials, pool) = (key.for_trials(), scheduler.pool_stats());
        let spare = pool.limit - pool.live;
        let question = Question {
            gpu: gpu.name(),
            library: library(gpu, key.library()),
            objective: match self.objective {
                Objective::Latency => "latency".into(),
                Objective::Throughput => "throughput".into(),
            },
            problem: for_trials.describe(limit),
        };
        if let Some(choice) = self.cache.get(&question) {
            match named(choice)? {
                Some(known) if known.planned.scratch <= spare => return adopt(known),
                Some(_) => {}
                None => tracing::warn!(
                    choice,
                    question.problem,
                    "a stale choice in the tuning cache is ignored"
                ),
            }
        }

        let candidates = for_trials.problem().candidates(gpu, limit, None)?;
        if candidates.len() < 2 {
            return by_heuristics();
        }
        let verdict = trial::contest(
            for_trials.problem(),
            &candidates,
            self.objective,
            scheduler,
            &self.trials,
            gpu,
        )?;
        // A candidate has nothing to fall back to, so an untimed one is only for when the first is too large.
        let fits = || candidates.iter().position(|candidate| candidate.planned.scratch <= spare);
        let Some(winner) = verdict
            .winner
            .or_else(|| fits().filter(|&index| index > 0).map(|index| &candidates[index]))
        else {
            return by_heuristics();
        };
        tracing::debug!(question.problem, winner.name, verdict.is_final, "tuned");
        if verdict.is_final {
            self.cache.put(question, &winner.name);
        }
        named(&winner.name)?.map_or_else(by_heuristics, adopt)
    }
}

/// The name with the version that is loaded.
fn library(gpu: &GpuDevice, name: &str) -> String {
    let found = gpu.libraries().report().into_iter().find(|library| library.0 == name);
    format!(
        "{name} {}",
        found.and_then(|library| library.1.ok()).map_or("", |found| &found.version)
    )
}
