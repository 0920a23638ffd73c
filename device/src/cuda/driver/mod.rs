//! NVIDIA's driver: its functions and statuses, its GPUs, and owners of contexts, streams and events.

mod api;
mod call;
mod context;
mod gpu;
mod load;
mod stream;

pub(crate) use call::{check, driver, driver_has, driver_status, status};
pub(crate) use context::Context;
pub(crate) use gpu::is_forked;
pub use gpu::{GpuInfo, driver_version, gpus};
pub(crate) use load::api;
pub(crate) use stream::{Event, Stream};
