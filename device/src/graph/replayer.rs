//! Creates a program's instances as replays need them, and evicts them when memory is short (graph
//! rule 4).

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::arena::{Arena, PendingReleases};
use super::capture_thread::CaptureThread;
use super::profile::Profiler;
use super::program::Program;
use super::replay::{Instance, Replay};
use crate::backend::{Backend, Op, Timing};
use crate::background::Deferred;
use crate::error::{DeviceError, log_panic};
use crate::scheduler::{Requester, Scheduler, SubmitError, WaitReason};
use crate::threads::may_block;

/// After an instance could not be created or has been evicted, this many replays pass before
/// another is tried.
const BACKOFF_REPLAYS: usize = 256;

/// Whether a replayer must have an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstancePolicy {
    /// A replay waits for the replayer's first instance, and for another unless that could take long.
    Required,
    /// The replayer's owner has another way to do the work. There may be no instance, and no
    /// submitter waits for one.
    Optional,
}

/// The op and the resources that one replay is submitted with.
pub struct ReplayBody {
    /// The op that runs the replay.
    pub op: Arc<dyn Op>,
    /// The arenas that the task must hold (graph rule 3).
    pub arenas: Arc<[Arc<Arena>]>,
    /// See [`Job::cost`](crate::Job::cost).
    pub cost: Option<Duration>,
    /// See [`Job::exclusive`](crate::Job::exclusive).
    pub exclusive: bool,
}

/// An instance that the capture thread is making.
struct PendingInstance {
    arena: Arc<Arena>,
    outcome: Deferred<Arc<Instance>>,
}

struct State {
    op: Arc<Replay>,
    /// The arena of each of the op's instances, in the same order.
    arenas: Arc<[Arc<Arena>]>,
    /// The ops that `op` has replaced. Every pending replay holds one reference, either to `op` or
    /// to one of these.
    replaced_ops: Vec<Weak<Replay>>,
    /// The instances that are being created, in the order in which the capture thread gets to them.
    capturing: VecDeque<PendingInstance>,
    /// How many more replays must pass before another instance is tried.
    backoff: usize,
    last_used: Instant,
    /// How many [`InstancePin`]s there are.
    pins: usize,
    /// Whether a submitter waits for the pins to be dropped.
    is_wanted: bool,
}

impl State {
    fn pending(&self) -> usize {
        Arc::strong_count(&self.op) - 1
            + self.replaced_ops.iter().map(Weak::strong_count).sum::<usize>()
    }

    fn has_memory(&self) -> bool {
        !self.arenas.is_empty() || !self.capturing.is_empty()
    }

    fn set_instances(&mut self, instances: Vec<Arc<Instance>>) {
        let Replay { name, ref program, poison, .. } = *self.op;
        let op =
            Replay { name, program: program.clone(), instances, poison, timing: Timing::default() };
        self.replaced_ops.retain(|op| op.strong_count() > 0);
        self.replaced_ops.push(Arc::downgrade(&std::mem::replace(&mut self.op, Arc::new(op))));
    }
}

/// A program with its instances.
pub struct Replayer {
    scheduler: Scheduler,
    capturer: Capturer,
    program: Arc<Program>,
    policy: InstancePolicy,
    max_instances: usize,
    /// This lock is taken before the admission lock, never after it.
    state: Mutex<State>,
}

impl Replayer {
    /// Creates a replayer that has no instance yet. Error messages call its replays `name`. At most
    /// `overlap` replays can run at once.
    ///
    /// # Safety
    /// Each step has the operands that its op asks for, inside their buffers, and an edge for every
    /// conflict with an earlier step.
    pub unsafe fn new(
        scheduler: &Scheduler,
        replayers: &Replayers,
        name: &'static str,
        program: Program,
        policy: InstancePolicy,
        overlap: usize,
    ) -> Arc<Self> {
        let (program, config) = (Arc::new(program), scheduler.config());
        let op = Replay {
            name,
            program: program.clone(),
            instances: Vec::new(),
            poison: config.poison,
            timing: Timing::default(),
        };
        let replayer = Arc::new(Self {
            scheduler: scheduler.clone(),
            capturer: replayers.capturer.clone(),
            program,
            policy,
            max_instances: if config.serial {
                1
            } else {
                overlap.clamp(1, config.lanes.for_kernels())
            },
            state: Mutex::new(State {
                op: Arc::new(op),
                arenas: Arc::default(),
                replaced_ops: Vec::new(),
                capturing: VecDeque::new(),
                backoff: 0,
                last_used: Instant::now(),
                pins: 0,
                is_wanted: false,
            }),
        });
        replayers.add(&replayer);
        replayer
    }

