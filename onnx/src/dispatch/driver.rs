//! What the model's threads do for a queue: start its requests, answer them, and make its graphs.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::{Either, OptionFuture, select};

use super::queue::{Failure, Next, Queue};
use super::request::Request;
use super::{Dispatcher, Entry, batch};
use crate::batching::Batch;
use crate::error::Error;
use crate::exec::Compiled;

impl Dispatcher {
    fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.threads().expect("no run waits without the threads").spawn(future);
    }

    pub(super) fn start_driver(self: &Arc<Self>, entry: &Entry, queue: &Arc<Queue>) {
        let (this, entry, queue) = (self.clone(), entry.clone(), queue.clone());
        let mut timer = None;
        self.spawn(poll_fn(move |context| {
            loop {
                match queue.next(context) {
                    Next::MakeGraph(size) => this.make_graph(&entry, &queue, size),
                    Next::Start(requests, graph) => this.start(&entry, &queue, requests, graph),
                    Next::Wait(Some(scope)) => {
                        let timer = timer.insert(Box::pin(async move { scope.refusal().await }));
                        ready!(timer.poll_unpin(context));
                    }
                    Next::Wait(None) => return Poll::Pending,
                    Next::End => return Poll::Ready(()),
                }
            }
        }));
    }

    fn start(
        self: &Arc<Self>,
        entry: &Entry,
        queue: &Arc<Queue>,
        mut requests: Vec<Request>,
        graph: Option<Arc<Compiled>>,
    ) {
        let (this, entry, queue, now) =
            (self.clone(), entry.clone(), queue.clone(), Instant::now());
        let waited = requests.iter_mut().map(|it| now - std::mem::replace(&mut it.since, now));
        self.counts.lock().queue_time += waited.sum();
        self.spawn(async move {
            match graph {
                Some(graph) => this.run_batch(&entry, &queue, requests, graph).await,
                None => this.run_single(&entry, &queue, requests.remove(0)).await,
            }
        });
    }

    async fn run_single(&self, entry: &Entry, queue: &Queue, request: Request) {
        let Request { scope, sources, mut reply, .. } = request;
        let submit =
            self.submit_alone(&scope, entry, &sources, &queue.form.deliveries, Some(queue));
        let run = match select(pin!(reply.abandoned()), pin!(submit)).await {
            Either::Left(_) => None,
            Either::Right((run, _)) => Some(run),
        };
        drop(sources);
        queue.finish(1);
        if let Some(run) = run {
            reply.send(async { run?.outputs().await }.await);
        }
    }

    async fn run_batch(
        self: &Arc<Self>,
        entry: &Entry,
        queue: &Arc<Queue>,
        requests: Vec<Request>,
        graph: Arc<Compiled>,
    ) {
        let (scope, size) = (self.scope.called_from(requests[0].location), requests.len());
        let run = async {
            let mut submitted = batch::submit(scope, graph, &queue.form, &requests).await?;
            self.count(size);
            let replay = submitted.replay.take();
            Ok::<_, Error>((replay, batch::results(submitted, &queue.form, size).await?))
        };
        match run.await {
            Ok((replay, results)) => {
                for (Request { sources, reply, .. }, outputs) in requests.into_iter().zip(results) {
                    drop(sources);
                    reply.send(Ok(outputs));
                }
                // If the replay fails now, its outputs on the device carry the error.
                OptionFuture::from(replay).await;
                queue.finish(size);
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
        // A model that is dropped, or a graph that is evicted, makes no more graphs.
        let weak = (Arc::downgrade(self), Arc::downgrade(entry), Arc::downgrade(queue));
        self.pending_graphs.fetch_add(1, Ordering::AcqRel);
        self.threads().expect("no run waits without the threads").run_blocking(move || {
            let Some(this) = weak.0.upgrade() else { return };
            if let Some((entry, queue)) = weak.1.upgrade().zip(weak.2.upgrade()) {
                let batch = Batch { size, form: queue.form.clone() };
                queue.add_graph(size, this.compile(&entry, &batch));
            }
            this.pending_graphs.fetch_sub(1, Ordering::AcqRel);
        });
    }

    fn compile(&self, entry: &Entry, batch: &Batch) -> Result<Compiled, Failure> {
        // A batch is only a way to go faster, so it never takes the memory that others are short of.
        let (pool, size) = (self.scope.stats(), batch.size);
        let bytes = entry.single.graph.instance_bytes().saturating_mul(size);
        if bytes > pool.memory_limit.saturating_sub(pool.live_bytes) / 2 {
            return Err(Failure::Temporary);
        }
        // Within a reservation, a lack of memory is an error and no wait that later runs would queue behind.
        let reservation = batch::reserve_now(self.scope.reserve([])).or(Err(Failure::Temporary))?;
        self.graphs.compile_batch(entry, batch, &reservation).map_err(|error| {
            tracing::debug!(%error, size, "a batch's graph could not be made");
            if error.is_out_of_memory() { Failure::Temporary } else { Failure::Permanent }
        })
    }
}
