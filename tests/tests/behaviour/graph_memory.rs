//! The pool memory that graphs use, and their isolation from the rest of the process.
#![allow(unsafe_code, reason = "gives an op a CUDA body")]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use gpulanes::ops::CustomOp;
use gpulanes::{DType, Graph, Layout, Runtime, Scope, Tensor, TrySubmitError};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Gate, Kind, on_every_device};

use crate::graphs::{affine, matrix};

on_every_device!(
    intermediates_are_reused_along_a_branch_but_not_across,
    spare_instances_are_evicted_for_tensors,
    replays_share_an_instance_when_memory_is_short,
    no_replay_waits_for_tasks_to_free_a_spare_instance,
    no_other_thread_breaks_a_recording,
    a_graph_survives_evictions_trims_and_other_work,
);

/// A graph of `count` branches that each add the input to itself `depth` times. Its output is the
/// sum of the branches' last elements.
fn branches(scope: &Scope, len: usize, count: usize, depth: usize) -> Graph {
    let recording = scope.record();
    let x = recording.input(DType::F32, [len], Layout::RowMajor).unwrap();
    let add = |a: &Tensor, b: &Tensor| recording.add(a, b).submit().unwrap();
    let branch =
        |_| (0..depth).fold(x.clone(), |sum, _| add(&sum, &x)).narrow(0, len - 1, 1).unwrap();
    let sum = (0..count).map(branch).reduce(|a, b| add(&a, &b)).unwrap();
    let sum = recording.copy(&sum).submit().unwrap();
    recording.finish([&sum]).submit().unwrap()
}

fn intermediates_are_reused_along_a_branch_but_not_across(fixture: &Fixture) {
    const LEN: usize = 1 << 14;
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    for count in [1, 4] {
        let graph = branches(&rt, LEN, count, 50);
        assert_eq!(graph.instance_bytes() / (4 * LEN), 1 + 2 * count);
        assert_eq!(graph.to_dot().matches("->").count(), 49 * count + 2 * (count - 1) + 1);
        let outputs = rt.replay(&graph, [&constant(&rt, LEN, 1.0)]).submit().unwrap();
        assert_eq!(read(&outputs[0]), [51.0 * count as f32]);
    }
    rt.flush().wait().unwrap();
    assert_eq!((rt.stats().graph_instances, rt.stats().live_bytes), (0, 0));
}

/// Submits replays that all stay pending until the returned gate is dropped.
fn pending_replays(
    fixture: &Fixture,
    rt: &Runtime,
    graph: &Graph,
    len: usize,
) -> (Gate, Vec<Tensor>) {
    let x = constant(rt, len, 1.0);
    read(&rt.replay(graph, [&x]).submit().unwrap()[0]);
    // The driver may wait for a running kernel before it makes an instance.
    let gate = Gate::without_kernel(fixture);
    gate.hold(rt, &x);
    (gate, (0..20).flat_map(|_| rt.replay(graph, [&x]).submit().unwrap()).collect())
}

fn spare_instances_are_evicted_for_tensors(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(4).memory_limit(fixture.mebibytes(1024)));
    let len = fixture.mebibytes(32) / 4;
    let graph = branches(&rt, len, 1, 4);
    let (gate, outputs) = pending_replays(fixture, &rt, &graph, len);
    assert_eq!(rt.stats().graph_instances, 4);
    let request = rt.empty(DType::F32, [fixture.mebibytes(850) / 4]);
    assert!(request.clone().try_submit().is_err(), "pending replays hold the instances");
    drop(gate);
    let large = request.submit().unwrap();
    rt.fill(&large, f32::NAN).submit().unwrap();
    assert_eq!(rt.stats().graph_instances, 1);
    assert!(outputs.iter().all(|output| read(output) == [5.0]));
    assert_eq!(read(&rt.replay(&graph, [&constant(&rt, len, 2.0)]).submit().unwrap()[0]), [10.0]);
}

