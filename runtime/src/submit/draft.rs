//! A task's declared memory, and the one place where a task is checked, ordered and committed.
#![allow(unsafe_code, reason = "vouches to the device for a task's operands and edges")]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpulanes_device::graph::{Arena, Fleet};
use gpulanes_device::ops::Planned;
use gpulanes_device::{
    Access, Committed, DType, Edges, Geometry, Job, LaneKind, Lease, Op, Operand, View, Want,
};
use smallvec::{SmallVec, smallvec};

use super::{Caller, Stall};
use crate::error::Error;
use crate::futures::Completion;
use crate::scope::Scope;
use crate::tensor::{Memory, Tensor};

/// What errors call an operand.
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

/// What else an operand may overlap, where one of the two is written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    Nothing,
    /// It is an input that may be the very same view as an output.
    InPlace,
    /// A graph uses it by address, and has itself ordered the uses of all such operands.
    Bound,
}

pub(crate) struct Given<'a> {
    pub(crate) name: Name,
    pub(crate) tensor: &'a Tensor,
    pub(crate) access: Access,
    sharing: Sharing,
}

pub(crate) enum Slot<'a> {
    Given(Given<'a>),
    New(DType, &'a Geometry),
}

/// What a task runs, and where.
pub(crate) struct Body {
    /// Not the last handle on a user's data, which must not be dropped under the intake lock.
    pub(crate) op: Arc<dyn Op>,
    pub(crate) kind: LaneKind,
    pub(crate) cost: Option<Duration>,
    pub(crate) exclusive: bool,
    pub(crate) scratch: usize,
    pub(crate) use_reserve: bool,
    /// Blocks that it holds besides those of its operands.
    pub(crate) arenas: Option<Arc<[Arc<Arena>]>>,
    /// Why it cannot be recorded, if it cannot.
    pub(crate) unrecordable: Option<&'static str>,
}

impl Body {
    pub(crate) fn new(op: Arc<dyn Op>, kind: LaneKind, cost: impl Into<Option<Duration>>) -> Self {
        Self {
            op,
            kind,
            cost: cost.into(),
            exclusive: false,
            scratch: 0,
            use_reserve: false,
            arenas: None,
            unrecordable: None,
        }
    }

    pub(crate) fn replay(fleet: Fleet) -> Self {
        Self {
            exclusive: fleet.exclusive,
            arenas: Some(fleet.arenas),
            ..Self::new(fleet.op, LaneKind::Compute, fleet.cost)
        }
    }

    pub(crate) fn planned(planned: Planned) -> Self {
        Self {
            exclusive: planned.exclusive,
            scratch: planned.scratch,
            ..Self::new(planned.op, LaneKind::Compute, planned.cost)
        }
    }
}

pub(crate) struct Placed<'a> {
    /// `None` if the task was recorded.
    committed: Option<Committed<'a>>,
    /// In the order of their declaration.
    pub(crate) new_tensors: SmallVec<[Tensor; 3]>,
}

impl Placed<'_> {
    pub(crate) fn completion(self, draft: &Draft<'_>) -> Completion {
        match self.committed {
            Some(committed) => {
                Completion::of(draft.scope.device(), smallvec![committed.task().clone()])
            }
            None => Completion::refused(Error::waiting_for_recording(draft.op)),
        }
    }
}

