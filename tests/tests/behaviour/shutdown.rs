//! Any order of shutdown and drops works, on any thread.

use std::sync::{Arc, mpsc};

use gpulanes::{Error, Runtime};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};
use parking_lot::Mutex;

use crate::failures::host_op;

on_every_device!(
    shutdown_drains_the_queue_and_then_refuses,
    tensors_outlive_their_runtime,
    a_body_cannot_block_on_its_own_runtime,
    a_body_may_drop_the_last_handle,
);

fn shutdown_drains_the_queue_and_then_refuses(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let one = constant(&rt, 1, 1.0);
    let sum = (0..500).fold(one.clone(), |sum, _| rt.add(&sum, &one).submit().unwrap());
    let reading = sum.read::<f32>();
    rt.shutdown(None).unwrap();
    assert_eq!(rt.stats().pending_tasks, 0);
    assert_eq!(reading.wait().unwrap(), [501.0]);
    let image = one.reshape([1, 1, 1]).unwrap();
    for outcome in [rt.conv(&image, &image).submit().map(drop), sum.read::<f32>().wait().map(drop)]
    {
        assert!(matches!(outcome, Err(Error::ShutDown)), "{outcome:?}");
    }
    assert_eq!(rt.trim().unwrap(), 0);
    assert!(fixture.simulator().is_none_or(|simulator| simulator.counts().resources == 0));
}

fn tensors_outlive_their_runtime(fixture: &Fixture) {
    let rt = fixture.unowned_runtime(Runtime::builder());
    let tensor = constant(&rt, 2, 3.0);
    drop(rt);
    assert_eq!(read(&tensor), [3.0; 2]);
}

fn a_body_cannot_block_on_its_own_runtime(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let (tensor, (report, reported)) = (constant(&rt, 1, 1.0), mpsc::channel());
    let (inner, target) = (rt.clone(), tensor.clone());
    let op = host_op("impatient", move || {
        inner.fill(&target, 2.0).submit()?;
        let waits = [
            target.ready().wait(),
            inner.flush().wait(),
            inner.trim().map(drop),
            inner.shutdown(None),
        ];
        Ok(report.send(waits)?)
    });
    rt.custom(&op).submit().unwrap().wait().unwrap();
    assert!(reported.recv().unwrap().iter().all(|wait| matches!(wait, Err(Error::WouldDeadlock))));
    assert_eq!(read(&tensor), [2.0]);
}

fn a_body_may_drop_the_last_handle(fixture: &Fixture) {
    let rt = fixture.unowned_runtime(Runtime::builder().lanes(1));
    let (token, gate, (report, reported)) =
        (constant(&rt, 1, 0.0), Gate::new(fixture), mpsc::channel());
    // The body reports only once the test has given up its own handles.
    let last = Arc::new(Mutex::new(Some(rt.clone())));
    let (slot, test_holds_handles) = (last.clone(), last.lock());
    let op = host_op("closer", move || {
        drop(slot.lock().take());
        Ok(report.send(())?)
    });
    gate.hold(&rt, &token);
    rt.custom(&op).reads(&token).submit().unwrap();
    drop((rt, token, op, test_holds_handles, gate));
    reported.recv().unwrap();
    assert!(reported.recv().is_err(), "the op is dropped once its task has finished");
}
