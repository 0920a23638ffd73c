//! The three ways to submit, which every op shares.
//!
//! An op implements only one attempt to submit. An attempt either admits the task or changes
//! nothing, so the work can be tried again, handed back or dropped.

mod body;
mod cross_device;
mod plans;
mod spec;

use std::panic::Location;
use std::task::Poll;
use std::time::Instant;

pub(crate) use body::Body;
use gpulanes_device::{SubmitError, WaitReason, WaitTimes, block_on};
pub(crate) use spec::{Given, Name, Slot, TaskSpec};

use crate::error::{Error, TrySubmitError};
use crate::scope::Scope;

/// Where a task is submitted, and how long that has taken so far.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) location: &'static Location<'static>,
    pub(crate) waited: WaitTimes,
}

impl Caller {
    #[track_caller]
    pub(crate) fn here() -> Self {
        Self { location: Location::caller(), waited: WaitTimes::default() }
    }
}

/// Why an attempt changed nothing.
pub(crate) enum AttemptError {
    WouldBlock(WaitReason),
    /// See [`SubmitError::NeedsEviction`].
    NeedsEviction,
    Refused(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<SubmitError> for AttemptError {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::WouldBlock(reason) => Self::WouldBlock(reason),
            SubmitError::NeedsEviction => Self::NeedsEviction,
            error => Self::Refused(Error::of_submit_error(error)),
        }
    }
}

/// An op's builder.
pub(crate) trait Work: Sized {
    type Output;

    fn scope(&self) -> &Scope;

    fn attempt(&mut self, caller: Caller) -> Result<Self::Output, AttemptError>;
}

/// Makes one attempt, and returns its outcome or what to wait for. It reports a lack of memory only
/// after the caches have been evicted.
fn attempt<W: Work>(work: &mut W, caller: Caller) -> Result<Result<W::Output, Error>, WaitReason> {
    if let Err(error) = work.scope().check_can_submit() {
        return Ok(Err(error));
    }
    let outcome = match work.attempt(caller) {
        Err(AttemptError::Refused(error @ Error::OutOfMemory { requested, live, limit }))
            if requested <= limit =>
        {
            let device = work.scope().device();
            if device.evict_caches() {
                return Err(WaitReason::Memory);
            }
            // Another thread may have evicted the caches since the attempt.
            if device.pool_stats().live < live { work.attempt(caller) } else { Err(error.into()) }
        }
        outcome => outcome,
    };
    match outcome {
        Ok(output) => Ok(Ok(output)),
        Err(AttemptError::Refused(error)) => Ok(Err(error)),
        Err(AttemptError::WouldBlock(reason)) => Err(reason),
        Err(AttemptError::NeedsEviction) => {
            work.scope().core.evict_copies();
            Err(WaitReason::Memory)
        }
    }
}

async fn retry<W: Work>(
    mut work: W,
    mut caller: Caller,
    mut reason: WaitReason,
) -> Result<W::Output, Error> {
    let (device, mut since) = (work.scope().device().scheduler().clone(), Instant::now());
    let again = || {
        let now = Instant::now();
        caller.waited.add(reason, now - std::mem::replace(&mut since, now));
        work.scope()
            .options
            .group
            .deadline()
            .into_iter()
            .for_each(|deadline| device.retry_by(deadline));
        attempt(&mut work, caller).map_err(|next| reason = next).map_or(Poll::Pending, Poll::Ready)
    };
    device.retry_until(again).await
}

pub(crate) fn blocking<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, Error> {
    match attempt(&mut work, caller) {
        Ok(outcome) => outcome,
        Err(reason) => block_on(retry(work, caller, reason)).map_err(Error::would_deadlock)?,
    }
}

pub(crate) fn once<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, TrySubmitError<W>> {
    match attempt(&mut work, caller) {
        Ok(outcome) => outcome.map_err(TrySubmitError::Refused),
        Err(_) => Err(TrySubmitError::Busy(work)),
    }
}

/// Implements `submit_async`. The future is little larger than `work`, because every caller copies
/// it and few have to wait.
#[allow(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
pub(crate) fn awaiting<W: Work>(
    mut work: W,
    caller: Caller,
) -> impl Future<Output = Result<W::Output, Error>> {
    async move {
        let reason = match attempt(&mut work, caller) {
            Ok(outcome) => return outcome,
            Err(reason) => reason,
        };
        Box::pin(retry(work, caller, reason)).await
    }
}

/// Defines the public methods that end a builder. `$generic` are the builder's type parameters.
macro_rules! submit_methods {
    ($output:ty $(, $generic:ident)*) => {
        /// Submits the task, blocking while the queue is full or its plan or memory is not ready.
        #[track_caller]
        pub fn submit(self) -> Result<$output, $crate::Error> {
            $crate::submit::blocking(self, $crate::submit::Caller::here())
        }

        /// Submits the task if that needs no waiting, and otherwise returns this builder in the
        /// error.
        #[track_caller]
        #[allow(clippy::result_large_err, reason = "the error is the work itself")]
        pub fn try_submit(self) -> Result<$output, $crate::TrySubmitError<Self>> {
            $crate::submit::once(self, $crate::submit::Caller::here())
        }

        /// Submits the task as soon as that is possible. The task takes its place in the order of
        /// submission when the future resolves. A future that is dropped before then submits
        /// nothing.
        #[track_caller]
        pub fn submit_async(
            self,
        ) -> impl Future<Output = Result<$output, $crate::Error>> + Send + 'static + use<$($generic),*> {
            $crate::submit::awaiting(self, $crate::submit::Caller::here())
        }
    };
}
pub(crate) use submit_methods;