    /// Returns the program that is replayed.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Returns an op that times each of the program's steps.
    pub fn profiler(&self) -> Profiler {
        let (program, backend) = (self.program.clone(), self.capturer.backend.clone());
        Profiler { program, backend, results: OnceLock::new() }
    }

    /// Returns what a replay is submitted with. If every instance has a replay pending, this starts
    /// creating another instance. The memory of the first instance is the `requester`'s request.
    pub fn replay_body(&self, requester: Requester) -> Result<ReplayBody, SubmitError> {
        // This is declared before the lock guard so that it is dropped after it, since dropping an
        // arena can run a waker.
        let mut finished = Vec::new();
        let mut state = self.state.lock();
        let needs_one = self.policy == InstancePolicy::Required && state.arenas.is_empty();
        state.last_used = Instant::now();
        match self.grow(&mut state, needs_one.then_some(requester), &mut finished) {
            Ok(()) => {}
            Err(refusal) if needs_one => return Err(refusal),
            Err(refusal @ SubmitError::WouldBlock(_)) if self.should_wait(&state) => {
                return Err(refusal);
            }
            Err(SubmitError::WouldBlock(_)) => {}
            Err(_) => state.backoff = BACKOFF_REPLAYS,
        }
        if state.arenas.is_empty() {
            return Err(SubmitError::WouldBlock(WaitReason::Plan));
        }
        // A replay that is queued behind long work would keep its instance from the replays that
        // did not wait for one of their own. It is therefore marked exclusive while instances may
        // be shared.
        let may_be_shared =
            self.policy == InstancePolicy::Optional && state.arenas.len() < self.max_instances;
        Ok(ReplayBody {
            op: state.op.clone(),
            arenas: state.arenas.clone(),
            cost: self.program.cost,
            exclusive: self.program.exclusive || may_be_shared,
        })
    }

    /// Returns whether a replay should wait for a spare instance rather than share one. A replay
    /// never waits behind the captures of other graphs.
    fn should_wait(&self, state: &State) -> bool {
        self.policy == InstancePolicy::Required
            && state.pending() >= state.arenas.len()
            && self.capturer.thread.backlog() <= state.capturing.len()
            && may_block().is_ok()
    }

    /// Starts creating an instance if every instance, finished or not, has a replay pending. It
    /// then adopts the instances that are finished, and succeeds if no other is still being
    /// created.
    fn grow(
        &self,
        state: &mut State,
        needed_by: Option<Requester>,
        finished: &mut Vec<PendingInstance>,
    ) -> Result<(), SubmitError> {
        state.backoff = state.backoff.saturating_sub(1);
        let count = state.arenas.len() + state.capturing.len();
        let wants_another = match needed_by {
            Some(_) => count == 0,
            None => state.backoff == 0 && count < self.max_instances && state.pending() >= count,
        };
        if wants_another {
            state.capturing.push_back(self.start_instance(needed_by)?);
        }
        while let Some(Poll::Ready(outcome)) =
            state.capturing.front().map(|instance| instance.outcome.poll(&self.capturer.waker))
        {
            let arena = state.capturing[0].arena.clone();
            finished.extend(state.capturing.pop_front());
            let instance = outcome.map_err(|error| {
                tracing::debug!(%error, "a graph could not be instantiated");
                arena.mark_evicted();
                SubmitError::of_background_work(error)
            })?;
            state.arenas = [arena].into_iter().chain(state.arenas.iter().cloned()).collect();
            state.set_instances(
                [instance].into_iter().chain(state.op.instances.iter().cloned()).collect(),
            );
        }
        match state.capturing.is_empty() {
            true => Ok(()),
            false => Err(SubmitError::WouldBlock(WaitReason::Plan)),
        }
    }

    fn start_instance(&self, needed_by: Option<Requester>) -> Result<PendingInstance, SubmitError> {
        let bytes = self.program.arena_bytes();
        // The allocation has no edges to follow, so it gets a block that no task is using.
        let mut admission = self.scheduler.admission()?;
        let lease = match needed_by {
            Some(requester) => admission.allocate(&[bytes], requester)?.remove(0),
            None => admission.allocate_spare(bytes)?,
        };
        drop(admission);
        let Capturer { thread, backend, pending_releases, .. } = self.capturer.clone();
        let arena = Arc::new(Arena::new(self.scheduler.handle(), pending_releases, lease));
        if !self.scheduler.is_gpu() {
            let outcome = Deferred::ready(Arc::new(Instance::on_cpu(arena.address(), thread)));
            return Ok(PendingInstance { arena, outcome });
        }
        let (held, program, poison) =
            (arena.clone(), self.program.clone(), self.scheduler.config().poison);
        let outcome = self.capturer.thread.start(move || {
            let backend = backend.upgrade().ok_or(DeviceError::Closed)?;
            let gpu = backend.as_gpu().expect("the device is a GPU");
            // SAFETY: the caller of `new` guaranteed the operands, and this job holds the arena's
            // lease.
            unsafe { Instance::on_gpu(&program, held.address(), poison, gpu, thread) }.map(Arc::new)
        });
        Ok(PendingInstance { arena, outcome })
    }

