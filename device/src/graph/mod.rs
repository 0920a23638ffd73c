//! Recorded tasks, replayed as one task. On a GPU that is one CUDA graph.
//!
//! A [`Script`] is what was recorded. A [`Program`] is a script with its redundant edges removed
//! and its intermediates laid out in one block of memory, the *arena*. An *instance* is a program on
//! an arena, which on a GPU is a CUDA graph that uses that arena's addresses. A [`Replayer`] keeps the
//! instances of a program, so that several replays can run at once.
//!
//! # Rules
//!
//! 1. Two intermediates share bytes only if every user of one precedes every user of the other. So
//!    the memory layout never adds an edge to the graph.
//! 2. An arena runs one replay at a time. The worker chooses the instance when it issues the
//!    replay, so a replay that is still waiting on the host blocks no other.
//! 3. A replay holds the arena of every instance that it may choose, as any task holds its blocks.
//! 4. Instances are a cache, and are evicted before a request for memory fails: first the spare ones,
//!    and then the first instances of other graphs, from the least recently used on.
//! 5. Exclusive steps follow each other, and a replay that has any runs under the GPU's mutex for
//!    persistent kernels.
//! 6. The replayers of a *family* put their instances on each other's arenas. An arena that is too small for a
//!    new instance is *outgrown*: its instances are made again on a larger one in the background, and serve
//!    until then.
#![allow(unsafe_code, reason = "issues recorded steps on an instance's memory")]

mod arena;
mod capture;
mod capture_thread;
mod copy_node;
mod dot;
mod family;
mod host;
mod instance;
mod layout;
mod migration;
mod profile;
mod program;
mod replay;
mod replayer;
mod replayers;
mod timing;

pub use arena::Arena;
pub(crate) use capture::{BoundTask, CapturedGraph};
pub(crate) use host::fitted;
pub use host::{Binding, MAX_HOST_BYTES, staged_bytes};
pub use profile::{Profiler, TaskProfile};
pub use program::{Argument, MAX_STEPS, OperandCopy, Program, Region, Script, Step};
pub use replayer::{InstancePin, InstancePolicy, ReplayBody, Replayer, ReplayerFamily};
pub use replayers::Replayers;
pub(crate) use timing::{SingleRun, time_graph};
