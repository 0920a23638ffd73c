//! What a custom op's CUDA body gets.

use std::ffi::c_void;

use gpulanes_device::Operand;
use gpulanes_device::cuda::GpuLane;

use super::op::{OperandInfo, split_scratch};

macro_rules! raw_handles {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(*mut c_void);

        impl $name {
            /// The raw value, to be cast to the type of your bindings.
            pub fn as_ptr(self) -> *mut c_void {
                self.0
            }
        }
    )*};
}

raw_handles! {
    /// A lane's `CUstream`, which is also a `cudaStream_t`.
    CudaStream;
    /// A lane's `cublasHandle_t`, with its stream and workspace set.
    CublasHandle;
    /// A lane's `cudnnHandle_t`, with its stream set.
    CudnnHandle;
    /// An address in the GPU's memory.
    DevicePointer;
}

/// The lane and the memory of a task that is being issued. The handles are the body's until it
/// returns, and the memory is the task's until the work that it enqueued has finished.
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
        CudaStream(self.lane.raw_stream())
    }

    /// The lane's cuBLAS handle.
    pub fn cublas(&self) -> CublasHandle {
        CublasHandle(self.lane.raw_cublas().expect("every compute lane has one"))
    }

    /// The lane's cuDNN handle, if cuDNN is installed.
    pub fn cudnn(&self) -> Option<CudnnHandle> {
        self.lane.raw_cudnn().map(CudnnHandle)
    }

    /// The operand with this index, if there is one.
    pub fn operand(&self, index: usize) -> Option<OperandInfo<'a>> {
        self.operands.get(index).map(OperandInfo)
    }

    /// The first element of the operand with this index, if there is one.
    pub fn pointer(&self, index: usize) -> Option<DevicePointer> {
        self.operands.get(index).map(pointer_to)
    }

    /// The scratch memory, if any was declared.
    pub fn scratch(&self) -> Option<DevicePointer> {
        self.scratch.map(pointer_to)
    }
}

fn pointer_to(operand: &Operand) -> DevicePointer {
    DevicePointer(std::ptr::without_provenance_mut(operand.address))
}
