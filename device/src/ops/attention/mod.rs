//! Scaled dot-product attention in one kernel, which never stores the scores.

mod cpu;
mod launch;
mod mma;
mod simple;

use std::sync::Arc;

use self::launch::Launch;
use crate::backend::{GpuLane, Op, Progress, estimate_cost};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::plan::{Algorithm, Plan, Problem, TrialOperand};
use crate::tensor::{Access, DType, Operand, TensorDesc};

/// The largest extent of a query, a key or a value.
pub const MAX_HEAD_SIZE: usize = 128;
/// The most axes before the last two.
pub const MAX_BATCH_AXES: usize = 3;
/// The most elements that an operand may span.
pub const MAX_ELEMENTS: usize = super::common::MAX_SPAN;

/// `output = softmax(scale · queries · keysᵀ + mask) · values`, computed in `f32` at least.
///
/// The operands are the queries, the keys, the values, the mask if there is one, and the output, which
/// overlaps nothing else. The inputs broadcast along the output's batch axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The type of all operands but the mask.
    pub dtype: DType,
    /// The queries `[batch…, L, D]`, the keys `[batch…, S, D]` and the values `[batch…, S, E]`.
    pub inputs: [TensorDesc; 3],
    /// Floats that broadcast to `[batch…, L, S]`.
    pub mask: Option<(DType, TensorDesc)>,
    /// `[batch…, L, E]`.
    pub output: TensorDesc,
    /// The bits of the scale, which is an `f64`.
    pub scale: u64,
    /// Query `i` attends only to the keys up to `i`.
    pub is_causal: bool,
}

#[derive(Clone, Copy)]
struct Extents {
    heads: usize,
    queries: usize,
    keys: usize,
    key_size: usize,
    value_size: usize,
}

impl Problem for Attention {
    const ALGORITHMS: &'static [&'static dyn Algorithm<Self>] = &[&mma::Mma, &simple::Simple];
    const LIBRARY: &'static str = "NVRTC";

    fn on_cpu(&self) -> Plan {
        self.plan(None)
    }

    fn operands(&self) -> Vec<TrialOperand> {
        let operand = |access, (dtype, desc)| TrialOperand { dtype, desc, access };
        let inputs = self.inputs.into_iter().map(|desc| (self.dtype, desc)).chain(self.mask);
        let output = operand(Access::Update, (self.dtype, self.output));
        inputs.map(|input| operand(Access::Read, input)).chain([output]).collect()
    }

    fn is_tunable(&self) -> bool {
        false
    }

    fn settings(&self, _: usize) -> String {
        format!("attention{}; {}", super::flags([(self.is_causal, "causal")]), self.dtype)
    }
}

impl Attention {
    fn batch(&self) -> &[usize] {
        &self.output.geometry.dims[..self.output.geometry.dims.len() - 2]
    }

    fn extents(&self) -> Extents {
        let [[queries, key_size], _, [keys, value_size]] = self.inputs.each_ref().map(|input| {
            *input.geometry.dims.last_chunk().expect("an input has at least two axes")
        });
        Extents { heads: self.batch().iter().product(), queries, keys, key_size, value_size }
    }

    /// Returns the shape that each input and the mask broadcast to.
    fn full_shapes(&self) -> [Vec<usize>; 4] {
        let Extents { queries, keys, key_size, value_size, .. } = self.extents();
        [[queries, key_size], [keys, key_size], [keys, value_size], [queries, keys]]
            .map(|matrix| [self.batch(), &matrix].concat())
    }

    /// Returns how many keys any query attends to. The rest, such as the unwritten end of a cache, may
    /// hold anything.
    fn seen_keys(&self) -> usize {
        let Extents { queries, keys, .. } = self.extents();
        if self.is_causal { keys.min(queries) } else { keys }
    }

    fn flops(&self) -> f64 {
        let Extents { heads, queries, keys, key_size, value_size } = self.extents();
        2.0 * (heads * queries) as f64 * (keys * (key_size + value_size)) as f64
    }

    fn plan(&self, launch: Option<Launch>) -> Plan {
        let cost = estimate_cost(
            self.flops(),
            4 * self.output.geometry.len() * self.dtype.size(),
            self.dtype,
        );
        Plan::new(Arc::new(AttentionOp { attention: self.clone(), launch }), 0, cost)
    }
}

struct AttentionOp {
    attention: Attention,
    /// This is `None` on the CPU device.
    launch: Option<Launch>,
}

impl Op for AttentionOp {
    fn is_single_stream(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        "attention"
    }

    fn algorithm(&self) -> Option<String> {
        self.launch.as_ref().map(|launch| launch.algorithm.clone())
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        match self.attention.dtype {
            DType::F64 => cpu::run::<f64>(&self.attention, &mut host),
            _ => cpu::run::<f32>(&self.attention, &mut host),
        }
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let launch = self.launch.as_ref().expect("a plan for a GPU has a launch");
        // SAFETY: the caller meets this function's contract.
        unsafe { launch.issue(lane, operands) }?;
        Ok(Progress::Issued)
    }
}
