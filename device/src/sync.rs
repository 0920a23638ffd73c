//! The synchronisation types of the scheduler, imported in one place so that the models can replace
//! them.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
pub(crate) use std::sync::{Arc, OnceLock, Weak};

pub(crate) use crossbeam::queue::SegQueue;
pub(crate) use crossbeam::utils::CachePadded;
pub(crate) use parking_lot::{Condvar, Mutex};

/// The types that the wake-up and completion handshakes are made of. The loom models replace them
/// with loom's.
#[cfg(not(all(test, feature = "models")))]
pub(crate) mod handshake {
    pub(crate) use std::sync::atomic::{
        AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
    };

    pub(crate) use crossbeam::queue::{ArrayQueue, SegQueue};
    pub(crate) use crossbeam::sync::{Parker, Unparker};
    pub(crate) use parking_lot::{Mutex, MutexGuard};
}

#[cfg(all(test, feature = "models"))]
#[path = "scheduler/models/primitives.rs"]
pub(crate) mod handshake;
