//! The argument of a custom op's CUDA body.

use gpulanes_device::GpuLane;
use gpulanes_device::Operand;

use super::op::{OperandInfo, split_scratch};
use crate::ops::{CublasHandle, CudaStream, CudnnHandle, DevicePointer};

/// The stream, library handles and memory of a task that is being issued. The body may use the
/// handles until it returns, and the work that it enqueues may use the memory until that work has
/// finished.
pub struct CudaTask<'a> {
    lane: &'a GpuLane,
    operands: &'a [Operand],
    scratch: Option<&'a Operand>,
}

impl<'a> CudaTask<'a> {
    pub(super) fn new(lane: &'a GpuLane, all: &'a [Operand]) -> Self {
        let (operands, scratch) = split_scratch(all);
        Self { lane, operands, scratch }
    }

    /// The stream to enqueue on.
    pub fn stream(&self) -> CudaStream {
        CudaStream::from_ptr(self.lane.raw_stream())
    }

    /// The lane's cuBLAS handle.
    pub fn cublas(&self) -> CublasHandle {
        CublasHandle::from_ptr(self.lane.raw_cublas().expect("every compute lane has one"))
    }

    /// The lane's cuDNN handle, if cuDNN is installed.
    pub fn cudnn(&self) -> Option<CudnnHandle> {
        self.lane.raw_cudnn().map(CudnnHandle::from_ptr)
    }

    /// The operand with this index, if there is one.
    pub fn operand(&self, index: usize) -> Option<OperandInfo<'a>> {
        self.operands.get(index).map(OperandInfo)
    }

    /// The address of the first element of the operand with this index, if there is one.
    pub fn pointer(&self, index: usize) -> Option<DevicePointer> {
        self.operands.get(index).map(pointer_to)
    }

    /// The scratch memory, if any was declared.
    pub fn scratch(&self) -> Option<DevicePointer> {
        self.scratch.map(pointer_to)
    }
}

fn pointer_to(operand: &Operand) -> DevicePointer {
    DevicePointer(operand.address)
}
