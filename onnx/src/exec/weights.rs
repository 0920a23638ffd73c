//! The constants that a model has on its device. Each is identified by a hash of how it was computed,
//! so graphs for different shapes share them.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Weak};

use gpulanes::Tensor;
use parking_lot::Mutex;

use crate::ir::{Op, Step};

/// A constant's identity. It is two randomly keyed hashes, so that no model can be built to collide.
pub(super) type Fingerprint = [u64; 2];

#[derive(Default)]
pub(crate) struct Weights {
    keys: [RandomState; 2],
    /// A tensor lives for as long as a graph uses it.
    tensors: Mutex<HashMap<Fingerprint, Weak<Tensor>>>,
}

impl Weights {
    /// `earlier` has the fingerprints of the step's inputs, by their ids.
    pub(super) fn fingerprint(
        &self,
        step: &Step,
        order: &[usize],
        earlier: &[Fingerprint],
    ) -> Fingerprint {
        let elements = match &step.op {
            Op::Known(array, None) => array.as_bytes(),
            _ => &[],
        };
        let inputs = Vec::from_iter(step.inputs.iter().map(|&input| earlier[input]));
        // An op's debug text includes all its settings, and its numbers at full precision.
        self.hash((
            format!("{:?}", (&step.op, &step.epilogue)),
            elements,
            inputs,
            step.element,
            &step.shape,
            order,
        ))
    }

    pub(super) fn get(&self, fingerprint: &Fingerprint) -> Option<Arc<Tensor>> {
        self.tensors.lock().get(fingerprint)?.upgrade()
    }

    pub(super) fn add<'a>(&self, new: impl Iterator<Item = (Fingerprint, &'a Arc<Tensor>)>) {
        let mut tensors = self.tensors.lock();
        tensors.retain(|_, tensor| tensor.strong_count() > 0);
        tensors.extend(new.map(|(fingerprint, tensor)| (fingerprint, Arc::downgrade(tensor))));
    }

    fn hash(&self, value: impl Hash) -> Fingerprint {
        self.keys.each_ref().map(|key| key.hash_one(&value))
    }
}
