//! Removes a program's redundant edges, and assigns each intermediate an offset in the arena (graph
//! rule 1).

use std::cmp::Reverse;

use fixedbitset::FixedBitSet;
use gpulanes_pool::ALIGNMENT;
use smallvec::SmallVec;

/// Once there are this many slots, the remaining intermediates, which are smaller, are placed after
/// all of them. That bounds the cost of placing each intermediate.
const MAX_SLOTS: usize = if cfg!(test) { 7 } else { 512 };
/// When the ends of a live range are computed, each user is compared with at most this many other
/// users.
const LOOK_BACK: usize = if cfg!(test) { 1 } else { 8 };

type Users = SmallVec<[usize; 2]>;

/// Removes each edge that other edges imply, and returns the set of ancestors of each step.
pub(super) fn reduce<'a>(edges: impl Iterator<Item = &'a mut Vec<usize>>) -> Vec<FixedBitSet> {
    let mut ancestors = Vec::<FixedBitSet>::new();
    for after in edges {
        let mut own = FixedBitSet::with_capacity(ancestors.len());
        // Only a later step can imply an earlier one.
        after.sort_unstable_by_key(|&step| Reverse(step));
        after.retain(|&step| {
            let is_new = !own.put(step);
            if is_new {
                own.union_with(&ancestors[step]);
            }
            is_new
        });
        after.reverse();
        ancestors.push(own);
    }
    ancestors
}

/// The size of an intermediate, and the steps that use it.
#[derive(Debug)]
pub(super) struct LiveRange {
    bytes: usize,
    pub(super) users: Vec<usize>,
    /// The intermediate is written before the first step.
    pub(super) is_input: bool,
    /// The intermediate is read after the last step.
    pub(super) is_output: bool,
}

impl LiveRange {
    pub(super) fn new(bytes: usize) -> Self {
        Self { bytes, users: Vec::new(), is_input: false, is_output: false }
    }
}

/// The two ends of a [`LiveRange`].
struct Ends {
    /// The first users, earliest first: every other user follows one of them. This is `None` for an
    /// input.
    first: Option<Users>,
    /// The last users: every other user precedes one of them. This is `None` for an output.
    last: Option<Users>,
}

impl Ends {
    fn of(range: &LiveRange, ancestors: &[FixedBitSet]) -> Self {
        let mut users = Users::from_slice(&range.users);
        users.sort_unstable();
        let follows =
            |later: usize, earlier| later == earlier || ancestors[later].contains(earlier);
        Self {
            first: (!range.is_input).then(|| outermost(users.iter(), follows)),
            last: (!range.is_output).then(|| outermost(users.iter().rev(), |a, b| follows(b, a))),
        }
    }

    /// Returns a key that sorts live ranges which follow each other into their order.
    fn rank(&self) -> Option<usize> {
        self.first.as_ref().map(|first| first.first().copied().unwrap_or(usize::MAX))
    }

    fn precede(&self, other: &Self, ancestors: &[FixedBitSet]) -> bool {
        self.last.as_ref().zip(other.first.as_ref()).is_some_and(|(last, first)| {
            first.iter().all(|&later| last.iter().all(|&user| ancestors[later].contains(user)))
        })
    }
}

/// Drops the users that lie behind one that is kept. Keeping a redundant user is harmless, and only
/// costs time later.
fn outermost<'a>(
    users: impl Iterator<Item = &'a usize>,
    is_behind: impl Fn(usize, usize) -> bool,
) -> Users {
    users.fold(Users::new(), |mut kept, &user| {
        if !kept.iter().rev().take(LOOK_BACK).any(|&known| is_behind(user, known)) {
            kept.push(user);
        }
        kept
    })
}

/// A byte range of the arena, and the intermediates that occupy exactly that range, one after the
/// other.
struct Slot<'a> {
    bytes: (usize, usize),
    occupants: Vec<&'a Ends>,
}

impl Slot<'_> {
    fn position_of(&self, range: &Ends) -> usize {
        self.occupants.partition_point(|occupant| occupant.rank() < range.rank())
    }

    /// The occupants are in order, so only the two on either side of `range` can conflict with it.
    fn is_vacant_during(&self, range: &Ends, ancestors: &[FixedBitSet]) -> bool {
        let (before, after) = self.occupants.split_at(self.position_of(range));
        before.last().is_none_or(|occupant| occupant.precede(range, ancestors))
            && after.first().is_none_or(|occupant| range.precede(occupant, ancestors))
    }
}

