//! Borrows another library's memory.
//!
//! The runtime lets go of that memory on a thread of its own, and the library's deleter may need the GIL. So deleters
//! are queued, and a thread of the interpreter calls them.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use gpulanes::DType;
use gpulanes::ops::{DevicePointer, Handover};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{
    CPU, CUDA, CUDA_HOST, CUDA_MANAGED, Managed, READ_ONLY, RawTensor, Unversioned, VERSION,
    Versioned, device_of,
};
use crate::errors::{OrRaise, raised};
use crate::scope::Scope;
use crate::tensor::Tensor;
use crate::{dtypes, waiting};

/// Calls one tensor's deleter.
type Release = Box<dyn FnOnce() + Send>;

/// The deleters that are due, or `None` once the interpreter is exiting.
static DUE: Mutex<Option<Vec<Release>>> = Mutex::new(Some(Vec::new()));

/// Keeps another library's tensor alive.
struct Borrow {
    release: Option<Release>,
    process: u32,
}

impl Drop for Borrow {
    fn drop(&mut self) {
        extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
            Python::attach(release_imports);
            0
        }
        // In a forked child, a thread of the parent may have left the lock held.
        if self.process == std::process::id()
            && let Some(due) = &mut *DUE.lock()
        {
            due.extend(self.release.take());
            if due.len() == 1 {
                // SAFETY: any thread may call this while the interpreter runs, which the lock ensures. If the
                // interpreter's queue is full, the next wait or import calls the deleters.
                unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) };
            }
        }
    }
}

/// Calls the deleters that are due, unless another thread is adding one.
pub(crate) fn release_imports(_: Python<'_>) {
    let due = DUE
        .try_lock_for(std::time::Duration::from_millis(1))
        .and_then(|mut it| it.as_mut().map(std::mem::take));
    due.into_iter().flatten().for_each(|release| release());
}

/// Leaks imported tensors from now on, because the interpreter is about to exit.
#[pyfunction]
pub(crate) fn stop_releasing(py: Python<'_>) {
    release_imports(py);
    // Only a forked child can find the lock held for long, and it has no thread that would queue a deleter.
    drop(DUE.try_lock_for(std::time::Duration::from_secs(1)).map(|mut it| it.take()));
}

fn refuse<T>(problem: impl std::fmt::Display) -> PyResult<T> {
    Err(raised("ExchangeError", problem))
}

/// The device of `source`, where all memory that the host can read counts as the CPU's.
fn device_of_source(source: &Bound<'_, PyAny>) -> PyResult<(i32, i32)> {
    Ok(match source.call_method0("__dlpack_device__")?.extract()? {
        (CPU | CUDA_HOST, _) => (CPU, 0),
        (CUDA_MANAGED, ordinal) => (CUDA, ordinal),
        other => other,
    })
}

pub(crate) fn is_on_gpu(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(object.hasattr("__dlpack_device__")? && device_of_source(object)?.0 != CPU)
}

/// What a producer says about its tensor. Each axis has its extent and its stride in elements.
struct Source {
    address: usize,
    dtype: DType,
    axes: Vec<(usize, isize)>,
    is_read_only: bool,
}

impl Source {
    /// # Safety
    /// `raw` is a valid `DLTensor`.
    unsafe fn new(raw: &RawTensor, flags: u64) -> PyResult<Self> {
        let RawTensor { code, bits, lanes, .. } = *raw;
        let Some(dtype) = dtypes::of_dlpack(code, bits).filter(|_| lanes == 1) else {
            return refuse(format_args!(
                "no tensor has DLPack's type {code}, of {lanes} x {bits} bits"
            ));
        };
        let list = |items: *const i64| match items.is_null() || raw.rank <= 0 {
            true => &[][..],
            // SAFETY: a list that is there has an item for each axis.
            false => unsafe { slice::from_raw_parts(items, raw.rank as usize) },
        };
        let (shape, strides) = (list(raw.shape), list(raw.strides));
        let row_major =
            |axis: usize| shape[axis + 1..].iter().fold(1i64, |it, &n| it.saturating_mul(n));
        let stride = |axis| strides.get(axis).copied().unwrap_or_else(|| row_major(axis));
        Ok(Self {
            address: raw.data.expose_provenance() + raw.byte_offset as usize,
            dtype,
            axes: (0..shape.len()).map(|it| (shape[it] as usize, stride(it) as isize)).collect(),
            is_read_only: flags & READ_ONLY != 0,
        })
    }

    fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|it| it.0).collect()
    }

    /// The axes from the outermost in memory to the innermost, if the elements lie without gaps or repeats.
    fn dense_order(&self) -> Option<Vec<usize>> {
        let mut order = Vec::from_iter(0..self.axes.len());
        order.sort_by_key(|&axis| std::cmp::Reverse(self.axes[axis].1));
        let mut inwards = order.iter().rev().map(|&axis| self.axes[axis]).filter(|it| it.0 != 1);
        let next = |len: usize, (extent, stride)| {
            (stride == len as isize).then(|| len.saturating_mul(extent))
        };
        inwards.try_fold(1, next).map(|_| order)
    }

    /// The offsets in elements of the lowest and of the highest address.
    fn span(&self) -> (isize, isize) {
        let reach = || self.axes.iter().map(|&(extent, stride)| (extent as isize - 1) * stride);
        (reach().map(|it| it.min(0)).sum(), reach().map(|it| it.max(0)).sum())
    }

    /// Each element's offset from the lowest address. The device adds them up, so a view that is too large
    /// for its memory is an error like any other.
    fn offsets(&self, py: Python<'_>, scope: &Scope) -> PyResult<Tensor> {
        let start = -self.span().0 as f64;
        let mut sum = scope.task(py, |it| it.full(DType::I64, [], start).submit_async())?;
        for (axis, &(extent, stride)) in self.axes.iter().enumerate() {
            let mut shape = vec![1; self.axes.len() - axis];
            shape[0] = extent;
            let ones = scope.task(py, |it| it.full(DType::I64, shape, 1.0).submit_async())?.inner;
            let counts = scope.task(py, |it| it.cumsum(&ones, 0).submit_async())?.inner;
            let indices = scope.task(py, |it| it.sub(&counts, &ones).submit_async())?.inner;
            let steps = scope.task(py, |it| it.mul(&indices, stride as f64).submit_async())?.inner;
            sum = scope.task(py, |it| it.add(&steps, &sum.inner).submit_async())?;
        }
        Ok(sum)
    }
}

