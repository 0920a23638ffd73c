//! The errors of calls that are refused and of tasks that fail.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use gpulanes_device::{
    Cause, DType, DeviceError, DeviceLoss, Failure, SubmitError, TaskLabel, WouldDeadlock,
};

use crate::devices::Core;

/// The message of a lost device names at most this many of the tasks that were in flight.
const SUSPECTS_SHOWN: usize = 8;

/// Why a call was refused, or why a task did not do its work.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shape is invalid, or does not match another operand's.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Shape {
        /// The name of the op or method that was called.
        op: String,
        /// What is wrong, with the shapes.
        problem: String,
    },
    /// A setting is out of range, or contradicts another.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The name of the op or method that was called.
        op: String,
        /// What is wrong, with the values.
        problem: String,
    },
    /// An operand has the wrong dtype. Nothing is ever converted silently.
    #[error("{op}: {operand} is {found}, but {expected} is needed")]
    #[non_exhaustive]
    DType {
        /// The name of the op or method that was called.
        op: String,
        /// The name of the operand.
        operand: String,
        /// The dtype that the operand should have.
        expected: DType,
        /// The dtype that the operand has.
        found: DType,
    },
    /// A number is beyond what the op supports.
    #[error("{op}: {what} is {value}, and the limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The name of the op or method that was called.
        op: String,
        /// What the number stands for.
        what: String,
        /// The number that was given.
        value: u128,
        /// The largest number that is supported.
        limit: usize,
    },
    /// An output shares memory with another operand in a way that the op does not support.
    #[error("{op}: {output} overlaps {other}; write to another tensor")]
    #[non_exhaustive]
    Overlap {
        /// The name of the op or method that was called.
        op: String,
        /// The operand that is written.
        output: String,
        /// The operand that the output overlaps.
        other: String,
    },
    /// An operand has elements that no task has been submitted to write.
    #[error("{op}: {operand} has memory that was never written; fill it first")]
    #[non_exhaustive]
    NeverWritten {
        /// The name of the op or method that was called.
        op: String,
        /// The name of the operand.
        operand: String,
    },
    /// A backward pass needs an operand of its forward pass, whose buffer has been written since.
    #[error(
        "{op}: a task wrote {operand} after the forward pass; write it after the backward passes"
    )]
    #[non_exhaustive]
    Stale {
        /// The name of the op or method that was called.
        op: String,
        /// The operand of the forward pass that was written.
        operand: String,
    },
    /// An operand belongs to another runtime.
    #[error("{op}: {operand} belongs to another runtime")]
    #[non_exhaustive]
    ForeignTensor {
        /// The name of the op or method that was called.
        op: String,
        /// The name of the operand.
        operand: String,
    },
    /// An operand lives on another device of the runtime, and a copy cannot take its place: the
    /// operand is written, exported or recorded, or it is a graph, a kernel or an RNN's tape.
    #[error(
        "{op}: {operand} lives on {}, but the scope submits to {}; use a scope on its device, or a copy",
        device_name(*.lives_on), device_name(*.submitted_to)
    )]
    #[non_exhaustive]
    OtherDevice {
        /// The name of the op or method that was called.
        op: String,
        /// The name of the operand.
        operand: String,
        /// The operand's device, as [`Tensor::device`](crate::Tensor::device) gives it.
        lives_on: Option<usize>,
        /// The scope's device.
        submitted_to: Option<usize>,
    },
    /// Something cannot be part of a recording, or exists only inside one.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Recording {
        /// The name of the op or method that was called.
        op: String,
        /// What is wrong, and the remedy.
        problem: String,
    },
    /// The task's memory cannot fit beside the live tensors. The runtime stays usable.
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
        /// The task that failed.
        task: TaskLabel,
        /// The task's error message or panic message.
        reason: String,
    },
    /// The task did not run, because it reads, directly or through other tasks, what a failed task
    /// was to write.
    #[error("{task} was skipped, because {origin} failed: {reason}")]
    #[non_exhaustive]
    Skipped {
        /// The task that was skipped.
        task: TaskLabel,
        /// The task that failed.
        origin: TaskLabel,
        /// The error message of the task that failed.
        reason: String,
    },
    /// A scope was [cancelled](crate::Scope::cancel).
    #[error("{} was cancelled", task_or_scope(.task))]
    #[non_exhaustive]
    Cancelled {
        /// The task that was cancelled: this task, or one whose output it reads, directly or
        /// through other tasks. It is `None` if this task was refused at submit.
        task: Option<TaskLabel>,
    },
    /// A scope's [deadline](crate::Scope::with_deadline) has passed.
    #[error("{} missed its deadline", task_or_scope(.task))]
    #[non_exhaustive]
    DeadlineExceeded {
        /// The task that was late, with the same meaning as in [`Error::Cancelled`].
        task: Option<TaskLabel>,
    },
    /// Nothing will work on this device again. After a kernel has faulted, the whole process can no
    /// longer use the GPU.
    #[error("the device is lost: {reason}{}", list_suspects(.suspects))]
    #[non_exhaustive]
    DeviceLost {
        /// The driver's error message.
        reason: String,
        /// The tasks that were on the device and not seen to finish. In
        /// [`serial`](crate::RuntimeBuilder::serial) mode there is at most one. The error of a
        /// submitted task lists them all, but a submit that is refused just as the device is lost
        /// may list only some.
        suspects: Arc<[TaskLabel]>,
    },
    /// The runtime has been shut down.
    #[error("the runtime has been shut down")]
    ShutDown,
    /// [`Runtime::shutdown`](crate::Runtime::shutdown) missed its deadline, and continues in the
    /// background.
    #[error("the shutdown missed its deadline, with {unfinished} task(s) unfinished")]
    #[non_exhaustive]
    ShutdownLate {
        /// The tasks that were pending at the deadline.
        unfinished: usize,
    },
    /// A task's body, a destructor or a waker tried to block on a thread of a runtime.
    #[error("a thread of the runtime may not wait for the runtime, which could deadlock")]
    WouldDeadlock,
    /// The file of a [`Checkpoint`](crate::Checkpoint) cannot be written or read, or has other tensors.
    #[error("the checkpoint {path:?} {problem}")]
    #[non_exhaustive]
    Checkpoint {
        /// The file.
        path: PathBuf,
        /// What is wrong, with the names and shapes.
        problem: String,
    },
}

