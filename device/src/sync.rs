//! Every synchronisation type of the dispatcher comes from here, so that a model checker can stand
//! in for them in one place.

pub(crate) use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence,
};
pub(crate) use std::sync::{Arc, OnceLock};

pub(crate) use crossbeam::queue::{ArrayQueue, SegQueue};
pub(crate) use crossbeam::sync::{Parker, Unparker};
pub(crate) use crossbeam::utils::CachePadded;
pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};
