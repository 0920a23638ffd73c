//! The kernels that have been compiled for a GPU.

use std::num::NonZeroUsize;

use lru::LruCache;

use super::source::Signature;
use crate::cuda::Function;
use crate::planner::{Answer, Planner};
use crate::scheduler::SubmitError;
use crate::sync::Mutex;

/// Users' expressions can make any number.
const MAX_KERNELS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(crate) struct KernelStore(Mutex<LruCache<Signature, Answer<Function>>>);

impl Default for KernelStore {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_KERNELS)))
    }
}

impl KernelStore {
    pub(super) fn get(
        &self,
        signature: Signature,
        planner: &Planner,
    ) -> Result<Function, SubmitError> {
        let mut kernels = self.0.lock();
        if kernels.len() == MAX_KERNELS.get() && !kernels.contains(&signature) {
            // Unloading can wait for the GPU, which a submitter must not.
            let oldest = kernels.pop_lru();
            planner.delegate(move |_| drop(oldest));
        }
        let compile = || {
            let signature = signature.clone();
            planner.ask_gpu(move |gpu| gpu.compile(&signature.source())?.function(c"run"))
        };
        let outcome = kernels.get_or_insert_ref(&signature, compile).get();
        if let Err(SubmitError::PlanFailed(_)) = outcome {
            // The cause may pass.
            kernels.pop(&signature);
        }
        outcome
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}
