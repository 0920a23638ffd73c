//! The traits that a planned op and each of its algorithms implement.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{GpuDevice, Op};
use crate::error::DeviceError;
use crate::tensor::{Access, DType, TensorDesc};

/// An op with everything that its plan depends on. It is the key of the plan cache.
pub trait Problem: Clone + Eq + Hash + Send + Sync + 'static {
    /// The algorithms that can run the problem on a GPU. The library's entries come last, and
    /// together they support every problem.
    const ALGORITHMS: &'static [&'static dyn Algorithm<Self>];

    /// The name of that library. A tuned choice is valid only for the library version that it was
    /// made with.
    const LIBRARY: &'static str;

    /// Returns the plan for the CPU device.
    fn on_cpu(&self) -> Plan;

    /// Returns the operands of a task, without its scratch memory.
    fn operands(&self) -> Vec<TrialOperand>;

    /// Returns whether the algorithm may be chosen by timing. Times depend on the load and
    /// algorithms differ in their rounding, so a problem whose results must be reproducible is not
    /// tunable.
    fn is_tunable(&self) -> bool;

    /// Describes the op, its dtype, and everything else that the candidates depend on, except for
    /// the operands. This text is part of the tuning cache's format.
    fn settings(&self, memory_limit: usize) -> String;

    /// Returns a problem that is quicker to time and whose candidates rank the same, if there is
    /// one.
    fn for_trials(&self) -> Option<Self> {
        None
    }
}

/// What the tuner chooses algorithms for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Objective {
    /// The shortest time for a task that has the GPU to itself.
    Latency,
    /// The most tasks a second, with 16 running at once.
    Throughput,
}

/// Which kernels a plan may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KernelChoice {
    /// The fastest, which may have to be compiled.
    #[default]
    Best,
    /// Those that are loaded already, if any can run the task and is not far slower.
    Loaded,
}

/// An operand of a [`Problem`], which the tuner has to provide.
#[derive(Clone, Copy, Debug)]
pub struct TrialOperand {
    /// The type of the operand's elements.
    pub dtype: DType,
    /// The operand's layout.
    pub desc: TensorDesc,
    /// Whether the operand is read or updated.
    pub access: Access,
}

/// The device that a plan is made for.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The GPU.
    pub gpu: &'a GpuDevice,
    /// The limit of the GPU's memory pool, which bounds the size of a workspace.
    pub memory_limit: usize,
}

/// One way to run problems of the type `P` on a GPU: a built-in kernel, or a library.
pub trait Algorithm<P>: Sync {
    /// Returns a short name for profiles and logs.
    fn name(&self) -> &'static str;

    /// Returns whether the algorithm can run `problem` on this GPU. The other methods are called
    /// only if it can.
    fn supports(&self, problem: &P, gpu: &GpuDevice) -> bool;

    /// Estimates how long a task takes with the GPU to itself. The result is compared only with the
    /// estimates of the other algorithms.
    fn estimate(&self, problem: &P, gpu: &GpuDevice) -> Duration;

    /// Builds the algorithm's best plan without timing. This runs on a background thread, and may
    /// compile kernels.
    fn build(&self, problem: &P, target: Target<'_>) -> Result<Plan, DeviceError>;

    /// Returns the best variant whose kernels are loaded, with its estimate.
    fn loaded<'a>(
        &'a self,
        _problem: &'a P,
        _gpu: &'a GpuDevice,
    ) -> Option<(Duration, Candidate<'a>)> {
        None
    }

    /// Returns the variants for the tuner to time, the most promising first. Listing them compiles
    /// nothing.
    fn candidates<'a>(
        &'a self,
        problem: &'a P,
        target: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        Ok(vec![Candidate::new(self.name(), move || self.build(problem, target))])
    }
}

/// One variant of an algorithm, such as a tiling or one of a library's engines.
pub struct Candidate<'a> {
    /// The name that the tuning cache stores. It distinguishes the candidate from all others of its
    /// problem, in any process that has the same GPU and library.
    pub name: String,
    /// The candidate makes so many launches that its time in a graph says nothing of its time
    /// outside one.
    pub(crate) needs_graph: bool,
    /// The objectives for which the tuner times the candidate. For any other, it adopts the candidate only if the
    /// tuning cache names it.
    pub(crate) timed_for: &'static [Objective],
    /// This starts slow work that `build` would wait for, so that all candidates compile at once.
    pub(crate) prefetch: Box<dyn Fn() + 'a>,
    build: Box<dyn Fn() -> Result<Plan, DeviceError> + 'a>,
}

impl<'a> Candidate<'a> {
    pub(crate) fn new(
        name: impl Into<String>,
        build: impl Fn() -> Result<Plan, DeviceError> + 'a,
    ) -> Self {
        let (name, build) = (name.into(), Box::new(build));
        let timed_for = &[Objective::Latency, Objective::Throughput];
        Self { name, needs_graph: false, timed_for, prefetch: Box::new(|| ()), build }
    }

    /// Sets the function that starts the candidate's slow work, such as compiling, before it is
    /// built.
    pub(crate) fn with_prefetch(self, prefetch: impl Fn() + 'a) -> Self {
        Self { prefetch: Box::new(prefetch), ..self }
    }

    /// Says whether the candidate is promising with the GPU to itself, and among many other tasks. The tuner
    /// times the first kind for both objectives, since a large task fills the GPU alone.
    pub(crate) fn promising(self, alone: bool, among_many: bool) -> Self {
        match (alone, among_many) {
            (true, _) => self,
            (false, true) => Self { timed_for: &[Objective::Throughput], ..self },
            (false, false) => Self { timed_for: &[], ..self },
        }
    }

    /// Builds the candidate's plan.
    pub fn build(&self) -> Result<Plan, DeviceError> {
        (self.build)()
    }
}

/// An op that is ready for any lane.
#[derive(Clone)]
pub struct Plan {
    /// The op.
    pub op: Arc<dyn Op>,
    /// The size in bytes of the op's scratch memory, which is its last operand. If this is zero,
    /// the op has no such operand.
    pub scratch: usize,
    /// See [`Job::cost`](crate::Job::cost).
    pub cost: Duration,
    /// See [`Job::exclusive`](crate::Job::exclusive).
    pub exclusive: bool,
    /// Issuing the op takes the host longer than running it takes a GPU, so replaying it from a
    /// graph is faster.
    pub launch_bound: bool,
    /// A plan for the same problem that is faster, but only inside a graph.
    pub for_graphs: Option<Arc<Plan>>,
}

impl Plan {
    /// Creates the plan of an op that may run beside any other, and that a graph does not speed up
    /// much.
    pub(crate) fn new(op: Arc<dyn Op>, scratch: usize, cost: Duration) -> Self {
        Self { op, scratch, cost, exclusive: false, launch_bound: false, for_graphs: None }
    }

    /// Returns the plan to use while a graph is recorded.
    pub fn recorded(&self) -> &Self {
        self.for_graphs.as_deref().unwrap_or(self)
    }
}
