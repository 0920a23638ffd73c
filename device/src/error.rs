//! What can go wrong that no check at submit could have foreseen.

use crate::cuda::LoadError;

/// A failure of a device, a library or a task's body.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    /// A call into the system, the driver or a library failed, and the device lives on.
    #[error("{call} failed: {status}")]
    Call {
        /// The function.
        call: &'static str,
        /// Its status, in words and as a number.
        status: String,
    },
    /// The same, but nothing will work on this device again.
    #[error("{call} failed: {status}")]
    Fatal {
        /// The function.
        call: &'static str,
        /// Its status, in words and as a number.
        status: String,
    },
    /// The system has no memory to give.
    #[error("{call} found no memory")]
    OutOfMemory {
        /// The function.
        call: &'static str,
    },
    /// The device or its libraries cannot do this.
    #[error("{0}")]
    Unsupported(String),
    /// A library is missing or unusable.
    #[error(transparent)]
    Library(#[from] LoadError),
    /// A custom task's body returned this error.
    #[error("{0}")]
    Body(String),
    /// A task's body panicked with this message.
    #[error("it panicked: {0}")]
    Panicked(String),
    /// One task of a graph failed.
    #[error("`{name}` (submitted at {location}): {cause}")]
    Step {
        /// The name of its op.
        name: String,
        /// Where it was recorded.
        location: &'static std::panic::Location<'static>,
        /// Why it failed.
        cause: Box<DeviceError>,
    },
    /// The process is ending, so the driver may no longer be called.
    #[error("the process is exiting")]
    Exiting,
}

impl DeviceError {
    pub(crate) fn from_os(call: &'static str, error: &std::io::Error) -> Self {
        if error.kind() == std::io::ErrorKind::OutOfMemory {
            return Self::OutOfMemory { call };
        }
        Self::Call { call, status: error.to_string() }
    }
}

/// Runs code that may be a user's, and turns its panic into an error.
pub(crate) fn guarded<T>(body: impl FnOnce() -> Result<T, DeviceError>) -> Result<T, DeviceError> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text = (payload.downcast_ref::<&str>().copied())
            .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Err(DeviceError::Panicked(text.unwrap_or("(no message)").into()))
    })
}

/// Runs a user's destructor or waker, which must not take a runtime thread down with it.
pub(crate) fn shielded(body: impl FnOnce()) {
    let outcome = guarded(|| {
        body();
        Ok(())
    });
    if let Err(error) = outcome {
        tracing::warn!(%error, "a destructor or waker failed");
    }
}
