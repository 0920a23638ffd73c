//! A model's cache of graphs. A thread of its own makes them, because that can block for seconds.

use std::collections::{HashMap, VecDeque};
use std::iter::from_fn;
use std::num::NonZeroUsize;
use std::panic::Location;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::thread;

use futures_util::future::{Either, select};
use gpulanes::Error::OutOfMemory;
use gpulanes::{Priority, Scope};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::compiler::{Compiler, GraphSpec};
use super::record::{Compiled, Variant};
use crate::error::Error;
use crate::ir::Settings;
use crate::lock::lock_briefly;
use crate::operators::Network;
use crate::stats::ModelStats;

/// A quick graph is replaced by the best at this many runs, which few shapes of a long tail reach.
const RUNS_BEFORE_UPGRADE: usize = 32;
/// The kernels for inputs that are more than this many times as large, or as small, are no good start.
const MAX_SIZE_RATIO: usize = 16;

/// The shapes in a loop often grow with every trip, so its pieces keep this many times as many graphs.
const LOOP_FACTOR: NonZeroUsize = NonZeroUsize::new(16).unwrap();

type Key = Arc<GraphSpec>;
type Slot<Q> = SetOnce<Result<Arc<Cached<Q>>, Error>>;

/// What is kept for one set of input shapes.
pub(crate) struct Cached<Q> {
    /// The first graph for one request, and the better one that may follow it.
    first: Arc<Compiled>,
    upgraded: OnceLock<Arc<Compiled>>,
    /// How many more runs must come before the upgrade is due, or zero if none will be.
    runs_left: AtomicUsize,
    /// The requests that wait for this graph, with the graphs for their batches.
    pub(crate) queues: Q,
    pub(crate) key: Key,
    /// Where the run that needed the graph was started.
    location: &'static Location<'static>,
}

impl<Q> Cached<Q> {
    /// The graph for one request.
    pub(crate) fn single(&self) -> &Arc<Compiled> {
        self.upgraded.get().unwrap_or(&self.first)
    }

    /// Counts a run. It returns true once, when the shapes have proved to be worth their best kernels.
    pub(crate) fn is_due_for_upgrade(&self) -> bool {
        let one_less = |left: usize| left.checked_sub(1);
        self.runs_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less) == Ok(1)
    }

    /// Makes the upgrade due again after as many more runs.
    pub(crate) fn postpone_upgrade(&self) {
        self.runs_left.store(RUNS_BEFORE_UPGRADE, Ordering::Relaxed);
    }

    pub(crate) fn upgrade(&self, best: Compiled) {
        self.upgraded.get_or_init(|| Arc::new(best));
    }
}

/// One run's wait for a graph.
struct Request<Q> {
    key: Key,
    /// Whether a quick graph will do.
    is_hurried: bool,
    slot: Arc<Slot<Q>>,
    location: &'static Location<'static>,
}

struct Entries<Q> {
    /// The graphs of each piece. A piece whose shapes keep changing thus evicts no other's graph.
    ready: Vec<LruCache<Key, Arc<Cached<Q>>>>,
    limit: NonZeroUsize,
    /// The slots of the graphs that runs are waiting for.
    slots: HashMap<Key, Weak<Slot<Q>>>,
    /// The urgent requests and the normal ones, each in order of arrival. Only its run holds a request,
    /// so a graph is never made once all its runs have ended.
    requests: [VecDeque<Weak<Request<Q>>>; 2],
    /// Only the counts of graphs are used.
    stats: ModelStats,
}

pub(crate) struct GraphCache<Q> {
    entries: Arc<Mutex<Entries<Q>>>,
    compiler: Arc<Compiler>,
    /// Tells the thread that a graph is awaited. The thread ends when this is dropped.
    wake_up: mpsc::SyncSender<()>,
}

