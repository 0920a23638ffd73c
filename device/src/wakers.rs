//! The waiters of one event.

use std::collections::HashSet;
use std::task::Waker;

use smallvec::SmallVec;

/// Up to this many wakers are searched one by one.
const MAX_SEARCHED: usize = 16;

/// The two addresses that [`Waker::will_wake`] compares. Neither is reused while the waker is kept.
type Key = (usize, usize);

/// Distinct wakers, in the order of their arrival. Adding one takes constant time, since thousands of
/// tasks or listeners may wait for the same event. A lone waker needs no allocation.
#[derive(Default)]
pub struct Wakers {
    list: SmallVec<[Waker; 1]>,
    /// The keys of all of `list`, once that is too long to search.
    #[allow(clippy::box_collection, reason = "every task has this field, and few use it")]
    index: Option<Box<HashSet<Key>>>,
}

impl Wakers {
    /// Whether nobody waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Adds `waker`, or returns it if it is known. Dropping a waker runs a user's code, which a caller
    /// may have to keep outside its lock.
    #[inline]
    pub fn insert(&mut self, waker: Waker) -> Option<Waker> {
        let is_new = if self.list.len() < MAX_SEARCHED {
            !self.list.iter().any(|known| known.will_wake(&waker))
        } else {
            self.index().insert(key(&waker))
        };
        if !is_new {
            return Some(waker);
        }
        self.list.push(waker);
        None
    }

    #[cold]
    fn index(&mut self) -> &mut HashSet<Key> {
        self.index.get_or_insert_with(|| Box::new(self.list.iter().map(key).collect()))
    }
}

fn key(waker: &Waker) -> Key {
    (waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr())
}

impl IntoIterator for Wakers {
    type Item = Waker;
    type IntoIter = smallvec::IntoIter<[Waker; 1]>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.list.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::task::Wake;

    use super::*;

    struct Numbered(usize, mpsc::Sender<usize>);

    impl Wake for Numbered {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0).unwrap();
        }
    }

    #[test]
    fn each_waker_is_woken_once_and_in_order() {
        for count in [0, 1, MAX_SEARCHED - 1, MAX_SEARCHED, MAX_SEARCHED + 1, 100] {
            let ((report, woken), mut wakers) = (mpsc::channel(), Wakers::default());
            let mut known = Vec::<Waker>::new();
            for number in 0..count {
                known.push(Waker::from(Arc::new(Numbered(number, report.clone()))));
                assert!(wakers.insert(known[number].clone()).is_none());
                assert!(known.iter().all(|it| wakers.insert(it.clone()).is_some()));
            }
            let indexed = wakers.index.as_ref().map(|index| index.len());
            assert_eq!(indexed, (count >= MAX_SEARCHED).then_some(count));
            wakers.into_iter().for_each(Waker::wake);
            assert!(woken.try_iter().eq(0..count));
        }
    }
}
