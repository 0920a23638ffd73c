//! The types of elements, by their names in NumPy and their codes in DLPack.

use gpulanes::DType;
use gpulanes_onnx::ElementType;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::errors::invalid;

/// Each dtype with NumPy's letter for its kind, and its `DLDataTypeCode`. The package `ml_dtypes`
/// gives NumPy a `bfloat16`, of the kind that it has for all types of its users.
const DTYPES: [(DType, u8, u8); 13] = [
    (DType::F32, b'f', 2),
    (DType::F16, b'f', 2),
    (DType::I64, b'i', 0),
    (DType::F64, b'f', 2),
    (DType::I32, b'i', 0),
    (DType::I16, b'i', 0),
    (DType::I8, b'i', 0),
    (DType::U64, b'u', 1),
    (DType::U32, b'u', 1),
    (DType::U16, b'u', 1),
    (DType::U8, b'u', 1),
    (DType::Bool, b'b', 6),
    (DType::BF16, b'V', 4),
];

/// The name that NumPy and PyTorch have for `dtype`, such as `float32`.
pub(crate) fn name(dtype: DType) -> String {
    ElementType::from(dtype).to_string()
}

pub(crate) fn of_numpy(descriptor: &Bound<'_, PyArrayDescr>) -> PyResult<DType> {
    let (kind, size) = (descriptor.kind(), descriptor.itemsize());
    match DTYPES.iter().find(|it| it.1 == kind && it.0.size() == size) {
        Some((DType::BF16, ..)) if descriptor.str()? != "bfloat16" => None,
        found => found.map(|it| it.0),
    }
    .ok_or_else(|| invalid(format_args!("no tensor has the type {descriptor}")))
}

/// NumPy's type for `element`, which is not `bfloat16`.
pub(crate) fn to_numpy(py: Python<'_>, element: ElementType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static MADE: [PyOnceLock<Py<PyArrayDescr>>; DTYPES.len()] =
        [const { PyOnceLock::new() }; DTYPES.len()];
    let make = || PyArrayDescr::new(py, element.to_string()).map(Bound::unbind);
    let index = DTYPES.iter().position(|it| it.0 == element.stored());
    let made = &MADE[index.expect("the table has every dtype")];
    Ok(made.get_or_try_init(py, make)?.bind(py).clone())
}

pub(crate) fn of_dlpack(code: u8, bits: u8) -> Option<DType> {
    DTYPES.iter().find(|it| it.2 == code && it.0.size() * 8 == usize::from(bits)).map(|it| it.0)
}

pub(crate) fn to_dlpack(dtype: DType) -> Option<u8> {
    DTYPES.iter().find(|it| it.0 == dtype).map(|it| it.2)
}

/// A dtype as an argument: a name such as `float16` or `f16`, or anything that `numpy.dtype` takes.
#[derive(Clone, Copy)]
pub(crate) struct DTypeArgument(pub(crate) DType);

impl<'py> FromPyObject<'_, 'py> for DTypeArgument {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(text) = object.cast::<PyString>() {
            // NumPy would take `f16` for a float of 16 bytes, and `i8` for an integer of 8.
            let text = text.to_cow()?;
            let found = DTYPES.iter().find(|it| it.0.to_string() == text || name(it.0) == text);
            return found.map(|it| Self(it.0)).ok_or_else(|| {
                let names = DTYPES.map(|it| name(it.0)).join(", ");
                invalid(format_args!("the type {text:?} is none of {names}"))
            });
        }
        of_numpy(&PyArrayDescr::new(object.py(), object)?).map(Self)
    }
}
