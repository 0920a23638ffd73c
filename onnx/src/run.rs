//! The future of a call to a model.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use crate::error::Error;

/// One run of a [`Model`](crate::Model): a `Send + 'static` future that needs no particular executor.
///
/// It starts when it is first polled, and reads an input tensor at some time before it resolves. Once it
/// is dropped it submits no more, but submitted tasks still run unless their scope is cancelled.
#[must_use = "nothing runs unless it is awaited or waited for"]
pub struct Run<T>(BoxFuture<'static, Result<T, Error>>);

impl<T> Run<T> {
    pub(crate) fn new(future: impl Future<Output = Result<T, Error>> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }

    /// Blocks until the run has its result. On one of a runtime's own threads, it fails instead of
    /// blocking.
    pub fn wait(self) -> Result<T, Error> {
        gpulanes::block_on(self)?
    }
}

impl<T> Future for Run<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(context)
    }
}

impl<T> fmt::Debug for Run<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}
