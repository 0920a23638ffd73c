//! Starts a model's runs: each at once while the device has room, and otherwise several as one batch.
//!
//! # Rules
//!
//! 1. A run that finds room submits its own tasks. So does one that could not share a task's fate: it is
//!    urgent, its scope has tokens or a reservation, or one of its inputs is not yet written.
//! 2. Any other run waits in the queue of its shapes. The queue's *driver* starts it on the model's thread,
//!    so a run that nobody polls holds up no other.
//! 3. A batch runs in the scope that the model was loaded with, and answers only once it has succeeded.
//!    If it fails, its requests are tried again in smaller batches, and at last alone in their own scopes.
//! 4. Graphs for batches are made on a thread of their own, when enough requests wait. Meanwhile those
//!    take the graphs that exist.

mod batch;
mod policy;
mod queue;
mod threads;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use gpulanes::Scope;
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(crate) use self::policy::Limits;
pub(crate) use self::queue::Queues;
use self::queue::{Failure, Next, Queue, Request};
use self::threads::Threads;
use crate::batching::{Batch, Delivery};
use crate::error::Error;
use crate::exec::{Cached, Compiled, GraphCache};
use crate::prepared::{Outputs, Prepared, Submitted};
use crate::signature::Source;
use crate::stats::ModelStats;

/// The graph for one set of input shapes, with its queues.
pub(crate) type Entry = Arc<Cached<Queues>>;

pub(crate) struct Dispatcher {
    /// The scope that the model was loaded with.
    scope: Scope,
    pub(crate) graphs: GraphCache<Queues>,
    limits: Limits,
    /// These are started when a run first has to wait. Without them, every run goes alone.
    threads: OnceLock<Option<Threads>>,
    counts: Mutex<Counts>,
    pending_graphs: AtomicUsize,
}

#[derive(Default)]
struct Counts {
    batches: BTreeMap<usize, u64>,
    queue_time: Duration,
}

/// Tells a queue when a run ends without its answer, so that the queue frees the run's inputs.
struct Waiter<'a>(Option<&'a Queue>);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.inspect(|queue| queue.note_abandoned());
    }
}

impl Dispatcher {
    pub(crate) fn new(scope: &Scope, graphs: GraphCache<Queues>, limits: Limits) -> Arc<Self> {
        let (threads, counts, pending_graphs) = Default::default();
        Arc::new(Self { scope: scope.clone(), graphs, limits, threads, counts, pending_graphs })
    }

    pub(crate) fn stats(&self) -> ModelStats {
        let (graphs, counts) = (self.graphs.stats(), self.counts.lock());
        ModelStats {
            batches: counts.batches.clone(),
            queue_time: counts.queue_time,
            pending_batch_graphs: self.pending_graphs.load(Ordering::Acquire),
            ..graphs
        }
    }

    /// Runs one request. `sources` and `deliveries` have one for each of the model's inputs and outputs.
    pub(crate) async fn run(
        self: &Arc<Self>,
        (scope, location): (Scope, &'static Location<'static>),
        entry: Entry,
        sources: Vec<Source>,
        deliveries: &Arc<[Delivery]>,
    ) -> Result<Outputs, Error> {
        let may_join = self.limits.max_batch > 1
            && scope.may_merge_into(&self.scope)
            && sources.iter().filter_map(Source::tensor).all(|tensor| {
                let written = tensor.ready();
                written.is_finished() && matches!(written.now_or_never(), Some(Ok(())))
            });
        let queue = may_join.then(|| entry.queues.get(&sources, deliveries, self.limits)).flatten();
        let Some(queue) =
            queue.as_ref().filter(|it| it.takes_request() && self.threads().is_some())
        else {
            let run = self.submit_alone(&scope, &entry, &sources, deliveries, queue.as_deref());
            let run = run.await?;
            drop((entry, sources));
            return run.outputs().await;
        };

        // This is declared before the answer, so that the queue finds the answer dropped.
        let mut waiter = Waiter(Some(queue));
        let ((reply, answer), since) = (oneshot::channel(), Instant::now());
        if queue.push(Request { scope: scope.clone(), sources, location, since, reply }) {
            self.start_driver(&entry, queue);
        }
        match select(answer, pin!(scope.refusal())).await {
            Either::Left((Ok(outcome), _)) => {
                waiter.0 = None;
                outcome
            }
            // The queue may see that the scope refuses tasks before this future is woken for it.
            Either::Left((Err(_), _)) => {
                Err(scope.refusal().now_or_never().map_or_else(Error::defect, Error::from))
            }
            Either::Right((refusal, _)) => Err(refusal.into()),
        }
    }

    /// Uploads the inputs that the graph for one request reads.
    pub(crate) async fn prepare(
        &self,
        scope: &Scope,
        entry: &Entry,
        sources: &[Source],
    ) -> Result<Prepared, Error> {
        let used = Vec::from_iter(entry.single.inputs.iter().map(|&position| &sources[position]));
        loop {
            match Prepared::new(scope.clone(), entry.single.clone(), &used).await {
                Err(error) if self.graphs.make_room(&error) => {}
                Err(error) if error.is_out_of_memory() && entry.queues.drop_graphs() => {}
                outcome => return outcome,
            }
        }
    }

    async fn submit_alone(
        &self,
        scope: &Scope,
        entry: &Entry,
        sources: &[Source],
        deliveries: &[Delivery],
        queue: Option<&Queue>,
    ) -> Result<Submitted, Error> {
        let mut run = self.prepare(scope, entry, sources).await?.submit(deliveries).await?;
        self.count(1);
        if let Some((queue, replay)) = queue.zip(run.replay.take()) {
            queue.add_single(replay);
        }
        Ok(run)
    }

    fn count(&self, size: usize) {
        *self.counts.lock().batches.entry(size).or_default() += 1;
    }

    fn threads(&self) -> Option<&Threads> {
        let warn = |error: &_| tracing::warn!(%error, "the model's runs will not be batched");
        self.threads.get_or_init(|| Threads::start().inspect_err(warn).ok()).as_ref()
    }

    fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.threads().expect("no run waits without the threads").spawn(future);
    }

    fn start_driver(self: &Arc<Self>, entry: &Entry, queue: &Arc<Queue>) {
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
        let run = match select(pin!(reply.closed()), pin!(submit)).await {
            Either::Left(_) => None,
            Either::Right((run, _)) => Some(run),
        };
        drop(sources);
        queue.finish(1);
        if let Some(run) = run {
            _ = reply.send(async { run?.outputs().await }.await);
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
            let submitted = batch::submit(scope, graph, &queue.form, &requests).await?;
            self.count(size);
            batch::results(submitted, &queue.form, size).await
        };
        match run.await {
            Ok(results) => {
                queue.finish(size);
                for (Request { sources, reply, .. }, outputs) in requests.into_iter().zip(results) {
                    drop(sources);
                    _ = reply.send(Ok(outputs));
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
        self.graphs.compile_batch(entry, batch).map_err(|error| {
            tracing::debug!(%error, size, "a batch's graph could not be made");
            if error.is_out_of_memory() { Failure::Temporary } else { Failure::Permanent }
        })
    }
}
