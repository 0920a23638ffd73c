//! A task's declared memory, and the one place where a task is checked, ordered and committed.
#![allow(
    unsafe_code,
    reason = "guarantees to the device that a task's operands and edges are right"
)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use gpulanes_device::ops::interop::WithOwners;
use gpulanes_device::{
    Access, Admit, Committed, DType, Edges, Garbage, Geometry, Job, Lease, Leases, NewTask,
    Operand, Requester, Scheduler, ShardAdmission, View, WaitReason,
};
use smallvec::{SmallVec, smallvec};

use super::{AdmissionFlags, AttemptError, Body, Caller, Wait};
use crate::error::Error;
use crate::futures::Completion;
use crate::order::EdgeError;
use crate::scope::Scope;
use crate::tensor::{Memory, Tensor};
use crate::token::LockedTokens;

/// The name of an operand in error messages.
#[derive(Clone, Copy)]
pub(crate) enum Name {
    Role(&'static str),
    Index(usize),
    Input(usize),
}

impl From<&'static str> for Name {
    fn from(role: &'static str) -> Self {
        Self::Role(role)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Role(role) => f.write_str(role),
            Self::Index(index) => write!(f, "operand {index}"),
            Self::Input(index) => write!(f, "input {index}"),
        }
    }
}

/// Which other operands an operand may overlap, if one of the two is written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    Nothing,
    /// The operand is an input that may be exactly the same view as an output.
    InPlace,
    /// A graph uses the operand by its address. Such operands may overlap each other, because the
    /// graph has already ordered its own uses of them.
    Bound,
}

#[derive(Clone, Copy)]
pub(crate) struct Given<'a> {
    pub(crate) name: Name,
    pub(crate) tensor: &'a Tensor,
    pub(crate) access: Access,
    sharing: Sharing,
}

#[derive(Clone, Copy)]
pub(crate) enum Slot<'a> {
    Given(Given<'a>),
    New(DType, &'a Geometry),
}

pub(crate) struct Admitted<'a> {
    /// The task, or `None` if it was recorded.
    committed: Option<Committed<'a>>,
    /// The new tensors, in the order in which they were declared.
    pub(crate) new_tensors: SmallVec<[Tensor; 3]>,
}

impl Admitted<'_> {
    pub(crate) fn completion(&self, spec: &TaskSpec<'_>) -> Completion {
        match &self.committed {
            Some(committed) => {
                Completion::of(spec.scope.device(), smallvec![committed.task().clone()])
            }
            None => Completion::refused(Error::waiting_for_recording(spec.op)),
        }
    }
}

/// What the admission of a task reads and writes. It stays in one place, because moving it would take a good
/// part of the time, and because an op must not be dropped under a lock.
struct Submission<'a, 's> {
    task: NewTask<'a>,
    sizes: &'s [usize],
    flags: AdmissionFlags,
    requester: Requester,
    leases: Leases,
    committed: Option<Committed<'a>>,
}

