//! Creates a program's instances as replays need them, and evicts them when memory is short (graph
//! rule 4).

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use super::arena::{Arena, PendingReleases};
use super::profile::Profiler;
use super::program::Program;
use super::replay::{Instance, Replay};
use crate::backend::{Backend, Op, Timing};
use crate::background::{Deferred, ThreadPool};
use crate::error::{DeviceError, log_panic};
use crate::scheduler::{Edges, Scheduler, SubmitError, WaitReason};
use crate::threads::may_block;

/// After an instance could not be created or has been evicted, this many replays pass before
/// another is tried.
const BACKOFF_REPLAYS: usize = 256;

/// Whether a replayer must have an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstancePolicy {
    /// The replayer always keeps one instance, and a replay waits for a new instance unless that
    /// could take long.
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
}

impl State {
    fn pending(&self) -> usize {
        Arc::strong_count(&self.op) - 1
            + self.replaced_ops.iter().map(Weak::strong_count).sum::<usize>()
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
    /// creating another instance.
    pub fn replay_body(&self) -> Result<ReplayBody, SubmitError> {
        // This is declared before the lock guard so that it is dropped after it, since dropping an
        // arena can run a waker.
        let mut finished = Vec::new();
        let mut state = self.state.lock();
        let needs_one = self.policy == InstancePolicy::Required && state.arenas.is_empty();
        match self.grow(&mut state, needs_one, &mut finished) {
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
            && self.capturer.thread.unfinished() <= state.capturing.len()
            && may_block().is_ok()
    }

    /// Starts creating an instance if every instance, finished or not, has a replay pending. It
    /// then adopts the instances that are finished, and succeeds if no other is still being
    /// created.
    fn grow(
        &self,
        state: &mut State,
        needs_one: bool,
        finished: &mut Vec<PendingInstance>,
    ) -> Result<(), SubmitError> {
        state.backoff = state.backoff.saturating_sub(1);
        let count = state.arenas.len() + state.capturing.len();
        let wants_another = match needs_one {
            true => count == 0,
            false => state.backoff == 0 && count < self.max_instances && state.pending() >= count,
        };
        if wants_another {
            state.capturing.push_back(self.start_instance(needs_one)?);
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

    fn start_instance(&self, is_needed: bool) -> Result<PendingInstance, SubmitError> {
        let bytes = self.program.arena_bytes();
        // The allocation has no edges to follow, so it gets a block that no task is using.
        let lease = match is_needed {
            true => {
                self.scheduler.admission(&[bytes])?.allocate(&[bytes], &Edges::default())?.remove(0)
            }
            false => self.scheduler.admission(&[bytes])?.allocate_spare(bytes)?,
        };
        let Capturer { thread, backend, pending_releases, .. } = self.capturer.clone();
        let arena = Arc::new(Arena::new(self.scheduler.handle(), pending_releases, lease));
        if !self.scheduler.is_gpu() {
            let outcome = Deferred::ready(Arc::new(Instance::on_cpu(arena.address(), thread)));
            return Ok(PendingInstance { arena, outcome });
        }
        let (held, program, poison) =
            (arena.clone(), self.program.clone(), self.scheduler.config().poison);
        let outcome = Deferred::new(move || {
            let backend = backend.upgrade().ok_or(DeviceError::Closed)?;
            let gpu = backend.as_gpu().expect("the device is a GPU");
            // SAFETY: the caller of `new` guaranteed the operands, and this job holds the arena's
            // lease.
            unsafe { Instance::on_gpu(&program, held.address(), poison, gpu, thread) }.map(Arc::new)
        });
        outcome.start_on(&self.capturer.thread);
        Ok(PendingInstance { arena, outcome })
    }

    /// Evicts all but the oldest `keep` instances.
    fn evict(&self, keep: usize) {
        let mut state = self.state.lock();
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

/// The replayers of one device.
pub struct Replayers {
    known: Mutex<Vec<Weak<Replayer>>>,
    capturer: Capturer,
}

/// The thread and the handles with which all replayers of a device create their instances.
#[derive(Clone)]
struct Capturer {
    /// The pool has one thread, because only one capture can run at a time anyway.
    thread: ThreadPool,
    /// This is a weak reference, because a graph may outlive its device's shutdown.
    backend: Weak<dyn Backend>,
    /// This wakes the submitters that are blocked.
    waker: Waker,
    pending_releases: Arc<PendingReleases>,
}

impl Replayers {
    pub(crate) fn new(backend: Weak<dyn Backend>, waker: Waker) -> Self {
        let thread = ThreadPool::new("gpulanes-graphs", 1);
        let capturer = Capturer { thread, backend, waker, pending_releases: Arc::default() };
        Self { known: Mutex::default(), capturer }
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

    /// Evicts every instance that is not required. Returns whether an arena is yet to be released.
    pub(crate) fn evict_spares(&self) -> bool {
        for replayer in self.alive() {
            replayer.evict(usize::from(replayer.policy == InstancePolicy::Required));
        }
        self.capturer.pending_releases.any()
    }

    /// Evicts every instance, and waits for the capture in progress. This is called when the device
    /// closes.
    pub(crate) fn stop(&self) {
        log_panic(|| self.alive().iter().for_each(|replayer| replayer.evict(0)));
        self.capturer.thread.close();
    }
}