/// The operands of a task, in the order that its op documents. Whoever makes one has checked their
/// shapes and dtypes against that documentation.
pub(crate) struct Draft<'a> {
    scope: &'a Scope,
    op: &'a str,
    slots: SmallVec<[Slot<'a>; 6]>,
    /// See [`Draft::assumes`].
    assumed: Vec<(&'a Tensor, u64)>,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(scope: &'a Scope, op: &'a str) -> Self {
        let slots = SmallVec::new();
        Self { scope, op, slots, assumed: Vec::new() }
    }

    /// The task is only right while `tensor` has this version. Once it has another, placing stalls,
    /// and the caller must go on without the assumption: no wait would end that stall.
    pub(crate) fn assumes(&mut self, tensor: &'a Tensor, version: u64) {
        self.assumed.push((tensor, version));
    }

    /// What [`Scope::version_of`] will say once this task has its place, unless another writes too.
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

    /// An input that may be the very same view as the output.
    pub(crate) fn reads_in_place(&mut self, name: impl Into<Name>, tensor: &'a Tensor) {
        self.push(name.into(), tensor, Access::Read, Sharing::InPlace);
    }

    /// Memory that a graph uses by address. These come after all other operands.
    pub(crate) fn binds(&mut self, tensor: &'a Tensor, access: Access) {
        self.push("a tensor that the graph uses".into(), tensor, access, Sharing::Bound);
    }

    /// A new tensor. `geometry` is dense.
    pub(crate) fn creates(&mut self, dtype: DType, geometry: &'a Geometry) {
        self.slots.push(Slot::New(dtype, geometry));
    }

    /// Gives the task its memory and its place, or changes nothing.
    pub(crate) fn place(&self, body: Body, caller: Caller) -> Result<Placed<'a>, Stall> {
        self.check()?;
        if let Some(tape) = &self.scope.tape {
            let new_tensors = tape.record(self.op, &self.slots, body, caller.location)?;
            return Ok(Placed { committed: None, new_tensors });
        }
        let mut sizes = SmallVec::<[usize; 4]>::new();
        self.created().for_each(|(dtype, geometry)| sizes.push(geometry.len() * dtype.size()));
        if body.scratch > 0 {
            sizes.push(body.scratch);
        }

        let mut intake = self.scope.device().intake(&sizes)?;
        intake.check_room(body.use_reserve)?;
        if self.assumed.iter().any(|(tensor, version)| tensor.version() != *version) {
            return Err(Stall::NotYet(Want::Plan));
        }
        let mut edges = intake.edges();
        self.find_edges(&mut edges)?;
        let mut leases = intake.allocate(&sizes, &edges)?;
        let mut blocks = SmallVec::new();
        for lease in self.given().filter_map(|given| given.tensor.lease()) {
            blocks.push(lease.block());
        }
        leases.iter().for_each(|lease| blocks.push(lease.block()));
        if let Some(arenas) = &body.arenas {
            blocks.extend(arenas.iter().map(|arena| arena.block()));
        }
        let job = Job {
            op: body.op,
            operands: self.operands(&leases, body.scratch),
            blocks,
            kind: body.kind,
            cost: body.cost,
            exclusive: body.exclusive,
            group: self.scope.group.clone(),
            location: caller.location,
            stalls: caller.stalls,
        };
        // SAFETY: the op's builder checked the operands, and `check` their device and overlaps. A
        // view lies inside its buffer, whose lease it keeps. Every task on a buffer is recorded in
        // its history under this same lock, so the edges miss no conflict.
        let committed = unsafe { intake.commit(job, edges) };
        let task = committed.task();
        for Given { tensor, access, .. } in self.given() {
            let (buffer, footprint) = (&tensor.0.buffer, &tensor.0.footprint);
            if *access == Access::Read {
                buffer
                    .history
                    .lock()
                    .add_read(footprint, task.id(), |task| intake.is_pending(task));
            } else {
                buffer.history.lock().add_write(footprint, Some(task));
                buffer.version.fetch_add(1, Ordering::Release);
            }
        }
        if body.scratch > 0 {
            intake.retire(leases.remove(leases.len() - 1));
        }
        drop(intake);
        for written in self.given().filter(|given| given.access != Access::Read) {
            written.tensor.0.buffer.derivatives.forget();
        }

        // Nobody else can name the new buffers yet, so their histories need no lock.
        let mut new_tensors = SmallVec::new();
        for ((dtype, geometry), lease) in self.created().zip(leases) {
            new_tensors.push(Tensor::new(
                &self.scope.core,
                Memory::Pool(lease),
                dtype,
                geometry,
                Some(task),
            ));
        }
        Ok(Placed { committed: Some(committed), new_tensors })
    }

    /// `leases` are those of the new tensors, and then that of the scratch memory.
    fn operands(&self, leases: &[Lease], scratch: usize) -> Vec<Operand> {
        let mut addresses = leases.iter().map(Lease::address);
        let mut next_address = || addresses.next().expect("each new operand has a lease");
        let mut operands = Vec::with_capacity(self.slots.len() + usize::from(scratch > 0));
        operands.extend(self.slots.iter().map(|slot| match *slot {
            Slot::Given(Given { tensor, access, .. }) => {
                Operand { view: tensor.0.view, access, fresh: false }
            }
            Slot::New(dtype, &geometry) => {
                let view = View { address: next_address(), dtype, geometry };
                Operand { view, access: Access::Overwrite, fresh: true }
            }
        }));
        if scratch > 0 {
            let view = View::of_bytes(next_address(), scratch);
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

    fn push(&mut self, name: Name, tensor: &'a Tensor, access: Access, sharing: Sharing) {
        self.slots.push(Slot::Given(Given { name, tensor, access, sharing }));
    }

    fn given(&self) -> impl Iterator<Item = &Given<'a>> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Given(given) => Some(given),
            Slot::New(..) => None,
        })
    }

    fn check(&self) -> Result<(), Error> {
        self.given()
            .try_for_each(|given| self.scope.check_usable(self.op, given.name, given.tensor))?;
        for output in self.given().filter(|given| given.access != Access::Read) {
            let clashes = |other: &&Given| {
                !std::ptr::eq(*other, output)
                    && other.tensor.overlaps(output.tensor)
                    && !(other.sharing == Sharing::InPlace
                        && other.tensor.is_same_view(output.tensor))
            };
            let is_ordered = |other: &Given| [output.sharing, other.sharing] == [Sharing::Bound; 2];
            if let Some(other) = self.given().take_while(|other| !is_ordered(other)).find(clashes) {
                return Err(Error::Overlap {
                    op: self.op.into(),
                    output: output.name.to_string(),
                    other: other.name.to_string(),
                });
            }
        }
        Ok(())
    }

    fn find_edges(&self, edges: &mut Edges) -> Result<(), Error> {
        self.given().try_for_each(|Given { name, tensor, access, .. }| {
            let found =
                tensor.0.buffer.history.lock().find_edges(&tensor.0.footprint, *access, edges);
            found.map_err(|_| Error::never_written(self.op, name))
        })
    }
}
