//! Tensors on a device, their views and their way back to the host.

use std::pin::Pin;
use std::sync::Arc;

use gpulanes::{DType, Scope, bf16, f16};
use gpulanes_onnx::{Array, Error};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{OrRaise, check_process, invalid};
use crate::future::{Future, Value, awaiting};
use crate::{arrays, dlpack, dtypes, waiting};

/// Elements on a device, which tasks may still be writing. Call `wait()` or `await` it to know that they have.
///
/// Cancelling an asyncio task that awaits it cancels the op that makes it, for all its readers; see `asyncio.shield`.
/// Views share its memory. So does the result of another library's `from_dlpack`.
#[pyclass(frozen, module = "gpulanes")]
#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) inner: gpulanes::Tensor,
    /// The outermost scope of its runtime.
    pub(crate) root: Arc<Scope>,
    /// The scope that holds the work that makes the tensor, and nothing else.
    producer: Option<Scope>,
    /// Whether its memory belongs to another library, which has forbidden writes.
    pub(crate) is_read_only: bool,
}

impl Tensor {
    pub(crate) fn new(inner: gpulanes::Tensor, root: &Arc<Scope>, producer: Option<Scope>) -> Self {
        Self { inner, root: root.clone(), producer, is_read_only: false }
    }

    /// Wraps the results of the work in `producer`.
    pub(crate) fn all(
        tensors: Vec<gpulanes::Tensor>,
        root: &Arc<Scope>,
        producer: &Scope,
    ) -> Vec<Self> {
        tensors.into_iter().map(|it| Self::new(it, root, Some(producer.clone()))).collect()
    }

    pub(crate) fn belongs_to(&self, scope: &crate::scope::Scope) -> bool {
        Arc::ptr_eq(&self.root, &scope.root)
    }

    fn view(&self, view: Result<gpulanes::Tensor, gpulanes::Error>) -> PyResult<Self> {
        Ok(Self { inner: view.or_raise()?, ..self.clone() })
    }

    /// Submits a read of the elements, so that later writes do not affect it.
    fn start_read(&self, py: Python<'_>, scope: &Scope) -> PyResult<ArrayFuture> {
        let (tensor, shape) = (&self.inner, self.inner.shape().to_vec());
        macro_rules! read_as {
            ($($dtype:ident $element:ty),*) => {
                match tensor.dtype() {
                    $(DType::$dtype => {
                        let reading = waiting::submit(py, scope.prepare_read::<$element>(tensor).submit_async())?;
                        Ok(Box::pin(async { Array::new(reading.await?, shape) }))
                    })*
                    other => Err(invalid(format_args!("NumPy has no type for {other}"))),
                }
            };
        }
        read_as!(
            F32 f32, F16 f16, BF16 bf16, F64 f64, I64 i64, I32 i32, I16 i16, I8 i8, U64 u64, U32 u32, U16 u16, U8 u8,
            Bool bool
        )
    }
}

type ArrayFuture = Pin<Box<dyn std::future::Future<Output = Result<Array, Error>> + Send>>;

/// Converts an axis that may count from the end.
pub(crate) fn axis_of(tensor: &gpulanes::Tensor, axis: isize) -> PyResult<usize> {
    let rank = tensor.shape().len();
    let index = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
    (index.filter(|&it| it < rank))
        .ok_or_else(|| invalid(format_args!("{:?} has no axis {axis}", tensor.shape())))
}

#[pymethods]
impl Tensor {
    /// The extent of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.shape())
    }

    /// The name of the elements' type, such as `float32`.
    #[getter]
    fn dtype(&self) -> String {
        dtypes::name(self.inner.dtype())
    }

    /// The device that it lives on: `cpu` or `cuda:N`.
    #[getter]
    fn device(&self) -> String {
        self.root.device_kind().to_string()
    }

    /// Waits for the elements, and copies them into a new array. `bfloat16` becomes `float32`.
    pub(crate) fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::to_python(py, &waiting::block(py, self.start_read(py, &self.root)?)?)
    }

    /// Like `numpy()`, but returns a future as soon as the copy is queued. Cancelling that cancels only the copy.
    fn read(&self, py: Python<'_>) -> PyResult<Future> {
        check_process(&self.root)?;
        let scope = self.root.scope();
        let reading = self.start_read(py, &scope)?;
        Future::spawn(py, scope, async { reading.await.map(Value::Array) })
    }

    /// Blocks until the tasks that write the elements have finished, and returns the tensor or raises their error.
    fn wait(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        waiting::block(this.py(), this.get().inner.ready())?;
        Ok(this)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let (py, Self { inner, root, producer, .. }) = (this.py(), this.get());
        check_process(root)?;
        let (scope, ready) = (producer.clone().unwrap_or_else(|| root.scope()), inner.ready());
        let future = Future::spawn(py, scope, async { ready.await.map(|()| Value::None) })?;
        awaiting(Bound::new(py, future)?.as_any(), this.as_any())
    }

    /// A view with another shape, in which one extent may be -1 for what is left. It never copies, and so
    /// refuses some views; `Scope.copy` those first.
    fn reshape(&self, shape: Vec<isize>) -> PyResult<Self> {
        let known = shape.iter().filter_map(|&it| usize::try_from(it).ok());
        let is_valid = matches!(Vec::from_iter(shape.iter().filter(|it| **it < 0))[..], [] | [-1]);
        let rest = self.inner.len().checked_div(known.fold(1, usize::saturating_mul));
        let extents =
            shape.iter().map(|&it| usize::try_from(it).ok().or(rest.filter(|_| is_valid)));
        let extents = extents.collect::<Option<Vec<_>>>().ok_or_else(|| {
            invalid(format_args!(
                "in the shape {shape:?}, only one extent may be -1, and then none may be 0"
            ))
        })?;
        self.view(self.inner.reshape(extents))
    }

    /// A view whose axis `i` is this tensor's axis `order[i]`.
    fn permute(&self, order: Vec<isize>) -> PyResult<Self> {
        let order = order.into_iter().map(|axis| axis_of(&self.inner, axis));
        self.view(self.inner.permute(order.collect::<PyResult<Vec<_>>>()?))
    }

    /// A view of `length` indices from `start` along `axis`.
    fn narrow(&self, axis: isize, start: usize, length: usize) -> PyResult<Self> {
        self.view(self.inner.narrow(axis_of(&self.inner, axis)?, start, length))
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(invalid("an array of a tensor is a copy; numpy.from_dlpack shares memory"));
        }
        py.import("numpy")?.call_method1("asarray", (self.numpy(py)?, dtype))
    }

    /// Shares the memory with another library, and makes its `stream` wait for the tasks on the tensor.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::export(py, self, dlpack::Request { stream, max_version, dl_device, copy })
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_of(&self.root)
    }

    fn __repr__(&self) -> String {
        format!("<gpulanes.Tensor {} {:?} on {}>", self.dtype(), self.inner.shape(), self.device())
    }
}
