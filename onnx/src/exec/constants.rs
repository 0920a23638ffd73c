//! Computes the constants that a graph reads, unless the model has them on its device already.

use std::collections::HashMap;
use std::sync::Arc;

use gpulanes::{Scope, Tensor};

use super::emit::{Emitter, StepError};
use super::weights::{Fingerprint, Weights};
use crate::ir::{Id, Op, Program};

/// The constant steps of one program, and how far they have been computed.
#[derive(Clone)]
pub(super) struct Constants {
    fingerprints: Vec<Fingerprint>,
    is_kept: Vec<bool>,
    /// The constants that the graph needs and that exist so far.
    kept: HashMap<Fingerprint, Arc<Tensor>>,
    /// The steps that have yet to be computed, from the last to the first.
    missing: Vec<Id>,
    /// For each step, how many of the missing steps read it.
    uses: Vec<usize>,
}

impl Constants {
    /// Gives `emitter` the constants that are among `weights`, and notes which are missing.
    pub(super) fn find(emitter: &mut Emitter<'_>, weights: &Weights) -> Self {
        let (program, mut fingerprints) = (emitter.program, Vec::new());
        for (id, step) in program.steps.iter().enumerate() {
            let of_step = || weights.fingerprint(step, emitter.order(id), &fingerprints);
            fingerprints.push(step.is_constant.then(of_step).unwrap_or_default());
        }
        let (is_kept, mut kept) = (kept_constants(program), HashMap::new());
        let (mut uses, mut missing) = (vec![0; program.steps.len()], Vec::new());
        for (id, step) in program.steps.iter().enumerate().rev() {
            if !is_kept[id] && uses[id] == 0 {
                continue;
            }
            match weights.get(&fingerprints[id]).filter(|_| is_reusable(&step.op)) {
                Some(tensor) => {
                    emitter.set(id, Tensor::clone(&tensor));
                    kept.insert(fingerprints[id], tensor);
                }
                None => {
                    step.inputs.iter().for_each(|&input| uses[input] += 1);
                    missing.push(id);
                }
            }
        }
        Self { fingerprints, is_kept, kept, missing, uses }
    }

    /// Submits the missing steps. An intermediate result is dropped after its last use.
    pub(super) fn submit(
        &mut self,
        scope: &Scope,
        emitter: &mut Emitter<'_>,
    ) -> Result<(), StepError> {
        while let Some(id) = self.missing.pop() {
            let (step, fingerprint) = (&emitter.program.steps[id], self.fingerprints[id]);
            match self.kept.get(&fingerprint).filter(|_| is_reusable(&step.op)) {
                Some(same) => emitter.set(id, Tensor::clone(same)),
                None => emitter.emit(scope, id).map_err(|error| (id, error))?,
            }
            if self.is_kept[id] {
                self.kept
                    .entry(fingerprint)
                    .or_insert_with(|| Arc::new(emitter.tensor(id).clone()));
            }
            for &input in &step.inputs {
                self.uses[input] -= 1;
                if self.uses[input] == 0 && !self.is_kept[input] {
                    emitter.forget(input);
                }
            }
        }
        Ok(())
    }

    /// Shares the finished constants with later graphs, and returns the handles that keep them alive.
    pub(super) fn share(self, weights: &Weights) -> Vec<Arc<Tensor>> {
        weights.add(self.kept.iter().map(|(fingerprint, tensor)| (*fingerprint, tensor)));
        self.kept.into_values().collect()
    }
}

/// An RNN is always run again, because its final states are not kept with its output.
fn is_reusable(op: &Op) -> bool {
    !matches!(op, Op::Rnn { .. })
}

/// Whether each step is a constant that the graph reads, or one that such a constant is a view of.
/// A graph for other shapes may want another view of that.
fn kept_constants(program: &Program) -> Vec<bool> {
    let mut is_read = vec![false; program.steps.len()];
    program.outputs.iter().for_each(|&output| is_read[output] = true);
    for (id, step) in program.steps.iter().enumerate().rev() {
        if !step.is_constant || (is_read[id] && step.is_view()) {
            step.inputs.iter().for_each(|&input| is_read[input] = true);
        }
    }
    is_read.into_iter().zip(&program.steps).map(|(is_read, it)| is_read && it.is_constant).collect()
}