fn device_name(index: Option<usize>) -> String {
    index.map_or("the host".into(), |index| format!("device {index}"))
}

fn task_or_scope(task: &Option<TaskLabel>) -> String {
    task.as_ref().map_or("the scope".into(), TaskLabel::to_string)
}

fn list_suspects(suspects: &[TaskLabel]) -> String {
    let shown = Vec::from_iter(suspects.iter().take(SUSPECTS_SHOWN).map(TaskLabel::to_string));
    match (shown.join(", "), suspects.len() - shown.len()) {
        _ if suspects.is_empty() => String::new(),
        (names, 0) => format!("; in flight: {names}"),
        (names, more) => format!("; in flight: {names} and {more} more"),
    }
}

/// Why `try_submit` did not submit.
#[derive(thiserror::Error)]
pub enum TrySubmitError<W> {
    /// The queue is full, or the task's plan or memory is not ready. The op's builder is returned,
    /// so that it can be submitted again.
    #[error("the queue is full, or the task's plan or memory is not ready")]
    Busy(W),
    /// The task was refused with an error that `submit` would have returned too.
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

// These conversions do not implement `From`, because that would put the internal crate's types into
// the public API.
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

    /// The error for an `operand` that belongs to `owner` while the scope submits to `user`.
    #[cold]
    pub(crate) fn elsewhere(
        op: &str,
        operand: &dyn fmt::Display,
        owner: &Core,
        user: &Core,
    ) -> Self {
        let (op, operand) = (op.into(), operand.to_string());
        match owner.shares_runtime_with(user) {
            true => Self::OtherDevice {
                op,
                operand,
                lives_on: owner.number(),
                submitted_to: user.number(),
            },
            false => Self::ForeignTensor { op, operand },
        }
    }

