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
mod device;
mod error;
mod folders;
pub mod graph;
pub mod ops;
mod planner;
mod scheduler;
mod sync;
mod tensor;
mod threads;
pub mod tune;

pub use backend::{
    Backend, EVENTS_PER_LANE, Lanes, MIN_BLAS_WORKSPACE, Memory, Op, Progress, Role, Stream, Timing,
};
pub use device::{Device, PlanConfig, Stats};
pub use error::{CudaVersion, DeviceError, LoadError};
pub use gpulanes_pool::BlockId;
pub use ops::CacheStats;
pub use planner::Answer;
pub use scheduler::{
    Admission, Cause, Committed, Config, DeviceLoss, Edges, Failure, Group, Job, LaneCounts,
    LaneKind, Lease, PoolMemory, Priority, RefCountPadding, RemoteTask, RetrySignal, Scheduler,
    SchedulerStats, Span, SubmitError, Task, TaskId, TaskLabel, TraceLog, Tracer, WaitReason,
    WaitTimes, prefetch,
};
pub use tensor::{Access, DType, Dims, Geometry, MAX_RANK, Operand, TensorDesc, View, dims_of};
pub use threads::{WouldDeadlock, block_on, may_block};
