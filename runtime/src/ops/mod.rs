//! The builders of tasks. The methods of [`Scope`](crate::Scope) make them.
//!
//! A builder owns handles on its operands, and checks nothing until it is submitted. Unless an op
//! says otherwise, all its operands have one dtype, and it computes in `f32` or, given that, in `f64`.

mod attention;
mod compute;
mod conv;
mod ctc;
mod custom;
mod elementwise;
mod empty;
mod epilogue;
mod export;
mod expression;
mod gemm;
mod handles;
mod import;
mod kernel;
mod rnn;
mod target;
mod transfer;

pub use crate::graph::{Finish, HostReplay, HostReplayed, Replay, ReplayInput};
pub use attention::Attention;
pub use compute::*;
pub use conv::*;
pub use ctc::{CtcDecode, CtcDecoded, CtcLoss, CtcReduction};
pub use custom::{BodyError, CpuTask, CudaTask, Custom, CustomOp, OperandInfo};
pub use elementwise::{Add, CopyTensor, Fill};
pub use empty::Empty;
pub use export::{Export, Exported, Exporting};
pub use expression::Expr;
pub use gemm::*;
pub use handles::{CublasHandle, CudaEvent, CudaStream, CudnnHandle, DevicePointer};
pub use import::{Handover, Import};
pub use kernel::{Compile, Kernel, KernelNumber, Launch};
pub use rnn::*;
pub use target::Output;
pub use transfer::{Read, Upload};
