//! Lends a tensor's memory to another library.

use std::ffi::c_void;

use gpulanes::ops::{CudaStream, Exported};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{
    CPU, CUDA, IS_COPIED, Managed, READ_ONLY, RawTensor, Unversioned, VERSION, Versioned, device_of,
};
use crate::errors::{OrRaise, raised};
use crate::tensor::Tensor;
use crate::{dtypes, waiting};

/// The values of `stream` that stand for no stream, and for the legacy default stream, which is also CUDA's handle for it.
const NO_STREAM: i64 = -1;
const LEGACY_STREAM: i64 = 1;

/// The arguments of `__dlpack__`.
pub(crate) struct Request {
    pub(crate) stream: Option<i64>,
    pub(crate) max_version: Option<(u32, u32)>,
    pub(crate) dl_device: Option<(i32, i32)>,
    pub(crate) copy: Option<bool>,
}

/// A managed tensor, with all that it points to. A pointer to its first field is one to the whole.
#[repr(C)]
struct Loan<M> {
    managed: M,
    shape_and_strides: Vec<i64>,
    exported: Exported,
}

pub(crate) fn export<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    request: Request,
) -> PyResult<Bound<'py, PyAny>> {
    let refuse = |problem: String| Err(raised("ExchangeError", problem));
    let (scope, device) = (&tensor.root, device_of(&tensor.root));
    match request.dl_device {
        Some((CPU, 0)) if device.0 == CUDA && request.copy != Some(false) => {
            let arguments = PyDict::new(py);
            request.max_version.map(|it| arguments.set_item("max_version", it)).transpose()?;
            return tensor.numpy(py)?.call_method("__dlpack__", (), Some(&arguments));
        }
        Some(wanted) if wanted != device => {
            return refuse(format!(
                "the tensor is on the DLPack device {device:?}, not {wanted:?}"
            ));
        }
        _ => {}
    }
    let stream = match (device.0, request.stream.unwrap_or(LEGACY_STREAM)) {
        (CUDA, handle @ LEGACY_STREAM..) => Some(CudaStream::from_ptr(handle as *mut c_void)),
        (CUDA, other) if other != NO_STREAM => {
            return refuse(format!(
                "the stream is {other}, but must be -1, 1, 2 or a stream's handle"
            ));
        }
        _ => None,
    };
    let (source, flags) = match request.copy {
        Some(true) => (waiting::submit(py, scope.copy(&tensor.inner).submit_async())?, IS_COPIED),
        _ => (tensor.inner.clone(), if tensor.is_read_only { READ_ONLY } else { 0 }),
    };
    let is_versioned = request.max_version.is_some_and(|it| it.0 >= VERSION[0]);
    if flags == READ_ONLY && !is_versioned {
        return refuse(
            "the tensor is read-only, which DLPack can say only from version 1.0".into(),
        );
    }
    let Some(code) = dtypes::to_dlpack(source.dtype()) else {
        return refuse(format!("DLPack has no type {}", source.dtype()));
    };

    // The other library may write the elements, so it follows the tasks that read them too.
    let export = scope.export(&source);
    let export = if flags == READ_ONLY { export } else { export.writable() };
    let exported = waiting::block(py, async { export.submit_async().await?.await })?;
    if let Some(stream) = stream {
        // SAFETY: DLPack has the consumer pass a live stream of the tensor's device.
        unsafe { exported.order_stream(stream) }.or_raise()?;
    }
    let rank = source.shape().len();
    let shape_and_strides =
        Vec::from_iter(source.shape().iter().chain(source.strides()).map(|&it| it as i64));
    let raw = RawTensor {
        data: exported.pointer().as_ptr(),
        device: device.into(),
        rank: rank as i32,
        code,
        bits: source.dtype().size() as u8 * 8,
        lanes: 1,
        shape: shape_and_strides.as_ptr(),
        strides: shape_and_strides[rank..].as_ptr(),
        byte_offset: 0,
    };
    match is_versioned {
        true => capsule(
            py,
            Loan { managed: Versioned::new(raw, flags, end_loan), shape_and_strides, exported },
        ),
        false => capsule(
            py,
            Loan { managed: Unversioned::new(raw, flags, end_loan), shape_and_strides, exported },
        ),
    }
}

fn capsule<M: Managed>(py: Python<'_>, loan: Loan<M>) -> PyResult<Bound<'_, PyAny>> {
    let loan = Box::into_raw(Box::new(loan));
    // SAFETY: the name is static. The capsule owns the loan if it was made, and otherwise nothing else has the pointer.
    unsafe {
        let made = ffi::PyCapsule_New(loan.cast(), M::NAME.as_ptr(), Some(destroy_capsule::<M>));
        Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| end_loan::<M>(loan.cast()))
    }
}

/// The tensor's deleter, which any thread may call, with or without the GIL.
///
/// # Safety
/// `managed` came from [`capsule`], and is not used again.
unsafe extern "C" fn end_loan<M>(managed: *mut M) {
    // SAFETY: the caller meets this function's contract.
    let loan = unsafe { Box::from_raw(managed.cast::<Loan<M>>()) };
    // A library frees its tensor while its kernels may still be using it, on any stream.
    loan.exported.drop_when_idle();
}

/// Ends the loan if no consumer has taken it, which would have renamed the capsule.
///
/// # Safety
/// `capsule` came from [`capsule`], and the interpreter is destroying it.
unsafe extern "C" fn destroy_capsule<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule with its first name still owns its loan. Neither call sets an exception then.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            end_loan::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}
