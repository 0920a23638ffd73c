//! A model's cache of graphs, and the thread that makes them, since that can block for seconds.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak, mpsc};
use std::thread;

use gpulanes::Error::OutOfMemory;
use gpulanes::Scope;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::network::Network;
use crate::plan::{Compiled, Settings, Weights};
use crate::signature::Assumption;
use crate::{Error, operators};

type Key = Arc<[Assumption]>;
type Slot = SetOnce<Result<Arc<Compiled>, Error>>;

struct Cache {
    ready: LruCache<Key, Arc<Compiled>>,
    /// Only its waiters keep a slot, so a graph that nobody waits for any more is never made.
    awaited: Vec<(Key, Weak<Slot>)>,
}

pub(crate) struct Compiler {
    cache: Arc<Mutex<Cache>>,
    /// Tells the thread that a graph is awaited. The thread ends when this is dropped.
    bell: mpsc::SyncSender<()>,
}

impl Compiler {
    pub(crate) fn start(
        scope: &Scope,
        network: Network,
        settings: Settings,
        limit: NonZeroUsize,
    ) -> Result<Self, Error> {
        let mut ready = LruCache::unbounded();
        ready.resize(limit);
        let cache = Arc::new(Mutex::new(Cache { ready, awaited: Vec::new() }));
        let (bell, rings) = mpsc::sync_channel(1);
        let mut workshop =
            Workshop { scope: scope.clone(), network, settings, weights: Weights::default() };
        let shared = cache.clone();
        let serve = move || rings.iter().for_each(|()| workshop.serve(&shared));
        (thread::Builder::new().name("gpulanes-onnx".into()).spawn(serve)).map_err(|error| {
            Error::model(format_args!("the model's thread cannot start: {error}"))
        })?;
        Ok(Self { cache, bell })
    }

    pub(crate) fn graphs(&self) -> usize {
        self.cache.lock().ready.len()
    }

    pub(crate) async fn get(&self, key: Vec<Assumption>) -> Result<Arc<Compiled>, Error> {
        let slot = {
            let mut cache = self.cache.lock();
            if let Some(compiled) = cache.ready.get(&key[..]) {
                return Ok(compiled.clone());
            }
            cache.slot_for(key.into())
        };
        // If it is full, the thread has yet to hear an earlier ring.
        _ = self.bell.try_send(());
        slot.wait().await.clone()
    }
}

impl Cache {
    fn slot_for(&mut self, key: Key) -> Arc<Slot> {
        self.awaited.retain(|(_, slot)| slot.strong_count() > 0);
        let mut same = self.awaited.iter().filter(|(awaited, _)| *awaited == key);
        same.find_map(|(_, slot)| slot.upgrade()).unwrap_or_else(|| {
            let slot = Arc::default();
            self.awaited.push((key, Arc::downgrade(&slot)));
            slot
        })
    }

    /// The graph that was used longest ago, unless all of them together would not free enough.
    fn evict_towards(&mut self, shortfall: usize) -> Option<(Key, Arc<Compiled>)> {
        let held: usize = self.ready.iter().map(|(_, it)| it.graph.instance_bytes()).sum();
        (held >= shortfall).then(|| self.ready.pop_lru())?
    }

    fn oldest_awaited(&self) -> Option<(Key, Arc<Slot>)> {
        self.awaited.iter().find_map(|(key, slot)| Some((key.clone(), slot.upgrade()?)))
    }
}

struct Workshop {
    scope: Scope,
    network: Network,
    settings: Settings,
    weights: Weights,
}

impl Workshop {
    fn serve(&mut self, cache: &Mutex<Cache>) {
        let next = || cache.lock().oldest_awaited();
        while let Some((key, slot)) = next() {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.compile(&key, cache)))
                .unwrap_or_else(|_| {
                    Err(Error::model("a defect in gpulanes-onnx stopped this run"))
                });
            let mut cache = cache.lock();
            cache.awaited.retain(|(awaited, _)| *awaited != key);
            let evicted =
                outcome.as_ref().ok().and_then(|made| cache.ready.push(key, made.clone()));
            drop((cache, evicted));
            // Nobody else sets it.
            _ = slot.set(outcome);
        }
    }

    fn compile(
        &mut self,
        key: &[Assumption],
        cache: &Mutex<Cache>,
    ) -> Result<Arc<Compiled>, Error> {
        let plan = operators::lower(&self.network, key, self.settings)?.optimised();
        loop {
            match plan.record(&self.scope, &self.network, &mut self.weights) {
                Err(error @ Error::Runtime(OutOfMemory { requested, live, limit, .. })) => {
                    let shortfall = requested.saturating_add(live).saturating_sub(limit);
                    // Dropped here, outside the lock.
                    let evicted = cache.lock().evict_towards(shortfall);
                    evicted.ok_or(error)?;
                }
                outcome => return outcome.map(Arc::new),
            }
        }
    }
}
