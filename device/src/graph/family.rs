//! The arenas that several replayers share (graph rule 6).

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::arena::Arena;

/// Members `M` on one device, and the arenas that any of them may use.
pub struct Family<M> {
    /// Each pending replay of a member holds a reference to this.
    pub(super) replays: Arc<()>,
    /// This lock is taken after a member's, and no arena is dropped under it.
    state: Mutex<State<M>>,
}

struct State<M> {
    members: Vec<Weak<M>>,
    arenas: Vec<Weak<Arena>>,
}

impl<M> Default for Family<M> {
    fn default() -> Self {
        let state = Mutex::new(State { members: Vec::new(), arenas: Vec::new() });
        Self { replays: Arc::default(), state }
    }
}

impl<M> Family<M> {
    pub(super) fn add_member(&self, member: &Arc<M>) {
        add_pruning(&mut self.state.lock().members, member);
    }

    pub(super) fn members(&self) -> Vec<Weak<M>> {
        self.state.lock().members.clone()
    }

    pub(super) fn pending(&self) -> usize {
        Arc::strong_count(&self.replays) - 1
    }

    /// The arenas that have not been released, among which may be evicted ones.
    pub(super) fn arenas(&self) -> Vec<Arc<Arena>> {
        self.state.lock().arenas.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn add_arena(&self, arena: &Arc<Arena>) {
        add_pruning(&mut self.state.lock().arenas, arena);
    }
}

/// Adds `item` to `list`. Pruning only a full list keeps the amortised cost constant.
pub(super) fn add_pruning<T>(list: &mut Vec<Weak<T>>, item: &Arc<T>) {
    if list.len() == list.capacity() {
        list.retain(|item| item.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(Arc::downgrade(item));
}
