//! Which edges a program needs, and where its intermediates lie (rule 1).

use std::cmp::Reverse;

use fixedbitset::FixedBitSet;
use gpulanes_pool::ALIGNMENT;

/// Removes each edge that others imply, and returns all that each step follows.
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

/// When an intermediate is in use.
#[derive(Debug)]
pub(super) struct Life {
    bytes: usize,
    pub(super) users: Vec<usize>,
    /// It is written before the first step.
    pub(super) is_input: bool,
    /// It is read after the last.
    pub(super) is_output: bool,
}

impl Life {
    pub(super) fn new(bytes: usize) -> Self {
        Self { bytes, users: Vec::new(), is_input: false, is_output: false }
    }
}

/// The two ends of a [`Life`].
struct Ends {
    /// The steps that all its users follow. `None` for an input.
    before: Option<FixedBitSet>,
    /// The users that no other user follows. `None` for an output.
    last: Option<Vec<usize>>,
}

impl Ends {
    fn of(life: &Life, ancestors: &[FixedBitSet]) -> Self {
        let mut of_users = life.users.iter().map(|&user| &ancestors[user]);
        let first = of_users.next().cloned().unwrap_or_default();
        let (mut of_all, mut of_any) = (first.clone(), first);
        for ancestors in of_users {
            of_all.intersect_with(ancestors);
            of_any.union_with(ancestors);
        }
        let last = life.users.iter().copied().filter(|&user| !of_any.contains(user));
        Self {
            before: (!life.is_input).then_some(of_all),
            last: (!life.is_output).then(|| last.collect()),
        }
    }

    fn precede(&self, other: &Self) -> bool {
        let ends = self.last.as_ref().zip(other.before.as_ref());
        ends.is_some_and(|(last, before)| last.iter().all(|&user| before.contains(user)))
    }
}

/// The offset of each intermediate, and the bytes of the arena. The largest go first, each into the
/// lowest gap among those that are in use at the same time.
pub(super) fn place(lives: &[Life], ancestors: &[FixedBitSet]) -> (Vec<usize>, usize) {
    let ends: Vec<_> = lives.iter().map(|life| Ends::of(life, ancestors)).collect();
    let is_used = |life: &Life| life.is_input || life.is_output || !life.users.is_empty();
    let mut order: Vec<_> = (0..lives.len()).filter(|&index| is_used(&lives[index])).collect();
    order.sort_by_key(|&index| Reverse(lives[index].bytes));

    let (mut offsets, mut arena_bytes) = (vec![0; lives.len()], 0);
    // Start, end and index, by start. Sums saturate, and the pool then refuses the arena.
    let mut placed = Vec::<(usize, usize, usize)>::new();
    for index in order {
        let len = lives[index].bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT);
        let mut offset = 0usize;
        for &(start, end, other) in &placed {
            if start >= offset.saturating_add(len) {
                break;
            }
            if end > offset
                && !ends[index].precede(&ends[other])
                && !ends[other].precede(&ends[index])
            {
                offset = end;
            }
        }
        let entry = (offset, offset.saturating_add(len), index);
        placed.insert(placed.partition_point(|known| *known < entry), entry);
        (offsets[index], arena_bytes) = (offset, arena_bytes.max(entry.1));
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
            let life = |step| Life { users: vec![step, step + branches], ..Life::new(1000) };
            let lives: Vec<_> = (0..9 * branches).map(life).collect();
            place(&lives, &reduce(edges.iter_mut())).1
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
            let life = |(bytes, draws, role): (usize, Vec<usize>, u8)| Life {
                bytes,
                users: draws.iter().map(|draw| draw % edges.len()).collect(),
                is_input: role == 0,
                is_output: role == 1,
            };
            let lives: Vec<_> = buffers.into_iter().map(life).collect();
            let (offsets, arena) = place(&lives, &reduce(edges.clone().iter_mut()));
            let precedes = |a: &Life, b: &Life| {
                !a.is_output && !b.is_input && a.users.iter().all(|&a| b.users.iter().all(|&b| reaches(&edges, a, b)))
            };
            for (index, (a, &at)) in lives.iter().zip(&offsets).enumerate() {
                prop_assert!(at % ALIGNMENT == 0 && at + a.bytes <= arena);
                for (b, &other) in lives.iter().zip(&offsets).take(index) {
                    let apart = at + a.bytes <= other || other + b.bytes <= at;
                    prop_assert!(apart || precedes(a, b) || precedes(b, a));
                }
            }
        }
    }
}
