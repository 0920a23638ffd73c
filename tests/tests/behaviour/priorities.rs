//! Urgent tasks: their order, their reserved lanes, their room in the queue, and the spread of
//! urgency to their predecessors.

use gpulanes::{DType, Error, Priority, Runtime, Scope, Token, TrySubmitError};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Gate, IssueLog, on_every_device, wait_until};

on_every_device!(
    an_urgent_task_goes_ahead_of_the_queue,
    the_reserved_lane_serves_urgent_work_alone,
    urgent_tasks_have_room_when_the_queue_is_full,
    urgency_spreads_along_every_edge,
    urgency_spreads_to_other_devices,
    a_long_urgent_task_blocks_no_other,
    a_normal_chain_yields_to_an_urgent_task,
);

fn with_reserved_lane(fixture: &Fixture) -> (Runtime, Scope) {
    let rt = fixture.runtime(Runtime::builder().lanes(2).urgent_lanes(1));
    let urgent = rt.with_priority(Priority::Urgent);
    (rt, urgent)
}

fn an_urgent_task_goes_ahead_of_the_queue(fixture: &Fixture) {
    let (rt, log) = (fixture.with_lanes(2), IssueLog::default());
    let gates = [Gate::new(fixture), Gate::new(fixture)];
    gates.iter().for_each(|gate| drop(gate.task(&rt).submit().unwrap()));
    wait_until(|| rt.stats().queued_tasks == 0);
    let rest = rt.scope();
    (0..100).for_each(|_| drop(log.task(&rest, "normal").submit().unwrap()));
    log.task(&rest.with_priority(Priority::Urgent), "urgent").submit().unwrap();
    let [first, _second] = gates;
    drop(first);
    rest.flush().wait().unwrap();
    assert_eq!((log.entries()[0], log.entries().len()), ("urgent", 101));
}

fn the_reserved_lane_serves_urgent_work_alone(fixture: &Fixture) {
    let ((rt, urgent), gate) = (with_reserved_lane(fixture), Gate::new(fixture));
    gate.occupy(&rt);
    let unrelated = constant(&rt, 1, 0.0);
    let x = urgent.upload([1f32], [1]).unwrap();
    let sum = (0..50).fold(x.clone(), |sum, _| urgent.add(&sum, &x).submit().unwrap());
    let successor = rt.add(&sum, &sum).submit().unwrap();
    assert_eq!(urgent.read::<f32>(&sum).wait().unwrap(), [51.0]);
    let stats = rt.stats();
    assert_eq!((stats.urgent_lanes[0].tasks, stats.queued_tasks), (50, 2));
    drop(gate);
    assert_eq!([read(&unrelated), read(&successor)], [[0.0], [102.0]]);
    assert_eq!(rt.stats().urgent_lanes[0].tasks, 50);
}

fn urgent_tasks_have_room_when_the_queue_is_full(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(2).urgent_lanes(1).queue_capacity(4));
    let (urgent, gate) = (rt.with_priority(Priority::Urgent), Gate::new(fixture));
    let x = constant(&rt, 1, 1.0);
    gate.hold(&rt, &x);
    wait_until(|| rt.stats().pending_tasks == 1);
    let reads = [(); 7].map(|()| x.read::<f32>());
    assert!(matches!(rt.full(DType::F32, [1], 0.0).try_submit(), Err(TrySubmitError::Busy(_))));
    let y = urgent.full(DType::F32, [1], 2.0).try_submit().unwrap();
    assert_eq!(urgent.read::<f32>(&y).wait().unwrap(), [2.0]);

    wait_until(|| rt.stats().pending_tasks == 8);
    let accepted = (0..100).take_while(|_| urgent.fill(&x, 3.0).try_submit().is_ok()).count();
    assert_eq!(accepted, 4, "the reserve is bounded too");
    drop(gate);
    assert!(reads.into_iter().all(|reading| reading.wait().unwrap() == [1.0]));
}

/// All normal lanes are blocked, so a task finishes only if it has become urgent.
fn urgency_spreads_along_every_edge(fixture: &Fixture) {
    let ((rt, urgent), gate) = (with_reserved_lane(fixture), Gate::new(fixture));
    let [overwritten, first] = [1.0, 2.0].map(|value| constant(&rt, 1, value));
    rt.flush().wait().unwrap();
    gate.occupy(&rt);
    let (token, log) = (Token::new(), IssueLog::default());
    let unrelated: Vec<_> = (0..20).map(|_| constant(&rt, 1, 0.0)).collect();
    let source = (0..500).fold(first, |x, _| rt.copy(&x).submit().unwrap());
    let reader = rt.copy(&overwritten).submit().unwrap();
    log.task(&rt.writing(&token), "token").submit().unwrap();
    urgent.reading(&token).copy(&source).overwrite(&overwritten).submit().unwrap();

    assert_eq!([read(&overwritten), read(&reader)], [[2.0], [1.0]]);
    assert_eq!((log.entries(), rt.stats().queued_tasks), (vec!["token"], unrelated.len()));
}

fn urgency_spreads_to_other_devices(fixture: &Fixture) {
    let second = fixture.device(Runtime::builder().lanes(1));
    let rt = fixture.runtime(Runtime::builder().lanes(2).urgent_lanes(1).add_device(second));
    let (other, gate) = (rt.on(1).unwrap(), Gate::new(fixture));
    gate.occupy(&rt);
    let x = other.copy(&constant(&rt, 1, 1.0)).submit().unwrap();
    let sum = other.with_priority(Priority::Urgent).add(&x, &x).submit().unwrap();
    assert_eq!(read(&sum), [2.0]);
}

fn a_long_urgent_task_blocks_no_other(fixture: &Fixture) {
    let ((rt, urgent), gate) = (with_reserved_lane(fixture), Gate::new(fixture));
    let long = gate.task(&urgent).submit().unwrap();
    wait_until(|| rt.stats().urgent_lanes[0].tasks == 1);
    assert_eq!(read(&constant(&urgent, 1, 1.0)), [1.0]);
    assert!(!long.is_finished());
}

fn a_normal_chain_yields_to_an_urgent_task(fixture: &Fixture) {
    let (rt, log) = (fixture.with_lanes(2), IssueLog::default());
    let x = constant(&rt, 1, 0.0);
    x.ready().wait().unwrap();
    let (blocker, first, second) = (Gate::new(fixture), Gate::new(fixture), Gate::new(fixture));
    blocker.task(&rt).submit().unwrap();
    let rest = rt.scope();
    first.hold(&rest, &x);
    second.hold(&rest, &x);
    (0..20).for_each(|_| drop(log.task(&rest, "chain").updates(&x).submit().unwrap()));
    wait_until(|| rt.stats().queued_tasks <= 21);
    log.task(&rest.with_priority(Priority::Urgent), "urgent").submit().unwrap();
    drop((second, first));
    rest.flush().wait().unwrap();
    assert_eq!(log.entries()[0], "urgent");
}

#[test]
fn normal_and_urgent_lanes_share_one_limit() {
    let error = Runtime::builder().lanes(60).urgent_lanes(3).build().unwrap_err();
    assert!(matches!(error, Error::TooLarge { value: 3, limit: 2, .. }), "{error}");
}
