//! Copies of tensors, kept for as long as their source is unchanged.
//!
//! 1. A copy belongs to its source's buffer, and so dies with it. A device only has weak handles, to
//!    count and evict the copies that lie in its pool.
//! 2. A copy is of one version of that buffer, which is checked under the admission lock. Dropping copies
//!    after a write only returns their memory.
//! 3. Any scope may come to use a copy, so the task that makes it cannot be called off.
//! 4. No tensor is dropped under the locks of this module, since that can run a waker.

mod layouts;
mod replicas;

use std::sync::{Arc, OnceLock};

pub(crate) use layouts::{LayoutCopies, Rearranged};
use parking_lot::Mutex;
pub(crate) use replicas::{Replica, Replicas};

type Shelf<T> = Mutex<Vec<T>>;

/// What has been derived from one buffer.
#[derive(Default)]
pub(crate) struct Derivatives {
    layouts: OnceLock<Arc<Shelf<layouts::Entry>>>,
    replicas: OnceLock<Arc<Shelf<Replica>>>,
}

impl Derivatives {
    /// Not under an admission lock.
    #[inline]
    pub(crate) fn forget(&self) {
        self.layouts.get().into_iter().for_each(|shelf| clear(shelf));
        self.replicas.get().into_iter().for_each(|shelf| clear(shelf));
    }
}

fn clear<T>(shelf: &Shelf<T>) {
    let entries = std::mem::take(&mut *shelf.lock());
    drop(entries);
}
