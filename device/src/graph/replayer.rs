//! Creates a program's instances as replays need them (graph rules 2 and 6).

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::arena::{Arena, PendingReleases};
use super::capture_thread::CaptureThread;
use super::family::Family;
use super::host::Binding;
use super::instance::Instance;
use super::profile::Profiler;
use super::program::Program;
use super::replay::{Instances, Replay};
use crate::backend::{Backend, Op, Timing};
use crate::background::Deferred;
use crate::error::DeviceError;
use crate::scheduler::{Requester, Scheduler, SubmitError, WaitReason};
use crate::threads::may_block;

/// The replayers that share their arenas. They are all on one device.
pub type ReplayerFamily = Family<Replayer>;

/// After an instance could not be created or has been evicted, this many replays pass before
/// another is tried.
const BACKOFF_REPLAYS: usize = 256;

/// A replay waits for a spare instance for at most this long. The driver may wait for the running kernels before it
/// makes one, and no replay is to depend on an unrelated task.
const MAX_WAIT_FOR_SPARE: Duration = Duration::from_secs(1);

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

/// The thread and the handles with which all replayers of a device create their instances.
#[derive(Clone)]
pub(super) struct Capturer {
    pub(super) thread: CaptureThread,
    /// This is a weak reference, because a graph may outlive its device's shutdown.
    pub(super) backend: Weak<dyn Backend>,
    /// This wakes the submitters that are blocked.
    pub(super) waker: Waker,
    pub(super) pending_releases: Arc<PendingReleases>,
    /// How many replayers have been added, and have not been dropped to the end.
    pub(super) replayers: Arc<AtomicUsize>,
}

/// An instance that the capture thread is making.
pub(super) struct PendingInstance {
    arena: Arc<Arena>,
    pub(super) outcome: Deferred<Arc<Instance>>,
    started: Instant,
}

/// What must be dropped only after a replayer's lock is released, since dropping an arena can run a waker.
#[derive(Default)]
pub(super) struct Discarded {
    arenas: Vec<Arc<Arena>>,
    captures: Vec<PendingInstance>,
}

pub(super) struct State {
    instances: Arc<Instances>,
    /// The arena of each instance, in the same order.
    pub(super) arenas: Arc<[Arc<Arena>]>,
    /// The instances that are being created, in the order in which the capture thread gets to them.
    pub(super) capturing: VecDeque<PendingInstance>,
    /// How many more replays must pass before another instance is tried.
    backoff: usize,
    /// Whether this replayer has outgrown an arena, and the others have yet to be moved from that.
    starts_migration: bool,
    pub(super) last_used: Instant,
    /// How many [`InstancePin`]s there are.
    pub(super) pins: usize,
    /// Whether a submitter waits for the pins to be dropped.
    pub(super) is_wanted: bool,
}

impl State {
    /// The arenas of the instances, finished or not.
    pub(super) fn all_arenas(&self) -> impl Iterator<Item = &Arc<Arena>> {
        self.arenas.iter().chain(self.capturing.iter().map(|instance| &instance.arena))
    }

    /// Removes the instances that are `unwanted`, by their positions and arenas, and puts `new` in front.
    /// Returns whether that left an arena without users.
    pub(super) fn change_instances(
        &mut self,
        unwanted: impl Fn(usize, &Arena) -> bool,
        new: Option<(Arc<Instance>, Arc<Arena>)>,
        discarded: &mut Discarded,
    ) -> bool {
        let Instances { name, ref program, ref list, poison, .. } = *self.instances;
        let (mut kept, mut has_evicted) = (Vec::from_iter(new), false);
        for (index, (instance, arena)) in list.iter().zip(&*self.arenas).enumerate() {
            if unwanted(index, arena) {
                has_evicted |= arena.leave();
                discarded.arenas.push(arena.clone());
            } else {
                kept.push((instance.clone(), arena.clone()));
            }
        }
        let ((list, arenas), program) =
            (kept.into_iter().unzip::<_, _, _, Vec<_>>(), program.clone());
        self.instances =
            Arc::new(Instances { name, program, list, poison, timing: Timing::default() });
        self.arenas = arenas.into();
        has_evicted
    }

