//! A run that waits in a queue, and the way back to its future.

use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::time::Instant;

use gpulanes::{Scope, Tensor};
use tokio::sync::oneshot;

use crate::error::Error;
use crate::prepared::Outputs;
use crate::signature::Source;

type Outcome = Result<Outputs, Error>;
pub(super) type Answer = oneshot::Receiver<Outcome>;

#[allow(clippy::vec_box, reason = "a queue holds each request in a box")]
pub(super) type Requests = Vec<Box<Request>>;

/// A run that has its graph.
pub(super) struct Request {
    /// Numbers rise in the order of arrival.
    pub(super) number: u64,
    /// There is none if it is the scope that the model was loaded with.
    pub(super) scope: Option<Scope>,
    pub(super) sources: Vec<Source>,
    /// What [`versions`] returned before the inputs were found to be written.
    pub(super) versions: u64,
    pub(super) location: &'static Location<'static>,
    pub(super) since: Instant,
    pub(super) reply: Reply,
}

/// Sending or dropping this calls the waker of the run's executor. A panic in that must not end the
/// thread that all runs of the model depend on.
pub(super) struct Reply(Option<oneshot::Sender<Outcome>>);

impl Request {
    /// Whether the run is dropped, or its own scope refuses tasks.
    pub(super) fn has_ended(&self) -> bool {
        self.reply.0.as_ref().is_none_or(oneshot::Sender::is_closed)
            || self.scope.as_ref().is_some_and(|scope| scope.check_open().is_err())
    }

    /// Whether its inputs are still written.
    pub(super) fn is_ready(&self) -> bool {
        versions(&self.sources) == self.versions || are_written(&self.sources)
    }
}

/// A number that changes whenever a write to one of the `sources` is submitted.
pub(super) fn versions(sources: &[Source]) -> u64 {
    sources.iter().filter_map(Source::tensor).map(Tensor::version).sum()
}

/// Whether a task that reads these `sources` neither waits for their writers nor fails with them.
pub(super) fn are_written(sources: &[Source]) -> bool {
    sources.iter().filter_map(Source::tensor).all(Tensor::is_ready)
}

impl Reply {
    pub(super) fn new() -> (Self, Answer) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some(sender)), receiver)
    }

    pub(super) fn send(mut self, outcome: Outcome) {
        let sender = self.0.take();
        _ = catch_unwind(AssertUnwindSafe(|| sender.map(|sender| sender.send(outcome).is_ok())));
    }

    /// Resolves when the run no longer waits for its answer.
    pub(super) async fn abandoned(&mut self) {
        self.0.as_mut().expect("only sending takes it").closed().await;
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let sender = self.0.take();
        _ = catch_unwind(AssertUnwindSafe(|| drop(sender)));
    }
}
