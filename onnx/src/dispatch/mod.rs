//! Starts a model's runs: each at once while there are few, and otherwise several as one batch.
//!
//! # Rules
//!
//! 1. A run that has few others beside it submits its own tasks. So does one that could not share a task's fate: it is
//!    urgent, its scope has tokens or a reservation, or one of its inputs is not yet written.
//! 2. Any other run waits in the queue of its shapes. The run that completes a batch submits it. All else is done
//!    on the model's threads by the queue's *driver*, so a run that nobody polls holds up no other.
//! 3. A batch runs in the scope that the model was loaded with, and waits for no other's reservation. If it
//!    fails before it has answered, its requests are tried again in smaller batches, and at last alone in
//!    their own scopes.
//! 4. Graphs for batches are made on a thread of their own, when enough requests wait. Meanwhile those
//!    take the graphs that exist. That thread also upgrades a quick graph once it has had many runs.

mod batch;
mod driver;
mod graphs;
mod policy;
mod queue;
mod request;
mod threads;

use std::collections::BTreeMap;
use std::panic::Location;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use gpulanes::{Completion, Scope};
use parking_lot::Mutex;

pub(crate) use self::policy::Limits;
pub(crate) use self::queue::Queues;
use self::queue::{Pushed, Queue};
use self::request::{Answer, Reply, Request, are_written, versions};
use self::threads::Threads;
use crate::batching::Delivery;
use crate::error::Error;
use crate::exec::{Cached, GraphCache};
use crate::prepared::{HostBudget, Outputs, Prepared, Submitted};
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
    arrivals: AtomicU64,
    /// How often graphs have been dropped for lack of memory.
    evictions: AtomicU64,
}

/// Who starts a run.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'a> {
    pub(crate) scope: &'a Scope,
    /// Whether `scope` may be another than the one that the model was loaded with.
    pub(crate) has_own_scope: bool,
    /// Whether the run may wait in a queue.
    pub(crate) may_wait: bool,
    pub(crate) location: &'static Location<'static>,
}

#[derive(Default)]
struct Counts {
    batches: BTreeMap<usize, u64>,
    queue_time: Duration,
    host_reads: u64,
}

/// Takes a run out of its queue when the run ends without its answer, which frees its inputs.
struct Place<'a> {
    queue: Option<&'a Queue>,
    number: u64,
}

impl Place<'_> {
    /// Waits for the run's `answer`, or for its scope to refuse tasks.
    async fn wait(mut self, caller: Caller<'_>, mut answer: Answer) -> Result<Outputs, Error> {
        let Caller { scope, has_own_scope, .. } = caller;
        // From now on the driver watches the model's scope, once for all runs.
        let refusal = async {
            match scope.check_open() {
                Err(refusal) => refusal,
                Ok(()) if has_own_scope => scope.refusal().await,
                Ok(()) => std::future::pending().await,
            }
        };
        let answer = match select(&mut answer, pin!(refusal)).await {
            Either::Left((answer, _)) => answer,
            // A shutdown finishes what has been submitted.
            Either::Right((gpulanes::Error::ShutDown, answer)) => {
                drop(self.queue.map(|queue| queue.remove(self.number)));
                answer.await
            }
            Either::Right((refusal, _)) => return Err(refusal.into()),
        };
        self.queue = None;
        // A queue drops a request unanswered once its scope refuses tasks.
        answer.map_err(|_| scope.check_open().err().map_or_else(Error::defect, Error::from))?
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        drop(self.queue.map(|queue| queue.remove(self.number)));
    }
}

impl Dispatcher {
    pub(crate) fn new(scope: &Scope, graphs: GraphCache<Queues>, limits: Limits) -> Arc<Self> {
        let (threads, counts, pending_graphs, arrivals, evictions) = Default::default();
        Arc::new(Self {
            scope: scope.clone(),
            graphs,
            limits,
            threads,
            counts,
            pending_graphs,
            arrivals,
            evictions,
        })
    }

    pub(crate) fn stats(&self) -> ModelStats {
        let (graphs, counts) = (self.graphs.stats(), self.counts.lock());
        ModelStats {
            batches: counts.batches.clone(),
            queue_time: counts.queue_time,
            host_reads: counts.host_reads,
            pending_graphs: self.pending_graphs.load(Ordering::Acquire),
            ..graphs
        }
    }

