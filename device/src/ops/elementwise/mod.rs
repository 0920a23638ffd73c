//! Ops in which each output element depends on the input elements at its own index.
//!
//! An input may be the very same view as the output, but must not overlap it otherwise.

mod cpu;
mod gpu;

use std::time::Duration;

pub(crate) use cpu::{add, relu};
pub(crate) use gpu::{Kernels, copy, copy_range};

use crate::backend::{Op, Progress};
use crate::cpu::Host;
use crate::cuda::GpuLane;
use crate::error::DeviceError;
use crate::tensor::{DType, Geometry, Operand};

/// The time of any of these ops.
pub fn cost(dtype: DType, output: &Geometry) -> Duration {
    super::estimate(0.0, 3 * output.len() * dtype.size(), dtype)
}

/// Sums up to three inputs, in `f32` at least. The operands are the inputs and then the output. All have one
/// dtype, and the inputs broadcast to the output's shape.
#[derive(Clone, Copy, Debug, Default)]
pub struct Combine {
    /// What errors call it.
    pub name: &'static str,
    /// A further term.
    pub constant: Option<f64>,
    /// Negative sums become zero.
    pub relu: bool,
    /// The result is added to the output.
    pub accumulate: bool,
}

impl Combine {
    /// What the inputs are added to. Negative zero changes nothing, not even the sign of a zero.
    fn start(&self, inputs: usize) -> f64 {
        self.constant.unwrap_or(if inputs == 0 { 0.0 } else { -0.0 })
    }
}

impl Op for Combine {
    fn keeps_to_its_stream(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        self.name
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        match host.operands()[0].dtype.size() {
            8 => cpu::combine::<f64>(self, &mut host),
            _ => cpu::combine::<f32>(self, &mut host),
        }
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let (inputs, output) = operands.split_at(operands.len() - 1);
        // SAFETY: the caller's promise.
        unsafe { self.issue(lane, inputs.iter().map(|input| &input.view), &output[0]) }?;
        Ok(Progress::Issued)
    }
}

/// Copies its first operand to its second, bit for bit. They have one shape and one dtype.
#[derive(Clone, Copy, Debug)]
pub struct Duplicate;

impl Op for Duplicate {
    fn keeps_to_its_stream(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        "copy"
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        cpu::copy(&mut host);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { copy(lane, &operands[0], &operands[1]) }?;
        Ok(Progress::Issued)
    }
}
