#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::BlockCache;

const PAGE: usize = 4096;

/// A pool, with the set of pages that its caller would have mapped.
struct Fixture {
    pool: Pool,
    pages: BTreeSet<usize>,
    /// How many pages the system has, whatever the limit says.
    available: usize,
}

impl Fixture {
    fn new(pages: usize) -> Self {
        Self { pool: Pool::new(pages * PAGE, PAGE), pages: BTreeSet::new(), available: pages }
    }

    fn allocate(&mut self, bytes: usize) -> Result<Block, Shortage> {
        self.allocate_all(&[bytes]).map(|mut blocks| blocks.remove(0))
    }

    fn allocate_all(&mut self, sizes: &[usize]) -> Result<SmallVec<[Block; 2]>, Shortage> {
        for _ in 0..20 {
            match self.pool.allocate_all(sizes, None, |_, _| None) {
                Err(Shortage::Remap(remap)) => self.remap(remap),
                outcome => return outcome,
            }
        }
        panic!("remapping for {sizes:?} does not end");
    }

    fn remap(&mut self, Remap { unmap, map, needed }: Remap) {
        self.unmap(unmap);
        let Some(map) = map else { return };
        let (range, room) = (map.range(), (self.available - self.pages.len()) * PAGE);
        let mapped = [range.len(), needed].into_iter().find(|&len| len <= room).unwrap_or(0);
        for page in (range.start..range.start + mapped).step_by(PAGE) {
            assert!(self.pages.insert(page / PAGE));
        }
        self.pool.finish_mapping(map, mapped);
        if mapped == 0 {
            self.pool.report_out_of_memory(needed);
        }
    }

    fn unmap(&mut self, extents: Vec<Extent>) {
        for extent in extents {
            for page in extent.range().step_by(PAGE) {
                assert!(self.pages.remove(&(page / PAGE)));
            }
            self.pool.finish_mapping(extent, 0);
        }
    }

    fn trim(&mut self) {
        let extents = self.pool.trim();
        self.unmap(extents);
    }
}

/// A hold on `block` by the task `holder`, which runs after `predecessors`.
fn hold(block: &Block, holder: u64, predecessors: &[u64]) -> Hold {
    let hold = block.hold();
    hold.assign(holder, |task| predecessors.contains(&task));
    hold
}

/// Releases a block that a task holds.
fn retire(pool: &mut Pool, block: Block) -> Hold {
    let hold = hold(&block, 1, &[]);
    pool.release(block);
    hold
}

#[test]
fn freed_neighbours_merge() {
    let mut fixture = Fixture::new(1);
    let mut blocks = [(); 4].map(|()| fixture.allocate(PAGE / 4).ok());
    for index in [0, 2, 3, 1] {
        assert!(fixture.pool.allocate(PAGE, None).is_none());
        fixture.pool.release(blocks[index].take().unwrap());
    }
    assert!(fixture.pool.allocate(PAGE, None).is_some());
}

#[test]
fn scattered_live_blocks_do_not_block_a_large_request() {
    let mut fixture = Fixture::new(100);
    let blocks = [(); 20].map(|()| fixture.allocate(5 * PAGE).unwrap());
    for block in blocks.into_iter().step_by(2) {
        fixture.pool.release(block);
    }
    fixture.allocate(50 * PAGE).unwrap();
    assert!(matches!(fixture.allocate(1), Err(Shortage::Exhausted)));
}

#[test]
fn a_small_address_range_still_serves_requests_of_the_whole_limit() {
    let pool = Pool::within(1000 * PAGE, PAGE, 200 * PAGE);
    assert_eq!((pool.address_range(), pool.stats().limit), (200 * PAGE, 100 * PAGE));
    let mut fixture = Fixture { pool, ..Fixture::new(100) };
    for pages in [60, 90, 1, 100, 3, 100] {
        let block = fixture.allocate(pages * PAGE).unwrap();
        assert!(block.offset() + pages * PAGE <= 200 * PAGE);
        fixture.pool.release(block);
    }
}

