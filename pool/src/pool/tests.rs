#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

const PAGE: usize = 4096;

/// A pool with the pages that its owner would have mapped.
struct Owner {
    pool: Pool,
    pages: BTreeSet<usize>,
    /// How many pages the system has, whatever the limit says.
    available: usize,
}

impl Owner {
    fn new(pages: usize) -> Self {
        Self { pool: Pool::new(pages * PAGE, PAGE), pages: BTreeSet::new(), available: pages }
    }

    fn allocate(&mut self, bytes: usize) -> Result<Block, Shortage> {
        self.allocate_all(&[bytes]).map(|blocks| blocks[0])
    }

    fn allocate_all(&mut self, sizes: &[usize]) -> Result<SmallVec<[Block; 2]>, Shortage> {
        for _ in 0..20 {
            match self.pool.allocate_all(sizes, |_, _| None) {
                Err(Shortage::Remap(remap)) => self.remap(remap),
                outcome => return outcome,
            }
        }
        panic!("remapping for {sizes:?} does not end");
    }

    fn remap(&mut self, Remap { unmap, map, needed }: Remap) {
        self.unmap(unmap);
        let (range, room) = (map.range(), (self.available - self.pages.len()) * PAGE);
        let mapped = [range.len(), needed].into_iter().find(|&len| len <= room).unwrap_or(0);
        for page in (range.start..range.start + mapped).step_by(PAGE) {
            assert!(self.pages.insert(page / PAGE));
        }
        self.pool.settle(map, mapped);
        if mapped == 0 {
            self.pool.refuse(needed);
        }
    }

    fn unmap(&mut self, extents: Vec<Extent>) {
        for extent in extents {
            for page in extent.range().step_by(PAGE) {
                assert!(self.pages.remove(&(page / PAGE)));
            }
            self.pool.settle(extent, 0);
        }
    }

    fn trim(&mut self) {
        let extents = self.pool.trim();
        self.unmap(extents);
    }
}

#[test]
fn freed_neighbours_merge() {
    let mut owner = Owner::new(1);
    let blocks = [(); 4].map(|()| owner.allocate(PAGE / 4).unwrap());
    for index in [0, 2, 3, 1] {
        assert!(owner.pool.allocate(PAGE).is_none());
        owner.pool.release(blocks[index].id);
    }
    assert!(owner.pool.allocate(PAGE).is_some());
}

#[test]
fn survivors_do_not_block_a_large_request() {
    let mut owner = Owner::new(100);
    let blocks = [(); 20].map(|()| owner.allocate(5 * PAGE).unwrap());
    for block in blocks.iter().step_by(2) {
        owner.pool.release(block.id);
    }
    owner.allocate(50 * PAGE).unwrap();
    assert!(matches!(owner.allocate(1), Err(Shortage::Exhausted)));
}

#[test]
fn a_request_waits_for_retired_blocks_only_if_that_can_help() {
    let mut owner = Owner::new(10);
    let block = owner.allocate(8 * PAGE).unwrap();
    owner.pool.hold(block.id, 1, |_| false);
    owner.pool.release(block.id);
    assert!(matches!(owner.allocate(8 * PAGE), Err(Shortage::Wait)));
    assert!(matches!(owner.allocate(11 * PAGE), Err(Shortage::Exhausted)));
    owner.pool.let_go(block.id);
    owner.allocate(10 * PAGE).unwrap();
}

#[test]
fn only_a_follower_of_every_holder_inherits() {
    for second_follows_first in [true, false] {
        let mut owner = Owner::new(4);
        let id = owner.allocate(512).unwrap().id;
        let pool = &mut owner.pool;
        pool.hold(id, 1, |_| false);
        pool.hold(id, 2, |_| second_follows_first);
        assert!(pool.inherit(id, 512, 2).is_none(), "it is still live");
        pool.release(id);
        assert!(pool.inherit(id, 512, 1).is_none(), "2 may still run");
        assert!(pool.inherit(id, 513, 2).is_none(), "it is too short");
        assert_eq!(pool.inherit(id, 512, 2).is_some(), second_follows_first);
    }
}

#[test]
fn a_system_short_of_memory_fails_one_request() {
    let mut owner = Owner { available: 6, ..Owner::new(100) };
    assert!(matches!(owner.allocate_all(&[4 * PAGE, 4 * PAGE]), Err(Shortage::Exhausted)));
    let block = owner.allocate(6 * PAGE).unwrap();
    owner.pool.release(block.id);
    owner.available = 8;
    owner.allocate_all(&[4 * PAGE, 4 * PAGE]).unwrap();
}

#[test]
fn a_smaller_block_does_not_take_the_pages_mapped_for_a_larger() {
    let mut owner = Owner::new(131);
    let [hole, _] = [64, 2].map(|pages| owner.allocate(pages * PAGE).unwrap());
    owner.pool.release(hole.id);
    let blocks = owner.allocate_all(&[64 * PAGE, 65 * PAGE]).unwrap();
    assert_eq!(blocks[0].offset, hole.offset);
}

