//! Moves elements between the host and one operand, in row-major order of their indices.
//!
//! On a GPU a transfer goes through its copy lane's staging memory, a piece for each launch. Data that is
//! pinned already is read in place.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::{NoUninit, Pod, cast_slice, cast_slice_mut};
use parking_lot::Mutex;

use crate::backend::{GpuLane, Op, Progress};
use crate::cpu::Host;
use crate::cuda::staging::{PIECE, Sink};
use crate::error::DeviceError;
use crate::graph::fitted;
use crate::tensor::{Geometry, Operand, View};

/// Estimates the time of a transfer in either direction.
pub fn cost(bytes: usize) -> Duration {
    const BYTES_PER_MICROSECOND: u64 = 10_000;
    Duration::from_micros(5 + bytes as u64 / BYTES_PER_MICROSECOND)
}

/// Writes host data to its operand.
pub struct Upload<T, D> {
    data: D,
    element: PhantomData<fn() -> T>,
}

impl<T: NoUninit, D: AsRef<[T]>> Upload<T, D> {
    /// Creates the op. `T` must be a byte, or have the size of the operand's dtype.
    pub fn new(data: D) -> Self {
        let element = PhantomData;
        Self { data, element }
    }

    fn bytes_for(&self, view: &View) -> Result<&[u8], DeviceError> {
        fitted(cast_slice(self.data.as_ref()), view)
    }
}

impl<T: NoUninit, D: AsRef<[T]> + Send + Sync + 'static> Op for Upload<T, D> {
    fn name(&self) -> &str {
        "upload"
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        host.scatter(0, 0, self.bytes_for(&host.operands()[0])?);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError> {
        let piece = Piece::new(&operands[0], resume);
        if piece.bytes.is_empty() {
            return Ok(Progress::Issued);
        }
        let bytes = self.bytes_for(piece.view)?;
        if let Some(pinned) = lane.pinned_address(bytes, piece.view.dtype.size()) {
            let rest = Piece { bytes: resume..bytes.len(), ..piece };
            // SAFETY: the caller meets this function's contract. This op owns the data, which nothing can
            // change or free while a shared borrow of it could last.
            return unsafe { rest.issue(lane, &rest.staged_at(pinned + resume), rest.view) };
        }
        let staging = lane.staging()?;
        let Some(staged) = staging.take(piece.bytes.len()) else {
            return Ok(Progress::Blocked);
        };
        // SAFETY: the caller meets this function's contract, and the staging memory has room for the piece.
        unsafe {
            staging.send(staged, &bytes[piece.bytes.clone()]);
            piece.issue(lane, &piece.staged_at(staged), piece.view)
        }
    }
}

/// Reads its operand into a vector.
pub struct Download<T>(Arc<Received<T>>);

/// What a [`Download`] has read. It is complete once the task has succeeded.
#[derive(Default)]
pub struct Received<T>(Mutex<Vec<T>>);

impl<T: Pod> Download<T> {
    /// Creates the op and the receiver of its data. `T` must be a byte, or have the size of the
    /// operand's dtype.
    pub fn new() -> (Self, Arc<Received<T>>) {
        let received = Arc::new(Received(Mutex::new(Vec::new())));
        (Self(received.clone()), received)
    }
}

impl<T> Received<T> {
    /// Takes the elements out.
    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock())
    }

    fn reserve(&self, len: usize) -> Result<(), DeviceError> {
        let call = "allocating the host's copy";
        (self.0.lock().try_reserve_exact(len)).map_err(|_| DeviceError::OutOfMemory { call })
    }
}

impl<T: Pod + Send> Sink for Received<T> {
    fn append(&self, bytes: &[u8]) {
        self.0.lock().extend_from_slice(cast_slice(bytes));
    }
}

impl<T: Pod + Send> Op for Download<T> {
    fn name(&self) -> &str {
        "read"
    }

    fn run_on_cpu(&self, host: Host<'_>) -> Result<(), DeviceError> {
        let len = host.operands()[0].bytes() / size_of::<T>();
        self.0.reserve(len)?;
        let mut values = self.0.0.lock();
        values.resize(len, T::zeroed());
        host.gather(0, 0, cast_slice_mut(&mut values));
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError> {
        let piece = Piece::new(&operands[0], resume);
        if piece.bytes.is_empty() {
            return Ok(Progress::Issued);
        }
        if resume == 0 {
            self.0.reserve(piece.view.bytes() / size_of::<T>())?;
        }
        let Some(staged) = lane.staging()?.take(piece.bytes.len()) else {
            return Ok(Progress::Blocked);
        };
        // SAFETY: the caller meets this function's contract, and the staging memory has room for
        // the piece.
        unsafe {
            let progress = piece.issue(lane, piece.view, &piece.staged_at(staged))?;
            lane.staging()?.receive(staged, piece.bytes.len(), self.0.clone());
            Ok(progress)
        }
    }
}

/// Returns the ops that move a view from one device to another through the host. The task of the
/// second starts only when that of the first has succeeded.
pub fn between_devices() -> [Arc<dyn Op>; 2] {
    let (download, received) = Download::<u8>::new();
    [
        Arc::new(download),
        Arc::new(Upload::new(DownloadedBytes { received, bytes: OnceLock::new() })),
    ]
}

struct DownloadedBytes {
    received: Arc<Received<u8>>,
    bytes: OnceLock<Vec<u8>>,
}

impl AsRef<[u8]> for DownloadedBytes {
    fn as_ref(&self) -> &[u8] {
        self.bytes.get_or_init(|| self.received.take())
    }
}

/// The part of a transfer that one launch moves.
struct Piece<'a> {
    view: &'a View,
    /// The piece's range within the host's copy.
    bytes: Range<usize>,
}

impl<'a> Piece<'a> {
    fn new(view: &'a View, start: usize) -> Self {
        let bytes = start..view.bytes().min(start + PIECE);
        Self { view, bytes }
    }

    /// Returns a view of the host's whole copy, placed so that this piece of it lies at `address`.
    fn staged_at(&self, address: usize) -> View {
        View {
            address: address.wrapping_sub(self.bytes.start),
            dtype: self.view.dtype,
            geometry: Geometry::contiguous(self.view.dims()),
        }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`], for this piece of both views.
    unsafe fn issue(
        &self,
        lane: &GpuLane,
        from: &View,
        to: &View,
    ) -> Result<Progress, DeviceError> {
        let Range { start, end } = self.bytes;
        if self.view.geometry.is_contiguous() {
            let [from, to] = [from, to].map(|view| view.address.wrapping_add(start));
            // SAFETY: the caller meets this function's contract.
            unsafe { lane.copy_bytes(from, to, end - start) }?;
        } else {
            let size = self.view.dtype.size();
            // SAFETY: the caller meets this function's contract. Kernels reach staging memory by
            // its host address.
            unsafe { lane.copy_range(from, to, start / size..end / size) }?;
        }
        Ok(match end == self.view.bytes() {
            true => Progress::Issued,
            false => Progress::Until(end),
        })
    }
}
