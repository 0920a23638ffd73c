//! Tensors, and views of them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gpulanes_device::ops::interop::Owner;
use gpulanes_device::{DType, Geometry, Lease, RefCountPadding, Task, View};

use crate::derived::CachedCopies;
use crate::devices::Core;
use crate::error::{Error, check_dtype};
use crate::futures::{Completion, Reading};
use crate::order::{Footprint, History, Writer};
use crate::{Element, Scope, shape};

/// Where a buffer's elements are.
pub(crate) enum Memory {
    Pool(Lease),
    /// The memory belongs to other code.
    Imported {
        address: usize,
        owner: Arc<Owner>,
    },
    /// The buffer exists only during replays of a graph. The addresses of its views are offsets
    /// from its start.
    Recorded {
        recording: u64,
        index: usize,
    },
}

impl Memory {
    fn start(&self) -> usize {
        match self {
            Self::Pool(lease) => lease.address(),
            Self::Imported { address, .. } => *address,
            Self::Recorded { .. } => 0,
        }
    }
}

/// One block of memory, shared by all views of it.
pub(crate) struct Buffer {
    pub(crate) memory: Memory,
    pub(crate) history: History,
    pub(crate) version: AtomicU64,
    pub(crate) copies: CachedCopies,
    pub(crate) core: Arc<Core>,
    /// The number of elements.
    pub(crate) len: usize,
}

#[repr(C)]
pub(crate) struct Inner {
    _padding: RefCountPadding,
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) view: View,
    pub(crate) footprint: Footprint,
}

/// Elements on a device, which tasks may still be writing.
///
/// A clone or a view aliases the same memory; [`Scope::copy`] copies. The memory returns to the pool
/// when the last handle is gone and the last task that uses it has finished. Dropping never blocks.
#[derive(Clone)]
pub struct Tensor(pub(crate) Arc<Inner>);

impl Tensor {
    /// A tensor that fills `memory`. If there is a `writer`, it writes the whole tensor.
    pub(crate) fn new(
        core: &Arc<Core>,
        memory: Memory,
        dtype: DType,
        geometry: &Geometry,
        writer: Option<&Task>,
    ) -> Self {
        let (len, address) = (geometry.len(), memory.start());
        let footprint = Footprint::whole(len);
        let buffer = Arc::new(Buffer {
            memory,
            history: History::new(len, &footprint, writer),
            version: AtomicU64::new(writer.is_some().into()),
            copies: CachedCopies::default(),
            core: core.clone(),
            len,
        });
        Self::of(buffer, View { address, dtype, geometry: *geometry }, footprint)
    }

    /// A view of `buffer`. `footprint` must cover the view.
    #[inline]
    pub(crate) fn of(buffer: Arc<Buffer>, view: View, footprint: Footprint) -> Self {
        Self(Arc::new(Inner { _padding: RefCountPadding::default(), buffer, view, footprint }))
    }

    /// The index of the device that the tensor lives on, as [`Scope::on`] takes it. `None` stands
    /// for [`Scope::on_host`].
    pub fn device(&self) -> Option<usize> {
        self.0.buffer.core.number()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.view.dtype
    }

    /// The logical extents, such as `[N, C, H, W]`, whatever the layout.
    pub fn shape(&self) -> &[usize] {
        self.0.view.dims()
    }

    /// The distance in elements between neighbours along each axis.
    pub fn strides(&self) -> &[usize] {
        &self.geometry().strides
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.geometry().len()
    }

    /// Whether an extent is zero.
    pub fn is_empty(&self) -> bool {
        self.geometry().is_empty()
    }

    /// A number that grows whenever a task is submitted that writes any view of this tensor's
    /// buffer. A value computed from the buffer is up to date for as long as this stays the same.
    pub fn version(&self) -> u64 {
        self.0.buffer.version.load(Ordering::Acquire)
    }

