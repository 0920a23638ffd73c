//! A lock that futures get in the order in which they were made, and not in that of their first polls.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub(crate) struct Turns(Arc<Mutex<Line>>);

#[derive(Default)]
struct Line {
    next: u64,
    /// The tickets that exist, with their wakers. It is the first one's turn.
    tickets: BTreeMap<u64, Option<Waker>>,
}

/// A place in the line. Dropping it ends its turn, or gives that up.
pub(crate) struct Ticket {
    turns: Turns,
    number: u64,
}

impl Turns {
    pub(crate) fn ticket(&self) -> Ticket {
        let line = &mut *self.0.lock();
        line.next += 1;
        line.tickets.insert(line.next, None);
        Ticket { turns: self.clone(), number: line.next }
    }
}

impl Ticket {
    /// Resolves once all earlier tickets are dropped.
    pub(crate) async fn turn(&self) {
        poll_fn(|context| {
            let mut line = self.turns.0.lock();
            if line.tickets.keys().next() == Some(&self.number) {
                return Poll::Ready(());
            }
            let replaced = line.tickets.insert(self.number, Some(context.waker().clone()));
            drop((line, replaced));
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut line = self.turns.0.lock();
        let own = line.tickets.remove(&self.number);
        let first = line.tickets.values_mut().next().and_then(Option::take);
        // Waking or dropping a waker may drop another ticket.
        drop((line, own));
        first.into_iter().for_each(Waker::wake);
    }
}