#[test]
fn a_request_waits_for_retired_blocks_only_if_that_can_help() {
    let mut fixture = Fixture::new(10);
    let block = fixture.allocate(8 * PAGE).unwrap();
    let hold = retire(&mut fixture.pool, block);
    assert!(matches!(fixture.allocate(8 * PAGE), Err(Shortage::Wait)));
    assert!(matches!(fixture.allocate(11 * PAGE), Err(Shortage::Exhausted)));
    fixture.pool.end_hold(hold);
    fixture.allocate(10 * PAGE).unwrap();
}

#[test]
fn only_a_successor_of_every_holder_reuses_a_retired_block() {
    for second_follows_first in [true, false] {
        let mut fixture = Fixture::new(4);
        let block = fixture.allocate(512).unwrap();
        let pool = &mut fixture.pool;
        let _first = hold(&block, 1, &[]);
        let second = hold(&block, 2, if second_follows_first { &[1] } else { &[] });
        assert!(pool.reuse_retired(&second, 512, 2).is_none(), "it is still live");
        pool.release(block);
        assert!(pool.reuse_retired(&second, 512, 1).is_none(), "2 may still run");
        assert!(pool.reuse_retired(&second, 513, 2).is_none(), "it is too short");
        assert_eq!(pool.reuse_retired(&second, 512, 2).is_some(), second_follows_first);
    }
}

/// A pool whose caches are full at four pages, and an empty cache.
fn with_cache() -> (Fixture, BlockCache) {
    let fixture = Fixture::new(4 * 512);
    let cache = BlockCache::new(&fixture.pool);
    (fixture, cache)
}

#[test]
fn a_cache_reuses_a_block_only_after_every_holder() {
    for second_follows_first in [true, false] {
        let (mut fixture, mut cache) = with_cache();
        let block = fixture.allocate(512).unwrap();
        let first = hold(&block, 1, &[]);
        let second = hold(&block, 2, if second_follows_first { &[1] } else { &[] });
        cache.release(block);
        assert!(cache.allocate_all(&[512], |task| task == 1).is_none(), "2 may still run");
        assert!(cache.allocate_all(&[513], |task| task == 2).is_none(), "it is too short");
        assert!(cache.allocate_all(&[512, 512], |task| task == 2).is_none(), "there is only one");
        let reused = cache.allocate_all(&[512], |task| task == 2);
        assert_eq!(reused.is_some(), second_follows_first);
        reused.into_iter().flatten().for_each(|block| cache.release(block));
        cache.end_hold(second);
        assert!(cache.allocate_all(&[512], |_| false).is_none(), "1 still holds it");
        cache.end_hold(first);
        assert!(cache.allocate_all(&[512], |_| false).is_some());
    }
}

#[test]
fn a_holder_whose_predecessor_has_finished_needs_no_edge_to_it() {
    let (mut fixture, mut cache) = with_cache();
    let block = fixture.allocate(512).unwrap();
    cache.end_hold(hold(&block, 1, &[]));
    let _second = hold(&block, 2, &[]);
    cache.release(block);
    assert!(cache.allocate_all(&[512], |task| task == 2).is_some());
}

#[test]
fn tasks_that_take_their_holds_at_once_both_keep_the_block() {
    let (mut fixture, mut cache) = with_cache();
    for _ in 0..500 {
        let (block, start) = (fixture.allocate(1).unwrap(), std::sync::Barrier::new(2));
        let take = |holder| {
            start.wait();
            hold(&block, holder, &[])
        };
        let holds = std::thread::scope(|threads| {
            let other = threads.spawn(|| take(1));
            [take(2), other.join().unwrap()]
        });
        cache.release(block);
        assert!((1..=2).all(|only| cache.allocate_all(&[1], |task| task == only).is_none()));
        holds.into_iter().for_each(|hold| cache.end_hold(hold));
        cache.flush(&mut fixture.pool);
    }
}

