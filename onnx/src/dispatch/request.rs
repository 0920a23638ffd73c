//! A run that waits in a queue, and the way back to its future.

use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::time::Instant;

use futures_util::FutureExt;
use gpulanes::Scope;
use tokio::sync::oneshot;

use crate::error::Error;
use crate::prepared::Outputs;
use crate::signature::Source;

type Outcome = Result<Outputs, Error>;

/// A run that has its graph.
pub(super) struct Request {
    /// Numbers rise in the order of arrival.
    pub(super) number: u64,
    pub(super) scope: Scope,
    pub(super) sources: Vec<Source>,
    pub(super) location: &'static Location<'static>,
    pub(super) since: Instant,
    pub(super) reply: Reply,
}

/// Sending or dropping this calls the waker of the run's executor. A panic in that must not end the
/// thread that all runs of the model depend on.
pub(super) struct Reply(Option<oneshot::Sender<Outcome>>);

impl Request {
    /// Whether the run is dropped, cancelled or late, or its device takes no more tasks.
    pub(super) fn has_ended(&self) -> bool {
        self.reply.0.as_ref().is_none_or(oneshot::Sender::is_closed)
            || self.scope.refusal().now_or_never().is_some()
    }
}

/// Whether a task that reads these `sources` neither waits for their writers nor fails with them.
pub(super) fn are_written(sources: &[Source]) -> bool {
    sources.iter().filter_map(Source::tensor).all(|tensor| {
        let written = tensor.ready();
        written.is_finished() && matches!(written.now_or_never(), Some(Ok(())))
    })
}

impl Reply {
    pub(super) fn new() -> (Self, oneshot::Receiver<Outcome>) {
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
