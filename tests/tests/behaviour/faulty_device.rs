//! Device faults, which only the simulated device can inject.

use std::sync::Arc;

use gpulanes::ops::CustomOp;
use gpulanes::{DType, Error, Runtime};
use gpulanes_device::DeviceError;
use gpulanes_tests::sim::{Call, Simulator};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Gate, Kind};

fn fatal() -> DeviceError {
    DeviceError::Fatal { call: "a call", status: "the card fell off".into() }
}

#[test]
fn a_lost_device_resolves_every_future() {
    for call in [Call::Launch, Call::Record, Call::IsFinished] {
        let simulator = Simulator::new(0);
        let rt = Runtime::builder().backend(Arc::new(simulator.clone())).build().unwrap();
        let x = constant(&rt, 4, 1.0);
        x.ready().wait().unwrap();
        // No `add` that is submitted from here on finishes until it is released.
        simulator.hold("add");
        let mut reads: Vec<_> =
            (0..100).map(|_| rt.add(&x, &x).submit().unwrap().read::<f32>()).collect();
        simulator.fail(call, 0, fatal());
        reads.push(rt.upload([1f32], [1]).map_or_else(|_| x.read(), |tensor| tensor.read()));
        simulator.release("add");
        let outcomes: Vec<_> = reads.into_iter().map(|reading| reading.wait()).collect();
        let is_lost = |error: &Error| matches!(error, Error::DeviceLost { reason, .. } if reason.contains("fell off"));
        assert!(outcomes.iter().all(|read| read.as_ref().err().is_none_or(is_lost)), "{call:?}");
        assert!(outcomes.iter().any(Result::is_err) && is_lost(&rt.copy(&x).submit().unwrap_err()));
        rt.shutdown(None).unwrap();
        assert_eq!(simulator.counts().resources, 0);
    }
}

#[test]
fn a_launch_that_fails_fails_its_task_alone() {
    Fixture::run(Kind::Simulated, |fixture| {
        let rt = fixture.with_lanes(1);
        let refused = DeviceError::Call { call: "a launch", status: "too many blocks".into() };
        fixture.simulator().unwrap().fail(Call::Launch, 0, refused);
        let error = constant(&rt, 1, 1.0).ready().wait().unwrap_err().to_string();
        assert!(error.starts_with("`fill`") && error.ends_with("too many blocks"), "{error}");
        assert_eq!(read(&constant(&rt, 1, 2.0)), [2.0]);
    });
}

#[test]
fn memory_that_the_system_refuses_is_a_recoverable_error() {
    Fixture::run(Kind::Simulated, |fixture| {
        let rt = fixture.with_lanes(1);
        let refused = DeviceError::Call { call: "mapping", status: "no pages".into() };
        fixture.simulator().unwrap().fail(Call::Map, 0, refused);
        let request = rt.full(DType::F32, [1 << 20], 1.0);
        assert!(matches!(request.clone().submit(), Err(Error::OutOfMemory { .. })));
        assert_eq!(read(&request.submit().unwrap()), vec![1.0; 1 << 20]);
    });
}

#[test]
fn a_half_built_device_frees_what_it_got() {
    let simulator = Simulator::new(0);
    simulator.fail(Call::OpenStreams, 0, DeviceError::OutOfMemory { call: "making a stream" });
    let error = Runtime::builder().backend(Arc::new(simulator.clone())).build().unwrap_err();
    assert_eq!(error.to_string(), "making a stream ran out of memory");
    assert_eq!(simulator.counts().resources, 0);
}

#[test]
fn the_last_handle_frees_the_device_only_after_its_queue() {
    Fixture::run(Kind::Simulated, |fixture| {
        let rt = fixture.unowned_runtime(Runtime::builder());
        let (simulator, gate) = (fixture.simulator().unwrap(), Gate::new(fixture));
        let all = simulator.counts().resources;
        gate.hold(&rt, &constant(&rt, 1, 0.0));
        drop(rt);
        assert_eq!(simulator.counts().resources, all);
        drop(gate);
        while simulator.counts().resources > 0 {
            std::thread::yield_now();
        }
    });
}

#[test]
fn an_op_outlives_work_whose_end_can_no_longer_be_seen() {
    let simulator = Simulator::new(0);
    let rt = Runtime::builder().backend(Arc::new(simulator.clone())).build().unwrap();
    let owned = Arc::new(());
    let weak = Arc::downgrade(&owned);
    let op = CustomOp::new("owner").on_cpu(move |_| {
        drop(owned.clone());
        Ok(())
    });
    simulator.fail(
        Call::IsFinished,
        0,
        DeviceError::Call { call: "a query", status: "odd".into() },
    );
    let outcome = rt.custom(&op).submit().unwrap().wait();
    drop(op);
    assert!(matches!(outcome, Err(Error::DeviceLost { .. })) && weak.upgrade().is_some());
}
