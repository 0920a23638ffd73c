//! A recording of tasks, and the program that results from reducing its edges and laying out its
//! memory.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::capture::BoundTask;
use super::layout;
use crate::backend::{Op, elementwise_cost};
use crate::tensor::{Access, Operand, View};

/// The maximum number of steps in a program. Laying a program out takes one bit for each pair of
/// steps.
pub const MAX_STEPS: usize = 16_384;
/// The approximate number of small steps that a GPU runs at once.
const OVERLAP: u32 = 8;

/// Elements that a recorded task uses.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The intermediate that the view's address is an offset into. If this is `None`, the address
    /// is absolute.
    pub buffer: Option<usize>,
    /// The elements.
    pub view: View,
}

/// An operand of a recorded task.
#[derive(Clone, Debug)]
pub struct Argument {
    /// The elements.
    pub region: Region,
    /// See [`Operand::access`].
    pub access: Access,
    /// See [`Operand::fresh`].
    pub fresh: bool,
}

/// A recorded task.
#[derive(Clone)]
pub struct Step {
    /// The task's op, which runs on a compute lane.
    pub op: Arc<dyn Op>,
    /// The task's operands.
    pub arguments: Vec<Argument>,
    /// The indices of the earlier steps that this step must follow.
    pub after: Vec<usize>,
    /// See [`Job::cost`](crate::Job::cost).
    pub cost: Option<Duration>,
    /// See [`Job::exclusive`](crate::Job::exclusive).
    pub exclusive: bool,
    /// The source location at which the task was submitted.
    pub location: &'static Location<'static>,
}

/// A copy between one of a replay's operands and the program's memory.
#[derive(Clone, Copy, Debug)]
pub struct OperandCopy {
    /// The operand's index.
    pub operand: usize,
    /// The program's side of the copy, which has the operand's shape and dtype.
    pub region: Region,
}

/// Recorded tasks, in the order of their submission.
#[derive(Clone, Default)]
pub struct Script {
    /// The tasks, of which there are at most [`MAX_STEPS`].
    pub steps: Vec<Step>,
    /// The bytes of each intermediate.
    pub buffers: Vec<usize>,
    /// The operands that are copied in before the first step.
    pub inputs: Vec<OperandCopy>,
    /// The operands that are copied out after the last step.
    pub outputs: Vec<OperandCopy>,
}

impl Script {
    /// Adds an intermediate, and returns its index.
    pub fn add_buffer(&mut self, bytes: usize) -> usize {
        self.buffers.push(bytes);
        self.buffers.len() - 1
    }

    /// Adds an intermediate as the scratch memory of one step. Returns `None` if `bytes` is zero.
    pub fn add_scratch(&mut self, bytes: usize) -> Option<Argument> {
        (bytes > 0).then(|| {
            let region =
                Region { buffer: Some(self.add_buffer(bytes)), view: View::of_bytes(0, bytes) };
            Argument { region, access: Access::Scratch, fresh: true }
        })
    }
}

/// A script that is ready to run on any arena.
pub struct Program {
    /// The script with its edges reduced, so that no edge is implied by others.
    pub(super) script: Script,
    /// Where each intermediate starts in an arena.
    offsets: Vec<usize>,
    /// For each step, the intermediate that cuBLAS gets as its workspace.
    blas_workspaces: Vec<Option<usize>>,
    arena_bytes: usize,
    pub(super) cost: Option<Duration>,
    pub(super) exclusive: bool,
}

impl Program {
    /// Reduces the edges and lays out the intermediates.
    pub fn new(mut script: Script) -> Self {
        let step_count = script.steps.len();
        let workspace = |index: usize| {
            let bytes = script.steps[index].op.recorded_blas_workspace();
            (bytes > 0).then(|| script.add_buffer(bytes))
        };
        let blas_workspaces: Vec<_> = (0..step_count).map(workspace).collect();
        let ancestors = layout::reduce(script.steps.iter_mut().map(|step| &mut step.after));
        let mut ranges: Vec<_> =
            script.buffers.iter().map(|&bytes| layout::LiveRange::new(bytes)).collect();
        for (index, step) in script.steps.iter().enumerate() {
            let buffers = step.arguments.iter().map(|argument| argument.region.buffer);
            buffers
                .chain([blas_workspaces[index]])
                .flatten()
                .for_each(|buffer| ranges[buffer].users.push(index));
        }
        script
            .inputs
            .iter()
            .filter_map(|copy| copy.region.buffer)
            .for_each(|buffer| ranges[buffer].is_input = true);
        script
            .outputs
            .iter()
            .filter_map(|copy| copy.region.buffer)
            .for_each(|buffer| ranges[buffer].is_output = true);
        let (offsets, arena_bytes) = layout::place(&ranges, &ancestors);
        let (cost, exclusive) = (cost(&script), script.steps.iter().any(|step| step.exclusive));
        Self { script, offsets, blas_workspaces, arena_bytes, cost, exclusive }
    }

    /// Returns the number of steps.
    pub fn steps(&self) -> usize {
        self.script.steps.len()
    }

    /// Returns the size of one instance's memory.
    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    /// Returns the address and layout of `region` in the arena that starts at `arena`.
    pub(super) fn locate(&self, region: &Region, arena: usize) -> View {
        let start = region.buffer.map_or(0, |buffer| arena + self.offsets[buffer]);
        View { address: start + region.view.address, ..region.view }
    }

    /// Binds the step with this index to the arena that starts at `arena`.
    pub(super) fn bind(&self, index: usize, arena: usize) -> BoundTask<'_> {
        let Step { ref op, ref arguments, ref after, exclusive, location, .. } =
            self.script.steps[index];
        let operand = |&Argument { ref region, access, fresh }| Operand {
            view: self.locate(region, arena),
            access,
            fresh,
        };
        let workspace = |buffer: usize| (arena + self.offsets[buffer], self.script.buffers[buffer]);
        BoundTask {
            op: &**op,
            operands: arguments.iter().map(operand).collect(),
            blas_workspace: self.blas_workspaces[index].map(workspace),
            after: after.clone(),
            exclusive,
            location,
        }
    }

    /// Returns the source and destination of each copy from a replay's `operands` into the arena.
    pub(super) fn input_copies(
        &self,
        operands: &[Operand],
        arena: usize,
    ) -> impl Iterator<Item = (View, View)> {
        (self.script.inputs.iter())
            .map(move |copy| (operands[copy.operand].view, self.locate(&copy.region, arena)))
    }
}

/// Estimates the cost of a replay. It is the cost of the copies, plus either the longest path or
/// the total work spread over the GPU, whichever is greater.
fn cost(Script { steps, inputs, outputs, .. }: &Script) -> Option<Duration> {
    let (mut ends, mut whole) = (Vec::<Duration>::new(), Duration::ZERO);
    for step in steps {
        let start = step.after.iter().map(|&earlier| ends[earlier]).max().unwrap_or_default();
        ends.push(start.saturating_add(step.cost?));
        whole = whole.saturating_add(step.cost?);
    }
    let copies =
        inputs.iter().chain(outputs).map(|OperandCopy { region: Region { view, .. }, .. }| {
            elementwise_cost(view.dtype, &view.geometry)
        });
    Some(
        copies
            .fold(ends.into_iter().fold(whole / OVERLAP, Duration::max), Duration::saturating_add),
    )
}
