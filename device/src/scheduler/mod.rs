//! Takes tasks with their edges, and runs each on a free lane. It knows no op, plan, graph or tuner.
//!
//! A *lane* is a stream with a worker thread that issues tasks to it. An *edge* makes one task run
//! after another. A submitter *admits* a task: under a lock it gives the task its memory, its
//! edges and a *sequence number*. When the task's edges are released it is *ready*, and a worker
//! takes it. The worker records an event after a *batch* of tasks and polls that event. A lane
//! numbers its batches from one. One service thread for each device maps pages and shuts the device
//! down.
//!
//! # The phases of a task
//!
//! | phase | meaning |
//! |---|---|
//! | queued | The task is admitted and waits on the host. |
//! | issued | The task is on a lane's stream. |
//! | visible | An event is recorded after the task, and little work lies ahead of that event. Other lanes may now wait for it. |
//! | complete | The worker has seen that event finish. |
//!
//! # Rules
//!
//! 1. A task is admitted under the *admission lock* or a shard's lock, together with its memory. Workers never take those
//!    locks and never allocate device memory, so a task that is admitted always completes.
//! 2. A task has at most one *same-lane successor*, which continues its *chain*. That successor is ready
//!    once the task is issued. It goes to the task's lane, where it needs no event, provided that the
//!    lane has started nothing else. Every other successor is a *cross-lane successor*, and is ready
//!    once the task is visible. A same-lane successor that misses its lane becomes a cross-lane one.
//!    For example, if `b` and `c` both read what `a` writes, `b` follows `a` on its stream, and `c`
//!    goes to any free lane and waits there for the event after `a`.
//! 3. A lane waits only for events that are already recorded and that have little work ahead of them.
//!    This follows from rule 2. So a task that depends on a long task is either on that task's lane or
//!    still on the host, and it blocks no other lane.
//! 4. A lane starts a new chain only while it is *free*, which means that its estimated backlog is
//!    short. A lane with a *heavy* task in flight, one of over 50 µs, is *loaded*. It is free only
//!    if all lanes of its role are loaded. Loaded lanes share the device, so for rule 3 a loaded
//!    lane's work is multiplied by the number of loaded lanes of its role.
//! 5. A task that fails, is skipped or is cancelled passes through the same phases as any other, and
//!    waits for the same events. So it completes after its predecessors and after whatever it put on
//!    the stream. Its failure is recorded before it enters the issued phase, so the tasks that read its
//!    output see the failure in time to be skipped.
//! 6. A task's phase changes only under the task's own lock, and successors and wakers register under
//!    that lock. No thread holds the locks of two tasks, or runs a user's code under one.
//! 7. A thread that makes work available and a thread that goes to sleep each write first, then fence,
//!    and then read what the other wrote. So at least one of the two notices the other, and no wake-up
//!    is lost.
//! 8. Once the device is lost, workers make no more backend calls and fail every task. Such tasks may
//!    complete early, which is harmless because no task runs after them.
//! 9. A free lane takes urgent tasks first, and a normal chain yields its lane to them. Reserved lanes
//!    take only urgent tasks, and while a reserved lane is free, the other lanes leave urgent kernels
//!    to it. Every task that an urgent task waits for becomes urgent before that task is released.
//! 10. A task whose predecessor is on another device stays on the host until that predecessor is
//!     complete. Edges lead only to tasks that are already admitted, so rule 1 holds for any number of
//!     devices.
//! 11. Submitters that lack a slot or memory wait in order of priority and arrival. A later one goes ahead
//!     only with what the earlier ones do not need, so a waiter waits only for the work ahead of it. Memory
//!     that is set aside for a *reservation* goes only to requests within that reservation.
//! 12. A lane that takes a normal task which is not heavy also takes the ready tasks with an equal *share
//!     key*, and launches them together. Nothing waits for such company, but a lane briefly *holds back* from normal
//!     tasks while two others are launching the key that it launched last. The tasks pass through their phases
//!     separately, and each stays the tail of its own chain. The lane then continues those chains whose
//!     successors have one key, and leaves the others.
//! 13. A thread that is about to block for the only ready task issues it in place of a sleeping worker, and
//!     polls for a while. It then counts as that worker for all rules, and wakes the worker when it stops.
//!     It leaves the task's wakers to the worker.
//! 14. The pending tasks are kept in *shards*, which threads get in turn, each with a cache of blocks. The admission
//!     lock *lends* a shard to its thread, which then admits tasks under the shard's lock alone, as long as
//!     slots and blocks are at hand. A submitter takes the admission lock before it waits or fails, and that takes all
//!     shards back and empties their caches. No shard is lent while someone waits, a reservation lasts, a trace is on or
//!     the device is closed or serial. So rule 11 always sees the whole device.
//!
//! # The files
//!
//! Each file imports only files that come before it in this table, and a test checks that.
//!
//! | part | files |
//! |---|---|
//! | plain data | `cache_lines`, `shard_id`, `config`, `cost`, `failure`, `error`, `group`, `counters`, `trace`, `reservations` |
//! | signals and queues | `retry`, `waiters`, `status`, `mailbox`, `ready`, `finished` |
//! | tasks and edges | `job`, `task`, `remote`, `edges` |
//! | workers | `context`, `idle`, `chains`, `lane_stream`, `timeline`, `worker`, `lanes` |
//! | the admission lock | `shard`, `state`, `lock` |
//! | the other threads | `request`, `background`, `service`, `drop_thread` |
//! | the interface | `handle`, `start`, `lease`, `new_task`, `admit`, `allocation`, `admission`, `shard_admission`, `waiting`, `tracer` |
//! | the loom models | `models` |

mod admission;
mod admit;
mod allocation;
mod background;
mod cache_lines;
mod chains;
mod config;
mod context;
mod cost;
mod counters;
mod drop_thread;
mod edges;
mod error;
mod failure;
mod finished;
mod group;
mod handle;
mod idle;
mod job;
mod lane_stream;
mod lanes;
mod lease;
mod lock;
mod mailbox;
#[cfg(all(test, feature = "models"))]
mod models;
mod new_task;
mod ready;
mod remote;
mod request;
mod reservations;
mod retry;
mod service;
mod shard;
mod shard_admission;
mod shard_id;
mod start;
mod state;
mod status;
mod task;
mod timeline;
mod trace;
mod tracer;
mod waiters;
mod waiting;
mod worker;

pub use admit::{Admit, Requester};
pub use allocation::Admission;
pub(crate) use background::{Hooks, SchedulerHandle};
pub use cache_lines::RefCountPadding;
pub use config::{Config, Priority};
pub use counters::LaneCounts;
pub use edges::Edges;
pub use error::{Need, SubmitError, WaitReason};
pub use failure::{Cause, DeviceLoss, Failure, InputCheck, TaskLabel};
pub use group::Group;
pub use handle::{Scheduler, SchedulerStats};
pub use job::Job;
pub use lease::{Lease, Leases, Reserved};
pub use new_task::{Committed, NewTask};
pub use ready::LaneKind;
pub use reservations::ReservationId;
pub use retry::RetrySignal;
pub use service::PoolMemory;
pub use shard::Garbage;
pub use shard_admission::ShardAdmission;
pub use shard_id::{SHARDS, ShardId};
pub use task::{RemoteTask, Task, TaskId};
pub use trace::{Span, TraceLog, WaitTimes};
pub use tracer::Tracer;
pub use waiters::Ticket;
