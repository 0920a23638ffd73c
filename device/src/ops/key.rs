//! What a plan is made from, and what it offers a task.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use super::{Numerics, conv, gemm, rnn};
use crate::backend::{Backend, Op};
use crate::cuda::GpuDevice;
use crate::error::DeviceError;
use crate::tensor::{Access, DType, TensorDesc};

/// Everything that a plan depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "a warm submit builds one without allocating")]
pub enum PlanKey {
    /// A convolution.
    Conv(conv::Conv),
    /// A matrix product.
    Gemm(gemm::Product),
    /// A recurrent network.
    Rnn(rnn::Rnn),
}

/// An op that is ready for any lane.
#[derive(Clone)]
pub struct Planned {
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
    pub for_graphs: Option<Arc<Planned>>,
}

impl Planned {
    /// The plan to record.
    pub fn recorded(&self) -> &Self {
        self.for_graphs.as_deref().unwrap_or(self)
    }
}

/// One way to run a problem on a GPU.
pub struct Candidate {
    /// Names it in any process that has the same GPU and library.
    pub name: String,
    /// The op that runs the problem this way.
    pub planned: Planned,
    /// It makes so many launches that its time in a graph says nothing of its time outside one.
    pub needs_graph: bool,
}

/// What every planned op can do.
pub trait Problem {
    /// The plan that the library's heuristics choose, for a pool of `memory_limit` bytes.
    fn plan(&self, gpu: Option<&GpuDevice>, memory_limit: usize) -> Result<Planned, DeviceError>;

    /// The ways that are worth timing, the heuristics' choice first, or `only` the one of this name.
    fn candidates(
        &self,
        gpu: &GpuDevice,
        memory_limit: usize,
        only: Option<&str>,
    ) -> Result<Vec<Candidate>, DeviceError>;

    /// The dtype of a task's operands, and each of them but the scratch memory.
    fn operands(&self) -> (DType, Vec<(TensorDesc, Access)>);

    /// What arithmetic is acceptable.
    fn numerics(&self) -> Numerics;

    /// The op, and whatever but its operands and numerics the candidates depend on. These words are
    /// part of the tuning cache's format.
    fn settings(&self, memory_limit: usize) -> String;
}

impl PlanKey {
    /// The problem that it describes.
    pub fn problem(&self) -> &dyn Problem {
        match self {
            Self::Conv(conv) => conv,
            Self::Gemm(product) => product,
            Self::Rnn(rnn) => rnn,
        }
    }

    /// Makes the heuristics' plan, on the calling thread.
    pub fn plan(&self, backend: &dyn Backend, memory_limit: usize) -> Result<Planned, DeviceError> {
        self.problem().plan(backend.as_gpu(), memory_limit)
    }

    /// A problem that is quicker to time, and whose candidates rank the same.
    pub(crate) fn for_trials(&self) -> Self {
        match self {
            Self::Rnn(rnn) => Self::Rnn(rnn.shortened()),
            _ => self.clone(),
        }
    }

    /// The library whose candidates these are.
    pub(crate) fn library(&self) -> &'static str {
        match self {
            Self::Conv(_) | Self::Rnn(_) => "cuDNN",
            Self::Gemm(_) => "cuBLAS",
        }
    }

    /// Its name in the tuning cache.
    pub(crate) fn describe(&self, memory_limit: usize) -> String {
        let problem = self.problem();
        let (dtype, operands) = problem.operands();
        let tf32 = if dtype == DType::F32 && problem.numerics().tf32 { " tf32" } else { "" };
        let mut text = format!("{}; {dtype}{tf32}", problem.settings(memory_limit));
        for (TensorDesc { geometry, aligned }, _) in operands {
            let alignment = if aligned { "" } else { " unaligned" };
            write!(
                text,
                "; {} by {}{alignment}",
                listed(&geometry.dims),
                listed(&geometry.strides)
            )
            .expect("a string takes anything");
        }
        text
    }
}

pub(super) fn listed(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}
