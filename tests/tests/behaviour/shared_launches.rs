//! Ready tasks with one plan share a launch, and keep their own results, errors and places in a trace.

use gpulanes::ops::{Cell, RnnSpec, RnnWeights};
use gpulanes::{DType, Error, Layout, Priority, Runtime, Scope, Tensor};
use gpulanes_device::DeviceError;
use gpulanes_tests::sim::Call;
use gpulanes_tests::values::{assert_close, constant, random, read, tolerance};
use gpulanes_tests::{Fixture, Gate, Kind, on_every_device, wait_until};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::failures::host_op;

on_every_device!(
    convolutions_share_launches,
    products_share_launches,
    recurrent_networks_share_launches,
    element_wise_ops_share_launches,
    interleaved_chains_stay_together,
    a_task_that_is_skipped_leaves_the_others_alone,
    a_long_successor_holds_up_no_other_chain,
    every_task_is_in_the_trace,
    deterministic_and_urgent_tasks_go_alone,
);

/// This makes two full launches and a small one, which may use another tiling.
const TASKS: usize = 19;

/// Calls `submit` while all lanes are blocked. Returns its result, and how many tasks then shared a launch.
fn with_backlog<T>(fixture: &Fixture, rt: &Scope, submit: impl FnOnce() -> T) -> (T, usize) {
    drop(rt.flush().wait());
    let (before, [first, second]) =
        (rt.stats().shared_tasks, [(); 2].map(|()| Gate::without_kernel(fixture)));
    for gate in [&first, &second] {
        gate.task(rt).submit().unwrap();
        wait_until(|| rt.stats().queued_tasks == 0);
    }
    let submitted = submit();
    drop(first);
    wait_until(|| rt.stats().queued_tasks == 0);
    drop(second);
    drop(rt.flush().wait());
    (submitted, (rt.stats().shared_tasks - before) as usize)
}

/// Repeats `round` until it reports that `count` tasks have shared launches. A GPU compiles the kernels for
/// that in the background, and the CPU device never shares.
fn until_shared(fixture: &Fixture, count: usize, mut round: impl FnMut() -> usize) {
    match fixture.kind {
        Kind::Cpu => assert_eq!(round(), 0),
        Kind::Simulated => assert_eq!(round(), count),
        Kind::Cuda => (0..5).for_each(|_| wait_until(|| round() == count)),
    }
}

fn tensors(rt: &Scope, dtype: DType, shape: &[usize], scale: f32) -> Vec<Tensor> {
    let mut rng = StdRng::seed_from_u64(shape.iter().sum::<usize>() as u64);
    let layout = if shape.len() == 4 { Layout::ChannelsLast } else { Layout::RowMajor };
    let mut tensor = |_| {
        let wide = rt.prepare_upload(random(&mut rng, shape, scale), shape).layout(layout);
        rt.cast(&wide.submit().unwrap(), dtype).submit().unwrap()
    };
    Vec::from_iter((0..TASKS).map(&mut tensor))
}

/// Checks that the tasks that `submit` makes from each index give the same results together as alone.
fn check(fixture: &Fixture, rt: &Scope, case: &str, submit: impl Fn(usize) -> Tensor) {
    let expected = Vec::from_iter((0..TASKS).map(|index| read(&submit(index))));
    assert_ne!(expected[0], expected[1], "{case}");
    until_shared(fixture, TASKS, || {
        let (results, shared) =
            with_backlog(fixture, rt, || Vec::from_iter((0..TASKS).map(&submit)));
        for (result, expected) in results.iter().zip(&expected) {
            assert_close(&read(result), expected, tolerance(result.dtype()), case);
        }
        shared
    });
}

fn runtime(fixture: &Fixture) -> Runtime {
    fixture.runtime(Runtime::builder().lanes(2).poison_memory(true))
}