#[test]
fn a_refill_keeps_a_cache_within_its_share_of_the_limit() {
    let (mut fixture, mut cache) = with_cache();
    let blocks = [(); 8].map(|()| fixture.allocate(PAGE).unwrap());
    blocks.into_iter().for_each(|block| cache.release(block));
    assert!(cache.is_full() && !cache.refill(&mut fixture.pool, &[5 * PAGE]));
    assert!(cache.refill(&mut fixture.pool, &[PAGE, 1]) && !cache.is_full());
    assert_eq!(fixture.pool.stats().live, PAGE + ALIGNMENT);
    assert!(cache.allocate_all(&[1, PAGE], |_| false).is_some());
}

#[test]
fn a_system_short_of_memory_fails_one_request() {
    let mut fixture = Fixture { available: 6, ..Fixture::new(100) };
    assert!(matches!(fixture.allocate_all(&[4 * PAGE, 4 * PAGE]), Err(Shortage::Exhausted)));
    let block = fixture.allocate(6 * PAGE).unwrap();
    fixture.pool.release(block);
    fixture.available = 8;
    fixture.allocate_all(&[4 * PAGE, 4 * PAGE]).unwrap();
}

#[test]
fn a_smaller_block_does_not_take_the_pages_mapped_for_a_larger() {
    let mut fixture = Fixture::new(131);
    let [hole, _] = [64, 2].map(|pages| fixture.allocate(pages * PAGE).unwrap());
    let offset = hole.offset();
    fixture.pool.release(hole);
    let blocks = fixture.allocate_all(&[64 * PAGE, 65 * PAGE]).unwrap();
    assert_eq!(blocks[0].offset(), offset);
}

#[test]
fn a_submitter_far_ahead_does_not_leave_live_blocks_on_every_page() {
    let mut fixture = Fixture::new(64);
    let filling = [(); 64].map(|()| fixture.allocate(PAGE).unwrap());
    filling.into_iter().for_each(|block| fixture.pool.release(block));
    let mut held = Vec::new();
    for _ in 0..60 {
        let mut blocks = fixture.allocate_all(&[PAGE - ALIGNMENT, 1]).unwrap_or_else(|_| {
            held.drain(..).for_each(|hold| fixture.pool.end_hold(hold));
            fixture.allocate_all(&[PAGE - ALIGNMENT, 1]).unwrap()
        });
        held.push(retire(&mut fixture.pool, blocks.remove(0)));
    }
    held.into_iter().for_each(|hold| fixture.pool.end_hold(hold));
    fixture.allocate(40 * PAGE).unwrap();
}

#[test]
fn only_spread_blocks_throttle_a_request_and_each_exemption_has_its_own_budget() {
    let mut fixture = Fixture::new(64);
    let mut held = Vec::new();
    let mut retire = |pool: &mut Pool, block| held.push(retire(pool, block));
    let filling = [(); 64].map(|()| fixture.allocate(PAGE).unwrap());
    filling.into_iter().for_each(|block| fixture.pool.release(block));
    let pool = &mut fixture.pool;
    for _ in 0..20 {
        let block = pool.allocate(PAGE, None).unwrap();
        retire(pool, block);
    }
    while let Ok(mut blocks) = pool.allocate_all(&[PAGE - ALIGNMENT, 1], None, |_, _| None) {
        retire(pool, blocks.remove(0));
    }
    assert!(matches!(pool.make_room(1, None), Shortage::Throttled));
    for exemption in [Exemption::Independent, Exemption::Urgent].map(Some) {
        for _ in 0..2 {
            let block = pool.allocate(PAGE, exemption).unwrap();
            retire(pool, block);
        }
        assert!(matches!(pool.make_room(PAGE, exemption), Shortage::Throttled));
    }
}

