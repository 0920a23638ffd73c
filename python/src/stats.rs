//! Statistics and traces.

use std::path::PathBuf;

use gpulanes::LaneStats;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::{OrRaise, check_process, invalid};
use crate::scope::Scope;

/// Makes a dictionary of some fields of a struct.
macro_rules! fields {
    ($py:expr, $value:expr, $($field:ident),*) => {{
        let dict = pyo3::types::PyDict::new($py);
        $(dict.set_item(stringify!($field), &$value.$field)?;)*
        dict
    }};
}
pub(crate) use fields;

fn lanes<'py>(py: Python<'py>, lanes: &[LaneStats]) -> PyResult<Vec<Bound<'py, PyDict>>> {
    let of_lane = |lane: &LaneStats| {
        let dict = fields!(py, lane, tasks);
        dict.set_item("busy_seconds", lane.busy.as_secs_f64())?;
        Ok(dict)
    };
    lanes.iter().map(of_lane).collect()
}

#[pymethods]
impl Scope {
    /// The device's counts of bytes and tasks, for all scopes, with those of each lane and of its caches.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        check_process(&self.inner)?;
        let stats = py.detach(|| self.inner.stats());
        let dict = fields!(
            py,
            stats,
            memory_limit,
            reserved_bytes,
            peak_reserved_bytes,
            live_bytes,
            pending_tasks,
            queued_tasks,
            cancelled_tasks,
            failed_tasks,
            shared_tasks
        );
        dict.set_item("lanes", lanes(py, &stats.lanes)?)?;
        dict.set_item("urgent_lanes", lanes(py, &stats.urgent_lanes)?)?;
        dict.set_item("copy_lanes", lanes(py, &stats.copy_lanes)?)?;
        dict.set_item("plans", fields!(py, stats.plans, entries, hits, misses))?;
        dict.set_item("kernels", fields!(py, stats.kernels, entries, hits, misses))?;
        Ok(dict)
    }

    /// Starts to trace the tasks that any scope submits to the device.
    fn trace(&self, py: Python<'_>) -> PyResult<Tracing> {
        let tracing = py.detach(|| self.inner.trace()).or_raise()?;
        Ok(Tracing { tracing: Some(tracing).into(), scope: self.inner.clone() })
    }
}

/// A trace in progress. `Scope.trace` starts one.
#[pyclass(frozen, module = "gpulanes")]
pub(crate) struct Tracing {
    tracing: Mutex<Option<gpulanes::Tracing>>,
    scope: gpulanes::Scope,
}

#[pymethods]
impl Tracing {
    /// Ends the trace, which holds the tasks that have finished. Flush first to include them all.
    fn finish(&self, py: Python<'_>) -> PyResult<Trace> {
        check_process(&self.scope)?;
        let tracing = self.tracing.lock().take();
        let tracing = tracing.ok_or_else(|| invalid("the trace is finished"))?;
        Ok(Trace(py.detach(|| tracing.finish())))
    }
}

/// When each task ran, and why it waited.
#[pyclass(frozen, module = "gpulanes")]
pub(crate) struct Trace(gpulanes::Trace);

#[pymethods]
impl Trace {
    /// How many tasks it holds.
    #[getter]
    fn tasks(&self) -> usize {
        self.0.tasks()
    }

    /// The average number of busy lanes, while at least one was busy.
    #[getter]
    fn overlap(&self) -> f64 {
        self.0.overlap()
    }

    /// Writes a JSON file that Perfetto opens.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let mut json = Vec::new();
        Ok(py.detach(|| self.0.write_json(&mut json).and_then(|()| std::fs::write(path, json)))?)
    }
}
