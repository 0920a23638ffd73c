//! Why a task failed, who hears of it, and who may call it off.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::successors;
use std::panic::Location;
use std::time::Instant;

use super::loss::DeviceLoss;
use crate::error::DeviceError;
use crate::sync::{Arc, AtomicBool, CachePadded, Mutex, Ordering};

/// A group remembers this many failures that no flush has reported.
const REMEMBERED: usize = 64;

/// Names a task in an error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskLabel {
    /// The name of its op.
    pub name: String,
    /// Where it was submitted.
    pub location: &'static Location<'static>,
}

impl fmt::Display for TaskLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` (submitted at {})", self.name, self.location)
    }
}

/// A task that did not do its work.
#[derive(Debug)]
pub struct Failure {
    /// Which.
    pub task: TaskLabel,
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
    Lost(Arc<DeviceLoss>),
    /// Its group was cancelled before it was issued.
    Cancelled,
    /// Its deadline passed before it was issued.
    Late,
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

/// Tasks that are flushed and cancelled together. A group includes the groups made from it.
#[derive(Default)]
pub struct Group {
    /// Workers read this for each task, so it keeps away from the count of handles.
    head: CachePadded<Head>,
    /// By the index of the device.
    failures: Mutex<BTreeMap<usize, Remembered>>,
}

#[derive(Default)]
struct Head {
    parent: Option<Arc<Group>>,
    is_cancelled: AtomicBool,
    /// No later than its parent's.
    deadline: Option<Instant>,
}

impl Group {
    /// A new group inside this one, whose tasks run only if they are issued before `deadline`.
    pub fn child(self: &Arc<Self>, deadline: Option<Instant>) -> Arc<Self> {
        let deadline = self.deadline().into_iter().chain(deadline).min();
        let head =
            Head { parent: Some(self.clone()), is_cancelled: AtomicBool::new(false), deadline };
        Arc::new(Self { head: head.into(), failures: Mutex::default() })
    }

    /// Its tasks are not run from now on. Raise the [`RetrySignal`](super::RetrySignal) afterwards.
    pub fn cancel(&self) {
        self.head.is_cancelled.store(true, Ordering::Release);
    }

    /// Whether it or a group around it has been cancelled.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.lineage().any(|group| group.head.is_cancelled.load(Ordering::Acquire))
    }

    /// The earliest of its own and those of the groups around it.
    pub fn deadline(&self) -> Option<Instant> {
        self.head.deadline
    }

    /// Whether that has passed.
    #[inline]
    pub fn is_late(&self) -> bool {
        self.head.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Forgets the failures of tasks placed on `device` before `end`, and returns the earliest.
    pub fn take_failure(&self, device: usize, end: u64) -> Option<Arc<Failure>> {
        let mut by_device = self.failures.lock();
        let failures = by_device.get_mut(&device)?;
        let later = failures.split_off(&end);
        let earlier = std::mem::replace(failures, later);
        if let Some(straddling) =
            earlier.values().filter(|(_, last)| *last >= end).max_by_key(|(_, last)| *last)
        {
            remember(failures, end, straddling.clone());
        }
        earlier.into_values().next().map(|(failure, _)| failure)
    }

    pub(super) fn is_within(&self, other: &Self) -> bool {
        self.lineage().any(|group| std::ptr::eq(group, other))
    }

    pub(super) fn report(&self, device: usize, place: u64, failure: &Arc<Failure>) {
        // To the groups around the one that called it off, that is no failure.
        let hears = |group: &&Self| match failure.cause {
            Cause::Cancelled => group.is_cancelled(),
            Cause::Late => group.is_late(),
            _ => true,
        };
        for group in self.lineage().take_while(hears) {
            let mut by_device = group.failures.lock();
            remember(by_device.entry(device).or_default(), place, (failure.clone(), place));
        }
    }

    fn lineage(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |group| group.head.parent.as_deref())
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
        let mut parent = self.head.parent.take();
        while let Some(mut group) = parent.and_then(Arc::into_inner) {
            parent = group.head.parent.take();
        }
    }
}