/// Returns the offset of each intermediate, and the size of the arena. The largest intermediates
/// are placed first, each in the lowest gap between those that are live at the same time.
pub(super) fn place(ranges: &[LiveRange], ancestors: &[FixedBitSet]) -> (Vec<usize>, usize) {
    let ends: Vec<_> = ranges.iter().map(|range| Ends::of(range, ancestors)).collect();
    let is_used = |range: &LiveRange| range.is_input || range.is_output || !range.users.is_empty();
    let mut order: Vec<_> = (0..ranges.len()).filter(|&index| is_used(&ranges[index])).collect();
    order.retain(|&index| ranges[index].bytes > 0);
    order.sort_by_key(|&index| Reverse(ranges[index].bytes));

    // Offsets saturate instead of overflowing, and the pool then refuses the arena as too large.
    let (mut offsets, mut arena_bytes, mut floor) = (vec![0; ranges.len()], 0usize, 0);
    let mut slots = Vec::<Slot>::new();
    for index in order {
        if slots.len() == MAX_SLOTS {
            (floor, slots) = (arena_bytes, Vec::new());
        }
        let (range, mut offset) = (&ends[index], floor);
        let len = ranges[index].bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT);
        for slot @ &Slot { bytes: (start, end), .. } in &slots {
            if start >= offset.saturating_add(len) {
                break;
            }
            if end > offset && !slot.is_vacant_during(range, ancestors) {
                offset = end;
            }
        }
        let bytes = (offset, offset.saturating_add(len));
        match slots.binary_search_by_key(&bytes, |slot| slot.bytes) {
            Ok(known) => {
                let position = slots[known].position_of(range);
                slots[known].occupants.insert(position, range);
            }
            Err(at) => slots.insert(at, Slot { bytes, occupants: vec![range] }),
        }
        (offsets[index], arena_bytes) = (offset, arena_bytes.max(bytes.1));
    }
    (offsets, arena_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn reaches(edges: &[Vec<usize>], from: usize, to: usize) -> bool {
        edges[to].iter().any(|&step| step == from || (step > from && reaches(edges, from, step)))
    }

    fn dags() -> impl Strategy<Value = Vec<Vec<usize>>> {
        vec(vec(0..100usize, 0..4), 1..14).prop_map(|steps| {
            let earlier = |(index, draws): (usize, Vec<usize>)| {
                draws.iter().filter_map(|draw| draw.checked_rem(index)).collect()
            };
            steps.into_iter().enumerate().map(earlier).collect()
        })
    }

    #[test]
    fn a_chain_needs_two_buffers_and_branches_their_own() {
        let arena_of = |branches: usize| {
            let mut edges: Vec<Vec<_>> =
                (0..10 * branches).map(|step| Vec::from_iter(step.checked_sub(branches))).collect();
            let range =
                |step| LiveRange { users: vec![step, step + branches], ..LiveRange::new(1000) };
            let ranges: Vec<_> = (0..9 * branches).map(range).collect();
            place(&ranges, &reduce(edges.iter_mut())).1
        };
        assert_eq!([1, 3].map(arena_of), [2 * 1024, 6 * 1024]);
    }

    proptest! {
        #[test]
        fn reducing_keeps_the_order_and_no_implied_edge(edges in dags()) {
            let mut reduced = edges.clone();
            let ancestors = reduce(reduced.iter_mut());
            for to in 0..edges.len() {
                for from in 0..to {
                    prop_assert_eq!(reaches(&reduced, from, to), reaches(&edges, from, to));
                    prop_assert_eq!(ancestors[to].contains(from), reaches(&edges, from, to));
                    let is_implied = edges[to].iter().any(|&step| reaches(&edges, from, step));
                    let count = reduced[to].iter().filter(|&&step| step == from).count();
                    prop_assert_eq!(count, usize::from(edges[to].contains(&from) && !is_implied));
                }
            }
        }

        #[test]
        fn buffers_that_share_bytes_are_used_one_after_the_other(
            edges in dags(),
            buffers in vec((1..2000usize, vec(0..100usize, 1..4), 0..8u8), 0..12),
        ) {
            let range = |(bytes, draws, role): (usize, Vec<usize>, u8)| LiveRange {
                bytes,
                users: draws.iter().map(|draw| draw % edges.len()).collect(),
                is_input: role == 0,
                is_output: role == 1,
            };
            let ranges: Vec<_> = buffers.into_iter().map(range).collect();
            let (offsets, arena) = place(&ranges, &reduce(edges.clone().iter_mut()));
            let precedes = |a: &LiveRange, b: &LiveRange| {
                let is_before_b = |&a: &usize| b.users.iter().all(|&b| reaches(&edges, a, b));
                !a.is_output && !b.is_input && a.users.iter().all(is_before_b)
            };
            for (index, (a, &at)) in ranges.iter().zip(&offsets).enumerate() {
                prop_assert!(at % ALIGNMENT == 0 && at + a.bytes <= arena);
                for (b, &other) in ranges.iter().zip(&offsets).take(index) {
                    let apart = at + a.bytes <= other || other + b.bytes <= at;
                    prop_assert!(apart || precedes(a, b) || precedes(b, a));
                }
            }
        }
    }
}