fn replays_share_an_instance_when_memory_is_short(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(4).memory_limit(fixture.mebibytes(256)));
    let len = fixture.mebibytes(32) / 4;
    let graph = branches(&rt, len, 1, 4);
    let inputs = [1.0, 2.0, 3.0].map(|value| (value, constant(&rt, len, value)));
    let replay =
        |(value, x): &(f32, Tensor)| (5.0 * value, rt.replay(&graph, [x]).submit().unwrap());
    let replays: Vec<_> = inputs.iter().cycle().take(30).map(replay).collect();
    assert!(replays.iter().all(|(expected, outputs)| read(&outputs[0]) == [*expected]));
    assert_eq!(rt.stats().graph_instances, 1);
}

fn no_replay_waits_for_tasks_to_free_a_spare_instance(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(2).memory_limit(fixture.mebibytes(256)));
    let (recording, [held, free]) = (rt.record(), [1.0, 2.0].map(|value| constant(&rt, 1, value)));
    let x = recording.input(DType::F32, [1], Layout::RowMajor).unwrap();
    recording.add(&x, &x).overwrite(&x).submit().unwrap();
    let graph = recording.finish([]).submit().unwrap();
    rt.replay(&graph, [&free]).submit().unwrap();
    // So much memory will be retired that a spare instance gets none until it is free.
    let small: Vec<_> = (0..140).map(|_| constant(&rt, fixture.mebibytes(1) / 4, 0.0)).collect();
    rt.flush().wait().unwrap();
    let gate = Gate::new(fixture);
    small
        .into_iter()
        .fold(gate.task(&rt).updates(&held), |task, tensor| task.reads(&tensor))
        .submit()
        .unwrap();
    rt.replay(&graph, [&held]).submit().unwrap();
    rt.replay(&graph, [&free]).try_submit().unwrap();
    assert_eq!(read(&free), [8.0]);
    drop(gate);
    assert_eq!(read(&held), [2.0]);
}

#[test]
fn a_graph_that_is_dropped_while_it_is_captured_frees_its_memory_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let rt = fixture.runtime(Runtime::builder().memory_limit(1 << 30));
        let ((entered, has_entered), latch) = (mpsc::channel(), Arc::new(Mutex::new(())));
        let (held, watched) = (latch.lock().unwrap(), latch.clone());
        // SAFETY: the body enqueues nothing.
        let slow = unsafe {
            CustomOp::recordable("slow").on_cuda(move |_| {
                entered.send(())?;
                drop(watched.lock());
                Ok(())
            })
        };
        let (recording, request) = (rt.record(), rt.empty(DType::F32, [150 << 20]));
        drop(request.clone().submit().unwrap());
        recording.custom(&slow).scratch(600 << 20).submit().unwrap();
        let mut finish = recording.finish([]);
        while has_entered.try_recv().is_err() {
            let Err(TrySubmitError::Busy(again)) = finish.try_submit() else {
                panic!("it is not captured")
            };
            finish = again;
        }
        drop(finish);
        assert!(matches!(request.clone().try_submit(), Err(TrySubmitError::Busy(_))));
        drop(held);
        request.submit().unwrap();
    });
}

#[test]
fn a_replay_shares_an_instance_if_a_spare_one_does_not_come_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let (rt, latch) = (fixture.with_lanes(2), Arc::new(Mutex::new(())));
        let watched = latch.clone();
        // SAFETY: the body enqueues nothing.
        let slow = unsafe {
            CustomOp::recordable("slow").on_cuda(move |_| {
                drop(watched.lock());
                Ok(())
            })
        };
        let (recording, [held, free]) = (rt.record(), [1.0, 2.0].map(|it| constant(&rt, 1, it)));
        let x = recording.input(DType::F32, [1], Layout::RowMajor).unwrap();
        recording.custom(&slow).reads(&x).submit().unwrap();
        let graph = recording.finish([&x]).submit().unwrap();
        let (_no_capture_ends, gate) = (latch.lock().unwrap(), Gate::without_kernel(fixture));
        gate.hold(&rt, &held);
        rt.replay(&graph, [&held]).submit().unwrap();
        assert_eq!(read(&rt.replay(&graph, [&free]).submit().unwrap()[0]), [2.0]);
    });
}

