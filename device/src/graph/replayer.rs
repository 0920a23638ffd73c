//! Makes a program's instances as replays need them, and gives them up when memory does (rule 4).

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Program;
use super::arena::{Arena, Leaving};
use super::replay::{Instance, Replay};
use crate::backend::{Op, Timing};
use crate::error::{DeviceError, guarded};
use crate::planner::Planner;
use crate::scheduler::{Edges, Scheduler, SubmitError, WaitReason};
use crate::threads::may_block;

/// After an instance could not be made or kept, this many replays pass before another is tried.
const PAUSE: usize = 256;

/// How much a replayer matters to its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upkeep {
    /// It keeps one instance for good, and a replay waits for a new one unless that could take long.
    Essential,
    /// Its owner has another way to do the work. It may have no instance, and nobody waits for one.
    Optional,
}

/// What one replay is submitted with.
pub struct Fleet {
    /// Its body.
    pub op: Arc<dyn Op>,
    /// The blocks that it must hold (rule 3).
    pub arenas: Arc<[Arc<Arena>]>,
    /// See [`Job::cost`](crate::Job::cost).
    pub cost: Option<Duration>,
    /// See [`Job::exclusive`](crate::Job::exclusive).
    pub exclusive: bool,
}

/// An instance that the planner is making.
struct Growth {
    arena: Arc<Arena>,
    outcome: Arc<OnceLock<Result<Arc<Instance>, DeviceError>>>,
}

struct State {
    op: Arc<Replay>,
    /// In the order of the op's instances.
    arenas: Arc<[Arc<Arena>]>,
    /// The ops before `op`. Every pending replay holds one handle on one of them all.
    former_ops: Vec<Weak<Replay>>,
    /// In the order in which the planner gets to them.
    growing: VecDeque<Growth>,

    pause: usize,
}

impl State {
    fn pending(&self) -> usize {
        Arc::strong_count(&self.op) - 1
            + self.former_ops.iter().map(Weak::strong_count).sum::<usize>()
    }

    fn set_instances(&mut self, instances: Vec<Arc<Instance>>) {
        let Replay { name, ref program, poison, .. } = *self.op;
        let op =
            Replay { name, program: program.clone(), instances, poison, timing: Timing::default() };
        self.former_ops.retain(|op| op.strong_count() > 0);
        self.former_ops.push(Arc::downgrade(&std::mem::replace(&mut self.op, Arc::new(op))));
    }
}

/// A program with its instances.
pub struct Replayer {
    scheduler: Scheduler,
    planner: Planner,
    leaving: Arc<Leaving>,
    program: Arc<Program>,
    upkeep: Upkeep,
    most_instances: usize,
    /// Taken before the admission lock, never after.
    state: Mutex<State>,
}

