//! The requests that wait for one graph with their data in one form, and the graphs for their batches.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use gpulanes::{Completion, Scope};
use parking_lot::Mutex;

use super::policy::{Demand, Limits, Load, MAX_UNBATCHED};
use super::request::{Request, Requests};
use crate::batching::{Delivery, Form, MAX_PACKED_BYTES};
use crate::exec::Compiled;
use crate::lock::lock_briefly;
use crate::signature::Source;

/// Each form has graphs of its own. Runs in any further form go alone.
const MAX_FORMS: usize = 16;
/// After a batch has failed, this many requests pass before one of its size is tried again.
const BACKOFF_REQUESTS: usize = 1024;
/// A run whose outputs stay on the device resolves when it is submitted, and its caller may be what the
/// device waits for. So it is started after this long, however busy the device is.
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_millis(10);
/// During a probe, or if the device runs out of work, the requests that wait are started once no other has come for
/// this long, or the first has waited for the longer time.
const LINGER: Duration = Duration::from_micros(15);
const MAX_LINGER: Duration = Duration::from_micros(400);

/// The queues of one set of input shapes.
#[derive(Default)]
pub(crate) struct Queues(Mutex<Vec<Arc<Queue>>>);

pub(super) struct Queue {
    pub(super) form: Form,
    limits: Limits,
    /// Whether it is plain that a new request is to wait, so that many callers need not take the lock to ask.
    takes_all: AtomicBool,
    /// How many more requests go alone without being counted.
    pause: AtomicUsize,
    /// The box keeps what every request writes off the cache lines that they only read.
    state: Box<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The requests by their numbers. They are boxed, so that little is moved under the lock.
    waiting: BTreeMap<u64, Box<Request>>,
    /// Whether any of them may have its own scope.
    has_own_scopes: bool,
    /// The requests with numbers below this wait no longer for others.
    due_before: u64,
    /// The requests with numbers below this start in batches of any size.
    flush_before: u64,
    /// The replays with their sizes, oldest first. Some may have finished.
    running: VecDeque<(Completion, usize)>,
    /// What is being submitted.
    starting: Load,
    demand: Demand,
    graphs: BTreeMap<usize, Arc<Compiled>>,
    is_making_graph: bool,
    /// The largest size that is tried now, and the largest that ever will be.
    ceiling: usize,
    max_ceiling: usize,
    /// How many more requests must pass before `ceiling` is raised.
    backoff: usize,
    /// There is a driver whenever a request waits.
    driver: Option<Waker>,
}

/// Requests that have left the queue. Whoever gets them submits them, and reports that by [`Queue::end_start`].
pub(super) struct Start {
    pub(super) requests: Requests,
    /// There is none for a single request.
    pub(super) graph: Option<Arc<Compiled>>,
}

/// What the caller of [`Queue::push`] is to do.
pub(super) struct Pushed {
    /// The batch that the request has completed.
    pub(super) batch: Option<Start>,
    pub(super) needs_driver: bool,
}

/// What a queue's driver is to do.
pub(super) enum Next {
    /// Have the graph for this size made, and report it by [`Queue::add_graph`].
    MakeGraph(usize),
    Start(Start),
    /// Ask again at this time, which is too near for a timer.
    Linger(Instant),
    /// Ask again when woken, when the first request's own scope refuses tasks, or at this time.
    Wait(Option<(Option<Scope>, Instant)>),
    End,
}

/// Whether a graph that could not be made is worth another try.
pub(super) enum Failure {
    Temporary,
    Permanent,
}

fn is_packed(source: &Source) -> bool {
    matches!(source, Source::Host(array) if array.as_bytes().len() <= MAX_PACKED_BYTES)
}

