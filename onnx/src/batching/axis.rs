//! Moves the request axis between its place in front and the axis of a step that carries it.

use std::collections::HashMap;

use crate::ir::{Function, Id, Op, Program, Step};
use crate::passes::inverse;

/// A program whose batched steps are being added after those of one request.
pub(super) struct Batcher {
    pub(super) program: Program,
    pub(super) size: usize,
    /// For each step that has been rewritten, its value with the request axis first.
    pub(super) values: HashMap<Id, Id>,
    /// For each recurrent step, the new ones that its final states come from: one for the batch, or one for
    /// each request.
    pub(super) rnns: HashMap<Id, Vec<Id>>,
}

impl Batcher {
    pub(super) fn new(program: Program, size: usize) -> Self {
        Self { program, size, values: HashMap::new(), rnns: HashMap::new() }
    }

    pub(super) fn shape(&self, id: Id) -> Vec<usize> {
        self.program.steps[id].shape.clone()
    }

    pub(super) fn is_constant(&self, id: Id) -> bool {
        self.program.steps[id].is_constant
    }

    /// `shape` with the request axis in front.
    pub(super) fn with_requests(&self, shape: &[usize]) -> Vec<usize> {
        [&[self.size], shape].concat()
    }

    /// The value of the step `id` with the request axis first. A constant is repeated.
    pub(super) fn stacked(&mut self, id: Id) -> Id {
        match self.values.get(&id) {
            Some(&value) => value,
            None => self.expanded(id, &self.with_requests(&self.shape(id))),
        }
    }

    /// The value of the step `id` in a `shape` of as many elements, whose `axis` then holds all requests,
    /// one after another.
    pub(super) fn merged(&mut self, id: Id, shape: &[usize], axis: usize) -> Id {
        self.merged_as(id, shape, axis, shape[axis])
    }

    /// Like [`Self::merged`], but each request's `axis` is first broadcast to this `extent`.
    pub(super) fn merged_as(&mut self, id: Id, shape: &[usize], axis: usize, extent: usize) -> Id {
        let (stacked, mut shape) = (self.stacked(id), shape.to_vec());
        let stacked = self.program.reshaped(stacked, &self.with_requests(&shape));
        shape[axis] = extent;
        let stacked = self.expanded(stacked, &self.with_requests(&shape));
        let moved = self.program.permuted(stacked, &inverse(&to_front(axis, shape.len())));
        shape[axis] *= self.size;
        self.program.reshaped(moved, &shape)
    }

    /// Adds `step`, which has the shape for one request and inputs that are merged along its `axis`.
    pub(super) fn push_merged(&mut self, mut step: Step, axis: usize) -> Id {
        step.shape[axis] *= self.size;
        self.program.push(step)
    }

    /// Undoes [`Self::merged`] for the new step `id`.
    pub(super) fn split(&mut self, id: Id, axis: usize) -> Id {
        let mut shape = self.shape(id);
        shape[axis] /= self.size;
        shape.insert(axis, self.size);
        let split = self.program.reshaped(id, &shape);
        self.program.permuted(split, &to_front(axis, shape.len() - 1))
    }

    /// Each replay repeats a constant anew. As a constant itself, the result would take memory for every
    /// size of batch, which the runtime could not reclaim.
    fn expanded(&mut self, id: Id, shape: &[usize]) -> Id {
        let Step { element, shape: ref own, .. } = self.program.steps[id];
        if own == shape {
            return id;
        }
        let copy = self.program.add(id, Op::Apply(Function::Identity), &[id], element, shape);
        self.program.steps[copy].is_constant = false;
        copy
    }
}

/// The permutation that moves the request axis from before `axis` to the front. `rank` does not count it.
fn to_front(axis: usize, rank: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..=rank);
    order[..=axis].rotate_right(1);
    order
}
