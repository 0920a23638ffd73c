//! An open GPU: its context, its libraries, and what its lanes share.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::clock::ClockReference;
use super::driver::{Context, GpuInfo, Stream};
use super::host_copy::HostCopier;
use super::libraries::Libraries;
use super::memory::{self, PagedMemory};
use super::mutex::GpuMutex;
use super::pinned::PinnedPool;
use crate::error::DeviceError;
use crate::memory::Memory;

pub(crate) struct Gpu {
    context: Arc<Context>,
    pub(crate) libraries: &'static Libraries,
    pub(super) persistent_kernels: Arc<GpuMutex>,
    pub(crate) copier: Arc<HostCopier>,
    pub(crate) pinned: Arc<PinnedPool>,
    /// The unit in which memory is mapped.
    pub(crate) page_size: usize,
    /// The point from which time stamps count.
    pub(super) clock_origin: Mutex<Option<Arc<ClockReference>>>,
}

impl Gpu {
    /// Opens the GPU. Libraries are looked for in `library_folder` first.
    pub(crate) fn open(ordinal: usize, library_folder: Option<&Path>) -> Result<Self, DeviceError> {
        let context = Context::retain(ordinal)?;
        let libraries = Libraries::load(library_folder)?;
        libraries.cublas()?;
        Ok(Self {
            page_size: memory::page_size(&context)?,
            persistent_kernels: GpuMutex::for_persistent_kernels(&context)?,
            copier: Arc::new(HostCopier::new()),
            pinned: PinnedPool::new(&context),
            context,
            libraries,
            clock_origin: Mutex::new(None),
        })
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn info(&self) -> &GpuInfo {
        &self.context.info
    }

    /// Reserves `bytes` of addresses, with no memory behind them.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<Box<dyn Memory>, DeviceError> {
        Ok(Box::new(PagedMemory::reserve(&self.context, bytes, self.page_size)?))
    }

    /// Relates the GPU's clock to the host's. It waits for `stream`, whose context is current.
    pub(crate) fn set_clock(&self, stream: &Stream) -> Result<(), DeviceError> {
        *self.clock_origin.lock() = Some(ClockReference::now(stream)?);
        Ok(())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.pinned.close();
    }
}
