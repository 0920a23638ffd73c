//! A model's cache of graphs. A thread of its own makes them, because that can block for seconds.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak, mpsc};
use std::thread;

use gpulanes::Error::OutOfMemory;
use gpulanes::Scope;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::record::{Compiled, record};
use super::weights::Weights;
use crate::error::Error;
use crate::ir::Settings;
use crate::operators::{self, InputSpec, Network};
use crate::passes;

/// What a graph is made for.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct GraphSpec {
    pub(crate) inputs: Vec<InputSpec>,
    /// See [`Settings::probes_from`].
    pub(crate) probes_from: Option<usize>,
}

type Key = Arc<GraphSpec>;
type Slot = SetOnce<Result<Arc<Compiled>, Error>>;

struct Entries {
    ready: LruCache<Key, Arc<Compiled>>,
    /// The graphs that runs are waiting for. Only those runs hold a slot, so a graph is never made once
    /// all of them have been dropped.
    awaited: Vec<(Key, Weak<Slot>)>,
}

pub(crate) struct GraphCache {
    entries: Arc<Mutex<Entries>>,
    /// Tells the thread that a graph is awaited. The thread ends when this is dropped.
    wake_up: mpsc::SyncSender<()>,
}

impl GraphCache {
    pub(crate) fn start(
        scope: &Scope,
        network: Network,
        settings: Settings,
        limit: NonZeroUsize,
    ) -> Result<Self, Error> {
        let mut ready = LruCache::unbounded();
        ready.resize(limit);
        let cache = Arc::new(Mutex::new(Entries { ready, awaited: Vec::new() }));
        let (wake_up, wake_ups) = mpsc::sync_channel(1);
        let mut compiler =
            Compiler { scope: scope.clone(), network, settings, weights: Weights::default() };
        let shared = cache.clone();
        let serve = move || wake_ups.iter().for_each(|()| compiler.serve(&shared));
        (thread::Builder::new().name("gpulanes-onnx".into()).spawn(serve)).map_err(|error| {
            Error::model(format_args!("the model's thread cannot start: {error}"))
        })?;
        Ok(Self { entries: cache, wake_up })
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.lock().ready.len()
    }

    pub(crate) async fn get(&self, key: GraphSpec) -> Result<Arc<Compiled>, Error> {
        let slot = {
            let mut cache = self.entries.lock();
            if let Some(compiled) = cache.ready.get(&key) {
                return Ok(compiled.clone());
            }
            cache.slot_for(key.into())
        };
        // If the channel is full, the thread has an earlier wake-up still to receive.
        _ = self.wake_up.try_send(());
        slot.wait().await.clone()
    }
}

impl Entries {
    fn slot_for(&mut self, key: Key) -> Arc<Slot> {
        self.awaited.retain(|(_, slot)| slot.strong_count() > 0);
        let mut same = self.awaited.iter().filter(|(awaited, _)| *awaited == key);
        same.find_map(|(_, slot)| slot.upgrade()).unwrap_or_else(|| {
            let slot = Arc::default();
            self.awaited.push((key, Arc::downgrade(&slot)));
            slot
        })
    }

    /// Evicts the least recently used graph, unless all graphs together would not free enough.
    fn evict_for_memory(&mut self, shortfall: usize) -> Option<(Key, Arc<Compiled>)> {
        let cached_bytes: usize = self.ready.iter().map(|(_, it)| it.graph.instance_bytes()).sum();
        (cached_bytes >= shortfall).then(|| self.ready.pop_lru())?
    }

    fn oldest_awaited(&self) -> Option<(Key, Arc<Slot>)> {
        self.awaited.iter().find_map(|(key, slot)| Some((key.clone(), slot.upgrade()?)))
    }
}

struct Compiler {
    scope: Scope,
    network: Network,
    settings: Settings,
    weights: Weights,
}

impl Compiler {
    fn serve(&mut self, cache: &Mutex<Entries>) {
        let next = || cache.lock().oldest_awaited();
        while let Some((key, slot)) = next() {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.compile(&key, cache)))
                .unwrap_or_else(|_| {
                    Err(Error::model("a defect in gpulanes-onnx made this run panic"))
                });
            let mut cache = cache.lock();
            cache.awaited.retain(|(awaited, _)| *awaited != key);
            let evicted =
                outcome.as_ref().ok().and_then(|made| cache.ready.push(key, made.clone()));
            drop((cache, evicted));
            // This cannot fail, because only this thread sets a slot.
            _ = slot.set(outcome);
        }
    }

    fn compile(&mut self, key: &GraphSpec, cache: &Mutex<Entries>) -> Result<Arc<Compiled>, Error> {
        let settings = Settings { probes_from: key.probes_from, ..self.settings.clone() };
        let program = passes::optimise(operators::lower(&self.network, &key.inputs, settings)?);
        loop {
            match record(&program, &self.scope, &self.network, &mut self.weights) {
                Err(error @ Error::Runtime(OutOfMemory { requested, live, limit, .. })) => {
                    let shortfall = requested.saturating_add(live).saturating_sub(limit);
                    // The evicted graph is dropped after the lock is released.
                    let evicted = cache.lock().evict_for_memory(shortfall);
                    evicted.ok_or(error)?;
                }
                outcome => return outcome.map(Arc::new),
            }
        }
    }
}
