//! The plans that all lanes share, and the threads that make them.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use crossbeam::utils::CachePadded;

use super::algorithm::{KernelChoice, Plan, Problem, Target};
use super::choice;
use super::tune::{Tuner, Tuning};
use crate::backend::Backend;
use crate::background::{Cache, CacheStats, Deferred, Lookup, ThreadPool};
use crate::error::DeviceError;
use crate::scheduler::SchedulerHandle;

/// The number of plans that each of the two thread pools makes at once. Their threads mostly wait
/// for the compiler, a library handle or the tuner's trial lane, so there are more of them than
/// cores.
const MAX_THREADS: usize = 64;

/// How a device chooses and keeps its plans.
#[derive(Clone, Debug)]
pub struct PlanConfig {
    /// The maximum number of plans that are cached.
    pub limit: usize,
    /// If set, algorithms are chosen by timing them.
    pub tuning: Option<Tuning>,
}

/// A submitter's reference to the plan that it waits for, which the cache might otherwise evict
/// meanwhile.
#[derive(Clone, Default)]
pub struct PlanSlot(Option<Arc<HeldPlan>>);

/// A problem, and the plan that is being made for it.
type HeldPlan = (Box<dyn Any + Send + Sync>, Deferred<Plan>);

impl fmt::Debug for PlanSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PlanSlot").finish_non_exhaustive()
    }
}

pub(crate) struct Planner {
    plans: CachePadded<Cache<Plan>>,
    /// These threads make the plans that a submitter is waiting for.
    demanded: ThreadPool,
    /// These threads make the plans that will be needed soon. A long queue here blocks no
    /// submitter.
    prefetched: ThreadPool,
    maker: Arc<PlanMaker>,
}

struct PlanMaker {
    /// This is a weak reference, because handles on a device outlive its shutdown.
    backend: Weak<dyn Backend>,
    scheduler: SchedulerHandle,
    tuner: Option<Tuner>,
    pending: AtomicUsize,
}

/// A guard that counts a plan as pending for as long as the guard lives.
struct PendingPlan(Arc<PlanMaker>);

impl Drop for PendingPlan {
    fn drop(&mut self) {
        self.0.pending.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Planner {
    pub(crate) fn new(
        config: PlanConfig,
        backend: Weak<dyn Backend>,
        scheduler: SchedulerHandle,
    ) -> Self {
        let tuner = config.tuning.map(Tuner::new);
        Self {
            plans: Cache::new(config.limit).into(),
            demanded: ThreadPool::new("gpulanes-plans", MAX_THREADS),
            prefetched: ThreadPool::new("gpulanes-ahead", MAX_THREADS),
            maker: Arc::new(PlanMaker { backend, scheduler, tuner, pending: AtomicUsize::new(0) }),
        }
    }

    /// Returns the plan for `problem`, if it is ready. If not, it is made and `waker` is woken
    /// afterwards.
    pub(crate) fn poll<P: Problem>(
        &self,
        problem: &P,
        kernels: KernelChoice,
        slot: &mut PlanSlot,
        waker: &Waker,
    ) -> Poll<Result<Plan, DeviceError>> {
        let plan = match slot.0.as_deref() {
            Some((held, plan)) if held.downcast_ref() == Some(problem) => plan,
            _ => match self.lookup(problem, kernels) {
                Lookup::Ready(outcome) => return Poll::Ready(outcome),
                Lookup::Pending(plan) => {
                    plan.start_on(&self.demanded);
                    &slot.0.insert(Arc::new((Box::new(problem.clone()), plan))).1
                }
            },
        };
        let forget = |_: &_| match self.allowed(problem, kernels) {
            KernelChoice::Best => self.plans.forget_error(problem),
            KernelChoice::Loaded => self.plans.forget_error(&(problem.clone(), kernels)),
        };
        plan.poll(waker).map(|outcome| outcome.inspect_err(forget))
    }

    /// Starts making the plan for `problem`, unless that has been done.
    pub(crate) fn prefetch(&self, problem: &impl Problem, kernels: KernelChoice) {
        if let Lookup::Pending(plan) = self.lookup(problem, kernels) {
            plan.start_on(&self.prefetched);
        }
    }

    pub(crate) fn stats(&self) -> CacheStats {
        self.plans.stats()
    }

    /// Returns how many plans are being made, or wait for a thread.
    pub(crate) fn pending(&self) -> usize {
        self.maker.pending.load(Ordering::Relaxed)
    }

    /// Returns how many candidates the tuner has timed.
    pub(crate) fn trials(&self) -> usize {
        self.maker.tuner.as_ref().map_or(0, Tuner::trials)
    }

    /// Fails the plans that have not been started, waits for the others, and empties the cache.
    pub(crate) fn stop(&self) {
        self.prefetched.refuse_jobs();
        self.demanded.close();
        self.prefetched.close();
        self.plans.clear();
    }

    /// A device that tunes always looks for the best, and so does a problem that must be reproducible.
    fn allowed(&self, problem: &impl Problem, kernels: KernelChoice) -> KernelChoice {
        let may_vary = || self.maker.tuner.is_none() && problem.is_tunable();
        if kernels == KernelChoice::Loaded && may_vary() { kernels } else { KernelChoice::Best }
    }

    fn lookup(&self, problem: &impl Problem, kernels: KernelChoice) -> Lookup<Plan> {
        let kernels = self.allowed(problem, kernels);
        let define = || {
            self.maker.pending.fetch_add(1, Ordering::Relaxed);
            let (problem, pending) = (problem.clone(), PendingPlan(self.maker.clone()));
            Deferred::new(move || pending.make(&problem, kernels))
        };
        match kernels {
            KernelChoice::Best => self.plans.get(problem, define),
            KernelChoice::Loaded => self.plans.get(&(problem.clone(), kernels), define),
        }
    }
}

impl PendingPlan {
    fn make(self, problem: &impl Problem, kernels: KernelChoice) -> Result<Plan, DeviceError> {
        let PlanMaker { backend, scheduler, tuner, .. } = &*self.0;
        let backend = backend.upgrade().ok_or(DeviceError::Closed)?;
        let Some(gpu) = backend.as_gpu() else { return Ok(problem.on_cpu()) };
        let target = Target { gpu, memory_limit: scheduler.memory_limit() };
        match tuner {
            Some(tuner) if problem.is_tunable() => tuner.plan(problem, target, scheduler),
            _ if kernels == KernelChoice::Loaded => choice::among_loaded(problem, target),
            _ => choice::by_estimate(problem, target),
        }
    }
}
