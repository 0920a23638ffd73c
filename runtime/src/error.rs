//! What can be refused, and what can fail.

use std::fmt;
use std::panic::Location;

use gpulanes_device::{Cause, DType, DeviceError, Failure, WouldDeadlock};

/// Why a call was refused, or why a task did not do its work.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shape is wrong, alone or beside another.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Shape {
        /// What was called.
        op: String,
        /// What is wrong, with the shapes.
        problem: String,
    },
    /// A setting is out of range, or contradicts another.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// What was called.
        op: String,
        /// What is wrong, with the values.
        problem: String,
    },
    /// An operand has the wrong dtype. Nothing is ever converted silently.
    #[error("{op}: {operand} is {found}, but {expected} is needed")]
    #[non_exhaustive]
    DType {
        /// What was called.
        op: String,
        /// Which operand.
        operand: String,
        /// The dtype that it should have.
        expected: DType,
        /// The one that it has.
        found: DType,
    },
    /// A number is beyond what the op supports.
    #[error("{op}: {what} is {value}, and the most is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// What was called.
        op: String,
        /// Which number.
        what: String,
        /// Its value.
        value: u128,
        /// The largest that is supported.
        limit: usize,
    },
    /// An output shares memory with another operand, and the op cannot work in place like that.
    #[error("{op}: {output} overlaps {other}; write to another tensor")]
    #[non_exhaustive]
    Overlap {
        /// What was called.
        op: String,
        /// The operand that is written.
        output: String,
        /// The one that it overlaps.
        other: String,
    },
    /// An operand has elements that no task has been submitted to write.
    #[error("{op}: {operand} has memory that was never written; fill it first")]
    #[non_exhaustive]
    NeverWritten {
        /// What was called.
        op: String,
        /// Which operand.
        operand: String,
    },
    /// A backward pass needs an operand of its forward pass, whose buffer has been written since.
    #[error(
        "{op}: a task wrote {operand} after the forward pass; write it after the backward passes"
    )]
    #[non_exhaustive]
    Stale {
        /// What was called.
        op: String,
        /// Which operand of the forward pass.
        operand: String,
    },
    /// An operand belongs to another runtime.
    #[error("{op}: {operand} belongs to another runtime")]
    #[non_exhaustive]
    ForeignTensor {
        /// What was called.
        op: String,
        /// Which operand.
        operand: String,
    },
    /// Something cannot be part of a recording, or exists only inside one.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Recording {
        /// What was called.
        op: String,
        /// What is wrong, and the remedy.
        problem: String,
    },
    /// The memory cannot fit beside the live tensors. The runtime goes on.
    #[error(
        "out of memory: {requested} bytes are needed, {live} are live and the limit is {limit}"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes of the task's new tensors and scratch memory.
        requested: usize,
        /// The bytes of all live tensors.
        live: usize,
        /// The pool's limit.
        limit: usize,
    },
    /// The device or a library is missing, or cannot do what was asked.
    #[error("{reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The cause, and the remedy if there is one.
        reason: String,
    },
    /// The task ran, and failed or panicked.
    #[error("{task} failed: {reason}")]
    #[non_exhaustive]
    Failed {
        /// The task.
        task: TaskLabel,
        /// What it said.
        reason: String,
    },
    /// The task did not run, because it reads, perhaps at some remove, what a failed task wrote.
    #[error("{task} was skipped, because {origin} failed: {reason}")]
    #[non_exhaustive]
    Skipped {
        /// The task.
        task: TaskLabel,
        /// The task that failed.
        origin: TaskLabel,
        /// What that one said.
        reason: String,
    },
    /// Nothing will work on this device again.
    #[error("the device is lost: {reason}")]
    #[non_exhaustive]
    DeviceLost {
        /// What the driver said.
        reason: String,
    },
    /// The runtime has been shut down.
    #[error("the runtime has been shut down")]
    ShutDown,
    /// A task's body, a destructor or a waker tried to block on a thread of a runtime.
    #[error("a thread of the runtime may not wait for the runtime, which could deadlock")]
    WouldDeadlock,
}