fn convolutions_share_launches(fixture: &Fixture) {
    let rt = &runtime(fixture);
    let wide = fixture.scale(8, 256);
    for (case, [channels, side, filters, taps, groups]) in [
        ("odd extents", [24, 9, 40, 3, 1]),
        ("a long sum", [wide, 7, wide, 3, 1]),
        ("many pixels", [wide / 2, fixture.scale(5, 28), wide / 2, 3, 1]),
        ("pointwise", [wide, 6, 16, 1, 1]),
        ("depthwise", [16, 11, 16, 5, 16]),
    ] {
        let f16 = |shape: &[usize], scale| tensors(rt, DType::F16, shape, scale);
        let (x, bias) = (f16(&[1, channels, side, side], 1.0), f16(&[filters], 1.0));
        let w = f16(&[filters, channels / groups, taps, taps], 0.05);
        let (residual, gain) = (f16(&[1, filters, side, side], 1.0), f16(&[filters, 1, 1], 1.0));
        check(fixture, rt, case, |i| {
            let conv = rt.conv(&x[i], &w[i]).padding([taps / 2; 2]).groups(groups).bias(&bias[i]);
            conv.residual(&residual[i]).epilogue(|y| y * &gain[i]).submit().unwrap()
        });
    }
}

fn products_share_launches(fixture: &Fixture) {
    let rt = &runtime(fixture);
    let [a, b] = [[32, 64], [48, 64]].map(|shape| tensors(rt, DType::BF16, &shape, 0.5));
    check(fixture, rt, "a factor for each task", |i| {
        let b = b[i].permute([1, 0]).unwrap();
        rt.gemm(&a[i], &b).alpha(1.0 + i as f64 / 8.0).submit().unwrap()
    });
}

fn recurrent_networks_share_launches(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().lanes(2).rnn_graph_limit(0));
    for (cell, inputs, layers) in [(Cell::Gru, 8, 2), (Cell::Lstm, fixture.scale(8, 256), 1)] {
        let spec = RnnSpec::new(cell, inputs, inputs).layers(layers).bidirectional(layers > 1);
        let flat = tensors(rt, DType::F16, &[spec.weight_count().unwrap()], 0.1);
        let x = tensors(rt, DType::F16, &[5, 2, inputs], 1.0);
        check(fixture, rt, &format!("{spec:?}"), |i| {
            let weights = RnnWeights::new(spec, &flat[i]).unwrap();
            rt.rnn(&x[i], &weights).lengths([5, 1 + i % 4]).submit().unwrap().output
        });
    }
}

fn element_wise_ops_share_launches(fixture: &Fixture) {
    let rt = &runtime(fixture);
    let (x, row) = (tensors(rt, DType::F32, &[40, 56], 2.0), tensors(rt, DType::F32, &[56], 1.0));
    check(fixture, rt, "add", |i| rt.add(&x[i], &row[i]).submit().unwrap());
    check(fixture, rt, "copy", |i| rt.copy(&x[i].slice(1, 0..56, 3).unwrap()).submit().unwrap());
    check(fixture, rt, "tanh", |i| rt.tanh(&x[i]).submit().unwrap());
    check(fixture, rt, "sum", |i| rt.sum(&x[i], [0]).submit().unwrap());
    check(fixture, rt, "softmax", |i| rt.softmax(&x[i], 1).submit().unwrap());
}

fn interleaved_chains_stay_together(fixture: &Fixture) {
    let rt = &runtime(fixture);
    let starts = Vec::from_iter((0..12).map(|i| constant(rt, 10 + 90 * (i % 2), i as f32)));
    let chain =
        |start: &Tensor| (0..3).fold(start.clone(), |x, _| rt.add(&x, &x).submit().unwrap());
    starts.iter().for_each(|start| drop(chain(start)));
    until_shared(fixture, 36, || {
        let (ends, shared) = with_backlog(fixture, rt, || Vec::from_iter(starts.iter().map(chain)));
        for (index, end) in ends.iter().enumerate() {
            assert_eq!(read(end), vec![8.0 * index as f32; end.len()]);
        }
        shared
    });
}

