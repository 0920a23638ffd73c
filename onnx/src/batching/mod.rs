//! Rewrites the program of one request into that of several, as `vmap` does in JAX.
//!
//! Every value that depends on an input gains a *request axis*, and each kind of step has a rule for that
//! axis. So the model needs no batch axis of its own, and may do anything with the one that it has.
//!
//! # Rules
//!
//! 1. Between steps, the request axis is an extra first axis. A step moves it by views to where it is
//!    needed, and the passes that follow remove the views that undo each other.
//! 2. No step combines elements along the request axis, and no index reaches another request's elements.
//! 3. A step that has no rule runs once for each request.
//! 4. Layers have been recognised and types chosen by then, so a batch computes as one request does.

mod axis;
mod rules;

use std::sync::Arc;

use self::axis::Batcher;
use crate::error::{Result, require};
use crate::ir::Program;
use crate::passes::MAX_AXES;

/// The requests' arrays on the host travel as one if each has at most this many bytes. Joining or splitting larger
/// ones would cost more than a transfer for each.
pub(crate) const MAX_PACKED_BYTES: usize = 32 << 10;

/// Steps without a rule multiply, so the rewrite gives up beyond this many.
const MAX_STEPS: usize = 1 << 21;

/// Where a run wants one of the model's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Nowhere,
    Host,
    Device,
}

/// How the data of a batch's requests reaches its graph and leaves it.
#[derive(Clone, Debug)]
pub(crate) struct Form {
    /// For each of the model's inputs, whether the host joins the requests' arrays into one upload.
    /// Otherwise the graph takes a tensor from each request.
    pub(crate) is_packed: Arc<[bool]>,
    /// For each of the model's outputs. One for the host is read for all requests at once, and one for the
    /// device is a tensor for each request.
    pub(crate) deliveries: Arc<[Delivery]>,
}

/// What a batch's graph is made for.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub(crate) size: usize,
    pub(crate) form: Form,
}

impl Form {
    pub(crate) fn reaches_the_host(&self) -> bool {
        self.deliveries.contains(&Delivery::Host)
    }

    /// The deliveries of the outputs that a batch's program has.
    pub(crate) fn delivered(&self) -> impl Iterator<Item = Delivery> {
        self.deliveries.iter().copied().filter(|&delivery| delivery != Delivery::Nowhere)
    }
}

/// The shape of `size` inputs of this `shape` when they are joined along their first axis.
pub(crate) fn joined_shape(shape: &[usize], size: usize) -> Vec<usize> {
    let (&first, rest) = shape.split_first().unwrap_or((&1, &[]));
    [&[size * first], rest].concat()
}

/// The new program's inputs have their [`joined_shape`], and its outputs have the request axis first.
pub(crate) fn rewrite(mut program: Program, batch: &Batch) -> Result<Program> {
    let wanted = program.outputs.iter().zip(&*batch.form.deliveries);
    program.outputs =
        wanted.filter(|(_, it)| **it != Delivery::Nowhere).map(|(&id, _)| id).collect();
    let mut batcher = Batcher::new(program.sorted_and_pruned(), batch.size);
    for id in 0..batcher.program.steps.len() {
        if !batcher.program.steps[id].is_constant {
            batcher.rewrite(id);
        }
        require!(batcher.program.steps.len() <= MAX_STEPS, "it takes over {MAX_STEPS} operations");
    }
    let outputs = batcher.program.outputs.clone();
    batcher.program.outputs = outputs.into_iter().map(|id| batcher.stacked(id)).collect();
    let program = batcher.program.sorted_and_pruned();
    require!(
        program.steps.iter().all(|step| step.shape.len() <= MAX_AXES),
        "a tensor would have over {MAX_AXES} axes"
    );
    Ok(program)
}
