//! The handle that tasks are submitted through. Each op adds its own method, in [`crate::ops`].

use std::fmt;
use std::sync::Arc;

use gpulanes_device::{Device, Group};

use crate::futures::Completion;
use crate::runtime::Core;

/// A cheap handle for submitting tasks that are flushed together, such as those of one request.
///
/// A [`Runtime`](crate::Runtime) dereferences to its outermost scope. Scopes do not affect the order
/// of tasks, and tensors pass freely between them.
#[derive(Clone)]
pub struct Scope {
    pub(crate) core: Arc<Core>,
    pub(crate) group: Arc<Group>,
}

impl Scope {
    pub(crate) fn root(core: Arc<Core>) -> Self {
        let group = core.everything.clone();
        Self { core, group }
    }

    /// A new scope inside this one.
    pub fn scope(&self) -> Self {
        Self { core: self.core.clone(), group: self.group.child() }
    }

    /// Resolves when all tasks submitted so far through this scope, and those inside it, have
    /// finished. It reports the first failure among them that no flush of this scope has covered.
    #[must_use = "nothing waits unless it is awaited or waited for"]
    pub fn flush(&self) -> Completion {
        Completion::flush(self.device(), &self.group)
    }

    pub(crate) fn device(&self) -> &Device {
        &self.core.device
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("device", &self.device().name()).finish_non_exhaustive()
    }
}
