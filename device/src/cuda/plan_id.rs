//! The key under which each lane caches its own library plans.

use std::sync::atomic::{AtomicU64, Ordering};

/// Identifies an algorithm that all lanes share. Each lane builds its own plan from it, because a plan
/// belongs to the cuDNN handle that built it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PlanId(u64);

impl PlanId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
