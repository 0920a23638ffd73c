//! What a planned op and each of its algorithms implement.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{GpuDevice, Op};
use crate::error::DeviceError;
use crate::tensor::{Access, DType, TensorDesc};

/// An op with everything that its plan depends on. It is the key of the plan cache.
pub trait Problem: Clone + Eq + Hash + Send + Sync + 'static {
    /// The ways to run it on a GPU. A library's comes last, and supports every problem.
    const ALGORITHMS: &'static [&'static dyn Algorithm<Self>];

    /// That library. A tuned choice holds only for the version that it was made with.
    const LIBRARY: &'static str;

    /// The plan for the CPU device.
    fn on_cpu(&self) -> Plan;

    /// The operands of a task, without its scratch memory.
    fn operands(&self) -> Vec<TrialOperand>;

    /// Whether its algorithm may be chosen by timing. Times depend on the load and algorithms differ in
    /// their rounding, so results that must repeat rule this out.
    fn is_tunable(&self) -> bool;

    /// The op, its dtype, and whatever else but its operands the candidates depend on. These words are
    /// part of the tuning cache's format.
    fn settings(&self, memory_limit: usize) -> String;

    /// A problem that is quicker to time and whose candidates rank the same, if there is one.
    fn for_trials(&self) -> Option<Self> {
        None
    }
}

/// An operand of a [`Problem`], which the tuner has to provide.
#[derive(Clone, Copy, Debug)]
pub struct TrialOperand {
    /// The type of its elements.
    pub dtype: DType,
    /// Its layout.
    pub desc: TensorDesc,
    /// Whether it is read or updated.
    pub access: Access,
}

/// The device that a plan is made for.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The GPU.
    pub gpu: &'a GpuDevice,
    /// The limit of its pool, which bounds a workspace.
    pub memory_limit: usize,
}

/// One way to run problems of the type `P` on a GPU: a kernel of ours, or a library.
pub trait Algorithm<P>: Sync {
    /// A short name for profiles and logs.
    fn name(&self) -> &'static str;

    /// Whether it can run `problem` on this GPU. The other methods are called only if so.
    fn supports(&self, problem: &P, gpu: &GpuDevice) -> bool;

    /// Roughly how long a task takes with the GPU to itself. It is compared only with the estimates of
    /// the other algorithms.
    fn estimate(&self, problem: &P, gpu: &GpuDevice) -> Duration;

    /// Its best plan without timing. This runs on a background thread, and may compile kernels.
    fn build(&self, problem: &P, target: Target<'_>) -> Result<Plan, DeviceError>;

    /// The variants for the tuner to time, the most promising first. Listing them compiles nothing.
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
    /// The tuning cache stores this. It tells the candidate from all others of its problem, in any
    /// process that has the same GPU and library.
    pub name: String,
    /// It makes so many launches that its time in a graph says nothing of its time outside one.
    pub(crate) needs_graph: bool,
    /// Starts slow work that `build` would wait for, so that all candidates compile at once.
    pub(crate) prefetch: Box<dyn Fn() + 'a>,
    build: Box<dyn Fn() -> Result<Plan, DeviceError> + 'a>,
}

impl<'a> Candidate<'a> {
    pub(crate) fn new(
        name: impl Into<String>,
        build: impl Fn() -> Result<Plan, DeviceError> + 'a,
    ) -> Self {
        let (name, build) = (name.into(), Box::new(build));
        Self { name, needs_graph: false, prefetch: Box::new(|| ()), build }
    }

    /// See the field `prefetch`.
    pub(crate) fn with_prefetch(self, prefetch: impl Fn() + 'a) -> Self {
        Self { prefetch: Box::new(prefetch), ..self }
    }

    /// Makes its plan.
    pub fn build(&self) -> Result<Plan, DeviceError> {
        (self.build)()
    }
}

/// An op that is ready for any lane.
#[derive(Clone)]
pub struct Plan {
    /// The op.
    pub op: Arc<dyn Op>,
    /// The bytes of its last operand. If zero, it has no such operand.
    pub scratch: usize,
    /// See [`Job::cost`](crate::Job::cost).
    pub cost: Duration,
    /// See [`Job::exclusive`](crate::Job::exclusive).
    pub exclusive: bool,
    /// Issuing it takes the host longer than running it takes a GPU, so a graph of it pays.
    pub launch_bound: bool,
    /// A plan for the same problem that is faster, but only inside a graph.
    pub for_graphs: Option<Arc<Plan>>,
}

impl Plan {
    /// The plan of an op that may run beside any other, and that a graph does not speed up much.
    pub(crate) fn new(op: Arc<dyn Op>, scratch: usize, cost: Duration) -> Self {
        Self { op, scratch, cost, exclusive: false, launch_bound: false, for_graphs: None }
    }

    /// The plan to record.
    pub fn recorded(&self) -> &Self {
        self.for_graphs.as_deref().unwrap_or(self)
    }
}