#[test]
fn a_submitter_far_ahead_does_not_scatter_survivors_over_mapped_pages() {
    let mut owner = Owner::new(64);
    let filling = [(); 64].map(|()| owner.allocate(PAGE).unwrap());
    filling.iter().for_each(|block| owner.pool.release(block.id));
    let mut held = Vec::new();
    for _ in 0..60 {
        let blocks = owner.allocate_all(&[PAGE - ALIGNMENT, 1]).unwrap_or_else(|_| {
            held.drain(..).for_each(|id| owner.pool.let_go(id));
            owner.allocate_all(&[PAGE - ALIGNMENT, 1]).unwrap()
        });
        owner.pool.hold(blocks[0].id, 1, |_| false);
        owner.pool.release(blocks[0].id);
        held.push(blocks[0].id);
    }
    held.into_iter().for_each(|id| owner.pool.let_go(id));
    owner.allocate(40 * PAGE).unwrap();
}

#[test]
#[should_panic(expected = "stale")]
fn a_stale_id_cannot_free_the_next_owner() {
    let mut owner = Owner::new(1);
    let first = owner.allocate(1).unwrap();
    owner.pool.release(first.id);
    owner.allocate(1).unwrap();
    owner.pool.release(first.id);
}

#[derive(Clone, Debug)]
enum Step {
    Allocate { bytes: usize, held: bool },
    Release(prop::sample::Index),
    LetGo(prop::sample::Index),
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let bytes = prop_oneof![0..600usize, 0..3 * PAGE, 0..40 * PAGE];
    prop_oneof![
        8 => (bytes, any::<bool>()).prop_map(|(bytes, held)| Step::Allocate { bytes, held }),
        6 => any::<prop::sample::Index>().prop_map(Step::Release),
        4 => any::<prop::sample::Index>().prop_map(Step::LetGo),
        1 => Just(Step::Trim),
    ]
}

#[test]
fn a_refusal_does_not_count_against_pages_given_back_since() {
    let mut owner = Owner { available: 125, ..Owner::new(375) };
    let blocks = [51, 7, 25, 6, 36].map(|pages| owner.allocate(pages * PAGE).unwrap());
    [0, 2, 3, 4].into_iter().for_each(|index| owner.pool.release(blocks[index].id));
    assert!(owner.allocate_all(&[65 * PAGE, 53 * PAGE]).is_ok());
}

proptest! {
    #[test]
    fn large_blocks_that_fit_together_are_placed(
        earlier in prop::collection::vec((2..70usize, any::<bool>()), 0..6),
        wanted in prop::collection::vec(2..70usize, 1..5),
        system_is_the_limit: bool,
    ) {
        let kept = earlier.iter().filter(|block| block.1).map(|block| block.0).sum::<usize>();
        let pages = kept + wanted.iter().sum::<usize>();
        let mut owner = Owner { available: pages, ..Owner::new(pages * if system_is_the_limit { 3 } else { 1 }) };
        let blocks: Vec<_> = earlier.iter().map(|block| owner.allocate(block.0 * PAGE)).collect();
        for (block, _) in blocks.iter().zip(&earlier).filter(|(_, (_, keep))| !keep) {
            block.iter().for_each(|block| owner.pool.release(block.id));
        }
        let sizes: Vec<_> = wanted.iter().map(|pages| pages * PAGE).collect();
        prop_assert!(owner.allocate_all(&sizes).is_ok());
    }

    #[test]
    fn blocks_are_aligned_disjoint_mapped_and_within_the_limit(
        steps in prop::collection::vec(step(), 1..300),
    ) {
        let mut owner = Owner::new(64);
        let mut live: Vec<(BlockId, Range<usize>)> = Vec::new();
        let mut held: Vec<(BlockId, Range<usize>)> = Vec::new();
        let pages_of = |range: &Range<usize>| range.start / PAGE..range.end.div_ceil(PAGE);
        for step in steps {
            match step {
                Step::Allocate { bytes, held: hold } => match owner.allocate(bytes) {
                    Ok(block) => {
                        let new = block.offset..block.offset + bytes.max(1);
                        prop_assert_eq!(new.start % ALIGNMENT, 0);
                        for (_, old) in live.iter().chain(&held) {
                            prop_assert!(old.end <= new.start || new.end <= old.start);
                        }
                        if hold {
                            owner.pool.hold(block.id, 1, |_| false);
                            held.push((block.id, new.clone()));
                        }
                        live.push((block.id, new));
                    }
                    Err(Shortage::Wait) => prop_assert!(owner.pool.stats().retired > 0),
                    Err(_) => {
                        let touched: BTreeSet<_> = live.iter().flat_map(|b| pages_of(&b.1)).collect();
                        prop_assert!(touched.len() + bytes.max(1).div_ceil(PAGE) > 64);
                    }
                },
                Step::Release(at) if !live.is_empty() => {
                    owner.pool.release(live.swap_remove(at.index(live.len())).0);
                }
                Step::LetGo(at) if !held.is_empty() => {
                    owner.pool.let_go(held.swap_remove(at.index(held.len())).0);
                }
                _ => owner.trim(),
            }
            prop_assert_eq!(owner.pool.stats().mapped, owner.pages.len() * PAGE);
            prop_assert!(owner.pages.len() <= 64);
            for (_, range) in live.iter().chain(&held) {
                prop_assert!(pages_of(range).all(|page| owner.pages.contains(&page)));
            }
        }
        live.iter().for_each(|block| owner.pool.release(block.0));
        held.iter().for_each(|block| owner.pool.let_go(block.0));
        owner.trim();
        let stats = owner.pool.stats();
        prop_assert_eq!((stats.mapped, stats.live, stats.retired), (0, 0, 0));
    }
}