/// Names a task in an error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskLabel {
    /// The name of its op.
    pub name: String,
    /// Where it was submitted.
    pub location: &'static Location<'static>,
}

impl fmt::Display for TaskLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` (submitted at {})", self.name, self.location)
    }
}

/// Why `try_submit` did not submit.
#[derive(thiserror::Error)]
pub enum TrySubmitError<W> {
    /// The queue is full, or the task's plan or memory is still being made. Here is the work back.
    #[error("the queue is full, or the task's plan or memory is not ready")]
    Busy(W),
    /// `submit` would have failed too.
    #[error(transparent)]
    Refused(Error),
}

impl<W> fmt::Debug for TrySubmitError<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Busy(_) => f.write_str("Busy(..)"),
            Self::Refused(error) => f.debug_tuple("Refused").field(error).finish(),
        }
    }
}

// These are not `From`, which would put the internal crate's types into the public API.
impl Error {
    pub(crate) fn shape(op: &str, problem: impl fmt::Display) -> Self {
        Self::Shape { op: op.into(), problem: problem.to_string() }
    }

    pub(crate) fn setting(op: &str, problem: impl fmt::Display) -> Self {
        Self::Setting { op: op.into(), problem: problem.to_string() }
    }

    pub(crate) fn recording(op: &str, problem: impl fmt::Display) -> Self {
        Self::Recording { op: op.into(), problem: problem.to_string() }
    }

    pub(crate) fn outside_recording(op: &str, operand: impl fmt::Display) -> Self {
        Self::recording(
            op,
            format_args!(
                "{operand} exists only inside its recording; make it an output of the graph"
            ),
        )
    }

    pub(crate) fn waiting_for_recording(op: &str) -> Self {
        Self::recording(op, "a wait cannot be recorded; wait for a replay instead")
    }

    pub(crate) fn never_written(op: &str, operand: impl fmt::Display) -> Self {
        Self::NeverWritten { op: op.into(), operand: operand.to_string() }
    }

    #[cold]
    fn too_large(op: &str, what: &dyn fmt::Display, value: u128, limit: usize) -> Self {
        Self::TooLarge { op: op.into(), what: what.to_string(), value, limit }
    }

    pub(crate) fn would_deadlock(_: WouldDeadlock) -> Self {
        Self::WouldDeadlock
    }

    pub(crate) fn of_device(error: impl Into<DeviceError>) -> Self {
        let error = error.into();
        let reason = error.to_string();
        match error {
            DeviceError::Fatal { .. } => Self::DeviceLost { reason },
            DeviceError::Step { name, location, cause } => Self::recording(
                &name,
                format_args!("the task submitted at {location} cannot be recorded: {cause}"),
            ),
            _ => Self::Unavailable { reason },
        }
    }

    pub(crate) fn of_failure(failure: &Failure) -> Self {
        let task = TaskLabel { name: failure.task.clone(), location: failure.location };
        match &failure.cause {
            Cause::Own(error) => Self::Failed { task, reason: error.to_string() },
            Cause::Lost(error) => Self::DeviceLost { reason: error.to_string() },
            Cause::Input(origin) => match Self::of_failure(origin) {
                Self::Failed { task: origin, reason } => Self::Skipped { task, origin, reason },
                lost => lost,
            },
        }
    }
}

/// Refuses a `value` above `limit`.
#[inline]
pub(crate) fn check_at_most(
    op: &str,
    what: impl fmt::Display,
    value: u128,
    limit: usize,
) -> Result<(), Error> {
    if value <= limit as u128 {
        return Ok(());
    }
    Err(Error::too_large(op, &what, value, limit))
}

/// Refuses an operand that is not of the `expected` dtype.
pub(crate) fn check_dtype(
    op: &str,
    operand: impl fmt::Display,
    found: DType,
    expected: DType,
) -> Result<(), Error> {
    if found == expected {
        return Ok(());
    }
    Err(Error::DType { op: op.into(), operand: operand.to_string(), expected, found })
}

/// Refuses an operand of integers.
pub(crate) fn check_float(op: &str, operand: impl fmt::Display, found: DType) -> Result<(), Error> {
    check_dtype(op, operand, found, if found == DType::I64 { DType::F32 } else { found })
}