    pub(crate) fn of_submit_error(refusal: SubmitError) -> Self {
        match refusal {
            SubmitError::WouldBlock(_)
            | SubmitError::Lacks(_)
            | SubmitError::Reserved { .. }
            | SubmitError::NeedsEviction => {
                unreachable!("the caller handles a submit that has to wait")
            }
            SubmitError::OutOfMemory { requested, live, limit } => {
                Self::OutOfMemory { requested, live, limit }
            }
            SubmitError::PlanFailed(error) => Self::of_device(error),
            SubmitError::Forked => Self::Unavailable {
                reason: "this runtime belongs to the process that this one was forked from; build \
                         runtimes only after forking"
                    .into(),
            },
            SubmitError::Lost(loss) => Self::of_loss(&loss),
            SubmitError::Closed => Self::ShutDown,
        }
    }

    fn of_loss(loss: &DeviceLoss) -> Self {
        Self::DeviceLost { reason: loss.error.to_string(), suspects: loss.suspects() }
    }

    pub(crate) fn would_deadlock(_: WouldDeadlock) -> Self {
        Self::WouldDeadlock
    }

    pub(crate) fn of_device(error: impl Into<DeviceError>) -> Self {
        let error = error.into();
        let reason = error.to_string();
        match error {
            DeviceError::Fatal { .. } => Self::DeviceLost { reason, suspects: Arc::default() },
            DeviceError::Closed => Self::ShutDown,
            DeviceError::Step { name, location, cause } => Self::recording(
                &name,
                format_args!("the task submitted at {location} cannot be recorded: {cause}"),
            ),
            _ => Self::Unavailable { reason },
        }
    }

    pub(crate) fn of_failure(failure: &Failure) -> Self {
        let task = failure.task.clone();
        match &failure.cause {
            Cause::Own(error) => Self::Failed { task, reason: error.to_string() },
            Cause::Lost(loss) => Self::of_loss(loss),
            Cause::Cancelled => Self::Cancelled { task: Some(task) },
            Cause::Late => Self::DeadlineExceeded { task: Some(task) },
            Cause::Input(origin) => match Self::of_failure(origin) {
                Self::Failed { task: origin, reason } => Self::Skipped { task, origin, reason },
                error => error,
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
#[inline]
pub(crate) fn check_dtype(
    op: &str,
    operand: impl fmt::Display,
    found: DType,
    expected: DType,
) -> Result<(), Error> {
    if found == expected {
        return Ok(());
    }
    Err(wrong_dtype(op, &operand, found, expected))
}

#[cold]
fn wrong_dtype(op: &str, operand: &dyn fmt::Display, found: DType, expected: DType) -> Error {
    Error::DType { op: op.into(), operand: operand.to_string(), expected, found }
}

/// Refuses an operand of integers or booleans.
#[inline]
pub(crate) fn check_float(op: &str, operand: impl fmt::Display, found: DType) -> Result<(), Error> {
    check_dtype(op, operand, found, if found.is_float() { found } else { DType::F32 })
}

/// Refuses an operand of booleans.
pub(crate) fn check_number(
    op: &str,
    operand: impl fmt::Display,
    found: DType,
) -> Result<(), Error> {
    check_dtype(op, operand, found, if found == DType::Bool { DType::U8 } else { found })
}

/// Refuses indices that are not `i64` or `i32`.
pub(crate) fn check_indices(op: &str, found: DType) -> Result<(), Error> {
    let expected = if found == DType::I32 { found } else { DType::I64 };
    check_dtype(op, "the tensor of indices", found, expected)
}
