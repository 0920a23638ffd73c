//! Scopes, and the ways to get data onto their device.

use std::sync::Arc;
use std::time::Instant;

use gpulanes::Priority;
use gpulanes_onnx::Array;
use pyo3::prelude::*;

use crate::dtypes::DTypeArgument;
use crate::errors::{OrRaise, check_process, invalid};
use crate::future::{Future, Value};
use crate::tensor::Tensor;
use crate::{arrays, dlpack, waiting};

/// Submits tasks that share a priority, a deadline and a cancellation. A `Runtime` is the outermost scope.
///
/// An op returns its tensor as soon as its task is queued. An operand may be a `Tensor`, another library's tensor on the
/// GPU, or anything that NumPy makes an array of. As a context manager, a scope cancels its tasks if the block raises.
#[pyclass(frozen, subclass, module = "gpulanes")]
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) inner: gpulanes::Scope,
    /// The runtime's outermost scope, in which a tensor is read even after its own scope was cancelled.
    pub(crate) root: Arc<gpulanes::Scope>,
}

impl Scope {
    /// A new scope inside this one, so that its work can be cancelled alone.
    pub(crate) fn child(&self) -> PyResult<gpulanes::Scope> {
        check_process(&self.inner)?;
        Ok(self.inner.scope())
    }

    /// Submits one task in a scope of its own, and returns its tensor.
    pub(crate) fn task<
        F: std::future::Future<Output = Result<gpulanes::Tensor, gpulanes::Error>> + Send,
    >(
        &self,
        py: Python<'_>,
        submit: impl FnOnce(&gpulanes::Scope) -> F,
    ) -> PyResult<Tensor> {
        let scope = self.child()?;
        let tensor = waiting::submit(py, submit(&scope))?;
        Ok(Tensor::new(tensor, &self.root, Some(scope)))
    }

    /// The tensor for an operand, which is uploaded or imported unless it is one already.
    pub(crate) fn operand(&self, object: &Bound<'_, PyAny>) -> PyResult<gpulanes::Tensor> {
        match self.on_device(object)? {
            Some(tensor) => Ok(tensor),
            None => Ok(self.upload(object, None)?.inner),
        }
    }

    pub(crate) fn optional(
        &self,
        object: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Option<gpulanes::Tensor>> {
        object.map(|it| self.operand(it)).transpose()
    }

    /// Returns the tensor that `object` is, or `None` if it is data on the host.
    pub(crate) fn on_device(
        &self,
        object: &Bound<'_, PyAny>,
    ) -> PyResult<Option<gpulanes::Tensor>> {
        if object.is_instance_of::<numpy::PyUntypedArray>() {
            Ok(None)
        } else if let Ok(tensor) = object.cast::<Tensor>() {
            Ok(Some(tensor.get().inner.clone()))
        } else if dlpack::is_on_gpu(object)? {
            Ok(Some(dlpack::import(self, object)?.inner))
        } else {
            Ok(None)
        }
    }

    fn upload_array(&self, py: Python<'_>, array: Array) -> PyResult<Tensor> {
        struct Bytes(Array);
        impl AsRef<[u8]> for Bytes {
            fn as_ref(&self) -> &[u8] {
                self.0.as_bytes()
            }
        }
        let (dtype, bytes) = (array.element_type().stored(), Bytes(array.clone()));
        self.task(py, |it| it.prepare_upload_bytes(bytes, dtype, array.shape()).submit_async())
    }
}

/// Converts a number, which the runtime takes as a float, and refuses an integer that this would round.
pub(crate) fn exact(number: &Bound<'_, PyAny>) -> PyResult<f64> {
    let float: f64 = number.extract()?;
    match float.is_nan() || number.eq(float)? {
        true => Ok(float),
        false => Err(invalid(format_args!("{number} is not exact as a float; pass an array"))),
    }
}

#[pymethods]
impl Scope {
    /// The device that runs the tasks: `cpu` or `cuda:N`.
    #[getter]
    fn device(&self) -> String {
        self.inner.device_kind().to_string()
    }

    /// The device's name, for display.
    #[getter]
    fn device_name(&self) -> &str {
        self.inner.device_name()
    }

    /// A new scope inside this one. `priority` is `normal` or `urgent`. A task that has not reached
    /// the device `timeout` seconds from now fails with `DeadlineExceeded`.
    #[pyo3(signature = (*, priority = None, timeout = None))]
    fn scope(&self, priority: Option<&str>, timeout: Option<f64>) -> PyResult<Self> {
        let mut inner = self.child()?;
        inner = match priority {
            None => inner,
            Some("normal") => inner.with_priority(Priority::Normal),
            Some("urgent") => inner.with_priority(Priority::Urgent),
            Some(other) => {
                return Err(invalid(format_args!(
                    "the priority {other:?} is not normal or urgent"
                )));
            }
        };
        if let Some(seconds) = timeout {
            inner = inner.with_deadline(Instant::now() + waiting::duration("timeout", seconds)?);
        }
        Ok(Self { inner, root: self.root.clone() })
    }

    /// Cancels the tasks that have not reached the device, also in the scopes inside this one, and refuses further ones.
    fn cancel(&self) {
        self.inner.cancel();
    }

    /// A future that is done when all tasks submitted so far have finished. It raises the first error among them.
    /// Cancelling it cancels none of them.
    fn flush(&self, py: Python<'_>) -> PyResult<Future> {
        let (scope, flush) = (self.child()?, self.inner.flush());
        Future::spawn(py, scope, async { flush.await.map(|()| Value::None) })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _value: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        if !kind.is_none() {
            self.cancel();
        }
    }

    /// Copies an array to the device, converting it to `dtype` if that is given. The caller may change `data` as soon as this returns.
    #[pyo3(signature = (data, dtype = None))]
    pub(crate) fn upload(
        &self,
        data: &Bound<'_, PyAny>,
        dtype: Option<DTypeArgument>,
    ) -> PyResult<Tensor> {
        let element = dtype.map(|it| it.0.into());
        let array = arrays::from_python(data, &self.inner, || element)?;
        self.upload_array(data.py(), array.cast(element.unwrap_or(array.element_type())))
    }

    /// A tensor in which every element is `value`.
    #[pyo3(signature = (shape, value, dtype = None))]
    fn full(
        &self,
        py: Python<'_>,
        shape: Vec<usize>,
        value: &Bound<'_, PyAny>,
        dtype: Option<DTypeArgument>,
    ) -> PyResult<Tensor> {
        let (dtype, value) = (dtype.map_or(gpulanes::DType::F32, |it| it.0), exact(value)?);
        self.task(py, |it| it.full(dtype, shape, value).submit_async())
    }

    /// A tensor that shares the memory of another library's, such as PyTorch's, CuPy's or NumPy's.
    ///
    /// Its tasks follow the work on that library's current stream. A tensor on the host is uploaded if this scope is on a GPU.
    /// A view that has gaps, repeats elements or runs backwards is copied by a task, so leave it alone until the tensor is ready.
    #[pyo3(signature = (source, /))]
    #[allow(clippy::wrong_self_convention, reason = "the array API standard gives the name")]
    fn from_dlpack(&self, source: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        self.inner.check_open().or_raise()?;
        dlpack::import(self, source)
    }
}
