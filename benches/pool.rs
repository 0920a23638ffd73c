//! Measures the time to allocate and free a block, in an empty pool and in a fragmented one.
#![allow(missing_docs, reason = "criterion's macros define public items")]

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use gpulanes_pool::{Block, Pool, Shortage};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Allocates a block. It grows the pool as a device would, but maps no memory.
fn allocate(pool: &mut Pool, bytes: usize) -> Block {
    loop {
        if let Some(block) = pool.allocate(bytes, None) {
            return block;
        }
        let Shortage::Remap(remap) = pool.make_room(bytes, None) else {
            panic!("the pool is full")
        };
        remap.unmap.into_iter().for_each(|extent| pool.finish_mapping(extent, 0));
        if let Some(map) = remap.map {
            let mapped = map.range().len();
            pool.finish_mapping(map, mapped);
        }
    }
}

fn allocate_and_free(criterion: &mut Criterion) {
    let mut rng = StdRng::seed_from_u64(0);
    let mut size = move || rng.random_range(256..256 << 10);
    let sizes: Vec<usize> = (0..4096).map(|_| size()).collect();
    let mut group = criterion.benchmark_group("allocate and free");
    for live in [0, 100_000] {
        // Freeing every other block leaves a hole beside each live one.
        let mut pool = Pool::new(64 << 30, 2 << 20);
        let blocks: Vec<_> = (0..2 * live).map(|_| allocate(&mut pool, size())).collect();
        blocks.into_iter().step_by(2).for_each(|block| pool.release(block));
        let mut sizes = sizes.iter().cycle();
        group.bench_function(BenchmarkId::new("live blocks", live), |bencher| {
            bencher.iter(|| {
                let block = allocate(&mut pool, *sizes.next().expect("it cycles"));
                pool.release(black_box(block));
            });
        });
    }
}

criterion_group!(benches, allocate_and_free);
criterion_main!(benches);
