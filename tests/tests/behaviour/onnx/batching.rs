//! When runs are batched, and what stays their own in a batch.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use gpulanes::{DType, Priority, Runtime, Tensor, Token, block_on};
use gpulanes_onnx::{Array, Error, Model, Run};
use gpulanes_tests::onnx::{FLOAT, Graph, INT64, two_outputs};
use gpulanes_tests::values::read;
use gpulanes_tests::{Fixture, Gate, batches, on_every_device, wait_until};

use super::{ones, refused};
use crate::memory::limited;
use crate::waiting::Polled;

on_every_device!(
    runs_that_wait_share_a_replay_and_a_lone_one_does_not_wait,
    a_queued_run_ends_with_its_own_scope,
    runs_that_cannot_share_a_fate_go_alone,
    a_late_or_failed_input_affects_only_its_own_run,
    a_short_batch_starts_after_the_wait,
    a_full_batch_never_waits_however_long_runs_have_overlapped,
    no_index_reaches_a_neighbour,
    arrays_of_any_size_reach_their_own_runs,
    a_queued_run_ends_with_the_scope_of_its_model,
    batches_shrink_when_memory_is_short,
    a_model_that_cannot_be_batched_still_runs,
    runs_on_the_device_resolve_while_it_is_stuck,
    a_run_that_ends_behind_another_frees_its_input,
    a_shutdown_finishes_a_batch_that_is_submitted,
    a_waker_that_panics_stops_no_other_run,
);

