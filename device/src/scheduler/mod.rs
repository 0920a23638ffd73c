//! Takes tasks with their edges, and runs each on a free lane.
//!
//! # A task's life
//!
//! | phase | meaning |
//! |---|---|
//! | queued | on the host |
//! | issued | on a lane's stream |
//! | visible | an event covers it, and little work lies ahead of that event |
//! | complete | the event was seen to finish |
//!
//! A worker records an event after a batch of tasks. The batch with its event is a *mark*, and a
//! lane numbers its marks from one.
//!
//! # Rules
//!
//! 1. Tasks take their place under the admission lock, with their memory. Workers never take that lock
//!    and never allocate device memory, so a task that has its place always completes.
//! 2. A task has at most one *heir*: a successor that continues its chain. The heir is ready once
//!    the task is issued, and goes to the same lane for as long as that lane has started nothing
//!    else. Every other successor is a *follower*, and is ready once the task is visible. An heir
//!    that misses its lane becomes a follower.
//! 3. So a lane waits only on events that are already recorded, and only behind little work. What
//!    depends on a long task is on that task's lane or on the host.
//! 4. A lane starts a new chain only while it is free: its estimated backlog is short. A lane with a
//!    sizeable task in flight is *loaded*, and free only if all lanes of its role are loaded. For rule 3,
//!    its work counts once for each loaded lane of that role, since they share the device.
//! 5. A failed, skipped or cancelled task passes through the same phases, waits included. It completes after
//!    its predecessors and after whatever it enqueued. Its failure is set before it is issued, so
//!    its readers see it in time to be skipped.
//! 6. A task's phase changes only under its own lock, and successors and wakers register under that
//!    lock. No thread holds two tasks' locks, or runs a user's code under one.
//! 7. Whoever makes work available and whoever goes to sleep each write first, then fence, then read
//!    what the other wrote. One of the two always notices.
//! 8. Once the device is lost, workers call the backend no more and fail every task. Nothing runs
//!    after that, so it is harmless that such tasks complete early.
//! 9. A free lane takes urgent tasks first, and a normal chain gives way to them. Reserved lanes take
//!    nothing else, and while one of those is free, the others leave urgent kernels to it. What an
//!    urgent task waits for becomes urgent before that task is released.
//! 10. A predecessor on another device holds a task on the host until it is complete. Edges only lead
//!     to tasks that have their place already, so rule 1 holds for any number of devices.

mod admission;
mod board;
mod borrow;
mod cache_lines;
mod cost;
mod disposal;
mod failure;
mod handle;
mod keeper;
mod ledger;
mod loss;
mod meter;
#[cfg(all(test, feature = "models"))]
mod models;
mod remote;
mod seeker;
mod signal;
mod task;
mod timeline;
mod trace;
mod worker;

pub use admission::{Admission, Committed, Edges, Lease, SubmitError, WaitReason};
pub use board::LaneKind;
pub use cache_lines::{RefCountPadding, prefetch};
pub use failure::{Cause, Failure, Group, TaskLabel};
pub use handle::{Config, Scheduler, SchedulerStats};
pub(crate) use handle::{Hooks, SchedulerHandle};
pub use keeper::PoolMemory;
pub use loss::DeviceLoss;
pub use meter::LaneCounts;
pub use remote::RemoteTask;
pub use signal::RetrySignal;
pub use task::{Job, Priority, Task, TaskId};
pub use trace::{Span, TraceLog, Tracer, WaitTimes};
