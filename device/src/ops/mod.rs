//! The built-in ops. Each family keeps its description, its CPU code and its CUDA code together.
//!
//! An op trusts its operands: the layer above has checked their shapes, types and overlaps.
#![allow(unsafe_code, reason = "ops hand device addresses to kernels and libraries")]

pub mod conv;
pub mod elementwise;
pub mod gemm;
pub mod interop;
mod key;
pub mod map_reduce;
mod plans;
pub mod rnn;
mod scratch;
pub mod transfer;
pub mod user;

use std::time::Duration;

pub use key::{Candidate, PlanKey, Planned, Problem};
pub(crate) use plans::Plans;
pub use plans::{CacheStats, PlanSlot};

use crate::tensor::DType;

/// What the libraries may trade for speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Numerics {
    /// `f32` products may be computed with 10 bits of mantissa.
    pub tf32: bool,
    /// Results must repeat bit for bit.
    pub deterministic: bool,
}

/// The most ways to run one problem that the tuner times.
const MAX_CANDIDATES: usize = 16;

impl Numerics {
    /// The workspace that an engine may ask for: `most`, and no more than an eighth of the pool unless
    /// the choice must not depend on memory.
    fn workspace_limit(self, most: usize, memory_limit: usize) -> usize {
        if self.deterministic { most } else { most.min(memory_limit / 8) }
    }
}

/// The words whose flags are set, each after a space.
fn flags<const N: usize>(flags: [(bool, &str); N]) -> String {
    flags.into_iter().filter(|flag| flag.0).flat_map(|flag| [" ", flag.1]).collect()
}

/// A rough time on a current GPU. Dispatch only needs to tell short tasks from long ones.
fn estimate(flops: f64, bytes: usize, dtype: DType) -> Duration {
    const LAUNCH: f64 = 3e-6;
    const BYTES_PER_SECOND: f64 = 1e12;
    let flops_per_second = match dtype {
        DType::F32 | DType::F64 | DType::I64 => 15e12,
        DType::F16 | DType::BF16 => 100e12,
    };
    let seconds = LAUNCH + flops / flops_per_second + bytes as f64 / BYTES_PER_SECOND;
    Duration::from_secs_f64(seconds.min(3600.0))
}
