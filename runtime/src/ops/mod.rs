//! The builders of tasks. The methods of [`Scope`](crate::Scope) make them.
//!
//! A builder owns handles on its operands, and checks nothing until it is submitted. All operands
//! of an op have one dtype, and sums are made in `f32`.

mod conv;
mod custom;
mod elementwise;
mod empty;
mod gemm;
mod rnn;

mod target;
mod transfer;

pub use crate::graph::{Finish, Replay};
pub use conv::*;
pub use custom::{
    BodyError, CpuTask, CublasHandle, CudaStream, CudaTask, CudnnHandle, Custom, CustomOp,
    DevicePointer, OperandInfo,
};
pub use elementwise::{Add, CopyTensor, Fill};
pub use empty::Empty;
pub use gemm::*;

pub use rnn::*;
pub use target::Output;
pub use transfer::{Read, Upload};
