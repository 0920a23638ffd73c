//! A task's declared memory, and the one place where a task is checked, ordered and committed.
#![allow(unsafe_code, reason = "vouches to the device for a task's operands and edges")]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpulanes_device::ops::Planned;
use gpulanes_device::{
    Access, Committed, DType, Edges, Geometry, Job, LaneKind, Lease, Op, Operand, View,
};
use smallvec::SmallVec;

use super::{Caller, Stall};
use crate::error::Error;
use crate::scope::Scope;
use crate::tensor::Tensor;

/// What errors call an operand.
#[derive(Clone, Copy)]
pub(crate) enum Name {
    Role(&'static str),
    Index(usize),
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
        }
    }
}

struct Given<'a> {
    name: Name,
    tensor: &'a Tensor,
    access: Access,
    /// It is an input that may be the very same view as an output.
    in_place: bool,
}

enum Slot<'a> {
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
}

impl Body {
    pub(crate) fn new(op: Arc<dyn Op>, kind: LaneKind, cost: impl Into<Option<Duration>>) -> Self {
        Self { op, kind, cost: cost.into(), exclusive: false, scratch: 0, use_reserve: false }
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
    pub(crate) committed: Committed<'a>,
    /// In the order of their declaration.
    pub(crate) new_tensors: SmallVec<[Tensor; 3]>,
}

/// The operands of a task, in the order that its op documents. Whoever makes one has checked their
/// shapes and dtypes against that documentation.
pub(crate) struct Draft<'a> {
    scope: &'a Scope,
    op: &'a str,
    slots: SmallVec<[Slot<'a>; 6]>,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(scope: &'a Scope, op: &'a str) -> Self {
        let slots = SmallVec::new();
        Self { scope, op, slots }
    }

    pub(crate) fn uses(&mut self, name: impl Into<Name>, tensor: &'a Tensor, access: Access) {
        self.push(name.into(), tensor, access, false);
    }

    pub(crate) fn reads(&mut self, name: &'static str, tensor: &'a Tensor) {
        self.uses(name, tensor, Access::Read);
    }

    /// An input that may be the very same view as the output.
    pub(crate) fn reads_in_place(&mut self, name: &'static str, tensor: &'a Tensor) {
        self.push(name.into(), tensor, Access::Read, true);
    }

    /// A new tensor. `geometry` is dense.
    pub(crate) fn creates(&mut self, dtype: DType, geometry: &'a Geometry) {
        self.slots.push(Slot::New(dtype, geometry));
    }

    /// Gives the task its memory and its place, or changes nothing.
    pub(crate) fn place(&self, body: Body, caller: Caller) -> Result<Placed<'a>, Stall> {
        self.check()?;
        let mut sizes = SmallVec::<[usize; 4]>::new();
        self.created().for_each(|(dtype, geometry)| sizes.push(geometry.len() * dtype.size()));
        if body.scratch > 0 {
            sizes.push(body.scratch);
        }

        let mut intake = self.scope.device().intake()?;
        intake.check_room(body.use_reserve)?;
        let edges = self.find_edges()?;
        let mut leases = intake.allocate(&sizes, &edges)?;
        let job = Job {
            op: body.op,
            operands: self.operands(&leases, body.scratch),
            kind: body.kind,
            cost: body.cost,
            exclusive: body.exclusive,
            group: self.scope.group.clone(),
            location: caller,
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
                buffer.history.lock().add_write(footprint, task);
                buffer.version.fetch_add(1, Ordering::Release);
            }
        }
        if body.scratch > 0 {
            intake.retire(leases.remove(leases.len() - 1));
        }
        drop(intake);

        // Nobody else can name the new buffers yet, so their histories need no lock.
        let mut new_tensors = SmallVec::new();
        for ((dtype, geometry), lease) in self.created().zip(leases) {
            new_tensors.push(Tensor::new(&self.scope.core, lease, dtype, geometry, Some(task)));
        }
        Ok(Placed { committed, new_tensors })
    }

    /// `leases` are those of the new tensors, and then that of the scratch memory.
    fn operands(&self, leases: &[Lease], scratch: usize) -> Vec<Operand> {
        let mut leases = leases.iter();
        let mut fresh = |dtype, geometry, access| {
            let lease = leases.next().expect("each new operand has a lease");
            let view = View { address: lease.address(), dtype, geometry };
            Operand { view, access, block: lease.block(), fresh: true }
        };
        let mut operands = Vec::with_capacity(self.slots.len() + usize::from(scratch > 0));
        operands.extend(self.slots.iter().map(|slot| match *slot {
            Slot::Given(Given { tensor, access, .. }) => {
                let block = tensor.0.buffer.lease.block();
                Operand { view: tensor.0.view, access, block, fresh: false }
            }
            Slot::New(dtype, geometry) => fresh(dtype, *geometry, Access::Overwrite),
        }));
        if scratch > 0 {
            let geometry = Geometry::contiguous(&[scratch.div_ceil(DType::F16.size())]);
            operands.push(fresh(DType::F16, geometry, Access::Scratch));
        }
        operands
    }

    fn created(&self) -> impl Iterator<Item = (DType, &'a Geometry)> {
        self.slots.iter().filter_map(|slot| match *slot {
            Slot::New(dtype, geometry) => Some((dtype, geometry)),
            Slot::Given(_) => None,
        })
    }

    fn push(&mut self, name: Name, tensor: &'a Tensor, access: Access, in_place: bool) {
        self.slots.push(Slot::Given(Given { name, tensor, access, in_place }));
    }

    fn given(&self) -> impl Iterator<Item = &Given<'a>> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Given(given) => Some(given),
            Slot::New(..) => None,
        })
    }

    fn check(&self) -> Result<(), Error> {
        for given in self.given() {
            if !Arc::ptr_eq(&given.tensor.0.buffer.core, &self.scope.core) {
                return Err(Error::ForeignTensor {
                    op: self.op.into(),
                    operand: given.name.to_string(),
                });
            }
        }
        for output in self.given().filter(|given| given.access != Access::Read) {
            let clashes = |other: &&Given| {
                !std::ptr::eq(*other, output)
                    && other.tensor.overlaps(output.tensor)
                    && !(other.in_place && other.tensor.is_same_view(output.tensor))
            };
            if let Some(other) = self.given().find(clashes) {
                return Err(Error::Overlap {
                    op: self.op.into(),
                    output: output.name.to_string(),
                    other: other.name.to_string(),
                });
            }
        }
        Ok(())
    }

    fn find_edges(&self) -> Result<Edges, Error> {
        let mut edges = Edges::default();
        for Given { name, tensor, access, .. } in self.given() {
            let history = tensor.0.buffer.history.lock();
            (history.find_edges(&tensor.0.footprint, *access, &mut edges)).map_err(|_| {
                Error::NeverWritten { op: self.op.into(), operand: name.to_string() }
            })?;
        }
        Ok(edges)
    }
}
