//! What the model's threads do for a queue: start its requests, answer them, and make its graphs.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, FusedFuture, select};
use gpulanes::Completion;

use super::queue::{Failure, Next, Queue, Start};
use super::request::{Request, Requests};
use super::threads::Threads;
use super::{Dispatcher, Entry, batch};
use crate::batching::Batch;
use crate::error::Error;
use crate::exec::{Compiled, Variant};
use crate::prepared::Submitted;

/// Tells `queue` how the start of this many requests ended.
fn end_start(
    queue: &Queue,
    size: usize,
    outcome: Result<(Submitted, Completion), Error>,
) -> Result<Submitted, Error> {
    let (run, replay) = outcome.inspect_err(|_| queue.end_start(size, None))?;
    queue.end_start(size, Some(replay));
    Ok(run)
}

impl Dispatcher {
    fn started_threads(&self) -> &Threads {
        self.threads().expect("no work is given to the threads unless they have started")
    }

    pub(super) fn start_driver(self: &Arc<Self>, entry: &Entry, queue: &Arc<Queue>) {
        let (this, entry, queue) = (self.clone(), entry.clone(), queue.clone());
        let (mut timer, mut lingers_until) = (None, None);
        let scope = self.scope.clone();
        let mut refusal = async move { scope.refusal().await }.boxed().fuse();
        self.started_threads().spawn(Box::pin(poll_fn(move |context| {
            if refusal.is_terminated() || refusal.poll_unpin(context).is_ready() {
                drop(queue.remove_plain());
            }
            loop {
                if lingers_until.is_some_and(|until| Instant::now() < until) {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                match queue.next(context) {
                    Next::MakeGraph(size) => this.make_graph(&entry, &queue, size),
                    Next::Start(start) => {
                        let threads = this.started_threads();
                        let spawn = if start.graph.is_some() {
                            Threads::spawn_batch
                        } else {
                            Threads::spawn
                        };
                        spawn(threads, this.start(&entry, &queue, start));
                    }
                    Next::Linger(until) => lingers_until = Some(until),
                    Next::Wait(Some((scope, until))) => {
                        // A scope refuses tasks at its deadline, which makes it a timer.
                        let scope = scope.as_ref().unwrap_or(&this.scope).with_deadline(until);
                        let timer = timer.insert(Box::pin(async move { scope.refusal().await }));
                        ready!(timer.poll_unpin(context));
                        // The model's scope may be what refuses, which only the next poll would notice.
                        context.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                    Next::Wait(None) => return Poll::Pending,
                    Next::End => return Poll::Ready(()),
                }
            }
        })));
    }

    /// Submits `batch` on this thread. Whatever it then has to wait for is left to one of the model's.
    pub(super) fn start_here(self: &Arc<Self>, entry: &Entry, queue: &Arc<Queue>, batch: Start) {
        let mut work = self.start(entry, queue, batch);
        if work.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.started_threads().spawn_batch(work);
        }
    }

    fn start(
        self: &Arc<Self>,
        entry: &Entry,
        queue: &Arc<Queue>,
        start: Start,
    ) -> BoxFuture<'static, ()> {
        let (this, entry, queue) = (self.clone(), entry.clone(), queue.clone());
        let (Start { mut requests, graph }, now) = (start, Instant::now());
        let waited = requests.iter_mut().map(|it| now - std::mem::replace(&mut it.since, now));
        self.counts.lock().queue_time += waited.sum();
        match graph {
            Some(graph) => {
                async move { this.run_batch(&entry, &queue, requests, graph).await }.boxed()
            }
            None => {
                async move { this.run_single(&entry, &queue, *requests.remove(0)).await }.boxed()
            }
        }
    }

    async fn run_single(&self, entry: &Entry, queue: &Queue, request: Request) {
        let Request { scope, sources, location, mut reply, .. } = request;
        let scope = scope.as_ref().unwrap_or(&self.scope).called_from(location);
        let submit = self.submit_alone(&scope, entry, &sources, &queue.form.deliveries);
        let submitted = match select(pin!(reply.abandoned()), pin!(submit)).await {
            Either::Left(_) => return queue.end_start(1, None),
            Either::Right((submitted, _)) => submitted,
        };
        drop(sources);
        let run = end_start(queue, 1, submitted);
        reply.send(async { run?.outputs().await }.await);
    }

    async fn run_batch(
        self: &Arc<Self>,
        entry: &Entry,
        queue: &Arc<Queue>,
        requests: Requests,
        graph: Arc<Compiled>,
    ) {
        let (scope, size) = (self.scope.called_from(requests[0].location), requests.len());
        let submitted = batch::submit(scope, graph.clone(), &queue.form, &requests).await;
        let batch = end_start(queue, size, submitted).inspect(|_| self.count(size));
        match async { batch::results(batch?, &graph, &queue.form, size).await }.await {
            // If the replay fails later, its outputs on the device carry the error.
            Ok(mut next_outputs) => {
                for request in requests {
                    request.reply.send(Ok(next_outputs(request.sources)));
                }
            }
            Err(error) => {
                tracing::debug!(%error, size, "a batch failed, and is tried again in smaller ones");
                if queue.retry(requests) {
                    self.start_driver(entry, queue);
                }
            }
        }
    }

    fn make_graph(self: &Arc<Self>, entry: &Entry, queue: &Arc<Queue>, size: usize) {
        let queue = Arc::downgrade(queue);
        self.in_background(entry, move |this, entry| {
            if let Some(queue) = queue.upgrade() {
                let batch = Batch { size, form: queue.form.clone() };
                queue.add_graph(size, this.compile(entry, Variant::Batch(&batch)));
            }
        });
    }

    /// Has a quick graph replaced by the best. If that fails, the quick one stays.
    pub(super) fn upgrade(self: &Arc<Self>, entry: &Entry) {
        self.in_background(entry, |this, entry| match this.compile(entry, Variant::Best) {
            Ok(best) => entry.upgrade(best),
            Err(Failure::Temporary) => entry.postpone_upgrade(),
            Err(Failure::Permanent) => {}
        });
    }

    fn in_background(
        self: &Arc<Self>,
        entry: &Entry,
        job: impl FnOnce(&Self, &Entry) + Send + 'static,
    ) {
        // A model that is dropped, or a graph that is evicted, makes no more graphs.
        let (this, entry) = (Arc::downgrade(self), Arc::downgrade(entry));
        self.pending_graphs.fetch_add(1, Ordering::AcqRel);
        self.started_threads().run_blocking(move || {
            let Some(this) = this.upgrade() else { return };
            if let Some(entry) = entry.upgrade() {
                job(&this, &entry);
            }
            this.pending_graphs.fetch_sub(1, Ordering::AcqRel);
        });
    }

    fn compile(&self, entry: &Entry, variant: Variant<'_>) -> Result<Compiled, Failure> {
        let size = variant.size();
        // Such a graph is only a way to go faster, so it never takes the memory that others are short of.
        let (pool, bytes) = (self.scope.stats(), entry.single().graph.instance_bytes());
        if bytes.saturating_mul(size) > pool.memory_limit.saturating_sub(pool.live_bytes) / 2 {
            return Err(Failure::Temporary);
        }
        // Within a reservation, a lack of memory is an error and no wait that later runs would queue behind.
        let reservation = batch::reserve_now(self.scope.reserve([])).or(Err(Failure::Temporary))?;
        self.graphs.compile_more(entry, variant, &reservation).map_err(|error| {
            tracing::debug!(%error, size, "a faster graph could not be made");
            if error.is_out_of_memory() { Failure::Temporary } else { Failure::Permanent }
        })
    }
}
