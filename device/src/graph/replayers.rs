//! The replayers of one device, and the eviction of their instances when memory is short (graph rule 4).

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use super::capture_thread::CaptureThread;
use super::family::add_pruning;
use super::program::Program;
use super::replayer::{Capturer, Discarded, InstancePolicy, Replayer, ReplayerFamily};
use crate::backend::Backend;
use crate::error::log_panic;
use crate::scheduler::Scheduler;

/// The replayers of one device.
pub struct Replayers {
    known: Mutex<Vec<Weak<Replayer>>>,
    capturer: Capturer,
    page: usize,
}

/// The size of each of a replayer's arenas, by its address.
fn arenas_of(replayer: &Replayer) -> HashMap<usize, usize> {
    replayer.state.lock().all_arenas().map(|arena| (arena.lock.address, arena.bytes)).collect()
}

impl Replayers {
    pub(crate) fn new(backend: Weak<dyn Backend>, waker: Waker, page: usize) -> Self {
        let thread = CaptureThread::new();
        let capturer = Capturer { thread, backend, waker, pending_releases: Arc::default() };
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
        add_pruning(&mut self.known.lock(), &replayer);
        replayer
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
        let mut should_wait = false;
        for replayer in self.candidates(shortfall, own) {
            let mut discarded = Discarded::default();
            let state = &mut *replayer.state.lock();
            if should_wait && own.is_some_and(|own| std::ptr::eq(own, &*replayer)) {
                break;
            } else if state.pins > 0 {
                state.is_wanted |= awaits_pins;
                should_wait |= awaits_pins;
            } else if state
                .capturing
                .iter()
                .any(|it| it.outcome.poll(&self.capturer.waker).is_pending())
            {
                // Two submitters that evicted each other's instances as they were made would never end.
                should_wait = true;
            } else if state.evict(0, &mut discarded) {
                return true;
            }
        }
        should_wait || self.capturer.pending_releases.any()
    }

    /// The replayers whose eviction may help, by the last use of their families. `own` comes last, and only if
    /// it could do with a smaller arena than the one that it has.
    fn candidates(&self, shortfall: usize, own: Option<&Replayer>) -> Vec<Arc<Replayer>> {
        let mut needed = own.map(arenas_of).unwrap_or_default();
        needed.retain(|_, bytes| own.is_some_and(|own| *bytes == own.program().arena_bytes()));
        let (mut evictable, mut last_uses) = (HashMap::new(), HashMap::<_, Instant>::new());
        let mut replayers = self.alive();
        replayers.retain(|replayer| {
            let last_used = replayer.state.lock().last_used;
            let of_family = last_uses.entry(Arc::as_ptr(&replayer.family)).or_insert(last_used);
            *of_family = last_used.max(*of_family);
            let mut arenas = arenas_of(replayer);
            arenas.retain(|address, _| !needed.contains_key(address));
            evictable.extend(arenas.clone());
            !arenas.is_empty()
        });
        // Each arena may have been rounded up by as much as a page.
        let bytes = evictable.values().map(|bytes: &usize| bytes.saturating_add(self.page));
        if bytes.fold(0, usize::saturating_add) < shortfall {
            return Vec::new();
        }
        replayers.sort_by_cached_key(|replayer| {
            let is_own = own.is_some_and(|own| std::ptr::eq(own, &**replayer));
            (is_own, last_uses[&Arc::as_ptr(&replayer.family)], replayer.state.lock().last_used)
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