impl Queues {
    pub(super) fn get(
        &self,
        sources: &[Source],
        deliveries: &Arc<[Delivery]>,
        limits: Limits,
    ) -> Option<Arc<Queue>> {
        let (mut queues, packing) = (lock_briefly(&self.0), || sources.iter().map(is_packed));
        let fits = |Form { is_packed, deliveries: own }: &Form| {
            own == deliveries && is_packed.iter().copied().eq(packing())
        };
        let index = queues.iter().position(|queue| fits(&queue.form)).unwrap_or(queues.len());
        if index == queues.len() && index < MAX_FORMS {
            let form = Form { is_packed: packing().collect(), deliveries: deliveries.clone() };
            let (ceiling, max_ceiling) = (limits.max_batch, limits.max_batch);
            let state = Mutex::new(State { ceiling, max_ceiling, ..State::default() });
            let (takes_all, state) = (AtomicBool::new(false), Box::new(state));
            queues.push(Arc::new(Queue {
                form,
                limits,
                takes_all,
                pause: AtomicUsize::new(0),
                state,
            }));
        }
        queues.get(index).cloned()
    }

    /// Drops the graphs for batches for the sake of their constants, and returns whether there were any.
    pub(super) fn drop_graphs(&self) -> bool {
        let take = |queue: &Arc<Queue>| {
            let mut state = queue.state.lock();
            state.shrink(1);
            state.wake_driver();
            std::mem::take(&mut state.graphs)
        };
        let graphs = Vec::from_iter(self.0.lock().iter().map(take));
        graphs.iter().any(|graphs| !graphs.is_empty())
    }
}

