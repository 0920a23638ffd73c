//! Streams of chunks, whose state stays on the device.

use pyo3::prelude::*;

use crate::errors::{OrRaise, check_process};
use crate::future::{Future, Value};
use crate::model::Model;
use crate::scope::Scope;
use crate::{arrays, waiting};

#[pymethods]
impl Model {
    /// Prepares for up to `limit` streams at once. Each entry of `state` names an output and the input that it feeds
    /// in the next chunk, and gives that input's value in a stream's first chunk.
    #[pyo3(signature = (state, *, limit = 1024))]
    fn streams(
        &self,
        state: Vec<(String, String, Bound<'_, PyAny>)>,
        limit: usize,
    ) -> PyResult<Streams> {
        let mut links = Vec::new();
        for (output, input, initial) in &state {
            links.push((output, input, self.array_of(input, initial)?));
        }
        let inner = self.inner.streams(limit, links).or_raise()?;
        let inputs = state.into_iter().map(|link| link.1).collect();
        Ok(Streams { inner, model: self.clone(), inputs })
    }
}

/// Opens the streams of one model. `Model.streams` makes it.
#[pyclass(frozen, module = "gpulanes")]
pub(crate) struct Streams {
    inner: gpulanes_onnx::Streams,
    model: Model,
    /// The input that each array of the state feeds.
    inputs: std::sync::Arc<[String]>,
}

#[pymethods]
impl Streams {
    /// Opens a stream in the initial state, or raises `TooManyStreams`. It closes when it is garbage.
    fn open(&self) -> PyResult<Stream> {
        check_process(&self.model.scope.inner)?;
        let (model, inputs) = (self.model.clone(), self.inputs.clone());
        Ok(Stream { inner: self.inner.open().or_raise()?, model, inputs })
    }
}

/// One sequence of chunks, such as one caller's audio. Its calls take effect in the order in which they were made.
#[pyclass(frozen, module = "gpulanes")]
pub(crate) struct Stream {
    inner: gpulanes_onnx::Stream,
    model: Model,
    inputs: std::sync::Arc<[String]>,
}

#[pymethods]
impl Stream {
    /// The same stream, whose calls have the priority, deadline and cancellation of `scope`.
    fn within(&self, scope: &Scope) -> Self {
        let model = Model { inner: self.model.inner.clone(), scope: scope.clone() };
        Self { inner: self.inner.within(&scope.inner), model, inputs: self.inputs.clone() }
    }

    /// Runs one chunk on the inputs that are not state, and returns the outputs that are not.
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, run) = (inputs.py(), self.inner.run(self.model.inputs_of(inputs)?));
        arrays::to_list(py, &waiting::block(py, run)?)
    }

    /// Like `run`, but returns a future at once.
    fn submit(&self, inputs: &Bound<'_, PyAny>) -> PyResult<Future> {
        let scope = self.model.scope.child()?;
        let run = self.inner.within(&scope).run(self.model.inputs_of(inputs)?);
        Future::spawn(inputs.py(), scope, async { run.await.map(Value::Arrays) })
    }

    /// Copies the state to the host, in the order in which `Model.streams` was given it.
    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        check_process(&self.model.scope.inner)?;
        arrays::to_list(py, &waiting::block(py, self.inner.state())?)
    }

    /// Replaces the state by arrays like those that `state()` returns.
    fn set_state(&self, py: Python<'_>, state: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        check_process(&self.model.scope.inner)?;
        let names = self.inputs.iter().map(String::as_str).chain(std::iter::repeat(""));
        let arrays = names.zip(&state).map(|(name, value)| self.model.array_of(name, value));
        waiting::block(py, self.inner.set_state(arrays.collect::<PyResult<Vec<_>>>()?))
    }

    /// Returns the stream to its initial state.
    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        check_process(&self.model.scope.inner)?;
        waiting::block(py, self.inner.reset())
    }
}
