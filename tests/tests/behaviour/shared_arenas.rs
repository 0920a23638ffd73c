//! Graphs that take turns in using the same memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use gpulanes::ops::ReplayInput;
use gpulanes::{DType, Error, Graph, Layout, Runtime, Scope, SharedArenas};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, on_every_device, wait_until};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::memory::{block, limited};
use crate::refusals::refused;

on_every_device!(
    graphs_of_any_sizes_end_up_on_one_arena,
    replays_of_different_graphs_never_meet_in_an_arena,
    a_shared_arena_gives_way_to_a_tensor,
    graphs_in_steady_use_do_not_keep_their_arena_from_a_tensor,
    a_small_graph_leaves_a_large_arena_that_is_in_the_way,
    arenas_of_another_runtime_are_refused,
);

/// Adds its one input to each of `len` ones, and returns the last sum. Its arena has about `len` elements.
fn add_one(scope: &Scope, arenas: &SharedArenas, len: usize) -> Graph {
    let recording = scope.record();
    recording.share_arenas(arenas).unwrap();
    let x = recording.input(DType::F32, [1], Layout::RowMajor).unwrap();
    let ones = recording.full(DType::F32, [len], 1.0).submit().unwrap();
    recording.add(&ones, &x).overwrite(&ones).submit().unwrap();
    recording.finish([&ones.narrow(0, len - 1, 1).unwrap()]).submit().unwrap()
}

#[track_caller]
fn check(rt: &Runtime, graph: &Graph, value: f32) {
    let outputs = rt.replay(graph, [&constant(rt, 1, value)]).submit().unwrap();
    outputs[0].ready().wait().unwrap();
    assert_eq!(read(&outputs[0]), [value + 1.0]);
}

fn graphs_of_any_sizes_end_up_on_one_arena(fixture: &Fixture) {
    let rising = Vec::from_iter(1..=40usize);
    let (falling, mixed) = (rising.iter().rev().copied(), rising.iter().map(|it| it * 17 % 41));
    for sizes in [rising.clone(), falling.collect(), mixed.collect()] {
        let rt = fixture.runtime(Runtime::builder().lanes(4).poison_memory(true));
        let (arenas, unit, mut graphs) = (rt.shared_arenas(), fixture.mebibytes(1), Vec::new());
        for size in sizes {
            graphs.push(add_one(&rt, &arenas, size * unit / 4));
            [&graphs[0], &graphs[graphs.len() - 1]].into_iter().for_each(|it| check(&rt, it, 2.0));
        }
        wait_until(|| rt.stats().live_bytes <= 61 * unit);
        graphs.iter().for_each(|graph| check(&rt, graph, 3.0));
        assert_eq!(rt.stats().graph_instances, 40);
        drop(graphs);
        wait_until(|| rt.stats().live_bytes == 0);
        fixture.clear();
    }
}

fn replays_of_different_graphs_never_meet_in_an_arena(fixture: &Fixture) {
    // With the smaller limit, arenas are also evicted all the time.
    for mebibytes in [1024, 48] {
        let rt = &limited(fixture, 3, mebibytes);
        let (arenas, unit) = (&rt.shared_arenas(), fixture.mebibytes(1) / 4);
        let client = |seed: usize| {
            let (mut rng, mut graphs) = (StdRng::seed_from_u64(seed as u64), Vec::new());
            for round in 0..60 {
                if round % 6 == 0 {
                    graphs.push(add_one(
                        rt,
                        arenas,
                        rng.random_range(unit..(2 + round / 3) * unit),
                    ));
                }
                let value = (1000 * seed + round) as f32;
                let (x, graph) =
                    (constant(rt, 1, value), &graphs[rng.random_range(0..graphs.len())]);
                let outputs = [(); 3].map(|()| rt.replay(graph, [&x]).submit().unwrap());
                assert!(outputs.iter().all(|it| read(&it[0]) == [value + 1.0]), "seed {seed}");
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || client(seed))));
        wait_until(|| rt.stats().live_bytes == 0);
        fixture.clear();
    }
}

fn a_shared_arena_gives_way_to_a_tensor(fixture: &Fixture) {
    let rt = limited(fixture, 2, 64);
    let (arenas, unit) = (rt.shared_arenas(), fixture.mebibytes(1) / 4);
    let graphs = [30, 10, 20].map(|size| add_one(&rt, &arenas, size * unit));
    let pinned = rt.reserve([]).for_replay(&graphs[1]).submit().unwrap();
    assert!(rt.empty(DType::F32, [50 * unit]).try_submit().is_err());
    assert_eq!(rt.stats().graph_instances, 3, "no instance is evicted in vain");
    drop(pinned);
    drop(block(fixture, &rt, 50, 0.0));
    assert_eq!(rt.stats().graph_instances, 0);
    graphs.iter().rev().for_each(|graph| check(&rt, graph, 1.0));
}

/// These replays allocate nothing, so only their need for an arena can hold them up.
fn graphs_in_steady_use_do_not_keep_their_arena_from_a_tensor(fixture: &Fixture) {
    let (rt, is_done) = (&limited(fixture, 2, 64), &AtomicBool::new(false));
    let (arenas, unit) = (rt.shared_arenas(), fixture.mebibytes(1) / 4);
    let graphs = Vec::from_iter((0..24).map(|_| add_one(rt, &arenas, 40 * unit)));
    let client = |graphs: &[Graph]| {
        for graph in graphs.iter().cycle().take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let replay = rt.host_replay(graph, [ReplayInput::from_bytes(1f32.to_ne_bytes())], [0]);
            match replay.submit() {
                Ok(mut done) => {
                    assert_eq!(done.readings.remove(0).wait().unwrap(), 2f32.to_ne_bytes())
                }
                Err(error) => assert!(matches!(error, Error::OutOfMemory { .. }), "{error}"),
            }
        }
    };
    thread::scope(|scope| {
        graphs.chunks(12).for_each(|graphs| _ = scope.spawn(move || client(graphs)));
        let outcome = (0..20).try_for_each(|_| {
            wait_until(|| rt.stats().graph_instances > 12);
            rt.empty(DType::F32, [50 * unit]).submit().map(drop)
        });
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

fn a_small_graph_leaves_a_large_arena_that_is_in_the_way(fixture: &Fixture) {
    let rt = limited(fixture, 2, 64);
    let (arenas, unit) = (rt.shared_arenas(), fixture.mebibytes(1) / 4);
    let (large, recording) = (add_one(&rt, &arenas, 50 * unit), rt.record());
    recording.share_arenas(&arenas).unwrap();
    let sevens = recording.full(DType::F32, [20 * unit], 7.0).submit().unwrap();
    let small = recording.finish([&sevens]).submit().unwrap();
    for _ in 0..2 {
        let outputs = rt.replay(&small, []).submit().unwrap();
        assert_eq!(read(&outputs[0].narrow(0, 0, 1).unwrap()), [7.0]);
        drop(outputs);
        check(&rt, &large, 1.0);
    }
}

fn arenas_of_another_runtime_are_refused(fixture: &Fixture) {
    let [own, other] = [(); 2].map(|()| fixture.with_lanes(1));
    refused(own.record().share_arenas(&other.shared_arenas()), "share_arenas");
}