fn row(value: usize) -> [(&'static str, Array); 1] {
    [("x", Array::new([value as f32, 1.0], [1, 2]).unwrap())]
}

#[track_caller]
fn check(value: usize, outputs: Result<Vec<Array>, Error>) {
    let x = value as f32;
    assert_eq!(
        outputs.unwrap()[0].to_vec::<f32>().unwrap(),
        [x + 4.0, 2.0 * x + 5.0, 3.0 * x + 6.0]
    );
}

/// A model that holds each run back for an hour, unless `size` are there.
fn patient(rt: &Runtime, size: usize) -> Model {
    let builder = Model::builder().max_batch(size).max_wait(Duration::from_secs(3600));
    let model = builder.parse(rt, two_outputs()).unwrap();
    model.warm_up(row(0)).wait().unwrap();
    model
}

/// Starts `count` runs while the gate holds all lanes, and finishes them from the last to the first.
fn backlog(fixture: &Fixture, rt: &Runtime, model: &Model, count: usize) {
    let gate = Gate::without_kernel(fixture);
    gate.occupy(rt);
    let mut runs = Vec::from_iter((0..count).map(|at| (at, Polled::new(model.run(row(at))))));
    runs.iter_mut().for_each(|(_, run)| assert!(run.poll_if_woken().is_none()));
    drop(gate);
    runs.into_iter().rev().for_each(|(at, run)| check(at, run.finish()));
    wait_until(|| model.stats().pending_graphs == 0);
}

fn runs_that_wait_share_a_replay_and_a_lone_one_does_not_wait(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let [model, off] =
        [8, 1].map(|size| Model::builder().max_batch(size).parse(&rt, two_outputs()).unwrap());
    for model in [&model, &off] {
        model.warm_up(row(0)).wait().unwrap();
        (0..3).for_each(|at| check(at, model.run(row(at)).wait()));
        assert_eq!(Vec::from_iter(model.stats().batches), [(1, 3)]);
        assert_eq!(model.stats().queue_time, Duration::ZERO);
        (0..2).for_each(|_| backlog(fixture, &rt, model, 40));
    }
    let stats = model.stats();
    assert_eq!(stats.batches.keys().last(), Some(&8));
    assert_eq!(stats.batches.iter().map(|(&size, count)| size as u64 * count).sum::<u64>(), 83);
    assert!(stats.queue_time > Duration::ZERO);
    assert_eq!(Vec::from_iter(off.stats().batches), [(1, 83)]);
    assert_eq!(model.graphs(), 1);
    drop((model, off));
    wait_until(|| rt.stats().live_bytes == 0);
}

fn a_queued_run_ends_with_its_own_scope(fixture: &Fixture) {
    use gpulanes::Error::{Cancelled, DeadlineExceeded, ShutDown};
    let rt = fixture.with_lanes(2);
    let (model, scope) = (patient(&rt, 4), rt.scope());
    let first = Polled::pending(model.run(row(0)));
    let late = model.within(&rt.with_deadline(Instant::now() + Duration::from_millis(20)));
    assert!(matches!(late.run(row(1)).wait(), Err(Error::Runtime(DeadlineExceeded { .. }))));
    let cancelled = Polled::pending(model.within(&scope).run(row(2)));
    scope.cancel();
    assert!(matches!(cancelled.finish(), Err(Error::Runtime(Cancelled { .. }))));
    let others = [3, 4, 5].map(|at| (at, Polled::new(model.run(row(at)))));
    let others = others.map(|(at, mut run)| (at, run.poll_if_woken(), run));
    check(0, first.finish());
    let requests = || model.stats().batches.iter().map(|(&size, n)| size as u64 * n).sum::<u64>();
    assert!(requests() <= 4, "a run that has ended is not submitted");

    // Those that the first one's batch left behind end with the runtime.
    rt.shutdown(None).unwrap();
    for (at, early, run) in others {
        match early.unwrap_or_else(|| run.finish()) {
            Err(Error::Runtime(ShutDown)) => {}
            outcome => check(at, outcome),
        }
    }
}

fn runs_that_cannot_share_a_fate_go_alone(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (model, reservation) = (patient(&rt, 4), rt.reserve([1 << 10]).submit().unwrap());
    let scopes = [&rt.with_priority(Priority::Urgent), &rt.writing(&Token::new()), &reservation];
    scopes.into_iter().for_each(|scope| check(1, model.within(scope).run(row(1)).wait()));
    let exact = fixture.runtime(Runtime::builder().deterministic(true));
    check(2, patient(&exact, 4).run(row(2)).wait());
    refused(Model::builder().max_batch(0).parse(&rt, two_outputs()), "the largest batch is 0");
    refused(
        Model::builder().max_wait(Duration::MAX).parse(&rt, two_outputs()),
        "the limit is 3600s",
    );
}

fn a_late_or_failed_input_affects_only_its_own_run(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = patient(&rt, 2);
    let [held, failed, good] = [1f32, 2.0, 3.0].map(|it| rt.upload([it, it], [1, 2]).unwrap());
    let (cancelled, gate) = (rt.scope(), Gate::without_kernel(fixture));
    rt.flush().wait().unwrap();
    // A lane issues the task behind its running one, so with one gate the copy might escape the cancellation.
    gate.hold(&rt, &held);
    gate.hold(&rt, &held);
    cancelled.copy(&held).overwrite(&failed).submit().unwrap();
    cancelled.cancel();
    let run = |x: &Tensor| model.run_on_device([("x", x)]);
    let behind_the_gate = run(&held).wait().unwrap();
    for outputs in block_on(try_join_all([run(&good), run(&good)])).unwrap().unwrap() {
        assert_eq!(read(&outputs[1]), [-3.0; 2]);
    }
    drop(gate);
    assert_eq!(read(&behind_the_gate[1]), [-1.0; 2]);
    failed.ready().wait().unwrap_err();
    refused(model.run([("x", failed)]).wait(), "cancelled");

    // A run that is dropped while it waits frees its input, and its model.
    drop(Polled::pending(run(&good)));
    drop((model, held, good, behind_the_gate));
    wait_until(|| rt.stats().live_bytes == 0);
}

fn a_short_batch_starts_after_the_wait(fixture: &Fixture) {
    const WAIT: Duration = Duration::from_millis(5);
    let model =
        Model::builder().max_wait(WAIT).parse(&fixture.with_lanes(2), two_outputs()).unwrap();
    check(7, model.run(row(7)).wait());
    assert!(model.stats().queue_time >= WAIT);
}

fn no_index_reaches_a_neighbour(fixture: &Fixture) {
    let graph = Graph::default().input("x", FLOAT, "3").input("at", INT64, "4").output("y");
    let graph = graph.node("y = Gather x at").model(17);
    let model = batches::of(3, Model::builder()).parse(&fixture.with_lanes(2), graph).unwrap();
    let indices = [[0, 3, -1, 8], [-4, -3, 2, i64::MAX], [i64::MIN, -9, 1, -7]];
    let requests = [0, 1, 2].map(|request| {
        let x = Array::new([0, 1, 2].map(|at| (10 * request + at) as f32), [3]).unwrap();
        vec![("x", x), ("at", Array::new(indices[request], [4]).unwrap())]
    });
    let found = batches::all(batches::from_host(&model, &requests));
    let found = found.iter().map(|outputs| format!("{:?}", outputs[0].to_vec::<f32>().unwrap()));
    let expected = ["[0.0, NaN, 2.0, NaN]", "[NaN, 10.0, 12.0, NaN]", "[NaN, NaN, 21.0, NaN]"];
    assert_eq!(Vec::from_iter(found), expected);
}

/// The first size is packed, the next travels in the replay, and the last needs tasks of its own.
fn arrays_of_any_size_reach_their_own_runs(fixture: &Fixture) {
    let model =
        batches::of(3, Model::builder()).parse(&fixture.with_lanes(2), two_outputs()).unwrap();
    for rows in [3000, 9000, 90_000] {
        let x = |at: usize| Array::new([at as f32, 1.0].repeat(rows), [rows, 2]).unwrap();
        let requests = [0, 1, 2].map(|at| vec![("x", x(at))]);
        for (x, found) in
            (0u8..).map(f32::from).zip(batches::all(batches::from_host(&model, &requests)))
        {
            let found = Vec::from_iter(found.iter().map(|it| it.to_vec::<f32>().unwrap()));
            let y = [x + 4.0, 2.0 * x + 5.0, 3.0 * x + 6.0].repeat(rows);
            assert!(found == [y, [-x, -1.0].repeat(rows)], "{rows} rows");
        }
    }
}

fn a_queued_run_ends_with_the_scope_of_its_model(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (scope, other) = (rt.scope(), rt.scope());
    let builder = Model::builder().max_batch(4).max_wait(Duration::from_secs(3600));
    let model = builder.parse(&scope, two_outputs()).unwrap();
    model.warm_up(row(0)).wait().unwrap();
    let mut first = Polled::pending(model.within(&other).run(row(0)));
    let second = Polled::pending(model.run(row(1)));
    scope.cancel();
    refused(second.finish(), "cancelled");
    refused(model.run(row(2)).wait(), "cancelled");
    assert!(first.poll_if_woken().is_none());
}

fn batches_shrink_when_memory_is_short(fixture: &Fixture) {
    let (rt, len) = (limited(fixture, 2, 64), fixture.mebibytes(1) / 4);
    let graph = Graph::default().input("x", FLOAT, "n").node("y = Neg x").output("y").model(17);
    let builder = Model::builder().max_batch(8).max_wait(Duration::from_millis(1));
    let model = builder.parse(&rt, graph).unwrap();
    let round = || {
        let runs = (0..48).map(|_| model.run([("x", ones(&[len]))]));
        for outputs in block_on(try_join_all(runs)).unwrap().unwrap() {
            assert_eq!(outputs[0].to_vec::<f32>().unwrap(), vec![-1.0; len]);
        }
        wait_until(|| model.stats().pending_graphs == 0);
        model.stats().batches.get(&8).copied()
    };
    let mut full = None;
    while full.is_none() {
        full = round();
    }
    let reserved = rt.reserve([fixture.mebibytes(50)]).submit().unwrap();
    assert_eq!(round(), full);
    drop(reserved);
    // Large batches return once there is room for them.
    let before = full;
    while full == before {
        full = round();
    }
    let _ballast = rt.full(DType::F32, [50 * len], 0.0).submit().unwrap();
    (0..3).for_each(|_| assert_eq!(round(), full));
}

fn runs_on_the_device_resolve_while_it_is_stuck(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = Model::builder().max_batch(4).parse(&rt, two_outputs()).unwrap();
    let x = rt.upload([1f32, 2.0], [1, 2]).unwrap();
    model.warm_up([("x", &x)]).wait().unwrap();
    for _ in 0..2 {
        let (gate, scope) = (Gate::without_kernel(fixture), rt.scope());
        gate.occupy(&rt);
        let mut all =
            Vec::from_iter((0..20).map(|_| model.run_on_device([("x", &x)]).wait().unwrap()));
        let runs = (0..8).map(|_| model.within(&scope).run_on_device([("x", &x)]));
        all.extend(block_on(try_join_all(runs)).unwrap().unwrap());
        let flush = scope.flush();
        assert!(!flush.is_finished());
        drop(gate);
        flush.wait().unwrap();
        assert!(all.iter().all(|outputs| read(&outputs[1]) == [-1.0, -2.0]));
        wait_until(|| model.stats().pending_graphs == 0);
    }
}

fn a_run_that_ends_behind_another_frees_its_input(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = patient(&rt, 4);
    let run = || {
        let x = batches::upload(&rt, &ones(&[1, 2])).unwrap();
        Polled::pending(model.run([("x", x)]))
    };
    let (_first, second) = (run(), run());
    let with_both = rt.stats().live_bytes;
    drop(second);
    wait_until(|| rt.stats().live_bytes < with_both);
}

/// A model that has the graph for batches of two.
fn in_pairs(rt: &Runtime) -> Model {
    let model = patient(rt, 2);
    batches::all(batches::from_host(&model, &[row(0).into(), row(1).into()]));
    model
}

fn a_full_batch_never_waits_however_long_runs_have_overlapped(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = in_pairs(&rt);
    let mut first = Polled::pending(model.run(row(0)));
    for _ in 0..100 {
        let gate = Gate::without_kernel(fixture);
        gate.occupy(&rt);
        let [second, next] = [1, 0].map(|at| Polled::pending(model.run(row(at))));
        drop(gate);
        check(0, std::mem::replace(&mut first, next).finish());
        check(1, second.finish());
    }
}

fn a_shutdown_finishes_a_batch_that_is_submitted(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (model, gate) = (in_pairs(&rt), Gate::without_kernel(fixture));
    gate.occupy(&rt);
    let before = model.stats().batches[&2];
    let mut runs = [1, 2].map(|at| (at, Polled::pending(model.run(row(at)))));
    wait_until(|| model.stats().batches[&2] > before);
    thread::scope(|threads| {
        threads.spawn(|| rt.shutdown(None).unwrap());
        block_on(rt.refusal()).unwrap();
        runs.iter_mut().for_each(|(_, run)| assert!(run.poll_if_woken().is_none()));
        drop(gate);
    });
    runs.into_iter().for_each(|(at, run)| check(at, run.finish()));
}

fn a_waker_that_panics_stops_no_other_run(fixture: &Fixture) {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("on purpose");
        }
    }
    let model = in_pairs(&fixture.with_lanes(2));
    for _ in 0..2 {
        let (first, waker) = (pin!(model.run(row(1))), Arc::new(Panics).into());
        assert!(first.poll(&mut Context::from_waker(&waker)).is_pending());
        check(2, model.run(row(2)).wait());
    }
}

fn a_model_that_cannot_be_batched_still_runs(fixture: &Fixture) {
    let graph = Graph::default().input("x", FLOAT, "2 2 2 2 2 2 2 2").node("y = Neg x").output("y");
    let model =
        Model::builder().max_batch(4).parse(&fixture.with_lanes(1), graph.model(17)).unwrap();
    for _ in 0..3 {
        let runs: Vec<Run<_>> = (0..40).map(|_| model.run([("x", ones(&[2; 8]))])).collect();
        for outputs in block_on(try_join_all(runs)).unwrap().unwrap() {
            assert_eq!(outputs[0].to_vec::<f32>().unwrap(), [-1.0; 256]);
        }
        wait_until(|| model.stats().pending_graphs == 0);
    }
    assert_eq!(Vec::from_iter(model.stats().batches), [(1, 120)]);
}
