//! The kernels that have been compiled for a GPU. There are finitely many, so none is evicted.

use std::collections::HashMap;

use super::source::Signature;
use crate::cuda::Function;
use crate::dispatch::{Answer, Planner, Refusal};
use crate::sync::Mutex;

#[derive(Default)]
pub(crate) struct KernelStore(Mutex<HashMap<Signature, Answer<Function>>>);

impl KernelStore {
    pub(super) fn get(&self, signature: Signature, planner: &Planner) -> Result<Function, Refusal> {
        let mut kernels = self.0.lock();
        let compile =
            || planner.ask_gpu(move |gpu| gpu.compile(&signature.source())?.function(c"run"));
        let outcome = kernels.entry(signature).or_insert_with(compile).get();
        if let Err(Refusal::Unplannable(_)) = outcome {
            // The cause may pass.
            kernels.remove(&signature);
        }
        outcome
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}
