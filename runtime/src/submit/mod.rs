//! The three ways to submit, which every op shares.
//!
//! An op only says how to make one attempt. An attempt either gives the task its place or changes
//! nothing, so it can be repeated, handed back or dropped.

mod across;
mod body;
mod draft;

use std::panic::Location;
use std::task::Poll;
use std::time::Instant;

pub(crate) use body::Body;
pub(crate) use draft::{Draft, Given, Name, Slot};
use gpulanes_device::{Refusal, Stalls, Want, block_on};

use crate::error::{Error, TrySubmitError};
use crate::scope::Scope;

/// Where a task is submitted, and how long that has taken so far.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) location: &'static Location<'static>,
    pub(crate) stalls: Stalls,
}

impl Caller {
    #[track_caller]
    pub(crate) fn here() -> Self {
        Self { location: Location::caller(), stalls: Stalls::default() }
    }
}

/// Why an attempt changed nothing.
pub(crate) enum Stall {
    NotYet(Want),
    /// See [`Refusal::Crowded`].
    Crowded,
    Refused(Error),
}

impl From<Error> for Stall {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<Refusal> for Stall {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotYet(want) => Self::NotYet(want),
            Refusal::Crowded => Self::Crowded,
            refusal => Self::Refused(Error::of_refusal(refusal)),
        }
    }
}

/// An op's builder.
pub(crate) trait Work: Sized {
    type Output;

    fn scope(&self) -> &Scope;

    fn attempt(&mut self, caller: Caller) -> Result<Self::Output, Stall>;
}

/// The outcome, or what to wait for. Memory counts as short only once the caches have given up theirs.
fn attempt<W: Work>(work: &mut W, caller: Caller) -> Result<Result<W::Output, Error>, Want> {
    if let Err(error) = work.scope().check_wanted() {
        return Ok(Err(error));
    }
    let outcome = match work.attempt(caller) {
        Err(Stall::Refused(error @ Error::OutOfMemory { requested, live, limit }))
            if requested <= limit =>
        {
            let device = work.scope().device();
            if device.evict_caches() {
                return Err(Want::Memory);
            }
            // Another thread may have evicted them.
            if device.pool_stats().live < live { work.attempt(caller) } else { Err(error.into()) }
        }
        outcome => outcome,
    };
    match outcome {
        Ok(output) => Ok(Ok(output)),
        Err(Stall::Refused(error)) => Ok(Err(error)),
        Err(Stall::NotYet(want)) => Err(want),
        Err(Stall::Crowded) => {
            work.scope().core.evict_copies();
            Err(Want::Memory)
        }
    }
}

async fn retry<W: Work>(
    mut work: W,
    mut caller: Caller,
    mut want: Want,
) -> Result<W::Output, Error> {
    let (device, mut since) = (work.scope().device().clone(), Instant::now());
    let again = || {
        let now = Instant::now();
        caller.stalls.add(want, now - std::mem::replace(&mut since, now));
        work.scope()
            .terms
            .group
            .deadline()
            .into_iter()
            .for_each(|deadline| device.retry_by(deadline));
        attempt(&mut work, caller).map_err(|next| want = next).map_or(Poll::Pending, Poll::Ready)
    };
    device.until(again).await
}

pub(crate) fn blocking<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, Error> {
    match attempt(&mut work, caller) {
        Ok(outcome) => outcome,
        Err(want) => block_on(retry(work, caller, want)).map_err(Error::would_deadlock)?,
    }
}

pub(crate) fn once<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, TrySubmitError<W>> {
    match attempt(&mut work, caller) {
        Ok(outcome) => outcome.map_err(TrySubmitError::Refused),
        Err(_) => Err(TrySubmitError::Busy(work)),
    }
}

/// The future is little larger than `work`, since every caller copies it and few have to wait.
#[allow(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
pub(crate) fn awaiting<W: Work>(
    mut work: W,
    caller: Caller,
) -> impl Future<Output = Result<W::Output, Error>> {
    async move {
        let want = match attempt(&mut work, caller) {
            Ok(outcome) => return outcome,
            Err(want) => want,
        };
        Box::pin(retry(work, caller, want)).await
    }
}

/// Defines the public methods that end a builder. `$generic` are the builder's type parameters.
macro_rules! submit_methods {
    ($output:ty $(, $generic:ident)*) => {
        /// Submits it, blocking while the queue is full or its plan or memory is being made.
        #[track_caller]
        pub fn submit(self) -> Result<$output, $crate::Error> {
            $crate::submit::blocking(self, $crate::submit::Caller::here())
        }

        /// Submits it if that needs no waiting, and otherwise hands it back.
        #[track_caller]
        #[allow(clippy::result_large_err, reason = "the error is the work itself")]
        pub fn try_submit(self) -> Result<$output, $crate::TrySubmitError<Self>> {
            $crate::submit::once(self, $crate::submit::Caller::here())
        }

        /// Submits it as soon as that is possible. It takes its place in the order at the moment
        /// that the future resolves; a future that is dropped before then submits nothing.
        #[track_caller]
        pub fn submit_async(
            self,
        ) -> impl Future<Output = Result<$output, $crate::Error>> + Send + 'static + use<$($generic),*> {
            $crate::submit::awaiting(self, $crate::submit::Caller::here())
        }
    };
}
pub(crate) use submit_methods;
