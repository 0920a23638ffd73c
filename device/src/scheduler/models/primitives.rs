//! The types that the handshakes are made of, built on loom's.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use loom::sync::Condvar;
pub(crate) use loom::sync::MutexGuard;
pub(crate) use loom::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};

#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }
}

/// This queue promises less than crossbeam's: an item is published, but the length that a thread
/// reads may be stale. A queue behind one of loom's locks would order everything, and so hide a
/// missing fence.
pub(crate) struct SegQueue<T> {
    len: AtomicUsize,
    items: parking_lot::Mutex<VecDeque<T>>,
}

impl<T> SegQueue<T> {
    pub(crate) fn new() -> Self {
        Self { len: AtomicUsize::new(0), items: Default::default() }
    }

    // Loom changes threads only just before one of its operations, so each of these is one step.
    pub(crate) fn push(&self, item: T) {
        self.len.fetch_add(1, Ordering::Release);
        self.items.lock().push_back(item);
    }

    pub(crate) fn pop(&self) -> Option<T> {
        let taken =
            self.len.fetch_update(Ordering::Acquire, Ordering::Relaxed, |n| n.checked_sub(1));
        taken.ok().and_then(|_| self.items.lock().pop_front())
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

pub(crate) struct ArrayQueue<T>(SegQueue<T>);

impl<T> ArrayQueue<T> {
    pub(crate) fn new(_capacity: usize) -> Self {
        Self(SegQueue::new())
    }

    pub(crate) fn push(&self, item: T) -> Result<(), T> {
        self.0.push(item);
        Ok(())
    }
}

impl<T> std::ops::Deref for ArrayQueue<T> {
    type Target = SegQueue<T>;

    fn deref(&self) -> &SegQueue<T> {
        &self.0
    }
}

/// This parker never wakes by itself, so a lost wake-up shows as a deadlock.
pub(crate) struct Parker(Unparker);

#[derive(Clone, Default)]
pub(crate) struct Unparker(Arc<(Mutex<bool>, Condvar)>);

impl Parker {
    pub(crate) fn new() -> Self {
        Self(Unparker::default())
    }

    pub(crate) fn unparker(&self) -> &Unparker {
        &self.0
    }

    pub(crate) fn park(&self) {
        let (token, given) = &*self.0.0;
        let mut token = token.lock();
        while !std::mem::take(&mut *token) {
            token = given.wait(token).unwrap();
        }
    }

    pub(crate) fn park_timeout(&self, _: Duration) {
        self.park();
    }
}

impl Unparker {
    pub(crate) fn unpark(&self) {
        *self.0.0.lock() = true;
        self.0.1.notify_one();
    }
}
