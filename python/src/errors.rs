//! Turns the errors of the runtime and of the ONNX engine into the exceptions of `gpulanes/errors.py`.

use std::fmt::Display;

use gpulanes::Error as RuntimeError;
use gpulanes_onnx::Error as ModelError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// An error that needs no GIL until it is raised.
#[derive(Clone)]
pub(crate) struct Failure(ModelError);

impl From<ModelError> for Failure {
    fn from(error: ModelError) -> Self {
        Self(error)
    }
}

impl From<RuntimeError> for Failure {
    fn from(error: RuntimeError) -> Self {
        Self(error.into())
    }
}

impl From<Failure> for PyErr {
    fn from(Failure(error): Failure) -> Self {
        Python::attach(|py| {
            let values = PyDict::new(py);
            match describe(&error, &values) {
                Ok(class) => exception(py, class, error.to_string(), Some(&values)),
                Err(error) => error,
            }
        })
    }
}

/// Converts a result of the runtime or of the ONNX engine.
pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Failure>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| error.into().into())
    }
}

/// The exception for an argument that this crate refuses itself.
pub(crate) fn invalid(problem: impl Display) -> PyErr {
    raised("InvalidArgument", problem)
}

/// An exception of the package's class with this name.
pub(crate) fn raised(class: &str, problem: impl Display) -> PyErr {
    Python::attach(|py| exception(py, class, problem.to_string(), None))
}

/// Fails in a forked child, where the runtime's threads are gone and its locks may be held for ever.
pub(crate) fn check_process(scope: &gpulanes::Scope) -> PyResult<()> {
    match scope.device_health() {
        Err(forked @ RuntimeError::Unavailable { .. }) => Err(forked).or_raise(),
        _ => Ok(()),
    }
}

fn exception(
    py: Python<'_>,
    class: &str,
    message: String,
    values: Option<&Bound<'_, PyDict>>,
) -> PyErr {
    let class = py.import("gpulanes.errors").and_then(|module| module.getattr(class));
    class.and_then(|class| class.call((message,), values)).map_or_else(|it| it, PyErr::from_value)
}

/// Returns the name of the error's class, and puts its attributes into `values`.
fn describe(error: &ModelError, values: &Bound<'_, PyDict>) -> PyResult<&'static str> {
    macro_rules! class {
        ($class:literal $(, $name:ident = $value:expr)*) => {{
            $(values.set_item(stringify!($name), $value)?;)*
            $class
        }};
    }
    Ok(match error {
        ModelError::File { path, .. } => class!("UnreadableFile", path = path),
        ModelError::Model { .. } => "InvalidModel",
        ModelError::Unsupported { items, .. } => class!("Unsupported", items = items),
        ModelError::Input { name, .. } | ModelError::Node { node: name, .. } => {
            class!("InvalidArgument", name = name)
        }
        ModelError::Argument { .. } => "InvalidArgument",
        ModelError::TooManyStreams { limit, .. } => class!("TooManyStreams", limit = limit),
        ModelError::Runtime(error) => match error {
            RuntimeError::Shape { op, .. }
            | RuntimeError::Setting { op, .. }
            | RuntimeError::DType { op, .. }
            | RuntimeError::TooLarge { op, .. }
            | RuntimeError::Overlap { op, .. }
            | RuntimeError::NeverWritten { op, .. }
            | RuntimeError::ForeignTensor { op, .. }
            | RuntimeError::OtherDevice { op, .. }
            | RuntimeError::Recording { op, .. } => class!("InvalidArgument", name = op),
            RuntimeError::OutOfMemory { requested, live, limit, .. } => {
                class!("OutOfMemory", requested = requested, live = live, limit = limit)
            }
            RuntimeError::Unavailable { .. } => "Unavailable",
            RuntimeError::Failed { task, reason, .. }
            | RuntimeError::Skipped { origin: task, reason, .. } => {
                class!("TaskFailed", task = task.to_string(), reason = reason)
            }
            RuntimeError::Cancelled { .. } => "Cancelled",
            RuntimeError::DeadlineExceeded { .. } | RuntimeError::ShutdownLate { .. } => {
                "DeadlineExceeded"
            }
            RuntimeError::DeviceLost { reason, .. } => class!("DeviceLost", reason = reason),
            RuntimeError::ShutDown => "ShutDown",
            _ => "Error",
        },
        _ => "Error",
    })
}
