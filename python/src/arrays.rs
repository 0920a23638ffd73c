//! Copies between NumPy's arrays and memory that the runtime can own.
#![allow(unsafe_code, reason = "reads and writes the elements of NumPy's arrays")]

use std::ffi::c_int;
use std::{ptr, slice};

use gpulanes::{DeviceKind, Scope};
use gpulanes_onnx::{Array, ElementType};
use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::dtypes;
use crate::errors::{OrRaise, invalid};

/// From this size on, an array is copied straight into pinned memory, which saves the runtime a second copy.
const MIN_PINNED_BYTES: usize = 64 << 10;
/// Past this size, pinning takes longer than the second copy, and the runtime may not keep the memory for reuse.
const MAX_PINNED_BYTES: usize = 16 << 20;

/// Copies anything that NumPy can make an array of. `element` gives the type for a list or a number.
pub(crate) fn from_python(
    object: &Bound<'_, PyAny>,
    scope: &Scope,
    element: impl FnOnce() -> Option<ElementType>,
) -> PyResult<Array> {
    let array = match object.cast::<PyUntypedArray>() {
        Ok(array) if is_plain(array) => array.clone(),
        _ if object.hasattr("__array__")? => made_plain(object, None)?,
        _ => match element() {
            // NumPy has no `bfloat16`, so a list goes there by way of `float32`.
            Some(ElementType::BF16) => {
                let floats = made_plain(object, Some(ElementType::F32))?;
                return Ok(copied(&floats, scope)?.cast(ElementType::BF16));
            }
            element => made_plain(object, element)?,
        },
    };
    copied(&array, scope)
}

/// Copies an array that [is plain](is_plain).
fn copied(array: &Bound<'_, PyUntypedArray>, scope: &Scope) -> PyResult<Array> {
    assert!(is_plain(array));
    let dtype = dtypes::of_numpy(&array.dtype())?;
    let (shape, len) = (array.shape().to_vec(), array.len() * dtype.size());
    // SAFETY: the array is contiguous, so its data is that many bytes, and it is not null even if it is empty.
    // The reference in `array` keeps it from being freed or resized.
    let bytes =
        unsafe { slice::from_raw_parts((*array.as_array_ptr()).fields.data.cast::<u8>(), len) };
    if len < MIN_PINNED_BYTES {
        return Array::from_bytes(dtype.into(), bytes.to_vec(), shape).or_raise();
    }
    let copy = || {
        let may_pin = len <= MAX_PINNED_BYTES && scope.device_kind() != DeviceKind::Cpu;
        // If no more memory can be pinned, ordinary memory still serves.
        match may_pin.then(|| scope.pinned_copy(bytes)) {
            Some(Ok(pinned)) => Array::from_bytes(dtype.into(), pinned, shape),
            _ => Array::from_bytes(dtype.into(), bytes.to_vec(), shape),
        }
    };
    array.py().detach(copy).or_raise()
}

/// Whether the array's bytes are its elements in row-major order, in the host's byte order.
fn is_plain(array: &Bound<'_, PyUntypedArray>) -> bool {
    array.is_c_contiguous() && array.dtype().is_native_byteorder() != Some(false)
}

fn made_plain<'py>(
    object: &Bound<'py, PyAny>,
    element: Option<ElementType>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let (py, numpy) = (object.py(), object.py().import("numpy")?);
    let dtype = element.map(|it| dtypes::to_numpy(py, it)).transpose()?;
    let array = numpy.call_method1("asarray", (object, dtype)).map_err(|cause| {
        let error = invalid(format_args!("NumPy cannot make an array of this: {cause}"));
        error.set_cause(py, Some(cause));
        error
    })?;
    let native = array.getattr("dtype")?.call_method1("newbyteorder", ("=",))?;
    Ok(numpy.call_method1("asarray", (array, native, "C"))?.cast_into()?)
}

/// Copies `array` into a new, writable array. NumPy has no `bfloat16`, so that becomes `float32`.
pub(crate) fn to_python<'py>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyAny>> {
    if array.element_type() == ElementType::BF16 {
        return to_python(py, &array.cast(ElementType::F32));
    }
    let (descriptor, shape) = (dtypes::to_numpy(py, array.element_type())?, array.shape());
    // SAFETY: the call takes over the descriptor's reference, and only reads the extents, which all fit
    // an `npy_intp`. Without data of its own, it allocates a contiguous array or returns null.
    let made = unsafe {
        let made = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            ptr::null_mut(),
            ptr::null_mut(),
            0,
            ptr::null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked::<PyUntypedArray>()
    };
    let bytes = array.as_bytes();
    // SAFETY: both arrays have one shape and type, and nothing else has a reference to the new one.
    unsafe {
        (*made.as_array_ptr()).fields.data.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len())
    };
    Ok(made.into_any())
}

pub(crate) fn to_list<'py>(py: Python<'py>, arrays: &[Array]) -> PyResult<Bound<'py, PyAny>> {
    let list = PyList::empty(py);
    arrays.iter().try_for_each(|array| list.append(to_python(py, array)?))?;
    Ok(list.into_any())
}

/// The entries of a dictionary, or of any other mapping.
pub(crate) fn entries<'py>(
    mapping: &Bound<'py, PyAny>,
) -> PyResult<Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>> {
    let dict = match mapping.cast::<PyDict>() {
        Ok(dict) => dict.clone(),
        Err(_) if mapping.hasattr("keys")? => {
            mapping.py().get_type::<PyDict>().call1((mapping,))?.cast_into()?
        }
        Err(_) => {
            let found = mapping.get_type().name()?;
            return Err(invalid(format_args!("a mapping from names is needed, not {found}")));
        }
    };
    Ok(dict.iter().collect())
}
