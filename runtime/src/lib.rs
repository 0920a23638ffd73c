//! A runtime that keeps one GPU full of small work.
//!
//! Tasks declare what they read and write. The runtime infers their order, runs independent ones on
//! parallel CUDA streams, and owns all memory in flight. The caller never chooses a stream, records
//! an event or frees memory by hand.
//!
//! ```
//! use gpulanes::Runtime;
//!
//! # fn main() -> Result<(), gpulanes::Error> {
//! let rt = Runtime::builder().lanes(8).build()?; // A GPU if there is one, else the CPU.
//! let x = rt.upload(vec![1f32; 2 * 4 * 4], [1, 2, 4, 4])?;
//! let wide = rt.upload(vec![0.5f32; 2 * 3 * 3], [1, 2, 3, 3])?;
//! let narrow = rt.upload(vec![1f32, 2.0], [1, 2, 1, 1])?;
//!
//! let a = rt.conv(&x, &wide).padding([1, 1]).relu().submit()?; // Returns at once.
//! let b = rt.conv(&x, &narrow).submit()?; // Overlaps with `a`.
//! let sum = rt.add(&a, &b).submit()?; // Waits for both, on the device.
//!
//! let values: Vec<f32> = sum.read().wait()?; // Or `.await`.
//! assert_eq!(values[..2], [7.0, 9.0]);
//! # Ok(()) }
//! ```
//!
//! # Submitting
//!
//! Every op in [`ops`] is a builder that ends in one of three ways.
//!
//! | | when the queue is full, or a plan or memory is still being made |
//! |---|---|
//! | `submit` | blocks |
//! | `try_submit` | hands the work back in [`TrySubmitError::Busy`] |
//! | `submit_async` | awaits; dropped before it resolves, it submits nothing |
//!
//! Results equal those of running the tasks one by one in the order in which these calls succeed.
//! Any handle or future may be dropped at any moment, on any thread: submitted work keeps running,
//! and keeps its memory until it has finished.
//!
//! # Errors
//!
//! An invalid call is refused at submit, and affects nothing that is queued. A task that fails
//! later marks its outputs as failed. Tasks that read them are skipped, with an error that names
//! the failed task. Overwriting an output clears the mark, and all other work keeps running.
//! [`Scope::flush`] also reports failures that no future has reported.
//!
//! # Embedding
//!
//! A [`Scope`] gives a request's tasks a device, a [`Priority`], a deadline and [`Token`]s, and cancels
//! them. [`Completion::on_finish`] and [`Scope::host_task`] serve engines that have no executor.
//! [`Scope::import`] and [`Scope::export`] share memory with other CUDA code.

mod builder;
mod checkpoint;
mod derived;
mod devices;
mod element;
mod error;
mod futures;
mod graph;
mod installation;
mod nesting;
pub mod ops;
mod order;
mod pinned;
mod reservation;
mod reserved;
mod runtime;
mod scope;
mod shape;
mod stats;
mod submit;
mod tensor;
mod token;
mod trace;

pub use builder::{DeviceKind, RuntimeBuilder};
pub use checkpoint::Checkpoint;
pub use element::Element;
pub use error::{Error, TrySubmitError};
pub use futures::{Completion, Reading, block_on};
pub use gpulanes_device::graph::TaskProfile;
pub use gpulanes_device::plan::Objective;
pub use gpulanes_device::{CacheStats, DType, Priority, TaskLabel};
pub use graph::{Graph, Recording, SharedArenas};
pub use half::{bf16, f16};
pub use installation::{Gpu, Installation, Library, LibraryFile};
pub use pinned::Pinned;
pub use reservation::{Reservation, Reserve};
pub use runtime::Runtime;
pub use scope::Scope;
pub use shape::Layout;
pub use stats::{LaneStats, Stats};
pub use tensor::Tensor;
pub use token::Token;
pub use trace::{Trace, Tracing};
