//! A task's failure reaches the tasks that read its output, and no others.
#![allow(unsafe_code, reason = "gives failing ops a CUDA body")]

use gpulanes::ops::{BodyError, CustomOp};
use gpulanes::{Error, Runtime};
use gpulanes_tests::values::{constant, is_pending, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};

on_every_device!(
    readers_of_a_panic_are_skipped_and_all_else_runs,
    an_error_marks_only_its_region,
    a_skipped_task_completes_after_its_predecessors,
    a_flush_reports_each_failure_to_its_scope_once,
    no_flush_misses_a_failure_among_very_many,
);

/// An op that runs `body` on any device, and enqueues nothing.
pub fn host_op(
    name: &str,
    body: impl Fn() -> Result<(), BodyError> + Clone + Send + Sync + 'static,
) -> CustomOp {
    let on_cpu = body.clone();
    // SAFETY: the body touches no memory, and no test lets it succeed with an overwritten operand.
    unsafe { CustomOp::new(name).on_cpu(move |_| on_cpu()).on_cuda(move |_| body()) }
}

fn failing() -> CustomOp {
    host_op("failing", || Err("no luck".into()))
}

fn readers_of_a_panic_are_skipped_and_all_else_runs(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let x = constant(&rt, 4, 1.0);
    let earlier_reader = rt.copy(&x).submit().unwrap();
    let a = rt.custom(&host_op("A", || panic!("A is broken"))).overwrites(&x);
    let (line, future) = (line!(), a.submit().unwrap());
    drop(future);
    let b = rt.add(&x, &x).submit().unwrap();
    let further = rt.copy(&b).submit().unwrap();
    let c = constant(&rt, 4, 3.0);
    rt.fill(&x, 4.0).submit().unwrap();

    for outcome in [b.ready().wait(), further.read::<f32>().wait().map(drop)] {
        let Err(Error::Skipped { origin, reason, .. }) = outcome else { panic!("{outcome:?}") };
        assert_eq!(
            (&*origin.name, origin.location.file(), origin.location.line()),
            ("A", file!(), line)
        );
        assert!(reason.contains("A is broken"), "{reason}");
    }
    assert_eq!([read(&earlier_reader), read(&c), read(&x)], [[1.0; 4], [3.0; 4], [4.0; 4]]);
    assert!(matches!(rt.flush().wait(), Err(Error::Failed { task, .. }) if task.name == "A"));
    rt.flush().wait().unwrap();
}

fn an_error_marks_only_its_region(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let x = constant(&rt, 6, 1.0);
    let part = |start, len| x.narrow(0, start, len).unwrap();
    rt.custom(&failing()).updates(&part(2, 4)).submit().unwrap();
    rt.fill(&part(4, 2), 2.0).submit().unwrap();
    rt.fill(&part(3, 1), 2.0).accumulate(&part(3, 1)).submit().unwrap();
    assert_eq!([read(&part(0, 2)), read(&part(4, 2))], [[1.0; 2], [2.0; 2]]);
    assert!(
        matches!(part(2, 1).ready().wait(), Err(Error::Failed { reason, .. }) if reason == "no luck")
    );
    assert!(matches!(part(3, 1).ready().wait(), Err(Error::Skipped { .. })));
    assert!(x.read::<f32>().wait().is_err());
}

fn a_skipped_task_completes_after_its_predecessors(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(3));
    let [bad, shared, slow] = [0.0, 1.0, 0.0].map(|value| constant(&rt, 4, value));
    rt.custom(&failing()).updates(&bad).submit().unwrap().wait().unwrap_err();
    let gate = Gate::new(fixture);
    gate.hold(&rt, &slow);
    rt.copy(&shared).overwrite(&slow).submit().unwrap();
    // The fill is ordered after the slow reader only through the copy that is skipped.
    rt.copy(&bad).overwrite(&shared).submit().unwrap();
    let mut skipped = shared.ready();
    rt.fill(&shared, 2.0).submit().unwrap();
    read(&constant(&rt, 1, 0.0));
    assert!(is_pending(&mut skipped));
    drop(gate);
    assert_eq!([read(&slow), read(&shared)], [[1.0; 4], [2.0; 4]]);
    assert!(matches!(skipped.wait(), Err(Error::Skipped { .. })));
}

fn a_flush_reports_each_failure_to_its_scope_once(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (failing_scope, other_scope) = (rt.scope(), rt.scope());
    let before = failing_scope.flush();
    for _ in 0..500 {
        failing_scope.custom(&failing()).submit().unwrap();
    }
    constant(&other_scope, 1, 0.0);
    assert!(failing_scope.flush().wait().is_err() && rt.flush().wait().is_err());
    for flush in [before, other_scope.flush(), failing_scope.flush(), rt.flush()] {
        flush.wait().unwrap();
    }
}

fn no_flush_misses_a_failure_among_very_many(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let flushes = [100, 1, 100].map(|count| {
        for _ in 0..count {
            rt.custom(&failing()).submit().unwrap().wait().unwrap_err();
        }
        rt.flush()
    });
    assert!(flushes.into_iter().all(|flush| flush.wait().is_err()));
}
