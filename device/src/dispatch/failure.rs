//! Why a task failed, and who hears of it.

use std::collections::BTreeMap;
use std::iter::successors;
use std::panic::Location;

use crate::error::DeviceError;
use crate::sync::{Arc, Mutex};

/// A group remembers this many failures that no flush has reported.
const REMEMBERED: usize = 64;

/// A task that did not do its work.
#[derive(Debug)]
pub struct Failure {
    /// The name of its op.
    pub task: String,
    /// Where it was submitted.
    pub location: &'static Location<'static>,
    /// Why.
    pub cause: Cause,
}

/// Why a task did not do its work.
#[derive(Debug)]
pub enum Cause {
    /// Its own body failed.
    Own(DeviceError),
    /// It reads, perhaps at some remove, what this task failed to write.
    Input(Arc<Failure>),
    /// The device was lost.
    Lost(DeviceError),
}

impl Failure {
    /// The failure at the start of the trail.
    pub(super) fn origin(self: &Arc<Self>) -> Arc<Self> {
        match &self.cause {
            Cause::Input(origin) => origin.clone(),
            _ => self.clone(),
        }
    }
}

/// Failures by their task's place. Each also stands for forgotten ones, up to a later place.
type Remembered = BTreeMap<u64, (Arc<Failure>, u64)>;

/// Tasks that are flushed together. A group includes the groups made from it.
#[derive(Default)]
pub struct Group {
    parent: Option<Arc<Group>>,
    failures: Mutex<Remembered>,
}

impl Group {
    /// A new group inside this one.
    pub fn child(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { parent: Some(self.clone()), failures: Mutex::default() })
    }

    /// Forgets the failures of tasks placed before `end`, and returns the earliest of them.
    pub fn take_failure(&self, end: u64) -> Option<Arc<Failure>> {
        let mut failures = self.failures.lock();
        let later = failures.split_off(&end);
        let earlier = std::mem::replace(&mut *failures, later);
        if let Some(straddling) =
            earlier.values().filter(|(_, last)| *last >= end).max_by_key(|(_, last)| *last)
        {
            remember(&mut failures, end, straddling.clone());
        }
        earlier.into_values().next().map(|(failure, _)| failure)
    }

    pub(super) fn is_within(&self, other: &Self) -> bool {
        self.lineage().any(|group| std::ptr::eq(group, other))
    }

    pub(super) fn report(&self, place: u64, failure: &Arc<Failure>) {
        for group in self.lineage() {
            remember(&mut group.failures.lock(), place, (failure.clone(), place));
        }
    }

    fn lineage(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |group| group.parent.as_deref())
    }
}

fn remember(failures: &mut Remembered, place: u64, (failure, last): (Arc<Failure>, u64)) {
    let known = failures.entry(place).or_insert((failure, last));
    known.1 = known.1.max(last);
    // The earliest are for the next flush, and the latest for any that follows it.
    if failures.len() > REMEMBERED
        && let Some(&middle) = failures.keys().nth(REMEMBERED / 2)
        && let Some((_, forgotten)) = failures.remove(&middle)
        && let Some((_, (_, last))) = failures.range_mut(..middle).next_back()
    {
        *last = forgotten.max(*last);
    }
}

impl Drop for Group {
    /// Unlinks ancestors in a loop: a long line of them would overflow the stack.
    fn drop(&mut self) {
        let mut parent = self.parent.take();
        while let Some(mut group) = parent.and_then(Arc::into_inner) {
            parent = group.parent.take();
        }
    }
}
