//! Groups of tasks, which are flushed and cancelled together and collect their tasks' failures.

use std::collections::BTreeMap;
use std::iter::successors;
use std::time::Instant;

use super::failure::{Cause, Failure};
use crate::sync::{Arc, AtomicBool, CachePadded, Mutex, Ordering};

/// For each device, a group keeps at most this many failures that no flush has reported.
const MAX_UNREPORTED: usize = 64;

/// Failures, keyed by the sequence number of their task. An entry also stands for the failures that
/// were dropped after it, up to the sequence number that is stored with it.
type Unreported = BTreeMap<u64, (Arc<Failure>, u64)>;

/// Tasks that are flushed and cancelled together. A group includes the groups made from it.
#[derive(Default)]
pub struct Group {
    /// Workers read this for each task, so padding keeps it off the cache line of the group's
    /// reference count.
    head: CachePadded<Head>,
    /// The key is the index of the device.
    failures: Mutex<BTreeMap<usize, Unreported>>,
}

#[derive(Default)]
struct Head {
    parent: Option<Arc<Group>>,
    is_cancelled: AtomicBool,
    /// This is never later than the parent's deadline.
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

    /// Stops the group's tasks from being run. The caller must then wake blocked submitters.
    pub fn cancel(&self) {
        self.head.is_cancelled.store(true, Ordering::Release);
    }

    /// Whether this group or one that contains it has been cancelled.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.ancestors().any(|group| group.head.is_cancelled.load(Ordering::Acquire))
    }

    /// The earliest deadline of this group and the groups that contain it.
    pub fn deadline(&self) -> Option<Instant> {
        self.head.deadline
    }

    /// Whether the deadline has passed.
    #[inline]
    pub fn is_late(&self) -> bool {
        self.head.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Removes the failures of the tasks on `device` whose sequence number is below `end`, and
    /// returns the earliest of them.
    pub fn take_failure(&self, device: usize, end: u64) -> Option<Arc<Failure>> {
        let mut by_device = self.failures.lock();
        let failures = by_device.get_mut(&device)?;
        let later = failures.split_off(&end);
        let earlier = std::mem::replace(failures, later);
        if let Some(straddling) =
            earlier.values().filter(|(_, last)| *last >= end).max_by_key(|(_, last)| *last)
        {
            insert_failure(failures, end, straddling.clone());
        }
        earlier.into_values().next().map(|(failure, _)| failure)
    }

    pub(super) fn is_within(&self, other: &Self) -> bool {
        self.ancestors().any(|group| std::ptr::eq(group, other))
    }

    pub(super) fn report(&self, device: usize, sequence: u64, failure: &Arc<Failure>) {
        // A cancellation or a missed deadline is not reported to outer groups that were not
        // themselves cancelled or late.
        let is_affected = |group: &&Self| match failure.cause {
            Cause::Cancelled => group.is_cancelled(),
            Cause::Late => group.is_late(),
            _ => true,
        };
        for group in self.ancestors().take_while(is_affected) {
            let mut by_device = group.failures.lock();
            insert_failure(
                by_device.entry(device).or_default(),
                sequence,
                (failure.clone(), sequence),
            );
        }
    }

    fn ancestors(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |group| group.head.parent.as_deref())
    }
}

fn insert_failure(failures: &mut Unreported, sequence: u64, (failure, last): (Arc<Failure>, u64)) {
    let known = failures.entry(sequence).or_insert((failure, last));
    known.1 = known.1.max(last);
    // The next flush needs the earliest failures and a later flush needs the latest, so one from
    // the middle is dropped.
    if failures.len() > MAX_UNREPORTED
        && let Some(&middle) = failures.keys().nth(MAX_UNREPORTED / 2)
        && let Some((_, dropped_up_to)) = failures.remove(&middle)
        && let Some((_, (_, last))) = failures.range_mut(..middle).next_back()
    {
        *last = dropped_up_to.max(*last);
    }
}

impl Drop for Group {
    /// Unlinks the ancestors in a loop, because dropping a long line of them recursively would
    /// overflow the stack.
    fn drop(&mut self) {
        let mut parent = self.head.parent.take();
        while let Some(mut group) = parent.and_then(Arc::into_inner) {
            parent = group.head.parent.take();
        }
    }
}