impl<Q: Default + Send + Sync + 'static> GraphCache<Q> {
    pub(crate) fn start(
        scope: &Scope,
        network: Arc<Network>,
        settings: Settings,
        limit: NonZeroUsize,
    ) -> Result<Self, Error> {
        let cache = Arc::new(Mutex::new(Entries {
            ready: Vec::new(),
            limit,
            slots: HashMap::new(),
            requests: Default::default(),
            stats: ModelStats::default(),
        }));
        let (wake_up, wake_ups) = mpsc::sync_channel(1);
        let (weights, arenas) = Default::default();
        let compiler = Arc::new(Compiler { network, settings, weights, arenas });
        let shared = (compiler.clone(), cache.clone(), scope.clone());
        let serve = move || wake_ups.iter().for_each(|()| serve(&shared.0, &shared.1, &shared.2));
        (thread::Builder::new().name("gpulanes-onnx".into()).spawn(serve)).map_err(|error| {
            Error::model(format_args!("the model's thread cannot start: {error}"))
        })?;
        Ok(Self { entries: cache, compiler, wake_up })
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.lock().ready.iter().map(LruCache::len).sum()
    }

    pub(crate) fn network(&self) -> &Network {
        &self.compiler.network
    }

    pub(crate) fn stats(&self) -> ModelStats {
        self.entries.lock().stats.clone()
    }

    /// Makes another graph for the shapes `of` an entry, on this thread. It evicts nothing, because runs can do
    /// without it.
    pub(crate) fn compile_more(
        &self,
        of: &Cached<Q>,
        variant: Variant<'_>,
        scope: &Scope,
    ) -> Result<Compiled, Error> {
        self.compiler.compile(&of.key, variant, &scope.called_from(of.location), |_| false)
    }

    /// Evicts a graph other than the latest used if `error` is a lack of memory that this may cure, and
    /// returns whether it did.
    pub(crate) fn make_room(&self, error: &Error) -> bool {
        let evicted = self.entries.lock().evict_for_memory(error, 1);
        evicted.is_some()
    }

    /// The graph for `key`. If it must be made first, this ends as soon as `scope` refuses tasks. A caller
    /// that `is_hurried` would rather have slower kernels than wait for the compiler.
    pub(crate) async fn get(
        &self,
        key: GraphSpec,
        is_hurried: bool,
        scope: &Scope,
        location: &'static Location<'static>,
    ) -> Result<Arc<Cached<Q>>, Error> {
        if let Some(cached) = lock_briefly(&self.entries).look_up(&key) {
            return Ok(cached);
        }
        let made = async {
            let request =
                self.entries.lock().request(key.into(), is_hurried, scope.priority(), location);
            // If the channel is full, the thread has an earlier wake-up still to receive.
            _ = self.wake_up.try_send(());
            request.slot.wait().await.clone()
        };
        // The box keeps the future small for the many runs that find their graph.
        Box::pin(async {
            match select(pin!(scope.refusal()), pin!(made)).await {
                Either::Left((refusal, _)) => Err(refusal.into()),
                Either::Right((outcome, _)) => outcome,
            }
        })
        .await
    }
}

impl<Q> Entries<Q> {
    /// The graphs of the piece that `key` is for.
    fn ready(&mut self, key: &GraphSpec) -> &mut LruCache<Key, Arc<Cached<Q>>> {
        if key.piece.index >= self.ready.len() {
            self.ready.resize_with(key.piece.index + 1, LruCache::unbounded);
        }
        &mut self.ready[key.piece.index]
    }

    /// Returns the graph that has made room, if one had to. The caller drops it once the lock is released.
    fn insert(&mut self, key: &Key, graph: Arc<Cached<Q>>) -> Option<(Key, Arc<Cached<Q>>)> {
        let limit = if key.piece.is_in_a_loop {
            self.limit.saturating_mul(LOOP_FACTOR)
        } else {
            self.limit
        };
        let ready = self.ready(key);
        let evicted = ready
            .push(key.clone(), graph)
            .or_else(|| (ready.len() > limit.get()).then(|| ready.pop_lru())?);
        self.stats.graph_evictions += u64::from(evicted.is_some());
        evicted
    }

    fn look_up(&mut self, key: &GraphSpec) -> Option<Arc<Cached<Q>>> {
        // Most runs have the shapes of the run before, and comparing those takes less than hashing them.
        let ready = self.ready(key);
        let latest =
            ready.peek_mru().filter(|(latest, _)| ***latest == *key).map(|it| it.1.clone());
        let found = latest.or_else(|| ready.get(key).cloned());
        self.stats.graph_hits += u64::from(found.is_some());
        self.stats.graph_misses += u64::from(found.is_none());
        found
    }

