//! Lanes, scheduling, kernels and ops, for the CUDA and CPU devices.
//!
//! **Internal to `gpulanes`**: this crate changes without notice.
//!
//! This layer executes and trusts its caller. The `gpulanes` crate checks shapes and works out which
//! task must follow which. Here a task arrives with its edges, and the only errors are those that nobody
//! could foresee. One [`Scheduler`] drives any [`Backend`]: a [`GpuDevice`], the [`CpuDevice`], or the
//! simulated device of the tests.
//!
//! Each module uses only those before it in this order: `error`, `fork`, `sync`, `wakers`,
//! `folders`, `threads`, `background`, `memory`, `tensor`, `expr`, `cuda`, `cpu`, `kernel`, `backend`,
//! `scheduler`, `graph`, `plan`, `ops`, `device`. `docs/architecture.md` explains them.

#[cfg(not(target_os = "linux"))]
compile_error!("gpulanes runs only on Linux; on Windows, build it under WSL 2");

mod backend;
mod background;
pub mod cpu;
pub mod cuda;
mod device;
mod error;
pub mod expr;
mod folders;
mod fork;
pub mod graph;
pub mod kernel;
mod memory;
pub mod ops;
pub mod plan;
mod scheduler;
mod sync;
mod tensor;
mod threads;
mod wakers;

pub use backend::{
    Backend, CpuDevice, EVENTS_PER_LANE, GpuDevice, GpuLane, GpuSettings, Lanes, Launch,
    MIN_BLAS_WORKSPACE, Memory, Op, Progress, Role, Stream, Timing, elementwise_cost,
};
pub use background::CacheStats;
pub use crossbeam::utils::CachePadded;
pub use device::{Device, Stats};
pub use error::{CudaVersion, DeviceError, LoadError};
pub use fork::Process;
pub use gpulanes_pool::Hold;
pub use scheduler::{
    Admission, Admit, Cause, Committed, Config, DeviceLoss, Edges, Failure, Garbage, Group,
    InputCheck, Job, LaneCounts, LaneKind, Lease, Leases, Need, NewTask, PoolMemory, Priority,
    RefCountPadding, RemoteTask, Requester, ReservationId, Reserved, RetrySignal, SHARDS,
    Scheduler, SchedulerStats, ShardAdmission, ShardId, Span, SubmitError, Task, TaskId, TaskLabel,
    Ticket, TraceLog, Tracer, WaitReason, WaitTimes,
};
pub use tensor::{Access, DType, Dims, Geometry, MAX_RANK, Operand, TensorDesc, View, dims_of};
pub use threads::{WouldDeadlock, block_on, may_block, poll_until};
pub use wakers::Wakers;
