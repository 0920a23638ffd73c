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
mod rnn_weights;
mod target;
mod transfer;

pub use crate::graph::{Finish, Replay};
pub use conv::Conv;
pub use custom::{
    BodyError, CpuTask, CublasHandle, CudaStream, CudaTask, CudnnHandle, Custom, CustomOp,
    DevicePointer, OperandInfo,
};
pub use elementwise::{Add, CopyTensor, Fill};
pub use empty::Empty;
pub use gemm::Gemm;
pub use gpulanes_device::ops::rnn::{Cell, Part};
pub use rnn::{Rnn, RnnOutput};
pub use rnn_weights::{Direction, RnnSpec, RnnWeights};
pub use transfer::{Read, Upload};
