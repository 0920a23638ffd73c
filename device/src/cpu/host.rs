//! Safe access to a running task's operands, through which all CPU ops read and write.
//!
//! A strided view never becomes a slice, because its gaps may be another task's elements. Reads
//! borrow the `Host` and writes need it exclusively, so an operand may alias another.

use std::borrow::Cow;
use std::{ptr, slice};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use half::{bf16, f16};

use super::Real;
use crate::tensor::Walk;
use crate::tensor::{Access, DType, Operand, View};

/// The operands of the task that this thread is running. Ranges count elements in row-major order.
pub struct Host<'a> {
    operands: &'a [Operand],
}

/// The memory of a dense operand.
pub enum HostSlice<'a> {
    /// An operand that the task only reads.
    Shared(&'a [u8]),
    /// An operand that the task writes.
    Exclusive(&'a mut [u8]),
}

impl<'a> Host<'a> {
    /// # Safety
    /// For `'a`, the operands are mapped host memory, no other thread writes them, and no other
    /// thread touches those that are written.
    pub(crate) unsafe fn new(operands: &'a [Operand]) -> Self {
        Self { operands }
    }

    /// The operands that the task declared.
    pub fn operands(&self) -> &'a [Operand] {
        self.operands
    }

    /// Returns a slice of bytes for each operand.
    ///
    /// # Panics
    /// If an operand has gaps, or a written one overlaps another.
    pub fn into_slices(self) -> Vec<HostSlice<'a>> {
        let slice_of = |(index, operand): (usize, &Operand)| {
            assert!(operand.geometry.is_dense(), "operand {index} has gaps");
            let (start, len) = (pointer(operand, 0), operand.bytes());
            if operand.access == Access::Read {
                // SAFETY: the operand is mapped and has no gaps. The loop below panics before this
                // runs if a written operand overlaps it.
                return HostSlice::Shared(unsafe { slice::from_raw_parts(start, len) });
            }
            // SAFETY: the operand is mapped and has no gaps, no other task uses it, and it overlaps
            // no other operand.
            HostSlice::Exclusive(unsafe { slice::from_raw_parts_mut(start, len) })
        };
        for (index, a) in self.operands.iter().enumerate() {
            for b in &self.operands[..index] {
                let shared = (a.address + a.bytes()).min(b.address + b.bytes());
                let both_read = a.access == Access::Read && b.access == Access::Read;
                assert!(both_read || shared <= a.address.max(b.address), "operands overlap");
            }
        }
        self.operands.iter().enumerate().map(slice_of).collect()
    }

    /// Copies the operand's elements, starting at element `first`, into `bytes`.
    pub(crate) fn gather(&self, index: usize, first: usize, bytes: &mut [u8]) {
        let packed = bytes.as_mut_ptr();
        for_each_run(&self.operands[index], first, bytes.len(), |at, done, len| {
            // SAFETY: `at` starts `len` bytes of this operand, and `done + len` is within `bytes`,
            // which is exclusive and so no operand's memory.
            unsafe { ptr::copy_nonoverlapping(at, packed.add(done), len) }
        });
    }

    /// Copies `bytes` into the operand's elements, starting at element `first`.
    pub(crate) fn scatter(&mut self, index: usize, first: usize, bytes: &[u8]) {
        let operand = &self.operands[index];
        assert_ne!(operand.access, Access::Read);
        for_each_run(operand, first, bytes.len(), |at, done, len| {
            // SAFETY: `at` starts `len` bytes that this task may write, and `&mut self` means that
            // no slice of an operand is alive.
            unsafe { ptr::copy_nonoverlapping(bytes[done..done + len].as_ptr(), at, len) }
        });
    }

    /// Copies the operand `from` to the operand `to`, bit for bit. They have one shape and one dtype.
    pub(crate) fn copy(&mut self, from: usize, to: usize) {
        let (output, mut bytes) = (&self.operands[to], Vec::new());
        for (first, count) in pieces(output.geometry.len()) {
            bytes.resize(count * output.dtype.size(), 0);
            self.gather(from, first, &mut bytes);
            self.scatter(to, first, &bytes);
        }
    }

    /// Like [`Host::read`], for the operand broadcast to `dims`.
    pub(crate) fn read_broadcast<T: Real>(
        &self,
        index: usize,
        dims: &[usize],
        first: usize,
        values: &mut [T],
    ) {
        let operand = &self.operands[index];
        let fits = |(own, wanted): (&usize, &usize)| *own == 1 || own == wanted;
        assert!(operand.dims().iter().rev().zip(dims.iter().rev()).all(fits));
        let view = operand.with(0, operand.geometry.broadcast(dims));
        Host { operands: &[Operand { view, ..operand.clone() }] }.read(0, first, values);
    }

    /// Like [`Host::gather`], but converts the elements to `T`.
    pub(crate) fn read<T: Real>(&self, index: usize, first: usize, values: &mut [T]) {
        match self.operands[index].dtype {
            dtype if dtype == T::DTYPE => self.gather(index, first, cast_slice_mut(values)),
            DType::F16 => self.read_as(index, first, values, |value: f16| value.to_f32().into()),
            DType::BF16 => self.read_as(index, first, values, |value: bf16| value.to_f32().into()),
            DType::F32 => self.read_as(index, first, values, |value: f32| value.into()),
            DType::F64 => self.read_as(index, first, values, |value: f64| value),
            dtype => {
                let integers = self.read_integers(index, first, values.len());
                let widen =
                    |it: i64| if dtype == DType::U64 { it as u64 as f64 } else { it as f64 };
                values.iter_mut().zip(integers).for_each(|(value, it)| *value = T::of(widen(it)));
            }
        }
    }

    fn read_as<S: Pod, T: Real>(
        &self,
        index: usize,
        first: usize,
        values: &mut [T],
        widen: impl Fn(S) -> f64,
    ) {
        let mut stored = vec![S::zeroed(); values.len()];
        self.gather(index, first, cast_slice_mut(&mut stored));
        values.iter_mut().zip(stored).for_each(|(value, stored)| *value = T::of(widen(stored)));
    }

    /// Returns `count` elements of an operand of integers or booleans. A `u64` keeps its bits.
    pub(crate) fn read_integers(&self, index: usize, first: usize, count: usize) -> Vec<i64> {
        macro_rules! read {
            ($stored:ty, $widen:expr) => {{
                let mut stored = vec![<$stored>::default(); count];
                self.gather(index, first, cast_slice_mut(&mut stored));
                stored.into_iter().map($widen).collect()
            }};
        }
        match self.operands[index].dtype {
            DType::I64 | DType::U64 => read!(i64, i64::from),
            DType::I32 => read!(i32, i64::from),
            DType::I16 => read!(i16, i64::from),
            DType::I8 => read!(i8, i64::from),
            DType::U32 => read!(u32, i64::from),
            DType::U16 => read!(u16, i64::from),
            DType::U8 => read!(u8, i64::from),
            DType::Bool => read!(u8, |byte| i64::from(byte != 0)),
            other => unreachable!("{other} is no integer"),
        }
    }

    /// Writes to an operand of integers, which keeps each value's lowest bits, or to one of booleans.
    pub(crate) fn write_integers(&mut self, index: usize, first: usize, values: &[i64]) {
        macro_rules! write {
            ($narrow:expr) => {
                self.scatter(index, first, cast_slice(&Vec::from_iter(values.iter().map($narrow))))
            };
        }
        match self.operands[index].dtype {
            DType::Bool => write!(|&value| u8::from(value != 0)),
            dtype => match dtype.size() {
                1 => write!(|&value| value as u8),
                2 => write!(|&value| value as u16),
                4 => write!(|&value| value as u32),
                _ => self.scatter(index, first, cast_slice(values)),
            },
        }
    }

    /// Like [`Host::scatter`], but rounds the values to the operand's dtype. For integers it rounds
    /// towards zero and saturates, and NaN becomes zero.
    pub(crate) fn write<T: Real>(&mut self, index: usize, first: usize, values: &[T]) {
        match self.operands[index].dtype {
            dtype if dtype == T::DTYPE => self.scatter(index, first, cast_slice(values)),
            DType::F16 => self.write_as(index, first, values, |value| f16::from_f32(value as f32)),
            DType::BF16 => {
                self.write_as(index, first, values, |value| bf16::from_f32(value as f32))
            }
            DType::F32 => self.write_as(index, first, values, |value| value as f32),
            DType::F64 => self.write_as(index, first, values, |value| value),
            DType::I64 => self.write_as(index, first, values, |value| value as i64),
            DType::I32 => self.write_as(index, first, values, |value| value as i32),
            DType::I16 => self.write_as(index, first, values, |value| value as i16),
            DType::I8 => self.write_as(index, first, values, |value| value as i8),
            DType::U64 => self.write_as(index, first, values, |value| value as u64),
            DType::U32 => self.write_as(index, first, values, |value| value as u32),
            DType::U16 => self.write_as(index, first, values, |value| value as u16),
            DType::U8 => self.write_as(index, first, values, |value| value as u8),
            DType::Bool => self.write_as(index, first, values, |value| u8::from(value != 0.0)),
        }
    }

    fn write_as<S: Pod, T: Real>(
        &mut self,
        index: usize,
        first: usize,
        values: &[T],
        round: impl Fn(f64) -> S,
    ) {
        let stored: Vec<_> = values.iter().map(|&value| round(value.into())).collect();
        self.scatter(index, first, cast_slice(&stored));
    }

    /// Returns `count` elements, starting at element `first`. It borrows them where that is
    /// possible.
    pub(crate) fn load<T: Real>(&self, index: usize, first: usize, count: usize) -> Cow<'_, [T]> {
        let operand = &self.operands[index];
        if operand.dtype == T::DTYPE && operand.geometry.is_contiguous() {
            // SAFETY: the operand is mapped and has no gaps. No other thread writes it, and this
            // one cannot while `self` is borrowed.
            let bytes = unsafe { slice::from_raw_parts(pointer(operand, 0), operand.bytes()) };
            return Cow::Borrowed(&cast_slice(bytes)[first..first + count]);
        }
        let mut values = vec![T::zero(); count];
        self.read(index, first, &mut values);
        Cow::Owned(values)
    }

    /// Like [`Host::load`], for all of an operand.
    pub(crate) fn load_all<T: Real>(&self, index: usize) -> Cow<'_, [T]> {
        self.load(index, 0, self.operands[index].geometry.len())
    }
}