    /// Evicts all but the oldest `keep` instances, and returns whether that left an arena without users.
    pub(super) fn evict(&mut self, keep: usize, discarded: &mut Discarded) -> bool {
        let spare = self.arenas.len().saturating_sub(keep);
        let needed = keep.saturating_sub(self.arenas.len()).min(self.capturing.len());
        let mut has_evicted =
            spare > 0 && self.change_instances(|at, _| at < spare, None, discarded);
        for capture in self.capturing.split_off(needed) {
            has_evicted |= capture.arena.leave();
            discarded.captures.push(capture);
        }
        self.backoff = BACKOFF_REPLAYS;
        has_evicted
    }
}

/// A program with its instances.
pub struct Replayer {
    pub(super) scheduler: Scheduler,
    pub(super) capturer: Capturer,
    pub(super) family: Arc<ReplayerFamily>,
    program: Arc<Program>,
    pub(super) policy: InstancePolicy,
    max_instances: usize,
    /// Each pending replay holds a reference to this.
    replays: Arc<()>,
    /// This lock is taken before the admission lock, never after it. No thread holds two replayers' locks.
    pub(super) state: Mutex<State>,
}

impl Replayer {
    /// See [`Replayers::add`](super::Replayers::add).
    pub(super) fn new(
        scheduler: &Scheduler,
        capturer: Capturer,
        family: Arc<ReplayerFamily>,
        name: &'static str,
        program: Program,
        policy: InstancePolicy,
        overlap: usize,
    ) -> Self {
        let (program, config) = (Arc::new(program), scheduler.config());
        let instances = Instances {
            name,
            program: program.clone(),
            list: Vec::new(),
            poison: config.poison,
            timing: Timing::default(),
        };
        let lanes = if config.serial { 1 } else { config.lanes.for_kernels() };
        Self {
            scheduler: scheduler.clone(),
            capturer,
            family,
            program,
            policy,
            max_instances: overlap.clamp(1, lanes),
            replays: Arc::default(),
            state: Mutex::new(State {
                instances: Arc::new(instances),
                arenas: Arc::default(),
                capturing: VecDeque::new(),
                backoff: 0,
                starts_migration: false,
                last_used: Instant::now(),
                pins: 0,
                is_wanted: false,
            }),
        }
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

    /// Returns what a replay is submitted with. If every instance may have a replay pending, this starts
    /// creating another instance. The memory of the first instance is the `requester`'s request.
    ///
    /// The operands on the host among `bindings` must together have at most
    /// [`MAX_HOST_BYTES`](super::MAX_HOST_BYTES).
    pub fn replay_body(
        &self,
        requester: Requester,
        bindings: Option<Arc<[Binding]>>,
    ) -> Result<ReplayBody, SubmitError> {
        let mut discarded = Discarded::default();
        let mut state = self.state.lock();
        let body = self.prepare(&mut state, requester, &mut discarded).map(|()| {
            // A replay that is queued behind long work would keep its instance from the replays that
            // did not wait for one of their own. It is therefore marked exclusive while instances may
            // be shared.
            let may_be_shared =
                self.policy == InstancePolicy::Optional && state.arenas.len() < self.max_instances;
            let _counted_in = [self.replays.clone(), self.family.replays.clone()];
            ReplayBody {
                op: Arc::new(Replay { instances: state.instances.clone(), bindings, _counted_in }),
                arenas: state.arenas.clone(),
                cost: self.program.cost,
                exclusive: self.program.exclusive || may_be_shared,
            }
        });
        let starts_migration = std::mem::take(&mut state.starts_migration);
        drop((state, discarded));
        if starts_migration {
            Self::migrate(self.family.members());
        }
        body
    }

    /// Succeeds if a replay can be submitted with the instances in `state`.
    fn prepare(
        &self,
        state: &mut State,
        requester: Requester,
        discarded: &mut Discarded,
    ) -> Result<(), SubmitError> {
        let needs_one = self.policy == InstancePolicy::Required && state.arenas.is_empty();
        state.last_used = Instant::now();
        match self.grow(state, needs_one.then_some(requester), discarded) {
            Ok(()) => {}
            Err(refusal) if needs_one && state.arenas.is_empty() => return Err(refusal),
            Err(refusal @ SubmitError::WouldBlock(_)) if self.should_wait(state) => {
                return Err(refusal);
            }
            Err(SubmitError::WouldBlock(_)) => {}
            Err(_) => state.backoff = BACKOFF_REPLAYS,
        }
        (!state.arenas.is_empty()).then_some(()).ok_or(SubmitError::WouldBlock(WaitReason::Plan))
    }

    /// Returns whether a replay should wait for a spare instance rather than share one. A replay
    /// never waits behind the captures of other graphs, nor because of their replays.
    fn should_wait(&self, state: &State) -> bool {
        let limit = state.capturing.front().map(|oldest| oldest.started + MAX_WAIT_FOR_SPARE);
        let should_wait = self.policy == InstancePolicy::Required
            && Arc::strong_count(&self.replays) > state.arenas.len()
            && self.capturer.thread.backlog() <= state.capturing.len()
            && may_block().is_ok()
            && limit.is_none_or(|limit| Instant::now() < limit);
        limit.filter(|_| should_wait).into_iter().for_each(|limit| self.scheduler.retry_by(limit));
        should_wait
    }

    /// Starts creating an instance if the family has a replay pending for every instance, finished or not. It
    /// then adopts the instances that are finished, and succeeds if no other is still being created.
    fn grow(
        &self,
        state: &mut State,
        needed_by: Option<Requester>,
        discarded: &mut Discarded,
    ) -> Result<(), SubmitError> {
        state.backoff = state.backoff.saturating_sub(1);
        let count = state.arenas.len() + state.capturing.len();
        let wants_another = match needed_by {
            Some(_) => count == 0,
            None => {
                state.backoff == 0 && count < self.max_instances && self.family.pending() >= count
            }
        };
        if wants_another {
            let arena = match self.join_arena(state, discarded) {
                Some(shared) => shared,
                None => self.new_arena(state, needed_by, discarded)?,
            };
            self.start_instance(state, arena);
        }
        self.adopt_instances(state, discarded)?;
        (state.capturing.is_empty()).then_some(()).ok_or(SubmitError::WouldBlock(WaitReason::Plan))
    }

    /// Puts the finished instances to use, each in place of one on a closed arena if there is any.
    pub(super) fn adopt_instances(
        &self,
        state: &mut State,
        discarded: &mut Discarded,
    ) -> Result<(), SubmitError> {
        while let Some(Poll::Ready(outcome)) =
            state.capturing.front().map(|instance| instance.outcome.poll(&self.capturer.waker))
        {
            let arena = state.capturing[0].arena.clone();
            discarded.captures.extend(state.capturing.pop_front());
            let instance = outcome.map_err(|error| {
                tracing::debug!(%error, "a graph could not be instantiated");
                arena.leave();
                SubmitError::of_background_work(error)
            })?;
            let closed = state.arenas.iter().position(|arena| arena.is_closed());
            state.change_instances(|at, _| Some(at) == closed, Some((instance, arena)), discarded);
        }
        Ok(())
    }

    /// The family's arenas that may get another instance.
    fn open_arenas(&self, discarded: &mut Discarded) -> Vec<Arc<Arena>> {
        let mut arenas = self.family.arenas();
        discarded.arenas.extend(arenas.iter().cloned());
        arenas.retain(|arena| arena.users() > 0 && !arena.is_closed());
        arenas
    }

    /// Becomes a user of one more of the family's arenas. The least used is the least likely to be busy.
    pub(super) fn join_arena(
        &self,
        state: &State,
        discarded: &mut Discarded,
    ) -> Option<Arc<Arena>> {
        let mut arenas = self.open_arenas(discarded);
        let is_own = |arena| state.all_arenas().any(|own| Arc::ptr_eq(own, arena));
        arenas.sort_by_cached_key(|arena| (arena.users(), arena.bytes));
        let fits = |arena: &Arena| arena.bytes >= self.program.arena_bytes();
        arenas.iter().find(|arena| fits(arena) && !is_own(arena) && arena.join()).cloned()
    }

    /// Allocates an arena, which takes the place of the largest of the family's that are too small.
    fn new_arena(
        &self,
        state: &mut State,
        needed_by: Option<Requester>,
        discarded: &mut Discarded,
    ) -> Result<Arc<Arena>, SubmitError> {
        let (needed, open) = (self.program.arena_bytes(), self.open_arenas(discarded));
        let outgrown = open.iter().filter(|it| it.bytes < needed).max_by_key(|it| it.bytes);
        // Growing by half bounds how often instances are made again, and yet wastes at most a third.
        let ample = outgrown.map(|it| it.bytes + it.bytes / 2).filter(|&bytes| bytes > needed);
        // The allocation has no edges to follow, so it gets a block that no task is using.
        let mut admission = self.scheduler.admission()?;
        let (lease, bytes) = match (ample.map(|it| (admission.allocate_spare(it), it)), needed_by) {
            (Some((Ok(lease), bytes)), _) => (lease, bytes),
            (Some((Err(refusal @ SubmitError::WouldBlock(_)), _)), _) => return Err(refusal),
            (_, Some(requester)) => (admission.allocate(&[needed], requester)?.remove(0), needed),
            (_, None) => (admission.allocate_spare(needed)?, needed),
        };
        drop(admission);
        let pending_releases = self.capturer.pending_releases.clone();
        let arena = Arena::new(self.scheduler.handle(), pending_releases, lease, bytes);
        self.family.add_arena(&arena);
        state.starts_migration |= outgrown.inspect(|arena| arena.close()).is_some();
        Ok(arena)
    }

    /// Starts creating an instance on `arena`, which counts this replayer as a user.
    pub(super) fn start_instance(&self, state: &mut State, arena: Arc<Arena>) {
        let (Capturer { thread, backend, .. }, started) = (self.capturer.clone(), Instant::now());
        if !self.scheduler.is_gpu() {
            let outcome = Deferred::ready(Arc::new(Instance::on_cpu(arena.lock.clone(), thread)));
            return state.capturing.push_back(PendingInstance { arena, outcome, started });
        }
        let (held, program, poison) =
            (arena.clone(), self.program.clone(), self.scheduler.config().poison);
        let outcome = self.capturer.thread.start(move || {
            let backend = backend.upgrade().ok_or(DeviceError::Closed)?;
            let gpu = backend.as_gpu().expect("the device is a GPU");
            // SAFETY: whoever made the replayer guaranteed the operands, and this job holds the arena's
            // lease.
            unsafe { Instance::on_gpu(&program, held.lock.clone(), poison, gpu, thread) }
                .map(Arc::new)
        });
        state.capturing.push_back(PendingInstance { arena, outcome, started });
    }

    /// Keeps the replayer from losing its last instance. Returns the pin, and the bytes that an instance
    /// may take if there is none yet.
    pub fn pin(self: &Arc<Self>) -> (InstancePin, Option<usize>) {
        let mut state = self.state.lock();
        state.pins += 1;
        let has_none = state.all_arenas().next().is_none();
        (InstancePin(self.clone()), has_none.then(|| self.program.arena_bytes()))
    }

    /// Evicts all but the oldest `keep` instances.
    pub(super) fn evict(&self, keep: usize) {
        let mut discarded = Discarded::default();
        self.state.lock().evict(keep, &mut discarded);
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        self.evict(0);
        self.capturer.replayers.fetch_sub(1, Ordering::SeqCst);
        self.scheduler.wake_submitters();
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
