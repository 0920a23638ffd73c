//! Cached copies of tensors, in another layout or on another device. A copy is kept for as long as
//! its source is unchanged.
//!
//! 1. A copy belongs to its source's buffer, and is dropped with it. A device has only weak
//!    handles, with which it counts and evicts the copies in its pool.
//! 2. A copy is valid for one version of that buffer, and the version is checked as a task is
//!    admitted. So dropping the copies after a write only serves to free their memory.
//! 3. Any scope may later use a copy, so the task that makes it cannot be cancelled.
//! 4. No tensor is dropped under the locks of this module, since that can run a waker.

mod layouts;
mod replicas;

use std::sync::{Arc, OnceLock};

pub(crate) use layouts::{LayoutCopies, LayoutRequest};
use parking_lot::Mutex;
pub(crate) use replicas::{Replica, Replicas};

type CopyList<T> = Mutex<Vec<T>>;

/// The cached copies of one buffer.
#[derive(Default)]
pub(crate) struct CachedCopies {
    layouts: OnceLock<Arc<CopyList<layouts::Entry>>>,
    replicas: OnceLock<Arc<CopyList<Replica>>>,
}

impl CachedCopies {
    /// Drops the copies. The caller must not hold an admission lock (rule 4).
    #[inline]
    pub(crate) fn clear(&self) {
        self.layouts.get().into_iter().for_each(|list| clear(list));
        self.replicas.get().into_iter().for_each(|list| clear(list));
    }
}

fn clear<T>(list: &CopyList<T>) {
    let entries = std::mem::take(&mut *list.lock());
    drop(entries);
}
