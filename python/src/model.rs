//! ONNX models.

use std::path::PathBuf;

use gpulanes::DType;
use gpulanes_onnx::{Dimension, Input};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyMemoryView};

use crate::dtypes::DTypeArgument;
use crate::errors::{OrRaise, check_process};
use crate::future::{Future, Value};
use crate::scope::Scope;
use crate::stats::fields;
use crate::tensor::Tensor;
use crate::{arrays, waiting};

/// An ONNX model on `scope`'s device, from a path or from bytes. Concurrent runs are batched by themselves.
///
/// `dtype` is what its `float32` is computed in: `float32`, `float16` or `bfloat16`. The nodes named in `keep_f32` stay as they are.
/// Up to `max_batch` runs share a launch, and wait `max_wait` seconds for one another. `graph_limit` sets of input shapes keep
/// their graph. With `match_named_dimensions`, the inputs must agree on the extent of each dimension that has a name.
#[pyclass(frozen, module = "gpulanes")]
#[derive(Clone)]
pub(crate) struct Model {
    pub(crate) inner: gpulanes_onnx::Model,
    pub(crate) scope: Scope,
}

impl Model {
    /// Copies or imports each value of a mapping from names.
    pub(crate) fn inputs_of(
        &self,
        inputs: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<(PyBackedStr, Input)>> {
        check_process(&self.scope.inner)?;
        let convert = |(name, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            let name: PyBackedStr = name.extract()?;
            let input = match self.scope.on_device(&value)? {
                Some(tensor) => tensor.into(),
                None => self.array_of(&name, &value)?.into(),
            };
            Ok((name, input))
        };
        // As in onnxruntime, `None` stands for an input that is left out.
        arrays::entries(inputs)?.into_iter().filter(|it| !it.1.is_none()).map(convert).collect()
    }

    /// Copies a value for the input `name`, whose type a list takes.
    pub(crate) fn array_of(
        &self,
        name: &str,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<gpulanes_onnx::Array> {
        let mut ports = self.inner.inputs().iter().chain(self.inner.optional_inputs());
        let declared = || ports.find(|it| it.name() == name).map(|it| it.element_type());
        arrays::from_python(value, &self.scope.inner, declared)
    }
}

fn ports(ports: &[gpulanes_onnx::Port]) -> Vec<Port> {
    ports.iter().cloned().map(Port).collect()
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (
        scope, source, *, dtype = None, keep_f32 = None, max_batch = 64, max_wait = 0.0, graph_limit = 16,
        match_named_dimensions = true,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn new(
        scope: &Scope,
        source: &Bound<'_, PyAny>,
        dtype: Option<DTypeArgument>,
        keep_f32: Option<Vec<String>>,
        max_batch: usize,
        max_wait: f64,
        graph_limit: usize,
        match_named_dimensions: bool,
    ) -> PyResult<Self> {
        check_process(&scope.inner)?;
        let builder = gpulanes_onnx::Model::builder()
            .dtype(dtype.map_or(DType::F32, |it| it.0))
            .max_batch(max_batch)
            .max_wait(waiting::duration("max_wait", max_wait)?)
            .graph_limit(graph_limit)
            .match_named_dimensions(match_named_dimensions);
        let builder = keep_f32.into_iter().flatten().fold(builder, |it, node| it.keep_f32(node));
        let py = source.py();
        let is_bytes = source.is_instance_of::<PyBytes>()
            || source.is_instance_of::<PyByteArray>()
            || source.is_instance_of::<PyMemoryView>();
        let loaded = if is_bytes {
            let bytes = py.get_type::<PyBytes>().call1((source,))?.extract::<&[u8]>()?.to_vec();
            py.detach(|| builder.parse(&scope.inner, bytes))
        } else {
            let path: PathBuf = source.extract()?;
            py.detach(|| builder.load(&scope.inner, path))
        };
        Ok(Self { inner: loaded.or_raise()?, scope: scope.clone() })
    }

    /// The inputs that a run must be given.
    #[getter]
    fn inputs(&self) -> Vec<Port> {
        ports(self.inner.inputs())
    }

    /// The inputs that have a default in the model.
    #[getter]
    fn optional_inputs(&self) -> Vec<Port> {
        ports(self.inner.optional_inputs())
    }

    /// The outputs that a run returns, in order.
    #[getter]
    fn outputs(&self) -> Vec<Port> {
        ports(self.inner.outputs())
    }

    /// What the model's file says about it. The author's own entries are under `properties`.
    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let metadata = self.inner.metadata();
        Ok(fields!(
            py,
            metadata,
            producer_name,
            producer_version,
            graph_name,
            domain,
            version,
            description,
            properties
        ))
    }

    /// The counts of batches by their size, of the uses of graphs, and of the time in queues.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        check_process(&self.scope.inner)?;
        let stats = self.inner.stats();
        let dict = fields!(
            py,
            stats,
            batches,
            graph_hits,
            graph_misses,
            graph_evictions,
            pending_graphs,
            host_reads
        );
        dict.set_item("queue_seconds", stats.queue_time.as_secs_f64())?;
        Ok(dict)
    }

    /// The same model, whose runs have the priority, deadline and cancellation of `scope`.
    fn within(&self, scope: &Scope) -> Self {
        Self { inner: self.inner.within(&scope.inner), scope: scope.clone() }
    }

    /// The same model, whose runs return only the outputs with these names, in this order.
    fn with_outputs(&self, names: Vec<String>) -> PyResult<Self> {
        Ok(Self { inner: self.inner.with_outputs(names).or_raise()?, scope: self.scope.clone() })
    }

    /// Runs the model on a mapping from the inputs' names to arrays or tensors, and returns an array for each output.
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, run) = (inputs.py(), self.inner.run(self.inputs_of(inputs)?));
        arrays::to_list(py, &waiting::block(py, run)?)
    }

    /// Like `run`, but returns a future at once.
    fn submit(&self, inputs: &Bound<'_, PyAny>) -> PyResult<Future> {
        let scope = self.scope.child()?;
        let run = self.inner.within(&scope).run(self.inputs_of(inputs)?);
        Future::spawn(inputs.py(), scope, async { run.await.map(Value::Arrays) })
    }

    /// Like `run`, but the outputs are tensors, and it returns as soon as the run is queued. Booleans and all
    /// integers but `uint64` are `int64` there.
    fn run_on_device(&self, inputs: &Bound<'_, PyAny>) -> PyResult<Vec<Tensor>> {
        let scope = self.scope.child()?;
        let run = self.inner.within(&scope).run_on_device(self.inputs_of(inputs)?);
        Ok(Tensor::all(waiting::block(inputs.py(), run)?, &self.scope.root, &scope))
    }

    /// Like `run_on_device`, but returns a future at once.
    fn submit_on_device(&self, inputs: &Bound<'_, PyAny>) -> PyResult<Future> {
        let (scope, root) = (self.scope.child()?, self.scope.root.clone());
        let run = self.inner.within(&scope).run_on_device(self.inputs_of(inputs)?);
        Future::spawn(inputs.py(), scope.clone(), async move {
            run.await.map(|it| Value::Tensors(Tensor::all(it, &root, &scope)))
        })
    }

    /// Prepares for inputs of these shapes, so that the first real runs are not delayed.
    fn warm_up(&self, inputs: &Bound<'_, PyAny>) -> PyResult<()> {
        waiting::block(inputs.py(), self.inner.warm_up(self.inputs_of(inputs)?))
    }
}

/// An input or an output, as its model declares it.
#[pyclass(frozen, module = "gpulanes")]
pub(crate) struct Port(gpulanes_onnx::Port);

#[pymethods]
impl Port {
    /// Its name.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The name of its elements' type, such as `float32`.
    #[getter]
    fn dtype(&self) -> String {
        self.0.element_type().to_string()
    }

    /// For each axis its extent, its name or `None`. It is `None` itself if the model does not declare the rank.
    #[getter]
    fn shape(&self, py: Python<'_>) -> PyResult<Option<Vec<Py<PyAny>>>> {
        let convert = |dimension: &Dimension| match dimension {
            Dimension::Fixed(extent) => extent.into_py_any(py),
            Dimension::Named(name) => name.into_py_any(py),
            _ => Ok(py.None()),
        };
        self.0.shape().map(|shape| shape.iter().map(convert).collect()).transpose()
    }

    fn __repr__(&self) -> String {
        format!("<gpulanes.Port {:?}: {}>", self.0.name(), self.0)
    }
}