/// A graph that sums nine neighbours in each of eight channels, and then adds each result to
/// itself.
fn stencil(scope: &Scope, filter: &Tensor, side: usize) -> Graph {
    let recording = scope.record();
    let x = recording.input(DType::F16, [1, 8, side, side], Layout::ChannelsLast).unwrap();
    let y = recording.conv(&x, filter).relu().submit().unwrap();
    let twice = recording.add(&y, &y).submit().unwrap();
    recording.finish([&twice]).submit().unwrap()
}

fn ones(scope: &Scope, shape: [usize; 4]) -> Tensor {
    scope.full(DType::F16, shape, 1.0).layout(Layout::ChannelsLast).submit().unwrap()
}

fn assert_stencil(rt: &Runtime, graph: &Graph, side: usize) {
    let outputs = rt.replay(graph, [&ones(rt, [1, 8, side, side])]).submit().unwrap();
    assert_eq!(read(&outputs[0]), vec![144.0; 8 * (side - 2) * (side - 2)]);
}

fn no_other_thread_breaks_a_recording(fixture: &Fixture) {
    /// Stops the other thread when dropped, even if an assertion fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let (rt, stopped) = (&fixture.with_lanes(2), &AtomicBool::new(false));
    let (filter, weights) = (ones(rt, [8, 8, 3, 3]), matrix(rt, [2, 2], 1.0));
    let (rounds, disturbed) = mpsc::channel();
    thread::scope(|scope| {
        let _stop = Stop(stopped);
        scope.spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                let second = fixture.unowned_runtime(Runtime::builder().lanes(1));
                constant(rt, fixture.mebibytes(64) / 4, 1.0);
                rt.flush().wait().unwrap();
                rt.trim().unwrap();
                constant(&second, 1, 1.0);
                second.shutdown(None).unwrap();
                rounds.send(()).unwrap();
            }
        });
        let (mut recordings, mut disturbances) = (0, 0);
        while recordings < 100 || disturbances < 10 {
            assert_stencil(rt, &stencil(rt, &filter, 8), 8);
            let outputs =
                rt.replay(&affine(rt, &weights), [&matrix(rt, [1, 2], 1.0)]).submit().unwrap();
            assert_eq!(read(&outputs[0]), [3.0; 2]);
            (recordings, disturbances) =
                (recordings + 1, disturbances + disturbed.try_iter().count());
        }
    });
}

fn a_graph_survives_evictions_trims_and_other_work(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().plan_limit(2));
    let [dropped, kept] = [(); 2].map(|()| stencil(&rt, &ones(&rt, [8, 8, 3, 3]), 16));
    assert_stencil(&rt, &dropped, 16);
    drop(dropped);
    let side = fixture.scale(32, 512);
    let (large, filter) = (ones(&rt, [4, 64, side, side]), ones(&rt, [64, 64, 3, 3]));
    for rows in [side, 3, 4, 5, 6] {
        rt.conv(&large.narrow(2, 0, rows).unwrap(), &filter).submit().unwrap();
    }
    drop(large);
    rt.flush().wait().unwrap();
    assert!(rt.trim().unwrap() > 0);

    let canaries: Vec<_> = (0..200).map(|index| constant(&rt, 64 << (index % 10), 7.0)).collect();
    let weights = matrix(&rt, [64, 64], 1.0);
    for _ in 0..20 {
        let eager = rt.gemm(&weights, &weights).submit().unwrap();
        assert_stencil(&rt, &kept, 16);
        assert_eq!(read(&eager), [64.0; 64 * 64]);
    }
    assert!(canaries.iter().flat_map(read).all(|value| value == 7.0));
}
