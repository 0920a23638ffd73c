//! A prologue as a kernel of its own, which writes the op's input to scratch memory.
//!
//! A built-in kernel applies a prologue each time that it loads an element, which can be many times.
//! So this algorithm competes with those kernels, and it is the only way to use a library.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::Epilogue;
use super::epilogue_pass::{EpiloguePass, pass_time};
use super::scratch::{Scratch, Temporary};
use crate::backend::{GpuDevice, GpuLane};
use crate::cpu::{Host, Real};
use crate::error::DeviceError;
use crate::plan::{self, Algorithm, Candidate, Plan, Problem, Target};
use crate::tensor::{Access, DType, Geometry, Operand, TensorDesc, View};

/// A problem whose first operand can have a prologue.
pub(super) trait HasPrologue: Problem {
    fn prologue(&self) -> &Epilogue;

    /// Returns where the prologue's tensors are among the operands.
    fn prologue_operands(&self) -> Range<usize>;

    /// Returns the problem without its prologue, for an input that is dense and aligned.
    fn without_prologue(&self) -> Self;

    /// Returns the plan that runs this problem with `launch`.
    fn plan_with(&self, launch: SeparateLaunch) -> Plan;
}

pub(super) struct SeparatePrologue;

impl<P: HasPrologue> Algorithm<P> for SeparatePrologue {
    fn name(&self) -> &'static str {
        "separate prologue"
    }

    fn supports(&self, problem: &P, _: &GpuDevice) -> bool {
        !problem.prologue().is_identity()
    }

    fn estimate(&self, problem: &P, gpu: &GpuDevice) -> Duration {
        let input = problem.operands()[0];
        pass_time(input.desc.geometry.len() * input.dtype.size())
            + plan::best_estimate(&problem.without_prologue(), gpu)
    }

    fn build(&self, problem: &P, target: Target<'_>) -> Result<Plan, DeviceError> {
        let rest = plan::by_estimate(&problem.without_prologue(), target)?;
        Ok(problem.plan_with(SeparateLaunch::new(problem, rest, target.gpu)?))
    }

    fn candidates<'a>(
        &'a self,
        problem: &'a P,
        target: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        // The candidates borrow their problem, so each is listed again when it is built.
        let rest = Arc::new(problem.without_prologue());
        let candidate = |inner: Candidate<'_>| {
            let (rest, name) = (rest.clone(), inner.name);
            Candidate::new(format!("prologue, then {name}"), move || {
                let listed = plan::candidates(&*rest, target)?;
                let missing = || DeviceError::Unsupported(format!("{name} is no longer offered"));
                let plan = listed.iter().find(|it| it.name == name).ok_or_else(missing)?.build()?;
                Ok(problem.plan_with(SeparateLaunch::new(problem, plan, target.gpu)?))
            })
        };
        Ok(plan::candidates(&*rest, target)?.into_iter().take(3).map(candidate).collect())
    }
}

/// The prologue's kernel, and the plan of the rest. A task's scratch block holds the prologue's
/// result, and then the scratch memory of that plan.
pub(super) struct SeparateLaunch {
    pub(super) rest: Plan,
    pass: EpiloguePass,
    input: Temporary,
    tensors: Range<usize>,
    rest_offset: usize,
}

impl SeparateLaunch {
    fn new(problem: &impl HasPrologue, rest: Plan, gpu: &GpuDevice) -> Result<Self, DeviceError> {
        let (x, dense) =
            (problem.operands()[0], problem.without_prologue().operands()[0].desc.geometry);
        let pass =
            EpiloguePass::new(gpu, problem.prologue(), x.dtype, &[x.desc.geometry], dense, false)?;
        let mut scratch = Scratch::default();
        let input = scratch.temporary(x.dtype, dense);
        // A task has a scratch operand only if that is not empty.
        let rest_offset = scratch.bytes.max(gpulanes_pool::ALIGNMENT);
        Ok(Self { rest, pass, input, tensors: problem.prologue_operands(), rest_offset })
    }

    pub(super) fn name(&self) -> String {
        format!("prologue, then {}", self.rest.op.algorithm().unwrap_or_default())
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.rest_offset + self.rest.scratch
    }

    /// Enqueues the prologue, and returns the operands for the rest.
    ///
    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), for the problem that this was built for.
    pub(super) unsafe fn issue_prologue(
        &self,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<Vec<Operand>, DeviceError> {
        let (scratch, operands) = operands.split_last().expect("the plan asks for scratch memory");
        let input =
            Operand { view: self.input.at(scratch.address), access: Access::Read, fresh: false };
        let mut own = operands[self.tensors.clone()].to_vec();
        own.push(input.clone());
        // SAFETY: the caller meets this function's contract, and the result lies in the scratch block.
        unsafe { self.pass.issue(lane, [operands[0].address], &own, self.tensors.len()) }?;
        let mut rest =
            [&[input], &operands[1..self.tensors.start], &operands[self.tensors.end..]].concat();
        if self.rest.scratch > 0 {
            let view = View::of_bytes(scratch.address + self.rest_offset, self.rest.scratch);
            rest.push(Operand { view, ..scratch.clone() });
        }
        Ok(rest)
    }
}

/// Returns the layout of a prologue's result, for an input like `x`.
pub(super) fn dense(x: &TensorDesc, channels_last: bool) -> TensorDesc {
    TensorDesc { geometry: Geometry::packed_as(&x.geometry.dims, channels_last), aligned: true }
}

/// Loads `len` elements of the first operand from `start` on, with the `prologue` applied and rounded
/// as on a GPU. The prologue's tensors are the operands from `first_tensor` on.
pub(super) fn load_on_cpu<'h, T: Real>(
    host: &'h Host<'_>,
    (prologue, first_tensor): (&Epilogue, usize),
    start: usize,
    len: usize,
) -> Cow<'h, [T]> {
    let (x, mut values) = (&host.operands()[0], host.load::<T>(0, start, len));
    if !prologue.is_identity() {
        prologue.apply_on_cpu(host, first_tensor, x.dims(), start, values.to_mut());
        let round: fn(f64) -> f64 = match x.dtype {
            DType::F16 => |value| half::f16::from_f32(value as f32).into(),
            DType::BF16 => |value| half::bf16::from_f32(value as f32).into(),
            _ => |value| value,
        };
        values.to_mut().iter_mut().for_each(|value| *value = T::of(round((*value).into())));
    }
    values
}
