//! Opens and closes a device.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use gpulanes::{Installation, Objective};
use pyo3::prelude::*;

use crate::errors::{OrRaise, check_process, invalid};
use crate::scope::Scope;
use crate::waiting;

/// A device with its lanes and its memory pool. It is also the outermost `Scope`.
///
/// `device` is `auto`, `cpu`, `cuda` or `cuda:N`; `auto` takes the first GPU if it can be opened. `lanes` run
/// kernels of any priority, and `urgent_lanes` only urgent ones. `memory_limit` is in bytes, and `queue_capacity` in tasks.
/// `deterministic` gives the same bits under any load. `tf32` lets a GPU round the factors of `float32` products.
/// `tune` is `latency` or `throughput`, and chooses kernels by timing them.
///
/// As a context manager, it shuts down at the end of the block.
#[pyclass(frozen, extends = Scope, module = "gpulanes")]
pub(crate) struct Runtime(Arc<gpulanes::Runtime>);

/// The folder with NVIDIA's wheels for this interpreter, if the runtime should look there first.
fn library_folder(py: Python<'_>) -> PyResult<Option<PathBuf>> {
    py.import("gpulanes._libraries")?.call_method0("folder")?.extract()
}

/// How many GPUs a runtime could use.
#[pyfunction]
pub(crate) fn count_gpus(py: Python<'_>) -> PyResult<usize> {
    let folder = library_folder(py)?;
    let found = py.detach(|| Installation::probe(folder.as_deref())).or_raise()?;
    let has_cublas = found.libraries.iter().any(|it| it.name == "cuBLAS" && it.file.is_ok());
    Ok(found.gpus.iter().flatten().filter(|it| has_cublas && it.kernel_target.is_ok()).count())
}

#[pymethods]
impl Runtime {
    #[new]
    #[pyo3(signature = (
        device = "auto", *, lanes = None, urgent_lanes = 0, memory_limit = None, queue_capacity = None,
        deterministic = false, tf32 = false, tune = None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn new(
        py: Python<'_>,
        device: &str,
        lanes: Option<usize>,
        urgent_lanes: usize,
        memory_limit: Option<usize>,
        queue_capacity: Option<usize>,
        deterministic: bool,
        tf32: bool,
        tune: Option<&str>,
    ) -> PyResult<PyClassInitializer<Self>> {
        type Builder = gpulanes::RuntimeBuilder;
        let objective = tune.map(|text| match text {
            "latency" => Ok(Objective::Latency),
            "throughput" => Ok(Objective::Throughput),
            _ => Err(invalid(format_args!("tune is {text:?}, not latency or throughput"))),
        });
        let mut builder = gpulanes::Runtime::builder()
            .device(device.parse().or_raise()?)
            .urgent_lanes(urgent_lanes)
            .deterministic(deterministic)
            .tf32(tf32);
        builder = lanes.into_iter().fold(builder, Builder::lanes);
        builder = memory_limit.into_iter().fold(builder, Builder::memory_limit);
        builder = queue_capacity.into_iter().fold(builder, Builder::queue_capacity);
        builder = objective.transpose()?.into_iter().fold(builder, Builder::tune);
        if device != "cpu" {
            builder = library_folder(py)?.into_iter().fold(builder, Builder::library_folder);
        }
        let runtime = py.detach(|| builder.build()).or_raise()?;
        let scope = Scope { inner: (*runtime).clone(), root: Arc::new((*runtime).clone()) };
        Ok(PyClassInitializer::from(scope).add_subclass(Self(Arc::new(runtime))))
    }

    /// Why `auto` chose the CPU, if it did.
    #[getter]
    fn fallback_reason(&self) -> Option<String> {
        self.0.fallback_reason().map(ToString::to_string)
    }

    /// Refuses new tasks, finishes the queued ones and frees the device. After `timeout` seconds, it cancels
    /// those that have not reached the device, and raises `DeadlineExceeded`.
    #[pyo3(signature = (timeout = None))]
    fn shutdown(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        check_process(&self.0)?;
        let timeout = timeout.map(|it| waiting::duration("timeout", it)).transpose()?;
        let (runtime, deadline) = (self.0.clone(), timeout.map(|it| Instant::now() + it));
        let shutdown = waiting::executor(py)?.spawn_blocking(move || runtime.shutdown(deadline));
        waiting::block(py, async { shutdown.await.expect("a shutdown does not panic") })
    }

    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _value: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if !kind.is_none() {
            self.0.cancel();
        }
        self.shutdown(kind.py(), None)
    }

    fn __repr__(&self) -> String {
        format!("<gpulanes.Runtime on {} with {} lanes>", self.0.device_kind(), self.0.lanes())
    }
}
