//! The errors that no check at submit could have foreseen.

use std::fmt;
use std::path::PathBuf;

/// The environment variable that names the first folder in which to look for CUDA's libraries.
pub(crate) const FOLDER_VARIABLE: &str = "GPULANES_CUDA_DIR";

/// A failure of a device, a library or a task's body.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    /// A call into the system, the driver or a library failed. The device is still usable.
    #[error("{call} failed: {status}")]
    Call {
        /// The function that failed.
        call: &'static str,
        /// The name and the number of the status that it returned.
        status: String,
    },
    /// A call failed, and nothing will work on this device again.
    #[error("{call} failed: {status}")]
    Fatal {
        /// The function that failed.
        call: &'static str,
        /// The name and the number of the status that it returned.
        status: String,
    },
    /// The system or the GPU is out of memory.
    #[error("{call} ran out of memory")]
    OutOfMemory {
        /// The function that failed.
        call: &'static str,
    },
    /// The device or its libraries cannot do what was asked.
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
        /// The name of the task's op.
        name: String,
        /// The line of source code that recorded the task.
        location: &'static std::panic::Location<'static>,
        /// Why the task failed.
        cause: Box<DeviceError>,
    },
    /// The device was shut down before background work on it could start.
    #[error("the device has been shut down")]
    Closed,
    /// The process is exiting, so the driver may no longer be called.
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

/// A release of CUDA, such as 12.3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CudaVersion {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

impl CudaVersion {
    pub(crate) const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Reads NVIDIA's form, which is 1000 × major + 10 × minor.
    pub(crate) const fn from_number(number: u32) -> Self {
        Self::new(number / 1000, number % 1000 / 10)
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Why CUDA cannot be used, and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum LoadError {
    #[error("no NVIDIA driver was found (libcuda.so.1); install one, or use the CPU device")]
    NoDriver,
    #[error(
        "the only libcuda.so.1 that was found is the CUDA toolkit's stub; install NVIDIA's driver, \
         or give the container a GPU"
    )]
    StubDriver,
    #[error("the NVIDIA driver supports CUDA {version}, and {needed} is needed; update the driver")]
    OldDriver { version: CudaVersion, needed: CudaVersion },
    #[error(
        "this process was forked from one that had started CUDA, so it cannot use a GPU; start it \
         with exec or spawn instead"
    )]
    Forked,
    #[error("there is no GPU {ordinal}: the driver lists {count}; check CUDA_VISIBLE_DEVICES")]
    NoSuchGpu { ordinal: usize, count: usize },
    #[error(
        "{name} has compute capability {}.{}, and {}.{} or later is needed",
        capability.0, capability.1, needed.0, needed.1
    )]
    OldGpu { name: String, capability: (u32, u32), needed: (u32, u32) },
    #[error("{name} has no virtual memory management, which the memory pool needs")]
    NoVirtualMemory { name: String },
    #[error("the folder named for the CUDA libraries, {}, does not exist", .0.display())]
    NoFolder(PathBuf),
    #[error(
        "the CUDA libraries cannot come from {}: this process has already loaded them from elsewhere",
        .0.display()
    )]
    AlreadyLoaded(PathBuf),
    #[error(
        "{file} was not found in {searched}; run `pip install {package}`, or set {FOLDER_VARIABLE} \
         to its folder"
    )]
    Missing { file: String, searched: String, package: &'static str },
    #[error(
        "{} cannot be used: {problem}; run `pip install --force-reinstall {package}`, or set \
         {FOLDER_VARIABLE} to the folder of a complete installation",
        path.display()
    )]
    Unusable { path: PathBuf, problem: String, package: &'static str },
    #[error(
        "{library} cannot serve a GPU of compute capability {}.{} with this driver; run `pip install \
         {requirement}`, or set {FOLDER_VARIABLE} to the folder of that version",
        capability.0, capability.1
    )]
    WrongForGpu { library: String, capability: (u32, u32), requirement: String },
}

/// Runs code that may be a user's, and turns its panic into an error.
pub(crate) fn catch_panic<T>(
    body: impl FnOnce() -> Result<T, DeviceError>,
) -> Result<T, DeviceError> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text = (payload.downcast_ref::<&str>().copied())
            .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Err(DeviceError::Panicked(text.unwrap_or("(no message)").into()))
    })
}

/// Runs a user's destructor or waker, and logs its panic so that the runtime's thread survives.
pub(crate) fn log_panic(body: impl FnOnce()) {
    let outcome = catch_panic(|| {
        body();
        Ok(())
    });
    if let Err(error) = outcome {
        tracing::warn!(%error, "a destructor or waker failed");
    }
}