impl Queue {
    /// Whether a new request is to go alone without being counted.
    pub(super) fn ignores_request(&self) -> bool {
        let one_less = |left: usize| left.checked_sub(1);
        self.pause.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less).is_ok()
    }

    /// Whether a new request is to wait here, and not go alone at once.
    pub(super) fn takes_request(&self) -> bool {
        if self.takes_all.load(Ordering::Relaxed) {
            return true;
        }
        let mut state = lock_briefly(&self.state);
        state.backoff = state.backoff.saturating_sub(1);
        if state.backoff == 0 {
            state.ceiling = state.max_ceiling;
        }
        // Looking at a replay costs a miss in the cache, so the count is exact only where that matters.
        state.forget_oldest_finished();
        if state.requests() >= MAX_UNBATCHED || state.demand.is_high() {
            state.running.retain(|(replay, _)| !replay.is_finished());
        }
        let others = state.requests();
        // With a wait every request is queued, so there is nothing to probe for.
        let has_to_wait = !self.limits.max_wait.is_zero() || state.demand.add_request(others);
        state.demand.observe(others + 1);
        state.ceiling > 1 && has_to_wait
    }

    /// Notes the replay of a request that went alone.
    pub(super) fn add_single(&self, replay: Completion) {
        let mut state = lock_briefly(&self.state);
        state.running.push_back((replay, 1));
        // The requests that wait may now be waiting for this replay, which the driver does not watch yet.
        state.wake_driver();
    }

    /// Adds `request`. A batch that it completes goes to the caller, whose cache has most of what that needs.
    #[must_use]
    pub(super) fn push(&self, request: Box<Request>) -> Pushed {
        // Dropping a request can run a waker, so this is dropped after the lock.
        let mut ended = Vec::new();
        let (state, next_number) = (&mut *lock_briefly(&self.state), request.number + 1);
        state.has_own_scopes =
            request.scope.is_some() || (state.has_own_scopes && !state.waiting.is_empty());
        state.waiting.insert(request.number, request);
        if state.demand.is_very_high() && state.waiting.len().is_multiple_of(4) {
            // A replay that has finished would count its callers twice.
            state.forget_oldest_finished();
            state.demand.observe(state.requests());
        }
        if state.waiting.len() >= state.ceiling || self.limits.max_wait.is_zero() {
            state.due_before = state.due_before.max(next_number);
        }
        let (mut batch, first) = (None, state.waiting.keys().next());
        if first.is_some_and(|&it| it < state.due_before) && !state.demand.is_probing() {
            let (may_start, lacks_graph) =
                (self.may_start(state, false), self.missing_graph(state, false).is_some());
            if may_start && !lacks_graph && state.largest_ready(state.waiting.len()).0 > 1 {
                batch = state.start(&mut ended);
            }
            if batch.is_none() && (may_start || lacks_graph) {
                state.wake_driver();
            }
        }
        self.update_takes_all(state);
        Pushed { batch, needs_driver: !state.waiting.is_empty() && state.claim_driver() }
    }

    fn update_takes_all(&self, state: &State) {
        let takes_all =
            state.demand.is_very_high() && !state.waiting.is_empty() && state.backoff == 0;
        if self.takes_all.load(Ordering::Relaxed) != takes_all {
            self.takes_all.store(takes_all, Ordering::Relaxed);
        }
    }

    /// The size that batches wait for on a busy device.
    fn target(&self, state: &State) -> usize {
        self.limits.size_within(state.demand.target().min(state.ceiling))
    }

    /// Whether the largest batch that is ready starts now. One that `is_flushed` need not be large.
    fn may_start(&self, state: &State, is_flushed: bool) -> bool {
        let (size, load) = (state.largest_ready(state.waiting.len()).0, state.load());
        let is_large = size >= state.largest_ready(self.target(state)).0;
        state.ceiling == 1 || ((is_flushed || is_large) && self.limits.has_room(size, load))
    }

    /// The size of a graph that is to be made now.
    fn missing_graph(&self, state: &State, is_flushed: bool) -> Option<usize> {
        let batches_pay = state.demand.is_high() || !self.limits.max_wait.is_zero();
        let (count, target) = (state.waiting.len().min(state.ceiling), self.target(state));
        let sizes = [target, self.limits.size_within(count)];
        let is_wanted = |size: usize| size > 1 && (is_flushed || size >= target);
        let mut missing = sizes.into_iter().filter(|it| !state.graphs.contains_key(it));
        missing.find(|&size| batches_pay && !state.is_making_graph && is_wanted(size))
    }

    /// Removes the request with this number, if it is waiting.
    pub(super) fn remove(&self, number: u64) -> Option<Box<Request>> {
        let mut state = lock_briefly(&self.state);
        let request = state.waiting.remove(&number);
        if state.waiting.is_empty() {
            state.wake_driver();
        }
        request
    }

    /// Removes the requests that have no scope of their own.
    pub(super) fn remove_plain(&self) -> Requests {
        let waiting = &mut lock_briefly(&self.state).waiting;
        let (plain, own): (BTreeMap<_, _>, _) =
            std::mem::take(waiting).into_iter().partition(|it| it.1.scope.is_none());
        *waiting = own;
        plain.into_values().collect()
    }

    /// Ends a [`Start`], with the replay if that was submitted.
    pub(super) fn end_start(&self, size: usize, replay: Option<Completion>) {
        let mut state = lock_briefly(&self.state);
        state.starting.replays -= 1;
        state.starting.requests -= size;
        state.running.extend(replay.map(|replay| (replay, size)));
        state.wake_driver();
    }

    /// Takes back the requests of a batch that failed. They get smaller batches, until each has either
    /// its result or an error of its own. Returns whether the caller must start a driver.
    #[must_use]
    pub(super) fn retry(&self, requests: Requests) -> bool {
        let mut state = lock_briefly(&self.state);
        state.shrink(self.limits.size_within(requests.len() - 1));
        state.put_back(requests);
        state.wake_driver();
        state.claim_driver()
    }

    /// Ends what [`Next::MakeGraph`] began.
    pub(super) fn add_graph(&self, size: usize, outcome: Result<Compiled, Failure>) {
        let (mut state, smaller) = (lock_briefly(&self.state), self.limits.size_within(size - 1));
        match outcome {
            Ok(graph) => _ = state.graphs.insert(size, Arc::new(graph)),
            Err(Failure::Temporary) => state.shrink(smaller),
            Err(Failure::Permanent) => {
                state.max_ceiling = state.max_ceiling.min(smaller);
                state.shrink(smaller);
            }
        }
        state.is_making_graph = false;
        state.wake_driver();
    }

    pub(super) fn next(&self, context: &mut Context<'_>) -> Next {
        // Dropping a request can run a waker, so this is dropped after the lock.
        let mut ended = Vec::new();
        let state = &mut *lock_briefly(&self.state);
        state.driver = Some(context.waker().clone());
        state.running.retain_mut(|(replay, _)| replay.poll_unpin(context).is_pending());
        loop {
            while let Some(first) = state.waiting.first_entry().filter(|it| it.get().has_ended()) {
                ended.push(first.remove());
            }
            let mut waiting = state.waiting.values();
            let (count, last) = (waiting.len(), waiting.clone().next_back());
            let Some((first, last)) = waiting.next().zip(last) else {
                state.driver = None;
                self.update_takes_all(state);
                return Next::End;
            };
            let (now, deadline) = (Instant::now(), first.since + self.limits.max_wait);
            if count >= state.ceiling || deadline <= now {
                state.due_before = last.number + 1;
            }
            if first.number >= state.due_before {
                return Next::Wait(Some((first.scope.clone(), deadline)));
            }
            let is_probing = state.demand.is_probing();
            let is_starved = state.load().replays == 0 && !self.may_start(state, false);
            if is_probing || (is_starved && first.number >= state.flush_before) {
                let until = (last.since + LINGER).min(first.since + MAX_LINGER);
                if now < until {
                    return Next::Linger(until);
                }
                state.flush_before = state.due_before;
                let pause = state.demand.end_wait(count + state.load().requests);
                self.pause.store(pause, Ordering::Relaxed);
            }
            let is_flushed = first.number < state.flush_before;
            if let Some(size) = self.missing_graph(state, is_flushed) {
                state.is_making_graph = true;
                return Next::MakeGraph(size);
            }
            let latest = (!self.form.reaches_the_host()).then_some(deadline + MAX_WAIT_FOR_ROOM);
            if !self.may_start(state, is_flushed) && latest.is_none_or(|latest| now < latest) {
                return Next::Wait(latest.map(|latest| (first.scope.clone(), latest)));
            }
            if let Some(start) = state.start(&mut ended) {
                return Next::Start(start);
            }
        }
    }
}