    fn request(
        &mut self,
        key: Key,
        is_hurried: bool,
        priority: Priority,
        location: &'static Location<'static>,
    ) -> Arc<Request<Q>> {
        if let Some(compiled) = self.ready(&key).get(&key) {
            let slot = Arc::new(Slot::new_with(Some(Ok(compiled.clone()))));
            return Arc::new(Request { key, is_hurried, slot, location });
        }
        // Pruning only what is full keeps the amortised cost of a request constant.
        if self.slots.len() == self.slots.capacity() {
            self.slots.retain(|_, slot| slot.strong_count() > 0);
            self.slots.reserve(self.slots.len());
        }
        let known = self.slots.entry(key.clone()).or_default();
        let slot = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&slot);
        let request = Arc::new(Request { key, is_hurried, slot, location });
        let queue = &mut self.requests[usize::from(priority != Priority::Urgent)];
        if queue.len() == queue.capacity() {
            queue.retain(|request| request.strong_count() > 0);
            queue.reserve(queue.len());
        }
        queue.push_back(Arc::downgrade(&request));
        request
    }

    /// Evicts the least recently used graph for the sake of its constants, unless only `keep` are left or
    /// all together would not cure `error`. The runtime evicts instances by itself. The caller drops
    /// the graph once the lock is released.
    fn evict_for_memory(&mut self, error: &Error, keep: usize) -> Option<(Key, Arc<Cached<Q>>)> {
        let &Error::Runtime(OutOfMemory { requested, live, limit, .. }) = error else {
            return None;
        };
        let shortfall = requested.saturating_add(live).saturating_sub(limit);
        let cached_bytes: usize =
            self.ready.iter().flatten().map(|(_, it)| it.first.max_bytes()).sum();
        let fullest = self.ready.iter_mut().max_by_key(|ready| ready.len())?;
        let may_help = fullest.len() > keep && cached_bytes.min(live) >= shortfall;
        self.stats.graph_evictions += u64::from(may_help);
        may_help.then(|| fullest.pop_lru())?
    }

    /// Whether there is a graph for inputs of about this size, whose kernels are then loaded.
    fn has_similar(&mut self, key: &GraphSpec) -> bool {
        let size = key.elements();
        let is_similar = |other: usize| size.max(other) / MAX_SIZE_RATIO <= size.min(other);
        self.ready(key).iter().any(|(other, _)| is_similar(other.elements()))
    }

    fn next_request(&mut self) -> Option<Arc<Request<Q>>> {
        let mut in_order = self.requests.iter_mut().flat_map(|queue| from_fn(|| queue.pop_front()));
        in_order.find_map(|request| request.upgrade())
    }
}

/// Makes the graphs that runs wait for.
fn serve<Q: Default>(compiler: &Compiler, cache: &Mutex<Entries<Q>>, scope: &Scope) {
    let next = || cache.lock().next_request();
    let make_room = |error: &Error| {
        let evicted = cache.lock().evict_for_memory(error, 0);
        evicted.is_some()
    };
    // A request may be the last owner of a graph, so it is dropped only after the lock is released.
    for request in from_fn(next).filter(|request| !request.slot.initialized()) {
        let Request { ref key, is_hurried, ref slot, location } = *request;
        let (variant, runs_left) = match is_hurried && cache.lock().has_similar(key) {
            true => (Variant::Quick, RUNS_BEFORE_UPGRADE),
            false => (Variant::Best, 0),
        };
        let outcome = compiler.compile(key, variant, &scope.called_from(location), make_room);
        let outcome = outcome.map(|first| {
            let (first, (upgraded, queues)) = (Arc::new(first), Default::default());
            let (key, runs_left) = (key.clone(), runs_left.into());
            Arc::new(Cached { first, upgraded, runs_left, queues, key, location })
        });
        let mut cache = cache.lock();
        cache.slots.remove(key);
        let evicted = outcome.as_ref().ok().and_then(|made| cache.insert(key, made.clone()));
        drop((cache, evicted));
        // This cannot fail, because only this thread sets a slot.
        _ = slot.set(outcome);
    }
}