    /// Runs one request. `sources` and `deliveries` have one for each of the model's inputs and outputs.
    ///
    /// Allocators are several times slower from 1 KiB on, so the large parts of this future have boxes of their own.
    pub(crate) async fn run(
        self: &Arc<Self>,
        caller: Caller<'_>,
        entry: Entry,
        sources: Vec<Source>,
        deliveries: &Arc<[Delivery]>,
    ) -> Result<Outputs, Error> {
        if entry.is_due_for_upgrade() && self.threads().is_some() {
            self.upgrade(&entry);
        }
        let (scope, versions) = (caller.scope, versions(&sources));
        let may_join =
            caller.may_wait && self.limits.max_batch > 1 && scope.may_merge_into(&self.scope);
        let queue = may_join.then(|| entry.queues.get(&sources, deliveries, self.limits)).flatten();
        let queue = queue.filter(|queue| !queue.ignores_request() && are_written(&sources));
        if let Some(queue) =
            queue.as_ref().filter(|it| it.takes_request() && self.threads().is_some())
        {
            let (place, answer) = self.enqueue(caller, &entry, queue, sources, versions);
            let outputs = place.wait(caller, answer).await?;
            if caller.has_own_scope && !queue.form.reaches_the_host() {
                Box::pin(batch::follow(&scope.called_from(caller.location), &outputs)).await?;
            }
            return Ok(outputs);
        }
        let run = {
            let scope = &scope.called_from(caller.location);
            let (run, replay) =
                Box::pin(self.submit_alone(scope, &entry, &sources, deliveries)).await?;
            if let Some(queue) = queue {
                queue.add_single(replay);
            }
            run
        };
        drop((entry, sources));
        run.outputs().await
    }

    fn enqueue<'a>(
        self: &Arc<Self>,
        caller: Caller<'_>,
        entry: &Entry,
        queue: &'a Arc<Queue>,
        sources: Vec<Source>,
        versions: u64,
    ) -> (Place<'a>, Answer) {
        let Caller { scope, has_own_scope, location, .. } = caller;
        let (number, scope) =
            (self.arrivals.fetch_add(1, Ordering::Relaxed), has_own_scope.then(|| scope.clone()));
        let ((reply, answer), since) = (Reply::new(), Instant::now());
        let request = Request { number, scope, sources, versions, location, since, reply };
        let Pushed { batch, needs_driver } = queue.push(Box::new(request));
        if needs_driver {
            self.start_driver(entry, queue);
        }
        batch.into_iter().for_each(|batch| self.start_here(entry, queue, batch));
        (Place { queue: Some(queue), number }, answer)
    }

    /// Uploads the inputs that the graph for one request reads, apart from those that fit `budget`.
    pub(crate) async fn prepare(
        &self,
        scope: &Scope,
        entry: &Entry,
        sources: &[Source],
        budget: HostBudget,
    ) -> Result<Prepared, Error> {
        loop {
            let evictions = self.evictions.load(Ordering::Acquire);
            let used = entry.single().inputs.iter().map(|&position| sources[position].clone());
            match Prepared::new(scope.clone(), entry.single().clone(), used.collect(), budget).await
            {
                Err(error) if self.make_room(entry, &error, evictions) => {}
                outcome => return outcome,
            }
        }
    }

    /// Drops graphs for the sake of their constants if `error` is a lack of memory. Returns whether this or another
    /// run has done so since there had been this many `evictions`.
    fn make_room(&self, entry: &Entry, error: &Error, evictions: u64) -> bool {
        if !error.is_out_of_memory() {
            return false;
        }
        let has_dropped = entry.queues.drop_graphs() || self.graphs.make_room(error);
        self.evictions.fetch_add(has_dropped.into(), Ordering::AcqRel) != evictions || has_dropped
    }

    async fn submit_alone(
        &self,
        scope: &Scope,
        entry: &Entry,
        sources: &[Source],
        deliveries: &[Delivery],
    ) -> Result<(Submitted, Completion), Error> {
        loop {
            let evictions = self.evictions.load(Ordering::Acquire);
            let run = self.prepare(scope, entry, sources, HostBudget::FULL).await?;
            match run.submit(deliveries).await {
                Err(error) if self.make_room(entry, &error, evictions) => {}
                outcome => return outcome.inspect(|_| self.count(1)),
            }
        }
    }

    fn count(&self, size: usize) {
        *self.counts.lock().batches.entry(size).or_default() += 1;
    }

    pub(crate) fn count_host_reads(&self, reads: u64) {
        self.counts.lock().host_reads += reads;
    }

    fn threads(&self) -> Option<&Threads> {
        let warn = |error: &_| tracing::warn!(%error, "the model's runs will not be batched");
        self.threads.get_or_init(|| Threads::start().inspect_err(warn).ok()).as_ref()
    }
}