impl Replayer {
    /// One with no instance yet. Errors call its replays `name`. At most `overlap` can run at once.
    ///
    /// # Safety
    /// Each step has the operands that its op asks for, inside their buffers, and an edge for every
    /// conflict with an earlier step.
    pub unsafe fn new(
        scheduler: &Scheduler,
        replayers: &Replayers,
        name: &'static str,
        program: Program,
        upkeep: Upkeep,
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
            planner: replayers.planner.clone(),
            leaving: replayers.leaving.clone(),
            program,
            upkeep,
            most_instances: if config.serial {
                1
            } else {
                overlap.clamp(1, config.lanes.for_kernels())
            },
            state: Mutex::new(State {
                op: Arc::new(op),
                arenas: Arc::default(),
                former_ops: Vec::new(),

                growing: VecDeque::new(),

                pause: 0,
            }),
        });
        replayers.add(&replayer);
        replayer
    }

    /// Its program.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// What to submit a replay with. If every instance has a replay pending, it starts on another.
    pub fn fleet(&self) -> Result<Fleet, SubmitError> {
        // Declared before the guard, since dropping an arena can run a waker.
        let mut spent = Vec::new();
        let mut state = self.state.lock();
        let needs_one = self.upkeep == Upkeep::Essential && state.arenas.is_empty();
        match self.grow(&mut state, needs_one, &mut spent) {
            Ok(()) => {}
            Err(refusal) if needs_one => return Err(refusal),
            Err(refusal @ SubmitError::WouldBlock(_)) if self.is_worth_a_wait(&state) => {
                return Err(refusal);
            }
            Err(SubmitError::WouldBlock(_)) => {}
            Err(_) => state.pause = PAUSE,
        }
        if state.arenas.is_empty() {
            return Err(SubmitError::WouldBlock(WaitReason::Plan));
        }
        // Behind long work it would keep an instance from replays that did not wait for their own.
        let may_be_shared =
            self.upkeep == Upkeep::Optional && state.arenas.len() < self.most_instances;
        Ok(Fleet {
            op: state.op.clone(),
            arenas: state.arenas.clone(),
            cost: self.program.cost,
            exclusive: self.program.exclusive || may_be_shared,
        })
    }

    /// Whether a replay should wait for a spare instance rather than share one. It never waits for
    /// other errands of the planner, which may be tuning.
    fn is_worth_a_wait(&self, state: &State) -> bool {
        self.upkeep == Upkeep::Essential
            && state.pending() >= state.arenas.len()
            && self.planner.backlog() <= Some(state.growing.len())
            && may_block().is_ok()
    }

    /// Starts on an instance if every one, made or not, has a replay pending. Takes in those that are
    /// made, and succeeds if no other is under way.
    fn grow(
        &self,
        state: &mut State,
        needs_one: bool,
        spent: &mut Vec<Growth>,
    ) -> Result<(), SubmitError> {
        state.pause = state.pause.saturating_sub(1);
        let count = state.arenas.len() + state.growing.len();
        let wants_another = match needs_one {
            true => count == 0,
            false => state.pause == 0 && count < self.most_instances && state.pending() >= count,
        };
        if wants_another {
            state.growing.push_back(self.start_growth(needs_one)?);
        }
        while let Some(outcome) =
            state.growing.front().and_then(|growth| growth.outcome.get().cloned())
        {
            let arena = state.growing[0].arena.clone();
            spent.extend(state.growing.pop_front());
            let instance = outcome.map_err(|error| {
                tracing::debug!(%error, "a graph could not be instantiated");
                arena.leave();
                SubmitError::PlanFailed(error)
            })?;
            state.arenas = [arena].into_iter().chain(state.arenas.iter().cloned()).collect();
            state.set_instances(
                [instance].into_iter().chain(state.op.instances.iter().cloned()).collect(),
            );
        }
        match state.growing.is_empty() {
            true => Ok(()),
            // The planner of a closed device answers no more.
            false => {
                self.scheduler.admission(&[]).and(Err(SubmitError::WouldBlock(WaitReason::Plan)))
            }
        }
    }

    fn start_growth(&self, is_needed: bool) -> Result<Growth, SubmitError> {
        let bytes = self.program.arena_bytes;
        // With no edges to follow, it gets a block that no task is using.
        let lease = match is_needed {
            true => {
                self.scheduler.admission(&[bytes])?.allocate(&[bytes], &Edges::default())?.remove(0)
            }
            false => self.scheduler.admission(&[bytes])?.allocate_spare(bytes)?,
        };
        let arena = Arc::new(Arena::new(self.scheduler.handle(), self.leaving.clone(), lease));

        let planner = self.planner.clone();
        if !self.scheduler.is_gpu() {
            let instance = Instance::on_cpu(arena.address(), planner);
            return Ok(Growth { arena, outcome: Arc::new(Ok(Arc::new(instance)).into()) });
        }
        let growth = Growth { arena: arena.clone(), outcome: Arc::default() };
        let (outcome, program, poison) =
            (growth.outcome.clone(), self.program.clone(), self.scheduler.config().poison);
        self.planner.delegate(move |planning| {
            if Arc::strong_count(&outcome) == 1 {
                // Nobody wants it any more.
                return;
            }
            let gpu = planning.backend.as_gpu().expect("the device is a GPU");
            // SAFETY: `new` was promised the operands, and this errand holds the arena's lease.
            let capture =
                || unsafe { Instance::on_gpu(&program, arena.address(), poison, gpu, planner) };
            outcome.get_or_init(|| guarded(capture).map(Arc::new));
        });
        Ok(growth)
    }

    /// Gives up all but the oldest `keep` instances.
    fn shed(&self, keep: usize) {
        let mut state = self.state.lock();
        let (arenas, op) = (state.arenas.clone(), state.op.clone());
        let spare = arenas.len().saturating_sub(keep);
        let needed = keep.saturating_sub(arenas.len()).min(state.growing.len());
        let growing = state.growing.split_off(needed);
        if spare > 0 {
            state.arenas = arenas[spare..].into();
            state.set_instances(op.instances[spare..].to_vec());
        }
        state.pause = PAUSE;
        arenas[..spare]
            .iter()
            .chain(growing.iter().map(|growth| &growth.arena))
            .for_each(|arena| arena.leave());
        // Before what it gave up, since dropping an arena can run a waker.
        drop(state);
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        self.shed(0);
    }
}

/// The replayers of one device.
pub struct Replayers {
    known: Mutex<Vec<Weak<Replayer>>>,
    leaving: Arc<Leaving>,
    planner: Planner,
}

impl Replayers {
    pub(crate) fn new(planner: Planner) -> Self {
        Self { known: Mutex::default(), leaving: Arc::default(), planner }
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

    /// Gives up every instance that is not essential. Returns whether an arena is yet to be released.
    pub(crate) fn shed_spares(&self) -> bool {
        for replayer in self.alive() {
            replayer.shed(usize::from(replayer.upkeep == Upkeep::Essential));
        }
        self.leaving.any()
    }

    /// The device is closing.
    pub(crate) fn shed_all(&self) {
        self.alive().iter().for_each(|replayer| replayer.shed(0));
    }
}
