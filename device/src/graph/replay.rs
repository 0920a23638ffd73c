//! The op that runs a program on one of its instances (graph rule 2).

use std::collections::BinaryHeap;
use std::sync::Arc;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::arena::ArenaLock;
use super::host::{Binding, fitted, staged_bytes};
use super::instance::Instance;
use super::program::{OperandCopy, Program};
use crate::backend::{GpuLane, Op, Progress, Timing};
use crate::cpu::{self, Host};
use crate::error::{DeviceError, catch_panic};
use crate::kernel::builtin::ViewCopy;
use crate::tensor::{Access, Geometry, Operand, View};

/// # Safety
/// This thread may read `from` and write `to`, as a task would. They have one shape and one dtype.
pub(super) unsafe fn copy_on_cpu(from: View, to: View) {
    let operands = [operand(from, Access::Read), operand(to, Access::Overwrite)];
    // SAFETY: the caller meets this function's contract.
    unsafe { Host::new(&operands) }.copy(0, 1);
}

fn operand(view: View, access: Access) -> Operand {
    Operand { view, access, fresh: false }
}

/// A program with the instances that it has at one time.
pub(super) struct Instances {
    pub(super) name: &'static str,
    pub(super) program: Arc<Program>,
    /// The instances, newest first, because replays that were submitted earlier cannot choose the
    /// newer ones.
    pub(super) list: Vec<Arc<Instance>>,
    pub(super) poison: bool,
    pub(super) timing: Timing,
}

/// The op of one replay. Its operands are those on the device that the program copies in and out, and all
/// memory that it uses by address.
pub(super) struct Replay {
    pub(super) instances: Arc<Instances>,
    /// Where each of the program's operands is. Without this, they are the task's first operands.
    pub(super) bindings: Option<Arc<[Binding]>>,
    /// The counts of these references tell how many replays are pending.
    pub(super) _counted_in: [Arc<()>; 2],
}

/// An instance, and the lock on its arena.
type Locked<'a> = (&'a Instance, MutexGuard<'a, Option<usize>>);

impl Instances {
    /// Locks the first arena that no other worker has locked, and that `suits` with its last lane.
    fn try_lock(&self, suits: impl Fn(&ArenaLock, Option<usize>) -> bool) -> Option<Locked<'_>> {
        self.list.iter().find_map(|instance| {
            let lane = instance.arena.last_lane.try_lock()?;
            suits(&instance.arena, *lane).then_some((&**instance, lane))
        })
    }

    /// Waits for an arena that is in use. Replays have to share one only if there are too few.
    fn lock_shared(&self, lane: usize) -> Locked<'_> {
        let instance = &self.list[lane % self.list.len()];
        (instance, instance.arena.last_lane.lock())
    }

    /// Runs all steps, always choosing the latest one that is ready. That finishes a branch while
    /// its data is in the cache, and exposes a missing edge that the order of submission would
    /// hide.
    ///
    /// # Safety
    /// This thread has access to the arena, and to the memory that the program uses by address, as
    /// a task would.
    unsafe fn run_steps(&self, arena: usize) -> Result<(), DeviceError> {
        let steps = &self.program.script.steps;
        let mut blockers: Vec<_> = steps.iter().map(|step| step.after.len()).collect();
        let mut successors = vec![Vec::new(); steps.len()];
        for (index, step) in steps.iter().enumerate() {
            step.after.iter().for_each(|&earlier| successors[earlier].push(index));
        }
        let mut ready: BinaryHeap<_> =
            (0..steps.len()).filter(|&index| blockers[index] == 0).collect();
        while let Some(index) = ready.pop() {
            let task = self.program.bind(index, arena);
            for operand in task.operands.iter().filter(|operand| self.poison && operand.fresh) {
                // SAFETY: the caller meets this function's contract.
                unsafe { cpu::poison(operand) };
            }
            // SAFETY: the caller meets this function's contract.
            let host = unsafe { Host::new(&task.operands) };
            catch_panic(|| task.op.run_on_cpu(host)).map_err(|error| task.annotate(error))?;
            for &successor in &successors[index] {
                blockers[successor] -= 1;
                ready.extend((blockers[successor] == 0).then_some(successor));
            }
        }
        Ok(())
    }
}

impl Replay {
    fn binding(&self, copy: &OperandCopy) -> Option<&Binding> {
        self.bindings.as_ref().map(|bindings| &bindings[copy.operand])
    }

    /// The task's operand that `copy` is about, unless that is on the host.
    fn device_view(&self, copy: &OperandCopy, operands: &[Operand]) -> Option<View> {
        match self.binding(copy) {
            None => Some(operands[copy.operand].view),
            Some(&Binding::Operand(index)) => Some(operands[index].view),
            Some(_) => None,
        }
    }

