//! Tasks that are cancelled by their scope, by a deadline or by a shutdown.

use std::thread;
use std::time::{Duration, Instant};

use gpulanes::{DType, Error, Runtime, TrySubmitError};
use gpulanes_tests::values::{constant, read, scalar};
use gpulanes_tests::{Fixture, Gate, IssueLog, on_every_device, wait_until};

on_every_device!(
    a_cancelled_scope_runs_nothing_more,
    a_cancelled_task_keeps_its_place_in_the_order,
    a_long_chain_stays_on_the_host_and_can_be_cancelled,
    cancellation_and_deadlines_end_a_blocked_submit,
    a_task_that_is_late_does_not_run,
    a_cancellation_stays_inside_its_scope,
    requests_that_time_out_leak_nothing,
    a_shutdown_gives_up_at_its_deadline,
);

fn origin(error: &Error) -> Option<&str> {
    match error {
        Error::Cancelled { task, .. } | Error::DeadlineExceeded { task, .. } => {
            task.as_ref().map(|task| &*task.name)
        }
        _ => panic!("{error}"),
    }
}

fn a_cancelled_scope_runs_nothing_more(fixture: &Fixture) {
    let (rt, gate, log) = (fixture.with_lanes(2), Gate::new(fixture), IssueLog::default());
    gate.occupy(&rt);
    let (request, other) = (rt.scope(), rt.scope());
    let inner = request.scope();
    let tasks = [&request, &inner].map(|scope| log.task(scope, "unwanted").submit().unwrap());
    let x = constant(&inner, 1, 1.0);
    let reader = other.add(&x, &x).submit().unwrap();
    log.task(&other, "wanted").submit().unwrap();
    request.cancel();
    let refusal = log.task(&inner, "later").submit().unwrap_err();
    assert_eq!(refusal.to_string(), "the scope was cancelled");
    drop(gate);

    for task in tasks {
        assert!(
            matches!(task.wait(), Err(error @ Error::Cancelled { .. }) if origin(&error) == Some("unwanted"))
        );
    }
    let error = scalar(&reader).unwrap_err();
    assert!(origin(&error) == Some("fill") && error.to_string().contains("values.rs"), "{error}");
    assert!(request.flush().wait().is_err() && other.flush().wait().is_err());
    assert_eq!(log.entries(), ["wanted"]);
    assert_eq!(read(&rt.fill(&x, 5.0).submit().unwrap()), [5.0], "an overwrite clears the mark");
    let stats = rt.stats();
    assert_eq!((stats.cancelled_tasks, stats.failed_tasks), (5, 0));
}

/// The second fill has an edge only to the cancelled task, so that task must still wait for the
/// slow reader.
fn a_cancelled_task_keeps_its_place_in_the_order(fixture: &Fixture) {
    let rt = fixture.with_lanes(4);
    let [shared, slow] = [1.0, 0.0].map(|value| constant(&rt, 64, value));
    let (gate, request) = (Gate::new(fixture), rt.scope());
    gate.hold(&rt, &slow);
    gate.hold(&rt, &slow);
    rt.copy(&shared).overwrite(&slow).submit().unwrap();
    let cancelled = request.fill(&shared, 2.0).submit().unwrap().ready();
    request.cancel();
    rt.fill(&shared, 3.0).submit().unwrap();
    assert_eq!(read(&constant(&rt, 1, 0.0)), [0.0]);
    assert!(!cancelled.is_finished() && !shared.ready().is_finished());
    drop(gate);
    assert!(matches!(cancelled.wait(), Err(Error::Cancelled { .. })));
    assert_eq!([read(&slow), read(&shared)], [[1.0; 64], [3.0; 64]]);
    rt.flush().wait().expect("an outer scope does not report the cancellation");
}

fn a_long_chain_stays_on_the_host_and_can_be_cancelled(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (x, gate, request) = (constant(&rt, 1, 0.0), Gate::new(fixture), rt.scope());
    let chain: Vec<_> = (0..20).map(|_| gate.hold(&request, &x)).collect();
    wait_until(|| rt.stats().queued_tasks < 20);
    assert_eq!(read(&constant(&rt, 1, 0.0)), [0.0]);
    request.cancel();
    drop(gate);
    let ran = chain.into_iter().filter_map(|task| task.wait().ok()).count();
    assert!((1..=2).contains(&ran), "{ran} ran");
}

fn cancellation_and_deadlines_end_a_blocked_submit(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().queue_capacity(1));
    let (x, gate, request) = (constant(&rt, 1, 1.0), Gate::new(fixture), rt.scope());
    gate.hold(&rt, &x);
    thread::scope(|threads| {
        let far = request.with_deadline(Instant::now() + Duration::from_secs(3600));
        let blocked = threads.spawn(move || far.full(DType::F32, [1], 2.0).submit());
        let waiters = [30, 10, 20].map(|millis| {
            let scope = rt.with_deadline(Instant::now() + Duration::from_millis(millis));
            threads.spawn(move || scope.full(DType::F32, [1], 2.0).submit())
        });
        for waiter in waiters {
            assert!(matches!(
                waiter.join().unwrap(),
                Err(Error::DeadlineExceeded { task: None, .. })
            ));
        }
        assert!(!blocked.is_finished());
        request.cancel();
        assert!(matches!(blocked.join().unwrap(), Err(Error::Cancelled { task: None, .. })));
    });
}