/// Each round frees all the blocks that it can without opening a gap for the next, longer ones.
#[test]
fn no_order_of_growing_requests_runs_out_of_addresses() {
    const PAGES: usize = 2048;
    let creeping = Vec::from_iter(PAGES / 2..PAGES / 2 + 300);
    let doubling = Vec::from_iter((1..11).map(|power| 1 << power));
    let uneven = Vec::from_iter((0..16).map(|step| (2.0 * 1.5f64.powi(step)) as usize));
    for lengths in [creeping, doubling, uneven] {
        let (mut fixture, mut kept) = (Fixture::new(PAGES), Vec::<Block>::new());
        for pair in lengths.windows(2) {
            for pages in [pair[0], 2] {
                let count = if pages > PAGES / 2 - 1 || pages != pair[0] { 1 } else { PAGES };
                for _ in 0..count {
                    if fixture.pool.stats().live + pages * PAGE <= PAGES * PAGE {
                        kept.push(fixture.allocate(pages * PAGE).unwrap());
                    }
                }
            }
            kept.sort_by_key(|block| block.offset());
            let (mut end, starts) = (0, Vec::from_iter(kept.iter().map(|block| block.offset())));
            let mut next = starts.into_iter().skip(1);
            for block in std::mem::take(&mut kept) {
                let opens_gap = next.next().is_none_or(|next| next - end >= pair[1] * PAGE);
                if opens_gap && block.bytes() < PAGES / 2 * PAGE {
                    end = block.offset() + block.bytes();
                    kept.push(block);
                } else {
                    fixture.pool.release(block);
                }
            }
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Allocate { bytes: usize, held: bool },
    Release(prop::sample::Index),
    EndHold(prop::sample::Index),
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let bytes = prop_oneof![0..600usize, 0..3 * PAGE, 0..40 * PAGE];
    prop_oneof![
        8 => (bytes, any::<bool>()).prop_map(|(bytes, held)| Step::Allocate { bytes, held }),
        6 => any::<prop::sample::Index>().prop_map(Step::Release),
        4 => any::<prop::sample::Index>().prop_map(Step::EndHold),
        1 => Just(Step::Trim),
    ]
}

fn ranges(live: &[(Block, Range<usize>)], held: &[(Hold, Range<usize>)]) -> Vec<Range<usize>> {
    live.iter().map(|it| it.1.clone()).chain(held.iter().map(|it| it.1.clone())).collect()
}

#[test]
fn an_earlier_failure_to_map_does_not_count_against_pages_unmapped_since() {
    let mut fixture = Fixture { available: 125, ..Fixture::new(375) };
    let [first, _, others @ ..] =
        [51, 7, 25, 6, 36].map(|pages| fixture.allocate(pages * PAGE).unwrap());
    [first].into_iter().chain(others).for_each(|block| fixture.pool.release(block));
    assert!(fixture.allocate_all(&[65 * PAGE, 53 * PAGE]).is_ok());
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
        let mut fixture = Fixture { available: pages, ..Fixture::new(pages * if system_is_the_limit { 3 } else { 1 }) };
        let blocks: Vec<_> = earlier.iter().map(|block| fixture.allocate(block.0 * PAGE)).collect();
        for (block, _) in blocks.into_iter().zip(&earlier).filter(|(_, (_, keep))| !keep) {
            block.into_iter().for_each(|block| fixture.pool.release(block));
        }
        let sizes: Vec<_> = wanted.iter().map(|pages| pages * PAGE).collect();
        prop_assert!(fixture.allocate_all(&sizes).is_ok());
    }

    #[test]
    fn blocks_are_aligned_disjoint_mapped_and_within_the_limit(
        steps in prop::collection::vec(step(), 1..300),
    ) {
        let mut fixture = Fixture::new(64);
        let mut live: Vec<(Block, Range<usize>)> = Vec::new();
        let mut held: Vec<(Hold, Range<usize>)> = Vec::new();
        let pages_of = |range: &Range<usize>| range.start / PAGE..range.end.div_ceil(PAGE);
        for step in steps {
            match step {
                Step::Allocate { bytes, held: is_held } => match fixture.allocate(bytes) {
                    Ok(block) => {
                        let new = block.offset()..block.offset() + bytes.max(1);
                        prop_assert_eq!(new.start % ALIGNMENT, 0);
                        for old in ranges(&live, &held) {
                            prop_assert!(old.end <= new.start || new.end <= old.start);
                        }
                        if is_held {
                            held.push((hold(&block, 1, &[]), new.clone()));
                        }
                        live.push((block, new));
                    }
                    Err(Shortage::Wait | Shortage::Throttled) => prop_assert!(fixture.pool.stats().retired > 0),
                    Err(_) => {
                        let touched: BTreeSet<_> = live.iter().flat_map(|b| pages_of(&b.1)).collect();
                        prop_assert!(touched.len() + bytes.max(1).div_ceil(PAGE) > 64);
                    }
                },
                Step::Release(at) if !live.is_empty() => {
                    fixture.pool.release(live.swap_remove(at.index(live.len())).0);
                }
                Step::EndHold(at) if !held.is_empty() => {
                    fixture.pool.end_hold(held.swap_remove(at.index(held.len())).0);
                }
                _ => fixture.trim(),
            }
            prop_assert_eq!(fixture.pool.stats().mapped, fixture.pages.len() * PAGE);
            prop_assert!(fixture.pages.len() <= 64);
            for range in ranges(&live, &held) {
                prop_assert!(pages_of(&range).all(|page| fixture.pages.contains(&page)));
            }
        }
        live.into_iter().for_each(|block| fixture.pool.release(block.0));
        held.into_iter().for_each(|block| fixture.pool.end_hold(block.0));
        fixture.trim();
        let stats = fixture.pool.stats();
        prop_assert_eq!((stats.mapped, stats.live, stats.retired), (0, 0, 0));
    }

    #[test]
    fn blocks_that_pass_through_caches_stay_disjoint_and_are_all_returned(
        steps in prop::collection::vec((step(), 0..2usize), 1..300),
    ) {
        let (mut fixture, first) = with_cache();
        let mut caches = [first, BlockCache::new(&fixture.pool)];
        let (mut live, mut held) = (Vec::new(), Vec::new());
        for (step, cache) in steps {
            let cache = &mut caches[cache];
            match step {
                Step::Allocate { bytes, held: is_held } => {
                    // Few lengths make it likely that a cache has one.
                    let (bytes, take) = (bytes % 3 * 700, |it: &mut BlockCache, bytes| it.allocate_all(&[bytes], |_| false));
                    let cached = take(cache, bytes).or_else(|| cache.refill(&mut fixture.pool, &[bytes]).then(|| take(cache, bytes).unwrap()));
                    let block = cached.map_or_else(|| fixture.allocate(bytes).unwrap(), |mut it| it.remove(0));
                    let new = block.offset()..block.offset() + bytes.max(1);
                    prop_assert!(ranges(&live, &held).iter().all(|old| old.end <= new.start || new.end <= old.start));
                    held.extend(is_held.then(|| (hold(&block, 1, &[]), new.clone())));
                    live.push((block, new));
                }
                Step::Release(at) if !live.is_empty() => cache.release(live.swap_remove(at.index(live.len())).0),
                Step::EndHold(at) if !held.is_empty() => cache.end_hold(held.swap_remove(at.index(held.len())).0),
                _ => cache.flush(&mut fixture.pool),
            }
        }
        live.into_iter().for_each(|block| caches[0].release(block.0));
        held.into_iter().for_each(|block| caches[1].end_hold(block.0));
        caches.iter_mut().for_each(|cache| cache.flush(&mut fixture.pool));
        fixture.trim();
        let stats = fixture.pool.stats();
        prop_assert_eq!((stats.mapped, stats.live, stats.retired), (0, 0, 0));
    }
}