    /// Makes room in pinned memory for the operands on the host, and puts the inputs there. Returns the address
    /// of each by its index among the program's operands, or `None` if the lane has no room now.
    fn stage(&self, lane: &mut GpuLane) -> Result<Option<SmallVec<[usize; 8]>>, DeviceError> {
        let Some(bindings) = &self.bindings else { return Ok(Some(SmallVec::new())) };
        let script = &self.instances.program.script;
        let sources =
            script.inputs.iter().filter(|it| matches!(bindings[it.operand], Binding::Source(_)));
        let sinks =
            script.outputs.iter().filter(|it| matches!(bindings[it.operand], Binding::Sink(_)));
        let (on_host, size) =
            (sources.chain(sinks), |copy: &OperandCopy| staged_bytes(copy.region.view.bytes()));
        let Some(mut next) = lane.staging()?.take(on_host.clone().map(size).sum()) else {
            return Ok(None);
        };
        let mut addresses = SmallVec::from_elem(0, bindings.len());
        for copy @ OperandCopy { operand, region } in on_host {
            addresses[*operand] = next;
            if let Binding::Source(data) = &bindings[*operand] {
                let bytes = fitted((**data).as_ref(), &region.view)?;
                match lane.pinned_address(bytes, region.view.dtype.size()) {
                    Some(pinned) => addresses[*operand] = pinned,
                    // SAFETY: the piece has an aligned part for each of these copies.
                    None => unsafe { lane.staging()?.send(next, bytes) },
                }
            }
            next += size(copy);
        }
        Ok(Some(addresses))
    }
}

impl Op for Replay {
    fn name(&self) -> &str {
        self.instances.name
    }

    fn run_on_cpu(&self, host: Host<'_>) -> Result<(), DeviceError> {
        let (instances, program) = (&*self.instances, &*self.instances.program);
        let locked = instances.try_lock(|_, _| true).unwrap_or_else(|| instances.lock_shared(0));
        let arena = locked.0.arena.address;
        for copy in &program.script.inputs {
            let own = [operand(program.locate(&copy.region, arena), Access::Overwrite)];
            if let Some(from) = self.device_view(copy, host.operands()) {
                // SAFETY: one view is this task's operand. The other lies in the arena, which the lock
                // reserves for this thread.
                unsafe { copy_on_cpu(from, own[0].view) };
            } else if let Some(Binding::Source(data)) = self.binding(copy) {
                // SAFETY: the lock reserves the arena for this thread.
                unsafe { Host::new(&own) }.scatter(0, 0, fitted((**data).as_ref(), &own[0])?);
            }
        }
        // SAFETY: the lock reserves the arena for this thread. The memory that the program uses by
        // address is among this task's operands.
        unsafe { instances.run_steps(arena) }?;
        for copy in &program.script.outputs {
            let own = [operand(program.locate(&copy.region, arena), Access::Read)];
            if let Some(to) = self.device_view(copy, host.operands()) {
                // SAFETY: as for the steps.
                unsafe { copy_on_cpu(own[0].view, to) };
            } else if let Some(Binding::Sink(sink)) = self.binding(copy) {
                let mut words = vec![0u64; own[0].bytes().div_ceil(size_of::<u64>())];
                let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..own[0].bytes()];
                // SAFETY: as for the steps.
                unsafe { Host::new(&own) }.gather(0, 0, bytes);
                sink.append(bytes);
            }
        }
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let Some(staged) = self.stage(lane)? else { return Ok(Progress::Blocked) };
        let (instances, program) = (&*self.instances, &*self.instances.program);
        let own_lane = Some(lane.index());
        let (instance, mut last_lane) = (instances.try_lock(|_, last_lane| last_lane == own_lane))
            .or_else(|| instances.try_lock(|arena, _| arena.is_idle()))
            .unwrap_or_else(|| instances.lock_shared(lane.index()));
        *last_lane = own_lane;

        // Returns the program's side of a copy, the other side, and whether that is on the host.
        let views = |copy: &OperandCopy| {
            let own = program.locate(&copy.region, instance.arena.address);
            let on_device = self.device_view(copy, operands);
            let geometry = || Geometry::contiguous(own.dims());
            let on_host = || View { address: staged[copy.operand], geometry: geometry(), ..own };
            (own, on_device.unwrap_or_else(on_host), on_device.is_none())
        };
        let inputs = (program.script.inputs.iter().map(views))
            .map(|(to, from, is_from_host)| ViewCopy { from, to, is_from_host });
        let kept = |copy: &&OperandCopy| !matches!(self.binding(copy), Some(Binding::Source(_)));
        let outputs = (program.script.outputs.iter().filter(kept).map(views))
            .map(|(from, to, _)| ViewCopy { from, to, is_from_host: false });
        // SAFETY: the caller's contract covers the operands. The task keeps this op until it has completed, and
        // with it the instance and the data that is pinned. The lane keeps the staging memory as long.
        unsafe { instance.launch(lane, inputs, outputs) }?;
        drop(last_lane);
        for copy in &program.script.outputs {
            if let Some(Binding::Sink(sink)) = self.binding(copy) {
                let (address, len) = (staged[copy.operand], copy.region.view.bytes());
                // SAFETY: the graph that was just launched fills this part of the piece.
                unsafe { lane.staging()?.receive(address, len, sink.clone()) };
            }
        }
        Ok(Progress::Issued)
    }

    fn timing(&self) -> Option<&Timing> {
        self.instances.program.cost.is_none().then_some(&self.instances.timing)
    }
}
