//! Lanes, dispatch to free lanes, and the CUDA and CPU devices.
//!
//! **Internal to `gpulanes`**: this crate changes without notice.
//!
//! This layer executes and trusts its caller. The `gpulanes` crate checks shapes and works out which
//! task must follow which; here a task arrives with its edges, and the only errors are those nobody
//! could foresee. One dispatcher, [`Device`], drives any [`Backend`]: [`cuda::GpuDevice`],
//! [`cpu::CpuDevice`], or the simulated device of the tests.

mod backend;
pub mod cpu;
pub mod cuda;
mod error;
mod folders;
pub mod graph;
pub mod ops;
mod scheduler;
mod sync;
mod tensor;
pub mod tune;

pub use backend::{
    Backend, EVENTS_PER_LANE, Lanes, MIN_BLAS_WORKSPACE, Memory, Op, Progress, Role, Stream,
};
pub use error::DeviceError;
pub use gpulanes_pool::BlockId;
pub use scheduler::{
    Answer, CacheStats, Cause, Committed, Config, Device, Edges, Failure, Gap, Group, Intake, Job,
    LaneKind, LaneUse, Lease, Loss, PoolMemory, Priority, Refusal, RemoteTask, Room, Span, Stalls,
    Stats, Task, TaskId, TaskLabel, Timing, TraceLog, Tracer, Want, WouldDeadlock, block_on,
    may_block, prefetch,
};
pub use tensor::{Access, DType, Dims, Geometry, MAX_RANK, Operand, TensorDesc, View, dims_of};