/// Divides `len` elements into pieces that stay in the cache, and yields the start and length of each.
pub(crate) fn pieces(len: usize) -> impl Iterator<Item = (usize, usize)> {
    const PIECE: usize = 8 << 10;
    (0..len).step_by(PIECE).map(move |first| (first, PIECE.min(len - first)))
}

pub(super) fn pointer(view: &View, offset: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(view.address + offset * view.dtype.size())
}

/// Calls `visit(pointer, bytes done, len)` for each contiguous run among the `bytes` bytes of
/// elements that start at element `first`.
fn for_each_run(
    view: &View,
    first: usize,
    bytes: usize,
    mut visit: impl FnMut(*mut u8, usize, usize),
) {
    let size = view.dtype.size();
    let count = bytes / size;
    assert!(bytes.is_multiple_of(size) && first + count <= view.geometry.len());
    let mut done = 0;
    for ([start], run) in Walk::logical([&view.geometry]).runs(first, count) {
        let [stride] = run.strides;
        let mut each = |size| {
            for step in 0..run.extent {
                visit(pointer(view, start + step * stride), done + step * size, size);
            }
        };
        match (stride, size) {
            (1, _) => visit(pointer(view, start), done, run.extent * size),
            // A constant size turns each copy into one move.
            (_, 1) => each(1),
            (_, 2) => each(2),
            (_, 4) => each(4),
            (_, 8) => each(8),
            _ => each(size),
        }
        done += run.extent * size;
    }
}