/// Takes the tensor from a capsule, if that is of the kind `M`.
fn take<M: Managed + 'static>(capsule: &Bound<'_, PyAny>) -> PyResult<Option<(Source, Borrow)>> {
    // SAFETY: the first call takes any object. A capsule of this name holds a valid `M`, and whoever renames
    // it, to a static name, must call its deleter once.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), M::NAME.as_ptr()) != 1 {
            return Ok(None);
        }
        let managed = ffi::PyCapsule_GetPointer(capsule.as_ptr(), M::NAME.as_ptr()).cast::<M>();
        let Some((raw, flags)) = (*managed).contents() else {
            return refuse(format_args!(
                "the tensor is not of DLPack's major version {}",
                VERSION[0]
            ));
        };
        let (source, deleter) = (Source::new(raw, flags)?, (*managed).deleter());
        if ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) != 0 {
            return Err(PyErr::fetch(capsule.py()));
        }
        let address = managed.expose_provenance();
        let release = deleter
            .map(|it| Box::new(move || it(ptr::with_exposed_provenance_mut(address))) as Release);
        Ok(Some((source, Borrow { release, process: std::process::id() })))
    }
}

/// Asks `object` for its tensor, and has it make the handover's stream wait for its work.
fn request(object: &Bound<'_, PyAny>, handover: Option<&Handover>) -> PyResult<(Source, Borrow)> {
    let (py, arguments) = (object.py(), PyDict::new(object.py()));
    if let Some(handover) = handover {
        arguments.set_item("stream", handover.stream().as_ptr().addr())?;
    }
    arguments.set_item("max_version", <(u32, u32)>::from(VERSION))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&arguments)) {
        // This is how a producer from before version 1.0 answers.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            arguments.del_item("max_version")?;
            object.call_method("__dlpack__", (), Some(&arguments))?
        }
        outcome => outcome?,
    };
    match take::<Versioned>(&capsule)? {
        Some(taken) => Ok(taken),
        None => take::<Unversioned>(&capsule)?
            .map_or_else(|| refuse("__dlpack__ returned no unused DLPack capsule"), Ok),
    }
}

pub(crate) fn import(scope: &Scope, object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let py = object.py();
    release_imports(py);
    if !object.hasattr("__dlpack_device__")? {
        return refuse(format_args!("{} does not support DLPack", object.get_type().name()?));
    }
    // An import would hide from the runtime that two of its tensors share memory.
    if let Ok(own) = object.cast::<Tensor>()
        && own.get().belongs_to(scope)
    {
        return Ok(own.get().clone());
    }
    match (device_of_source(object)?, device_of(&scope.inner)) {
        (theirs, ours) if theirs == ours => {}
        ((CPU, _), _) => {
            return scope
                .upload(&py.import("numpy")?.call_method1("from_dlpack", (object,))?, None);
        }
        (theirs, _) => {
            let ours = scope.inner.device_kind();
            return refuse(format_args!(
                "the tensor is on the DLPack device {theirs:?}, but the runtime is on {ours}"
            ));
        }
    }
    let handover = scope.inner.handover().or_raise()?;
    let (source, borrow) = request(object, handover.as_ref())?;
    let shape = source.shape();
    if shape.contains(&0) {
        return scope.task(py, |it| it.full(source.dtype, shape, 0.0).submit_async());
    }
    let ready = handover.as_ref().map(Handover::record).transpose().or_raise()?;
    let share = |offset: isize, extents: &[usize]| {
        let address = source.address.wrapping_add_signed(offset * source.dtype.size() as isize);
        let pointer = DevicePointer::from_ptr(ptr::with_exposed_provenance_mut(address));
        // SAFETY: the elements lie between the lowest and the highest of the producer's, which are on this device and
        // which `borrow` keeps. `ready` follows the producer's work, and `handover` keeps it. A read-only tensor is never
        // written, and the manual tells users not to change shared elements that tasks still use.
        let import = unsafe {
            scope.inner.import(pointer, source.dtype, extents, ready, (borrow, handover))
        };
        waiting::submit(py, import.submit_async())
    };
    if let Some(order) = source.dense_order() {
        let stored = share(0, &Vec::from_iter(order.iter().map(|&axis| shape[axis])))?;
        let mut inverse = Vec::from_iter(0..order.len());
        inverse.sort_by_key(|&position| order[position]);
        let mut tensor = Tensor::new(stored.permute(inverse).or_raise()?, &scope.root, None);
        tensor.is_read_only = source.is_read_only;
        return Ok(tensor);
    }
    let (lowest, highest) = source.span();
    let span = share(lowest, &[highest.abs_diff(lowest) + 1])?;
    let offsets = source.offsets(py, scope)?;
    scope.task(py, |it| it.gather(&span, 0, &offsets.inner).submit_async())
}