fn a_task_that_is_skipped_leaves_the_others_alone(fixture: &Fixture) {
    let rt = &runtime(fixture);
    let [good, bad] = [1.0, 1.0].map(|value| constant(rt, 4, value));
    rt.custom(&host_op("fails", || Err("no".into()))).updates(&bad).submit().unwrap();
    until_shared(fixture, 3, || {
        let (sums, shared) = with_backlog(fixture, rt, || {
            let unwanted = rt.scope();
            let sums = [(&unwanted, &good), (rt, &good), (rt, &bad), (rt, &good), (rt, &good)]
                .map(|(scope, x)| scope.add(x, x).submit().unwrap());
            unwanted.cancel();
            sums
        });
        let outcomes = sums.map(|sum| rt.read::<f32>(&sum).wait());
        assert!(outcomes[0].as_ref().is_err_and(|it| it.to_string().contains("cancelled")));
        assert!(matches!(outcomes[2], Err(Error::Skipped { .. })));
        [1, 3, 4].iter().for_each(|&i| assert_eq!(outcomes[i].as_ref().unwrap(), &[2.0; 4]));
        shared
    });
}

#[test]
fn a_failed_launch_fails_only_its_own_task() {
    Fixture::run(Kind::Simulated, |fixture| {
        let rt = &runtime(fixture);
        let x = constant(rt, 4, 1.0);
        let (sums, shared) = with_backlog(fixture, rt, || {
            let error = DeviceError::Call { call: "a call", status: "odd".into() };
            // The launch of the second gate may still be to come, but either way an add fails.
            fixture.simulator().unwrap().fail(Call::Launch, 2, error);
            [(); 5].map(|()| rt.add(&x, &x).submit().unwrap())
        });
        let good =
            sums.iter().filter(|sum| sum.read::<f32>().wait().is_ok_and(|it| it == [2.0; 4]));
        assert_eq!((good.count(), shared), (4, 4));
    });
}

#[test]
fn launches_that_block_hold_up_no_task_of_their_plan() {
    Fixture::run(Kind::Simulated, |fixture| {
        let rt = &fixture.with_lanes(3);
        let x = constant(rt, 4, 1.0);
        let add = || rt.add(&x, &x).submit().unwrap();
        let stall = |()| fixture.simulator().unwrap().stall_launch(|| drop(add()));
        rt.flush().wait().unwrap();
        // After this, every lane's last launch was of this plan.
        drop([(); 3].map(stall));
        rt.flush().wait().unwrap();
        let _stalled = [(); 2].map(stall);
        gpulanes::block_on(add().ready()).unwrap().unwrap();
    });
}

fn a_long_successor_holds_up_no_other_chain(fixture: &Fixture) {
    let rt = &fixture.with_lanes(3);
    let (x, long, opening) = (constant(rt, 4, 1.0), Gate::new(fixture), Gate::new(fixture));
    x.ready().wait().unwrap();
    opening.occupy(rt);
    let sums = [(); 4].map(|()| rt.add(&x, &x).submit().unwrap());
    let held = long.hold(rt, &sums[0]);
    let ends = Vec::from_iter(sums[1..].iter().map(|sum| rt.add(sum, sum).submit().unwrap()));
    drop(opening);
    ends.iter().for_each(|end| assert_eq!(read(end), [4.0; 4]));
    assert!(!held.is_finished());
}

fn every_task_is_in_the_trace(fixture: &Fixture) {
    let rt = &runtime(fixture);
    let x = constant(rt, 4, 1.0);
    let add = || drop(rt.add(&x, &x).submit().unwrap());
    until_shared(fixture, 6, || {
        let (tracing, shared) = with_backlog(fixture, rt, || {
            add();
            let tracing = rt.trace().unwrap();
            (0..5).for_each(|_| add());
            tracing
        });
        assert_eq!(tracing.finish().tasks(), 5);
        shared
    });
}

fn deterministic_and_urgent_tasks_go_alone(fixture: &Fixture) {
    let deterministic = fixture.runtime(Runtime::builder().lanes(2).deterministic(true));
    for scope in [deterministic.scope(), runtime(fixture).with_priority(Priority::Urgent)] {
        let x = constant(&scope, 4, 1.0);
        let add = |_| scope.add(&x, &x).submit().unwrap();
        let (sums, shared) = with_backlog(fixture, &scope, || Vec::from_iter((0..TASKS).map(add)));
        assert_eq!((read(&sums[TASKS - 1]), shared), (vec![2.0; 4], 0));
    }
}
