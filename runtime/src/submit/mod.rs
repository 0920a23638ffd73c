//! The three ways to submit, which every op shares.
//!
//! An op only says how to make one attempt. An attempt either gives the task its place or changes
//! nothing, so it can be repeated, handed back or dropped.

mod draft;

use std::panic::Location;
use std::task::Poll;

pub(crate) use draft::{Body, Draft, Name};
use gpulanes_device::{Refusal, block_on};

use crate::error::{Error, TrySubmitError};
use crate::scope::Scope;

pub(crate) type Caller = &'static Location<'static>;

/// Why an attempt changed nothing.
pub(crate) enum Stall {
    NotYet,
    Refused(Error),
}

impl From<Error> for Stall {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<Refusal> for Stall {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(match refusal {
            Refusal::NotYet => return Self::NotYet,
            Refusal::OutOfMemory { requested, live, limit } => {
                Error::OutOfMemory { requested, live, limit }
            }
            Refusal::Unplannable(error) => Error::of_device(error),
            Refusal::Lost(error) => Error::DeviceLost { reason: error.to_string() },
            Refusal::Closed => Error::ShutDown,
        })
    }
}

/// An op's builder.
pub(crate) trait Work: Sized {
    type Output;

    fn scope(&self) -> &Scope;

    fn attempt(&mut self, caller: Caller) -> Result<Self::Output, Stall>;
}

fn poll<W: Work>(work: &mut W, caller: Caller) -> Poll<Result<W::Output, Error>> {
    match work.attempt(caller) {
        Ok(output) => Poll::Ready(Ok(output)),
        Err(Stall::Refused(error)) => Poll::Ready(Err(error)),
        Err(Stall::NotYet) => Poll::Pending,
    }
}

async fn retry<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, Error> {
    let device = work.scope().device().clone();
    device.until(|| poll(&mut work, caller)).await
}

pub(crate) fn blocking<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, Error> {
    match poll(&mut work, caller) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => block_on(retry(work, caller)).map_err(Error::would_deadlock)?,
    }
}

pub(crate) fn once<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, TrySubmitError<W>> {
    match poll(&mut work, caller) {
        Poll::Ready(outcome) => outcome.map_err(TrySubmitError::Refused),
        Poll::Pending => Err(TrySubmitError::Busy(work)),
    }
}

pub(crate) async fn awaiting<W: Work>(mut work: W, caller: Caller) -> Result<W::Output, Error> {
    match poll(&mut work, caller) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => retry(work, caller).await,
    }
}

/// Defines the public methods that end a builder. `$generic` are the builder's type parameters.
macro_rules! submit_methods {
    ($output:ty $(, $generic:ident)*) => {
        /// Submits it, blocking while the queue is full or its plan or memory is being made.
        #[track_caller]
        pub fn submit(self) -> Result<$output, $crate::Error> {
            $crate::submit::blocking(self, std::panic::Location::caller())
        }

        /// Submits it if that needs no waiting, and otherwise hands it back.
        #[track_caller]
        #[allow(clippy::result_large_err, reason = "the error is the work itself")]
        pub fn try_submit(self) -> Result<$output, $crate::TrySubmitError<Self>> {
            $crate::submit::once(self, std::panic::Location::caller())
        }

        /// Submits it as soon as that is possible. It takes its place in the order at the moment
        /// that the future resolves; a future that is dropped before then submits nothing.
        #[track_caller]
        pub fn submit_async(
            self,
        ) -> impl Future<Output = Result<$output, $crate::Error>> + Send + 'static + use<$($generic),*> {
            $crate::submit::awaiting(self, std::panic::Location::caller())
        }
    };
}
pub(crate) use submit_methods;
