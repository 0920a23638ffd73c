//! Recording and replaying.

use gpulanes::{DType, Layout};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::dtypes::DTypeArgument;
use crate::errors::{OrRaise, check_process, invalid};
use crate::scope::Scope;
use crate::tensor::Tensor;
use crate::waiting;

/// A `Scope` whose tasks are recorded instead of run. `Scope.record` makes one.
///
/// A tensor from outside the recording is bound by its address, so each replay reads what it holds then.
#[pyclass(frozen, extends = Scope, module = "gpulanes")]
pub(crate) struct Recording(Mutex<Option<gpulanes::Recording>>);

const FINISHED: &str = "the recording is finished";

#[pymethods]
impl Recording {
    /// Declares the graph's next input. The default type is `float32`.
    #[pyo3(signature = (shape, dtype = None))]
    fn input(
        this: PyRef<'_, Self>,
        shape: Vec<usize>,
        dtype: Option<DTypeArgument>,
    ) -> PyResult<Tensor> {
        let (root, dtype) = (&this.as_super().root, dtype.map_or(DType::F32, |it| it.0));
        check_process(root)?;
        let input = this.0.lock().as_ref().map(|it| it.input(dtype, shape, Layout::RowMajor));
        Ok(Tensor::new(input.ok_or_else(|| invalid(FINISHED))?.or_raise()?, root, None))
    }

    /// Ends the recording. Each replay of the graph returns a copy of `outputs`.
    fn finish(&self, py: Python<'_>, outputs: Vec<PyRef<'_, Tensor>>) -> PyResult<Graph> {
        let recording = self.0.lock().take();
        let finish =
            recording.ok_or_else(|| invalid(FINISHED))?.finish(outputs.iter().map(|it| &it.inner));
        waiting::block(py, finish.submit_async()).map(Graph)
    }
}

/// Recorded tasks, which `Scope.replay` runs with one launch.
#[pyclass(frozen, module = "gpulanes")]
pub(crate) struct Graph(gpulanes::Graph);

#[pymethods]
impl Graph {
    /// How many tasks it has.
    #[getter]
    fn tasks(&self) -> usize {
        self.0.tasks()
    }
}

#[pymethods]
impl Scope {
    /// Starts a recording.
    fn record(&self, py: Python<'_>) -> PyResult<Py<Recording>> {
        check_process(&self.inner)?;
        let recording = self.inner.record();
        let scope = Self { inner: (*recording).clone(), root: self.root.clone() };
        Py::new(py, PyClassInitializer::from(scope).add_subclass(Recording(Some(recording).into())))
    }

    /// Runs `graph` on one operand for each input that it declared, and returns a tensor for each output.
    fn replay(
        &self,
        py: Python<'_>,
        graph: &Graph,
        inputs: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<Tensor>> {
        let inputs = inputs.iter().map(|it| self.operand(it)).collect::<PyResult<Vec<_>>>()?;
        let scope = self.child()?;
        let outputs = waiting::submit(py, scope.replay(&graph.0, &inputs).submit_async())?;
        Ok(Tensor::all(outputs, &self.root, &scope))
    }
}