    /// A view of the indices `start..start + len` along `axis`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self, Error> {
        let shape = self.shape();
        let fits = |&extent: &usize| start.checked_add(len).is_some_and(|end| end <= extent);
        if !shape.get(axis).is_some_and(fits) {
            let problem =
                format_args!("{shape:?} has no {len} indices from {start} on along axis {axis}");
            return Err(Error::shape("narrow", problem));
        }
        Ok(self.part(self.0.view.narrow(axis, start, len)))
    }

    /// A view of every `step`th index of `range` along `axis`.
    ///
    /// Tasks on the view neither wait for the elements in its gaps nor inherit their errors.
    pub fn slice(&self, axis: usize, range: Range<usize>, step: usize) -> Result<Self, Error> {
        let extent = self.shape()[self.checked_axis("slice", axis)?];
        if step == 0 || range.start > range.end || range.end > extent {
            return Err(Error::shape(
                "slice",
                format_args!(
                    "{:?} has no indices {range:?} in steps of {step} along axis {axis}",
                    self.shape()
                ),
            ));
        }
        let mut view = self.0.view.narrow(axis, range.start, range.len().div_ceil(step));
        view.geometry.strides[axis] *= if range.len() > step { step } else { 1 };
        Ok(self.part(view))
    }

    /// Splits the tensor along `axis` into consecutive views with these extents, which must add up
    /// to the axis's extent.
    pub fn split(&self, axis: usize, extents: impl AsRef<[usize]>) -> Result<Vec<Self>, Error> {
        let (extents, whole) = (extents.as_ref(), self.shape()[self.checked_axis("split", axis)?]);
        if extents.iter().try_fold(0usize, |sum, &extent| sum.checked_add(extent)) != Some(whole) {
            return Err(Error::shape(
                "split",
                format_args!("{extents:?} do not make up axis {axis} of {:?}", self.shape()),
            ));
        }
        let part = |start: &mut usize, &extent: &usize| {
            Some(self.narrow(axis, std::mem::replace(start, *start + extent), extent))
        };
        extents.iter().scan(0, part).collect()
    }

    /// A view with two axes exchanged.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self, Error> {
        let (a, b, mut geometry) = (
            self.checked_axis("transpose", a)?,
            self.checked_axis("transpose", b)?,
            *self.geometry(),
        );
        geometry.dims.swap(a, b);
        geometry.strides.swap(a, b);
        Ok(self.rearranged(geometry))
    }

    /// A view whose axis `i` is this tensor's axis `order[i]`.
    pub fn permute(&self, order: impl AsRef<[usize]>) -> Result<Self, Error> {
        let (order, Geometry { dims, strides }) = (order.as_ref(), self.geometry());
        if order.len() != dims.len() || !(0..dims.len()).all(|axis| order.contains(&axis)) {
            let problem = format_args!("{order:?} is not an order of the axes of {dims:?}");
            return Err(Error::shape("permute", problem));
        }
        Ok(self.rearranged(Geometry {
            dims: order.iter().map(|&axis| dims[axis]).collect(),
            strides: order.iter().map(|&axis| strides[axis]).collect(),
        }))
    }

    /// A view of the same elements, in the same row-major order, with another shape. It never
    /// copies, so it fails where strides cannot express that.
    ///
    /// Slices of the result are tracked element by element, like any other view. For example, tasks
    /// on different columns of a reshaped vector are independent.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self, Error> {
        let (new, Geometry { dims, strides }) = (shape.as_ref(), self.geometry());
        shape::check("reshape", new)?;
        if new.iter().product::<usize>() != self.len() {
            let problem = format_args!("{dims:?} and {new:?} differ in their number of elements");
            return Err(Error::shape("reshape", problem));
        }
        let geometry = self.geometry().reshaped(new).ok_or_else(|| {
            let problem = format_args!(
                "{dims:?} with strides {strides:?} has no view of shape {new:?}; copy it to the \
                 row-major layout first"
            );
            Error::shape("reshape", problem)
        })?;
        Ok(self.rearranged(geometry))
    }

    /// Calls [`Scope::read`] in the outermost scope, so the read has normal priority and no
    /// deadline.
    #[track_caller]
    pub fn read<T: Element>(&self) -> Reading<T> {
        Scope::bare(self.0.buffer.core.clone()).read(self)
    }

    /// Resolves when the tasks submitted so far to write these elements have finished.
    pub fn ready(&self) -> Completion {
        let Inner { buffer, footprint, .. } = &*self.0;
        if let Err(error) = buffer.core.check_process() {
            return Completion::refused(error);
        }
        if self.is_recorded() {
            return Completion::refused(Error::outside_recording("ready", "the tensor"));
        }
        let mut writers = smallvec::SmallVec::new();
        let found =
            buffer.history.for_each_writer(footprint, |writer| writers.push(writer.clone()));
        match found {
            Ok(()) => Completion::of_writers(&buffer.core.device, writers),
            Err(_) => Completion::refused(Error::never_written("ready", "the tensor")),
        }
    }

    /// Whether [`Tensor::ready`] would succeed at once. A task that reads the tensor then neither waits for its
    /// writers nor fails with them.
    pub fn is_ready(&self) -> bool {
        let Inner { buffer, footprint, .. } = &*self.0;
        let mut are_done = true;
        let check =
            |writer: &Writer| are_done &= writer.task.is_complete() && writer.failure().is_none();
        buffer.core.check_process().is_ok()
            && !self.is_recorded()
            && buffer.history.for_each_writer(footprint, check).is_ok()
            && are_done
    }

    /// Lets later tasks read what these elements held before any write that is cancelled, late or
    /// skipped. Such a write changes no memory, but otherwise fails every reader of its output.
    ///
    /// The call does not wait. It covers the writes submitted so far, finished or not, and one that
    /// does run takes effect as usual. Elements keep their error if no task has written them, or if
    /// the last task that started to write them failed. Readers that were submitted earlier still
    /// fail. The [`version`](Self::version) grows if a write was accepted or is still pending.
    ///
    /// ```
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = gpulanes::Runtime::builder().build()?;
    /// let (table, request) = (rt.upload([1f32, 2.0], [2])?, rt.scope());
    /// request.fill(&table.narrow(0, 0, 1)?, 9.0).submit()?;
    /// request.cancel();
    /// table.accept_old_contents()?;
    /// let values = table.read::<f32>().wait()?;
    /// assert!(values == [1.0, 2.0] || values == [9.0, 2.0]);
    /// # Ok(()) }
    /// ```
    pub fn accept_old_contents(&self) -> Result<(), Error> {
        let Inner { buffer, footprint, .. } = &*self.0;
        buffer.core.check_process()?;
        if self.is_recorded() {
            return Err(Error::outside_recording("accept_old_contents", "the tensor"));
        }
        // A copy that was made since the write inherits its error, so the version must change. The
        // lock keeps a submitter from seeing only one of the two changes.
        let admission = buffer.core.device.admission().map_err(Error::of_submit_error)?;
        let has_changed = buffer.history.accept_old_contents(footprint);
        buffer.version.fetch_add(has_changed.into(), Ordering::Release);
        drop(admission);
        if has_changed {
            buffer.copies.clear();
        }
        Ok(())
    }

    /// Whether the tensor exists only inside a recording.
    pub(crate) fn is_recorded(&self) -> bool {
        matches!(self.0.buffer.memory, Memory::Recorded { .. })
    }

    /// See [`Geometry::in_memory_order`].
    pub(crate) fn in_memory_order(&self) -> Self {
        self.rearranged(self.geometry().in_memory_order())
    }

    pub(crate) fn geometry(&self) -> &Geometry {
        &self.0.view.geometry
    }

    /// A view that starts `offset` elements into this tensor's buffer.
    pub(crate) fn view_of_buffer(&self, offset: usize, geometry: Geometry) -> Self {
        let whole = View { address: self.0.buffer.memory.start(), ..self.0.view };
        self.part(whole.with(offset, geometry))
    }

    /// Whether both reach the same elements by the same indices.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.buffer, &other.0.buffer)
            && self.0.view.address == other.0.view.address
            && self.geometry().same_order(other.geometry())
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.buffer, &other.0.buffer)
            && self.0.footprint.overlaps(&other.0.footprint)
    }

    /// Refuses an `operand` of `op` that has another dtype or shape.
    pub(crate) fn expect(
        &self,
        op: &str,
        operand: impl fmt::Display + Copy,
        dtype: DType,
        shape: &[usize],
    ) -> Result<(), Error> {
        check_dtype(op, operand, self.dtype(), dtype)?;
        if self.shape() != shape {
            let problem = format_args!("{operand} is {:?}, but {shape:?} is needed", self.shape());
            return Err(Error::shape(op, problem));
        }
        Ok(())
    }

    /// Like [`Self::expect`], for `i64`. It accepts `i32` too, which is what Rust infers for a plain literal.
    pub(crate) fn expect_integers(
        &self,
        op: &str,
        operand: &str,
        shape: &[usize],
    ) -> Result<(), Error> {
        let dtype = if self.dtype() == DType::I32 { DType::I32 } else { DType::I64 };
        self.expect(op, operand, dtype, shape)
    }

    /// Refuses an axis that the tensor does not have.
    pub(crate) fn checked_axis(&self, op: &str, axis: usize) -> Result<usize, Error> {
        let refusal = || Error::shape(op, format_args!("{:?} has no axis {axis}", self.shape()));
        (axis < self.shape().len()).then_some(axis).ok_or_else(refusal)
    }

    /// A view of some elements of this tensor's buffer.
    fn part(&self, view: View) -> Self {
        let buffer = self.0.buffer.clone();
        let offset = (view.address - buffer.memory.start()) / view.dtype.size();
        let footprint = Footprint::of_view(offset, &view.geometry);
        Self::of(buffer, view, footprint)
    }

    /// A view of the same elements with other indices.
    fn rearranged(&self, geometry: Geometry) -> Self {
        Self::of(self.0.buffer.clone(), self.0.view.with(0, geometry), self.0.footprint.clone())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?}, strides {:?})", self.dtype(), self.shape(), self.strides())
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, DeviceKind, Runtime};

    #[test]
    fn history_keeps_no_entry_for_each_past_reader_or_row() {
        let rt = Runtime::builder().device(DeviceKind::Cpu).queue_capacity(16).build().unwrap();
        let row = rt.full(DType::F32, [1, 4], 1.0).submit().unwrap();
        let table = rt.empty(DType::F32, [5000, 4]).submit().unwrap();
        for index in 0..5000 {
            rt.copy(&row).overwrite(&table.narrow(0, index, 1).unwrap()).submit().unwrap();
        }
        for tensor in [&row, &table] {
            assert!(tensor.0.buffer.history.entries() < 200);
        }
        assert_eq!(table.read::<f32>().wait().unwrap(), [1.0; 20_000]);
    }
}
