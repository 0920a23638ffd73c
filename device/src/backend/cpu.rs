//! The CPU as a [`Backend`]. Its lanes are threads: a worker runs each task as it issues it.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Backend, Lanes, Op, Progress, Stream};
use crate::cpu::{Host, memory, memory_bytes, poison};
use crate::error::DeviceError;
use crate::memory::Memory;
use crate::tensor::{Operand, View};

/// The unit in which memory is mapped. It is a multiple of the page size of every system that Rust
/// runs on.
const PAGE: usize = 64 << 10;

/// The host's cores and memory as a [`Backend`].
#[derive(Debug, Default)]
pub struct CpuDevice;

impl Backend for CpuDevice {
    fn name(&self) -> String {
        "CPU".into()
    }

    fn default_memory_limit(&self) -> usize {
        memory_bytes() / 2
    }

    fn page_size(&self) -> usize {
        PAGE
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn Memory>, DeviceError> {
        Ok(Box::new(memory::HostMemory::reserve(bytes)?))
    }

    fn open_streams(&self, lanes: Lanes) -> Result<Vec<Box<dyn Stream>>, DeviceError> {
        Ok((0..lanes.total()).map(|_| Box::new(CpuStream::default()) as _).collect())
    }

    fn is_synchronous(&self) -> bool {
        true
    }
}

/// A lane of the CPU device. Its work has finished before an event is recorded after it, so events
/// need no state.
#[derive(Default)]
struct CpuStream {
    stamps: VecDeque<Instant>,
}

impl Stream for CpuStream {
    unsafe fn launch(
        &mut self,
        op: &dyn Op,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller meets this function's contract, and this device's addresses are the
        // host's.
        op.run_on_cpu(unsafe { Host::new(operands) })?;
        Ok(Progress::Issued)
    }

    unsafe fn poison(&mut self, view: &View) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract.
        unsafe { poison(view) };
        Ok(())
    }

    fn stamp(&mut self) -> Result<(), DeviceError> {
        self.stamps.push_back(Instant::now());
        Ok(())
    }

    fn take_stamp(&mut self) -> Result<Instant, DeviceError> {
        Ok(self.stamps.pop_front().expect("each stamp is read once"))
    }

    fn record(&mut self, _: usize) -> Result<(), DeviceError> {
        Ok(())
    }

    fn wait(&mut self, _: usize, _: usize) -> Result<(), DeviceError> {
        Ok(())
    }

    fn is_finished(&mut self, _: usize) -> Result<bool, DeviceError> {
        Ok(true)
    }
}