fn a_task_that_is_late_does_not_run(fixture: &Fixture) {
    let (rt, gate, log) = (fixture.with_lanes(2), Gate::new(fixture), IssueLog::default());
    gate.occupy(&rt);
    let far = Instant::now() + Duration::from_secs(3600);
    let (short_deadline, late) = std::iter::repeat_with(|| {
        let scope = rt.with_deadline(Instant::now() + Duration::from_millis(5)).with_deadline(far);
        Some((scope.clone(), log.task(&scope, "late").submit().ok()?))
    })
    .find_map(|accepted| accepted)
    .unwrap();
    let in_time = log.task(&rt.with_deadline(far), "in time").submit().unwrap();
    wait_until(|| {
        let outcome = short_deadline.empty(DType::F32, [1]).try_submit();
        matches!(outcome, Err(TrySubmitError::Refused(Error::DeadlineExceeded { .. })))
    });
    drop(gate);
    let error = late.wait().unwrap_err();
    assert!(origin(&error) == Some("late") && error.to_string().ends_with("missed its deadline"));
    in_time.wait().unwrap();
    assert_eq!(log.entries(), ["in time"]);
    assert!(short_deadline.flush().wait().is_err() && rt.flush().wait().is_ok());
}

fn a_cancellation_stays_inside_its_scope(fixture: &Fixture) {
    let (rt, gate) = (fixture.with_lanes(2), Gate::new(fixture));
    gate.occupy(&rt);
    let request = rt.scope();
    let x = constant(&request, 1, 1.0);
    request.host_task("reader", |_| Ok(())).unwrap().reads(&x).submit().unwrap();
    request.cancel();
    rt.record().cancel();
    drop(gate);
    rt.flush().wait().and(rt.health()).unwrap();
    rt.cancel();
    assert!(matches!(rt.health(), Err(Error::Cancelled { .. })));
}

/// Each request times out, because the gate blocks the weights that it reads. Half of them are then
/// cancelled, and the others run although nobody waits for their result.
fn requests_that_time_out_leak_nothing(fixture: &Fixture) {
    const AT_ONCE: usize = 100;
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let [weights, total] = [1.0, 0.0].map(|value| constant(&rt, 256, value));
    rt.flush().wait().unwrap();
    let baseline = rt.stats().live_bytes;
    let executor = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    for _ in 0..10_000 / AT_ONCE {
        let gate = Gate::new(fixture);
        gate.hold(&rt, &weights);
        let request = |number: usize| {
            let (scope, weights, total) = (rt.scope(), weights.clone(), total.clone());
            executor.spawn(async move {
                let work = async {
                    let x = scope.prepare_upload(vec![2f32; 256], [256]).submit_async().await?;
                    let y = scope.add(&x, &weights).submit_async().await?;
                    Ok::<_, Error>((scope.prepare_read::<f32>(&y).submit_async().await?, y))
                };
                let (reading, y) = work.await.unwrap();
                assert!(tokio::time::timeout(Duration::from_millis(1), reading).await.is_err());
                match number % 2 {
                    0 => scope.cancel(),
                    _ => drop(scope.copy(&y).accumulate(&total).submit_async().await.unwrap()),
                }
            })
        };
        for request in Vec::from_iter((0..AT_ONCE).map(request)) {
            executor.block_on(request).unwrap();
        }
        std::mem::forget(weights.read::<f32>());
        drop(gate);
        rt.flush().wait().unwrap();
    }
    assert_eq!(read(&total), [15_000.0; 256]);
    let stats = rt.stats();
    assert_eq!((stats.live_bytes, stats.retired_bytes, stats.pending_tasks), (baseline, 0, 0));
}

fn a_shutdown_gives_up_at_its_deadline(fixture: &Fixture) {
    let (rt, gate, log) = (fixture.with_lanes(2), Gate::new(fixture), IssueLog::default());
    rt.health().unwrap();
    gate.occupy(&rt);
    let queued = log.task(&rt, "queued").submit().unwrap();
    let error = rt.shutdown(Instant::now() + Duration::from_millis(5)).unwrap_err();
    assert!(matches!(error, Error::ShutdownLate { unfinished: 3, .. }), "{error}");
    for outcome in [rt.health(), log.task(&rt, "later").submit().map(drop), rt.on_host().map(drop)]
    {
        assert!(matches!(outcome, Err(Error::ShutDown)), "{outcome:?}");
    }
    drop(gate);
    assert!(matches!(queued.wait(), Err(Error::Cancelled { .. })));
    rt.shutdown(None).unwrap();
    assert_eq!(log.entries(), [""; 0]);

    let (rt, log) = (fixture.with_lanes(2), IssueLog::default());
    (0..100).for_each(|_| drop(log.task(&rt, "in time").submit().unwrap()));
    rt.shutdown(Instant::now() + Duration::from_secs(3600)).unwrap();
    assert_eq!(log.entries().len(), 100);
}
