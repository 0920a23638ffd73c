//! The replayers of one device, and the eviction of their instances when memory is short (graph rule 4).

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use super::arena::Arena;
use super::capture_thread::CaptureThread;
use super::family::add_pruning;
use super::program::Program;
use super::replayer::{
    Capturer, Discarded, InstancePolicy, PendingInstance, Replayer, ReplayerFamily, State,
};
use crate::backend::Backend;
use crate::error::log_panic;
use crate::scheduler::Scheduler;

/// The replayers of one device.
pub struct Replayers {
    known: Mutex<Vec<Weak<Replayer>>>,
    capturer: Capturer,
    page: usize,
}

/// The addresses of the arenas that `own` is to keep. It gives up one that is larger than it needs.
fn needed_by(own: Option<&Replayer>) -> HashSet<usize> {
    let Some(own) = own else { return HashSet::new() };
    let (state, bytes) = (own.state.lock(), own.program().arena_bytes());
    state
        .all_arenas()
        .filter(|arena| arena.bytes == bytes)
        .map(|arena| arena.lock.address)
        .collect()
}

fn is_own(replayer: &Replayer, own: Option<&Replayer>) -> bool {
    own.is_some_and(|own| std::ptr::eq(own, replayer))
}

impl Replayers {
    pub(crate) fn new(backend: Weak<dyn Backend>, waker: Waker, page: usize) -> Self {
        let thread = CaptureThread::new();
        let (pending_releases, replayers) = Default::default();
        let capturer = Capturer { thread, backend, waker, pending_releases, replayers };
        Self { known: Mutex::default(), capturer, page }
    }

    /// Creates a replayer that has no instance yet. Error messages call its replays `name`. At most
    /// `overlap` replays can run at once.
    ///
    /// # Safety
    /// Each step has the operands that its op asks for, inside their buffers, and an edge for every
    /// conflict with an earlier step. `scheduler` is this device's, and so are the other members of `family`.
    pub unsafe fn add(
        &self,
        scheduler: &Scheduler,
        family: Arc<ReplayerFamily>,
        name: &'static str,
        program: Program,
        policy: InstancePolicy,
        overlap: usize,
    ) -> Arc<Replayer> {
        let capturer = self.capturer.clone();
        let replayer =
            Arc::new(Replayer::new(scheduler, capturer, family, name, program, policy, overlap));
        replayer.family.add_member(&replayer);
        let mut known = self.known.lock();
        add_pruning(&mut known, &replayer);
        self.capturer.replayers.fetch_add(1, Ordering::SeqCst);
        replayer
    }

    /// Whether an arena is on its way back to the pool, or will be once a replayer has been dropped to the end.
    fn is_releasing(&self) -> bool {
        let known = self.known.lock();
        let added = self.capturer.replayers.load(Ordering::SeqCst);
        added > known.iter().filter(|replayer| replayer.strong_count() > 0).count()
            || self.capturer.pending_releases.any()
    }

    fn alive(&self) -> Vec<Arc<Replayer>> {
        self.known.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn instances(&self) -> usize {
        self.alive().iter().map(|replayer| replayer.state.lock().arenas.len()).sum()
    }

    /// Evicts every instance but the first ones that replays depend on. Returns whether an arena is yet to be released.
    pub(crate) fn evict_spares(&self) -> bool {
        for replayer in self.alive() {
            replayer.evict(usize::from(replayer.policy == InstancePolicy::Required));
        }
        self.capturer.pending_releases.any()
    }

    /// Evicts first instances until an arena is free, provided that all of them together would free `shortfall`
    /// bytes. Returns whether the caller should wait and try again, for which a pinned instance is a reason
    /// only if it `awaits_pins`.
    pub fn evict_idle(&self, shortfall: usize, own: Option<&Replayer>, awaits_pins: bool) -> bool {
        loop {
            let (mut blocked, mut should_wait) = (needed_by(own), false);
            let mut candidates = self.candidates(shortfall, own, &blocked);
            candidates.retain(|replayer| {
                let state = &mut *replayer.state.lock();
                let is_busy = self.is_busy(state);
                if is_busy {
                    blocked.extend(state.all_arenas().map(|arena| arena.lock.address));
                    state.is_wanted |= awaits_pins && state.pins > 0;
                    should_wait |= awaits_pins || state.pins == 0;
                }
                !is_busy
            });
            // Another replayer may have become busy, or a new one may have joined an arena, since the list was made.
            let mut has_changed = false;
            for replayer in candidates.iter().filter(|it| !(should_wait && is_own(it, own))) {
                let mut discarded = Discarded::default();
                let state = &mut *replayer.state.lock();
                let is_free = |arena: &&Arc<Arena>| !blocked.contains(&arena.lock.address);
                if state.all_arenas().any(|arena| is_free(&arena)) {
                    has_changed = true;
                    if !self.is_busy(state) {
                        // A graph that returns then has to allocate, and so waits its turn behind the caller.
                        state.all_arenas().filter(is_free).for_each(|arena| arena.close());
                        if state.evict(0, &mut discarded) {
                            return true;
                        }
                    }
                }
            }
            if !has_changed {
                return should_wait || self.is_releasing();
            }
        }
    }

    /// Whether a replayer is pinned or is making an instance. Two submitters that evicted each other's instances as
    /// they were made would never end.
    fn is_busy(&self, state: &State) -> bool {
        let is_unfinished =
            |it: &PendingInstance| it.outcome.poll(&self.capturer.waker).is_pending();
        state.pins > 0 || state.capturing.iter().any(is_unfinished)
    }

    /// The replayers that have an arena which is not `needed`, by the last use of their families, and `own` last.
    fn candidates(
        &self,
        shortfall: usize,
        own: Option<&Replayer>,
        needed: &HashSet<usize>,
    ) -> Vec<Arc<Replayer>> {
        let (mut evictable, mut last_uses) = (HashMap::new(), HashMap::<_, Instant>::new());
        let mut replayers = self.alive();
        replayers.retain(|replayer| {
            let state = replayer.state.lock();
            let of_family =
                last_uses.entry(Arc::as_ptr(&replayer.family)).or_insert(state.last_used);
            *of_family = state.last_used.max(*of_family);
            let others = || state.all_arenas().filter(|it| !needed.contains(&it.lock.address));
            evictable.extend(others().map(|arena| (arena.lock.address, arena.bytes)));
            others().next().is_some()
        });
        // Each arena may have been rounded up by as much as a page.
        let bytes = evictable.values().map(|bytes: &usize| bytes.saturating_add(self.page));
        if bytes.fold(0, usize::saturating_add) < shortfall {
            return Vec::new();
        }
        replayers.sort_by_cached_key(|replayer| {
            let of_family = last_uses[&Arc::as_ptr(&replayer.family)];
            (is_own(replayer, own), of_family, replayer.state.lock().last_used)
        });
        replayers
    }

    /// How many evicted arenas the pool has got back so far.
    pub fn released(&self) -> usize {
        self.capturer.pending_releases.released()
    }

    /// Evicts every instance, and waits for the capture in progress. This is called when the device
    /// closes.
    pub(crate) fn stop(&self) {
        log_panic(|| self.alive().iter().for_each(|replayer| replayer.evict(0)));
        self.capturer.thread.close();
    }
}