impl State {
    fn load(&self) -> Load {
        let Load { replays, requests } = self.starting;
        let running: usize = self.running.iter().map(|(_, size)| size).sum();
        Load { replays: replays + self.running.len(), requests: requests + running }
    }

    fn forget_oldest_finished(&mut self) {
        while self.running.front().is_some_and(|(replay, _)| replay.is_finished()) {
            self.running.pop_front();
        }
    }

    /// How many requests wait or are in flight.
    fn requests(&self) -> usize {
        self.waiting.len() + self.load().requests
    }

    /// The largest batch that `count` requests fill and that has its graph. No request waits for a graph to be
    /// made.
    fn largest_ready(&self, count: usize) -> (usize, Option<&Arc<Compiled>>) {
        let largest = self.graphs.range(..=count.min(self.ceiling)).next_back();
        largest.map_or((1, None), |(&size, graph)| (size, Some(graph)))
    }

    /// Takes the largest batch that is ready, unless too many of its requests have ended.
    fn start(&mut self, ended: &mut Requests) -> Option<Start> {
        let (size, graph) = self.largest_ready(self.waiting.len());
        let (graph, requests) = (graph.cloned(), self.take(size, ended));
        if requests.len() < size {
            self.put_back(requests);
            return None;
        }
        self.starting.replays += 1;
        self.starting.requests += size;
        Some(Start { requests, graph })
    }

    /// Removes the first `count` requests that can still run, and moves those that cannot to `ended`.
    fn take(&mut self, count: usize, ended: &mut Requests) -> Requests {
        let mut taken = Vec::with_capacity(count);
        while taken.len() < count
            && let Some((_, request)) = self.waiting.pop_first()
        {
            if self.has_own_scopes && request.has_ended() { &mut *ended } else { &mut taken }
                .push(request);
        }
        taken
    }

    fn put_back(&mut self, requests: Requests) {
        self.has_own_scopes = true;
        self.waiting.extend(requests.into_iter().map(|request| (request.number, request)));
    }

    fn shrink(&mut self, size: usize) {
        (self.ceiling, self.backoff) = (self.ceiling.min(size), BACKOFF_REQUESTS);
    }

    /// The driver's waker only unparks the model's thread, so it may be called under the lock.
    fn wake_driver(&self) {
        self.driver.iter().for_each(Waker::wake_by_ref);
    }

    fn claim_driver(&mut self) -> bool {
        let is_missing = self.driver.is_none();
        self.driver.get_or_insert_with(|| Waker::noop().clone());
        is_missing
    }
}
