//! Kernels that a user has written in CUDA C.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::backend::{GpuLane, Op, Progress, Timing};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::kernel::{Kernel, LaunchConfig, argument};
use crate::tensor::Operand;

/// A compiled kernel, and what has been measured of its launches.
pub struct UserKernel {
    /// The code.
    pub code: Kernel,
    timing: Timing,
}

impl From<Kernel> for UserKernel {
    fn from(code: Kernel) -> Self {
        Self { code, timing: Timing::default() }
    }
}

/// One argument of a launch.
#[derive(Clone, Copy, Debug)]
pub enum Argument {
    /// The address of the operand with this index.
    Pointer(usize),
    /// A number as its bytes and its size. Only the first bytes, up to that size, are used.
    Number([u8; 8], usize),
}

impl Argument {
    /// Returns the size in bytes of the parameter that the argument is for.
    pub fn size(&self) -> usize {
        match *self {
            Self::Pointer(_) => size_of::<u64>(),
            Self::Number(_, size) => size,
        }
    }
}

/// One launch of a kernel, whose safety its author has vouched for.
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub kernel: Arc<UserKernel>,
    /// The launch's grid, block and shared memory.
    pub config: LaunchConfig,
    /// An argument for each of the kernel's parameters.
    pub arguments: Vec<Argument>,
}

impl Op for Launch {
    fn is_single_stream(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        self.kernel.code.name()
    }

    fn run_on_cpu(&self, _: Host<'_>) -> Result<(), DeviceError> {
        Err(DeviceError::Unsupported("a CUDA kernel cannot run on the CPU".into()))
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // Words keep each argument aligned, and the host is little-endian like the GPU.
        let word = |given: &Argument| match *given {
            Argument::Pointer(index) => operands[index].address as u64,
            Argument::Number(bytes, _) => u64::from_le_bytes(bytes),
        };
        let words: SmallVec<[_; 8]> = self.arguments.iter().map(word).collect();
        let arguments: SmallVec<[_; 8]> = (words.iter().zip(&self.arguments))
            .map(|(word, given)| argument(&bytemuck::bytes_of(word)[..given.size()]))
            .collect();
        // SAFETY: the caller meets this function's contract, and the kernel's author has vouched
        // for the kernel. The task keeps this op until it has finished.
        unsafe { self.kernel.code.launch(&*lane, self.config, &arguments) }?;
        Ok(Progress::Issued)
    }

    fn timing(&self) -> Option<&Timing> {
        Some(&self.kernel.timing)
    }
}