    /// Keeps the first instance from being evicted. Returns the pin, and the bytes that the instance will
    /// take if it does not exist yet.
    pub fn pin(self: &Arc<Self>) -> (InstancePin, Option<usize>) {
        let mut state = self.state.lock();
        state.pins += 1;
        (InstancePin(self.clone()), (!state.has_memory()).then(|| self.program.arena_bytes()))
    }

    /// Evicts all but the oldest `keep` instances.
    fn evict(&self, keep: usize) {
        self.evict_locked(self.state.lock(), keep);
    }

    fn evict_locked(&self, mut state: MutexGuard<'_, State>, keep: usize) {
        let (arenas, op) = (state.arenas.clone(), state.op.clone());
        let spare = arenas.len().saturating_sub(keep);
        let needed = keep.saturating_sub(arenas.len()).min(state.capturing.len());
        let capturing = state.capturing.split_off(needed);
        if spare > 0 {
            state.arenas = arenas[spare..].into();
            state.set_instances(op.instances[spare..].to_vec());
        }
        state.backoff = BACKOFF_REPLAYS;
        arenas[..spare]
            .iter()
            .chain(capturing.iter().map(|instance| &instance.arena))
            .for_each(|arena| arena.mark_evicted());
        // The lock is released before the evicted instances are dropped, since dropping an arena can run a waker.
        drop(state);
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        self.evict(0);
    }
}

/// See [`Replayer::pin`].
pub struct InstancePin(Arc<Replayer>);

impl Drop for InstancePin {
    fn drop(&mut self) {
        // In a forked child, a thread that stayed behind may hold the lock.
        if self.0.scheduler.check_process().is_err() {
            return;
        }
        let mut state = self.0.state.lock();
        state.pins -= 1;
        if state.pins == 0 && std::mem::take(&mut state.is_wanted) {
            drop(state);
            self.0.scheduler.wake_submitters();
        }
    }
}

/// The replayers of one device.
pub struct Replayers {
    known: Mutex<Vec<Weak<Replayer>>>,
    capturer: Capturer,
    page: usize,
}

/// The thread and the handles with which all replayers of a device create their instances.
#[derive(Clone)]
struct Capturer {
    thread: CaptureThread,
    /// This is a weak reference, because a graph may outlive its device's shutdown.
    backend: Weak<dyn Backend>,
    /// This wakes the submitters that are blocked.
    waker: Waker,
    pending_releases: Arc<PendingReleases>,
}

impl Replayers {
    pub(crate) fn new(backend: Weak<dyn Backend>, waker: Waker, page: usize) -> Self {
        let thread = CaptureThread::new();
        let capturer = Capturer { thread, backend, waker, pending_releases: Arc::default() };
        Self { known: Mutex::default(), capturer, page }
    }

    fn add(&self, replayer: &Arc<Replayer>) {
        let mut known = self.known.lock();
        if known.len() == known.capacity() {
            known.retain(|replayer| replayer.strong_count() > 0);
        }
        known.push(Arc::downgrade(replayer));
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

    /// Evicts the first instance of the least recently used replayer other than `own`, provided that all
    /// of them together would free `shortfall` bytes. Returns whether the caller should wait and try
    /// again, for which a pinned instance is a reason only if it `awaits_pins`.
    pub fn evict_idle(&self, shortfall: usize, own: Option<&Replayer>, awaits_pins: bool) -> bool {
        let mut others = self.alive();
        others.retain(|it| {
            !own.is_some_and(|own| std::ptr::eq(own, &**it)) && it.state.lock().has_memory()
        });
        // Each arena may have been rounded up by as much as a page.
        let bytes = others.iter().map(|it| it.program.arena_bytes().saturating_add(self.page));
        if bytes.fold(0, usize::saturating_add) < shortfall {
            return self.capturer.pending_releases.any();
        }
        others.sort_by_cached_key(|replayer| replayer.state.lock().last_used);
        let mut should_wait = false;
        for replayer in &others {
            let mut state = replayer.state.lock();
            let is_unfinished =
                |it: &PendingInstance| it.outcome.poll(&self.capturer.waker).is_pending();
            if state.pins > 0 {
                state.is_wanted |= awaits_pins;
                should_wait |= awaits_pins;
            } else if state.capturing.iter().any(is_unfinished) {
                // Two submitters that evicted each other's instances as they were made would never end.
                should_wait = true;
            } else {
                replayer.evict_locked(state, 0);
                return true;
            }
        }
        should_wait || self.capturer.pending_releases.any()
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