/// The operands of a task, in the order that its op documents. The code that builds a spec must
/// have checked their shapes and dtypes against that documentation.
pub(crate) struct TaskSpec<'a> {
    pub(super) scope: &'a Scope,
    pub(super) op: &'a str,
    slots: SmallVec<[Slot<'a>; 6]>,
    /// See [`TaskSpec::assumes`].
    assumed: Vec<(&'a Tensor, u64)>,
}

impl<'a> TaskSpec<'a> {
    #[inline]
    pub(crate) fn new(scope: &'a Scope, op: &'a str) -> Self {
        let slots = SmallVec::new();
        Self { scope, op, slots, assumed: Vec::new() }
    }

    /// Makes room for this many operands.
    pub(crate) fn reserve(&mut self, operands: usize) {
        self.slots.reserve_exact(operands);
    }

    /// Declares that the task is correct only while `tensor` has this version. If it has another,
    /// admission asks for a wait. Waiting will not help then, so the caller must try again
    /// without the assumption.
    pub(crate) fn assumes(&mut self, tensor: &'a Tensor, version: u64) {
        self.assumed.push((tensor, version));
    }

    /// What [`Scope::version_of`] will return once this task is admitted, unless another task
    /// writes the tensor too.
    pub(crate) fn version_after(&self, tensor: &Tensor) -> u64 {
        let writes = |given: &&Given| {
            given.access != Access::Read && Arc::ptr_eq(&given.tensor.0.buffer, &tensor.0.buffer)
        };
        self.scope.version_of(tensor) + self.given().filter(writes).count() as u64
    }

    pub(crate) fn uses(&mut self, name: impl Into<Name>, tensor: &'a Tensor, access: Access) {
        self.push(name.into(), tensor, access, Sharing::Nothing);
    }

    pub(crate) fn reads(&mut self, name: &'static str, tensor: &'a Tensor) {
        self.uses(name, tensor, Access::Read);
    }

    /// Declares an input that may be exactly the same view as the output.
    pub(crate) fn reads_in_place(&mut self, name: impl Into<Name>, tensor: &'a Tensor) {
        self.push(name.into(), tensor, Access::Read, Sharing::InPlace);
    }

    /// Declares memory that a graph uses by its address. These operands come after all others.
    pub(crate) fn binds(&mut self, tensor: &'a Tensor, access: Access) {
        self.push("a tensor that the graph uses".into(), tensor, access, Sharing::Bound);
    }

    /// Declares a new tensor. `geometry` must be dense.
    pub(crate) fn creates(&mut self, dtype: DType, geometry: &'a Geometry) {
        self.slots.push(Slot::New(dtype, geometry));
    }

    /// Allocates the task's memory and admits the task, or changes nothing.
    pub(crate) fn admit(&self, body: Body, caller: Caller) -> Result<Admitted<'a>, AttemptError> {
        // The arenas' leases must last until the task is admitted or dropped, even if they are evicted.
        let _arenas = body.arenas.clone();
        if !self.check()? {
            return self.admit_with_transfers(body, caller);
        }
        if let Some(recorder) = &self.scope.recorder {
            if !self.scope.options.tokens.is_empty() {
                let problem = "tokens cannot be recorded; declare them for the replay instead";
                return Err(Error::recording(self.op, problem).into());
            }
            let new_tensors = recorder.record(self.op, &self.slots, body, caller.location)?;
            return Ok(Admitted { committed: None, new_tensors });
        }
        let (device, sizes, flags) = (self.scope.device(), self.sizes(&body), body.flags());
        let mut submission = Submission {
            task: self.new_task(device, body, caller),
            sizes: &sizes,
            flags,
            requester: caller.requester(self.scope),
            leases: Leases::new(),
            committed: None,
        };
        let mut garbage = Garbage::default();
        if !flags.fills_cache {
            device.admit_in_shard(&sizes, &mut garbage, |admission| {
                self.claim(admission) && self.admit_locked(admission, &mut submission).is_ok()
            });
        }
        if submission.committed.is_none() {
            let mut admission = device.admission()?;
            self.admit_locked(&mut admission, &mut submission)?;
            if flags.fills_cache {
                admission.count_as_cached(&mut submission.leases[0]);
            }
        }
        let committed = submission.committed.take().expect("the task has been admitted");
        Ok(self.finish(committed, &mut submission.leases))
    }

    /// Returns whether no task that conflicts with this one can be admitted in another shard meanwhile.
    #[inline]
    fn claim(&self, admission: &ShardAdmission<'_>) -> bool {
        let claim = |tensor: &Tensor, access| tensor.0.buffer.history.claim(access, admission);
        self.given().all(|given| claim(given.tensor, given.access))
            && self.assumed.iter().all(|(tensor, _)| claim(tensor, Access::Read))
    }

    #[inline]
    fn admit_locked(
        &self,
        admission: &mut impl Admit,
        Submission { task, sizes, flags, requester, leases, committed }: &mut Submission<'a, '_>,
    ) -> Result<(), AttemptError> {
        self.check_capacity_and_assumptions(admission, *flags, *requester)?;
        let (tokens, mut edges) = (self.lock_tokens(*flags), Edges::default());
        self.find_edges(admission, &tokens, &mut edges)?;
        *leases = admission.allocate_after(sizes, &edges, *requester)?;
        tokens.add_task(committed.insert(self.commit(admission, task, &mut edges, leases)));
        Ok(())
    }

    /// The sizes of the new tensors, followed by the size of the scratch memory.
    #[inline]
    pub(super) fn sizes(&self, body: &Body) -> SmallVec<[usize; 4]> {
        let mut sizes = SmallVec::new();
        self.created().for_each(|(dtype, geometry)| sizes.push(geometry.len() * dtype.size()));
        if body.scratch > 0 {
            sizes.push(body.scratch);
        }
        sizes
    }

    #[inline]
    pub(super) fn check_capacity_and_assumptions(
        &self,
        admission: &impl Admit,
        flags: AdmissionFlags,
        requester: Requester,
    ) -> Result<(), AttemptError> {
        admission.check_capacity(requester, flags.use_reserve)?;
        match self.assumed.iter().all(|(tensor, version)| tensor.version() == *version) {
            true => Ok(()),
            false => Err(AttemptError::Wait(Wait::Change(WaitReason::Plan))),
        }
    }

    #[inline]
    pub(super) fn lock_tokens(&self, flags: AdmissionFlags) -> LockedTokens<'a> {
        let tokens = &self.scope.options.tokens;
        if tokens.is_empty() || flags.is_auxiliary {
            LockedTokens::default()
        } else {
            tokens.lock()
        }
    }

    /// The same task on other tensors.
    pub(super) fn with_operands<'b>(
        &self,
        replace: impl Fn(&'a Tensor) -> &'b Tensor,
    ) -> TaskSpec<'b>
    where
        'a: 'b,
    {
        let replaced = |slot: &Slot<'a>| match *slot {
            Slot::Given(given) => Slot::Given(Given { tensor: replace(given.tensor), ..given }),
            new => new,
        };
        TaskSpec {
            slots: self.slots.iter().map(replaced).collect(),
            ..TaskSpec::new(self.scope, self.op)
        }
    }

    /// Builds the task for `device`, on which all operands must live.
    #[inline]
    pub(super) fn new_task<'i>(
        &self,
        device: &'i Scheduler,
        body: Body,
        caller: Caller,
    ) -> NewTask<'i> {
        let arenas = body.arenas.as_ref().map_or(0, |arenas| arenas.len());
        let mut holds = SmallVec::with_capacity(self.slots.len() + arenas);
        let mut owners = Vec::new();
        // A second hold on a block would pass for another task's, and keep the block from being reused early.
        let mut recent = [std::ptr::null(); 4];
        for (index, given) in self.given().enumerate() {
            let buffer = &given.tensor.0.buffer;
            if recent.contains(&Arc::as_ptr(buffer)) {
                continue;
            }
            recent[index % recent.len()] = Arc::as_ptr(buffer);
            match &buffer.memory {
                Memory::Pool(lease) => holds.push(lease.hold()),
                Memory::Imported { owner, .. } => owners.push(owner.clone()),
                Memory::Recorded { .. } => unreachable!("only a recording may use it"),
            }
        }
        if let Some(arenas) = &body.arenas {
            holds.extend(arenas.iter().map(|arena| arena.hold()));
        }
        let options = &self.scope.options;
        let job = Job {
            op: if owners.is_empty() {
                body.op
            } else {
                Arc::new(WithOwners { op: body.op, owners })
            },
            operands: self.operands(body.scratch),
            kind: body.kind,
            cost: body.cost,
            exclusive: body.exclusive,
            priority: options.priority,
            is_auxiliary: body.is_auxiliary,
            group: options.group.clone(),
            location: caller.location,
            waited: caller.waited,
        };
        device.new_task(job, holds)
    }

    /// Commits `task`, which is this spec's, and adds it to its buffers' histories. `edges` must be what
    /// [`TaskSpec::find_edges`] found under this lock, and `leases` must have the [`TaskSpec::sizes`] and have
    /// been allocated with no other edges.
    #[inline]
    pub(super) fn commit<'i>(
        &self,
        admission: &mut impl Admit,
        task: &mut NewTask<'i>,
        edges: &mut Edges,
        leases: &mut [Lease],
    ) -> Committed<'i> {
        // SAFETY: the op's builder checked the operands, and `check` their device and overlaps. A
        // view lies inside its buffer, whose block or owner the task holds. Every task on a buffer is
        // recorded in its history as it is admitted, and either the admission lock or `claim` keeps
        // conflicting admissions out. So the edges miss no conflict.
        let committed = unsafe { admission.commit(task, edges, leases) };
        let task = committed.task();
        for Given { tensor, access, .. } in self.given() {
            let (buffer, footprint) = (&tensor.0.buffer, &tensor.0.footprint);
            buffer.history.add(footprint, *access, task, admission);
            if *access != Access::Read {
                buffer.version.fetch_add(1, Ordering::Release);
            }
        }
        committed
    }

    /// Drops outdated cached copies and makes the new tensors. Call it after [`TaskSpec::commit`],
    /// once no lock is held.
    #[inline]
    pub(super) fn finish<'i>(&self, committed: Committed<'i>, leases: &mut Leases) -> Admitted<'i> {
        for written in self.given().filter(|given| given.access != Access::Read) {
            written.tensor.0.buffer.copies.clear();
        }

        // No other thread can reach the new buffers yet, so their histories need no lock.
        let mut new_tensors = SmallVec::new();
        for ((dtype, geometry), lease) in self.created().zip(leases.drain(..)) {
            new_tensors.push(Tensor::new(
                &self.scope.core,
                Memory::Pool(lease),
                dtype,
                geometry,
                Some(committed.task()),
            ));
        }
        Admitted { committed: Some(committed), new_tensors }
    }

    /// The operands as the device sees them. The new tensors and the scratch memory have no address yet.
    fn operands(&self, scratch: usize) -> Vec<Operand> {
        let mut operands = Vec::with_capacity(self.slots.len() + usize::from(scratch > 0));
        // Pushing would copy each operand twice more.
        for (slot, place) in self.slots.iter().zip(operands.spare_capacity_mut()) {
            match *slot {
                Slot::Given(Given { tensor, access, .. }) => {
                    place.write(Operand { view: tensor.0.view, access, fresh: false })
                }
                Slot::New(dtype, geometry) => place.write(Operand {
                    view: View { address: 0, dtype, geometry: *geometry },
                    access: Access::Overwrite,
                    fresh: true,
                }),
            };
        }
        // SAFETY: there is room for one operand for each slot, and the loop has written them.
        unsafe { operands.set_len(self.slots.len()) };
        if scratch > 0 {
            let view = View::of_bytes(0, scratch);
            operands.push(Operand { view, access: Access::Scratch, fresh: true });
        }
        operands
    }

    fn created(&self) -> impl Iterator<Item = (DType, &'a Geometry)> {
        self.slots.iter().filter_map(|slot| match *slot {
            Slot::New(dtype, geometry) => Some((dtype, geometry)),
            Slot::Given(_) => None,
        })
    }

    #[inline]
    fn push(&mut self, name: Name, tensor: &'a Tensor, access: Access, sharing: Sharing) {
        self.slots.push(Slot::Given(Given { name, tensor, access, sharing }));
    }

    pub(super) fn given(&self) -> impl Iterator<Item = &Given<'a>> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Given(given) => Some(given),
            Slot::New(..) => None,
        })
    }

    /// Checks the operands' owners and overlaps, and returns whether all of them live on the
    /// scope's device.
    fn check(&self) -> Result<bool, Error> {
        let mut is_local = true;
        for Given { name, tensor, access, .. } in self.given() {
            if *access == Access::Read && self.scope.can_fetch(tensor) {
                is_local = false;
            } else {
                self.scope.check_usable(self.op, name, tensor)?;
            }
        }
        for output in self.given().filter(|given| given.access != Access::Read) {
            let conflicts = |other: &&Given| {
                !std::ptr::eq(*other, output)
                    && other.tensor.overlaps(output.tensor)
                    && !(other.sharing == Sharing::InPlace
                        && other.tensor.is_same_view(output.tensor))
            };
            let is_ordered = |other: &Given| [output.sharing, other.sharing] == [Sharing::Bound; 2];
            if let Some(other) = self.given().take_while(|other| !is_ordered(other)).find(conflicts)
            {
                return Err(Error::Overlap {
                    op: self.op.into(),
                    output: output.name.to_string(),
                    other: other.name.to_string(),
                });
            }
        }
        Ok(is_local)
    }

    #[inline]
    pub(super) fn find_edges(
        &self,
        admission: &impl Admit,
        tokens: &LockedTokens<'_>,
        edges: &mut Edges,
    ) -> Result<(), AttemptError> {
        admission.start_edges(edges);
        for Given { name, tensor, access, .. } in self.given() {
            let (history, footprint) = (&tensor.0.buffer.history, &tensor.0.footprint);
            match history.find_edges(footprint, *access, edges, admission) {
                Ok(()) => {}
                Err(EdgeError::NeverWritten) => Err(Error::never_written(self.op, name))?,
                Err(EdgeError::Admission(error)) => Err(error)?,
            }
        }
        tokens.find_edges(admission, edges);
        Ok(())
    }
}
