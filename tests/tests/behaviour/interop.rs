//! Memory that is imported from other code or exported to it.
#![allow(unsafe_code, reason = "acts as the other CUDA code")]

use std::sync::Arc;

use cudarc::driver::{CudaContext, DevicePtr, result};
use gpulanes::ops::{CudaEvent, DevicePointer};
use gpulanes::{DType, Error, Layout, Runtime, Scope, Tensor};
use gpulanes_tests::values::{constant, is_pending, read};
use gpulanes_tests::{Fixture, Gate, Kind, on_every_device, wait_until};

on_every_device!(
    an_owner_outlives_every_task_on_its_memory,
    a_graph_and_another_device_may_use_imported_memory,
    exported_memory_outlives_its_tensor_and_its_runtime,
    a_writable_export_follows_readers_and_counts_as_a_write,
    bad_imports_and_exports_are_refused,
);

fn host_pointer(address: usize) -> DevicePointer {
    DevicePointer::from_ptr(std::ptr::with_exposed_provenance_mut(address))
}

/// Imports a copy of `values` that other code has made. Its owner holds a clone of `tracker`, whose
/// count shows when the owner is dropped.
fn import(fixture: &Fixture, scope: &Scope, values: &[f32], tracker: &Arc<()>) -> Tensor {
    let (pointer, ready, owner): (_, _, Box<dyn Send>) = if fixture.kind == Kind::Cuda {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let memory = stream.clone_htod(values).unwrap();
        let (address, event) = (memory.device_ptr(&stream).0, stream.record_event(None).unwrap());
        let ready = CudaEvent::from_ptr(event.cu_event().cast());
        (host_pointer(address as usize), Some(ready), Box::new((memory, event)))
    } else {
        let mut memory = values.to_vec();
        (DevicePointer::from_ptr(memory.as_mut_ptr().cast()), None, Box::new(memory))
    };
    // SAFETY: the owner has the memory and the event, and nothing else touches either.
    let import = unsafe {
        scope.import(pointer, DType::F32, [values.len()], ready, (owner, tracker.clone()))
    };
    import.submit().unwrap()
}

/// Runs `touch` on a copy of four exported elements, as other code would, and writes the copy back.
fn access_exported(
    fixture: &Fixture,
    exported: &gpulanes::ops::Exported,
    touch: impl FnOnce(&mut [f32; 4]),
) {
    let pointer = exported.pointer().as_ptr();
    if fixture.kind != Kind::Cuda {
        assert_eq!(exported.event(), None);
        // SAFETY: the export keeps the elements, and no task is using them.
        return touch(unsafe { &mut *pointer.cast() });
    }
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let (raw, event, mut values) = (stream.cu_stream(), exported.event().unwrap(), [0f32; 4]);
    // SAFETY: the export keeps the elements, and no task uses them once the stream has waited for
    // the event.
    unsafe {
        cudarc::driver::sys::cuStreamWaitEvent(raw, event.as_ptr().cast(), 0).result().unwrap();
        result::memcpy_dtoh_async(&mut values, pointer as u64, raw).unwrap();
        stream.synchronize().unwrap();
        touch(&mut values);
        result::memcpy_htod_async(pointer as u64, &values, raw).unwrap();
    }
    stream.synchronize().unwrap();
}

fn an_owner_outlives_every_task_on_its_memory(fixture: &Fixture) {
    let (rt, tracker) = (fixture.runtime(Runtime::builder().poison_memory(true)), Arc::new(()));
    let x = import(fixture, &rt, &[1.0, 2.0, 3.0, 4.0], &tracker);
    rt.add(&x, &x).overwrite(&x).submit().unwrap();
    assert_eq!((read(&x), rt.stats().live_bytes), (vec![2.0, 4.0, 6.0, 8.0], 0));

    let other_tracker = Arc::new(());
    let other = import(fixture, &rt, &[0.0], &other_tracker);
    other.ready().wait().unwrap();
    let (late, gate) = (constant(&rt, 2, 0.0), Gate::new(fixture));
    gate.hold(&rt, &late);
    rt.copy(&x.narrow(0, 2, 2).unwrap()).overwrite(&late).submit().unwrap();
    // Owners are dropped in order, so once the second is gone, the first would be gone too if
    // nothing held it.
    drop((x, other));
    wait_until(|| Arc::strong_count(&other_tracker) == 1);
    assert_eq!(Arc::strong_count(&tracker), 2);
    drop(gate);
    assert_eq!(read(&late), [6.0, 8.0]);
    wait_until(|| Arc::strong_count(&tracker) == 1);
}

fn a_graph_and_another_device_may_use_imported_memory(fixture: &Fixture) {
    let (rt, tracker) = (fixture.with_lanes(2), Arc::new(()));
    let (x, recording) = (import(fixture, &rt, &[1.0, 2.0], &tracker), rt.record());
    recording.add(&x, &x).overwrite(&x).submit().unwrap();
    let graph = recording.finish([]).submit().unwrap();
    (0..3).for_each(|_| drop(rt.replay(&graph, []).submit().unwrap()));
    let on_host = rt.on_host().unwrap().copy(&x).submit().unwrap();
    drop((x, graph));
    assert_eq!(read(&on_host), [8.0, 16.0]);
    wait_until(|| Arc::strong_count(&tracker) == 1);
}

fn exported_memory_outlives_its_tensor_and_its_runtime(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let x = rt.upload([1f32, 2.0, 3.0, 4.0], [4]).unwrap();
    let sum = rt.add(&x, &x).submit().unwrap();
    let exported = rt.export(&sum).writable().submit().unwrap().wait().unwrap();
    drop((x, sum));
    (0..100).for_each(|_| drop(constant(&rt, 4, 0.0)));
    access_exported(fixture, &exported, |values| assert_eq!(*values, [2.0, 4.0, 6.0, 8.0]));
    rt.trim().and(rt.shutdown(None)).unwrap();
    access_exported(fixture, &exported, |values| assert_eq!(*values, [2.0, 4.0, 6.0, 8.0]));
    drop(exported);
    assert!(fixture.simulator().is_none_or(|simulator| simulator.counts().resources == 0));
}

fn a_writable_export_follows_readers_and_counts_as_a_write(fixture: &Fixture) {
    let rt = fixture.with_lanes(4);
    let ([x, late], host) =
        ([1.0, 0.0].map(|value| constant(&rt, 4, value)), rt.on_host().unwrap());
    assert_eq!(read(&host.copy(&x).submit().unwrap()), [1.0; 4]);
    let gate = Gate::new(fixture);
    gate.hold(&rt, &late);
    gate.hold(&rt, &late);
    rt.copy(&x).overwrite(&late).submit().unwrap();
    rt.export(&x).submit().unwrap().wait().unwrap();
    let mut exporting = rt.export(&x).writable().submit().unwrap();
    assert!(is_pending(&mut exporting));
    drop(gate);
    let exported = exporting.wait().unwrap();
    access_exported(fixture, &exported, |values| *values = [5.0, 6.0, 7.0, 8.0]);
    assert_eq!(
        [read(&late), read(&host.copy(&x).submit().unwrap())],
        [[1.0; 4], [5.0, 6.0, 7.0, 8.0]]
    );

    rt.flush().wait().unwrap();
    drop(x);
    // SAFETY: the export keeps the memory and the event, and the tensor that it came from is gone.
    let again =
        unsafe { rt.import(exported.pointer(), DType::F32, [1, 2, 2], exported.event(), exported) };
    assert_eq!(read(&again.layout(Layout::ChannelsLast).submit().unwrap()), [5.0, 7.0, 6.0, 8.0]);
}

fn bad_imports_and_exports_are_refused(fixture: &Fixture) {
    let (rt, tracker) = (fixture.with_lanes(1), Arc::new(()));
    for address in [0, 0x1002, usize::MAX - 3] {
        // SAFETY: the import is refused, so the address is never used.
        let import =
            unsafe { rt.import(host_pointer(address), DType::F32, [2], None, tracker.clone()) };
        let error = import.submit().unwrap_err().to_string();
        assert_eq!(error, format!("import: {address:#x} cannot be the address of 8 bytes of f32"));
    }
    wait_until(|| Arc::strong_count(&tracker) == 1);

    let unwritten = rt.on_host().unwrap().empty(DType::F32, [1]).submit().unwrap();
    assert!(matches!(
        rt.on_host().unwrap().export(&unwritten).submit(),
        Err(Error::NeverWritten { .. })
    ));
    rt.host_task("failing", |_| Err("no".into())).unwrap().overwrites(&unwritten).submit().unwrap();
    let marked = rt.copy(&unwritten).submit().unwrap();
    assert!(matches!(rt.export(&marked).submit().unwrap().wait(), Err(Error::Skipped { .. })));
    assert!(matches!(rt.record().export(&marked).submit(), Err(Error::Recording { .. })));
}

/// A second runtime stands in for the other code, because neither runtime knows the other's
/// streams.
#[test]
fn events_order_work_across_streams_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let (consumer, producer) = (fixture.with_lanes(2), fixture.with_lanes(1));
        read(&consumer.copy(&constant(&consumer, 4, 0.0)).submit().unwrap());
        let (x, gate) = (constant(&producer, 4, 1.0), Gate::new(fixture));
        gate.hold(&producer, &x);
        producer.fill(&x, 2.0).submit().unwrap();
        let exported = producer.export(&x).submit().unwrap().wait().unwrap();
        // SAFETY: the export keeps the memory and the event, and nothing writes `x` after that.
        let import = unsafe {
            consumer.import(exported.pointer(), DType::F32, [4], exported.event(), exported)
        };
        let copy = consumer.copy(&import.submit().unwrap()).submit().unwrap();
        assert_eq!(read(&constant(&consumer, 1, 0.0)), [0.0]);
        assert!(!copy.ready().is_finished());
        drop(gate);
        assert_eq!(read(&copy), [2.0; 4]);
    });
}

#[test]
fn a_handover_orders_work_and_an_idle_drop_waits_for_every_stream_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let (consumer, producer) = (fixture.with_lanes(2), fixture.with_lanes(1));
        read(&consumer.copy(&constant(&consumer, 4, 0.0)).submit().unwrap());
        let other = constant(&consumer, 1 << 20, 0.0);
        let dropped = consumer.export(&other).submit().unwrap().wait().unwrap();
        consumer.flush().wait().unwrap();
        drop(other);
        let (x, gate) = (constant(&producer, 4, 1.0), Gate::new(fixture));
        gate.hold(&producer, &x);
        producer.fill(&x, 2.0).submit().unwrap();
        let exported = producer.export(&x).submit().unwrap().wait().unwrap();
        let handover = consumer.handover().unwrap().unwrap();
        // SAFETY: the handover keeps its stream.
        unsafe { exported.order_stream(handover.stream()) }.unwrap();
        let (pointer, ready) = (exported.pointer(), handover.record().unwrap());
        // SAFETY: the owner keeps the memory and the event, and nothing writes `x` after that.
        let import =
            unsafe { consumer.import(pointer, DType::F32, [4], Some(ready), (exported, handover)) };
        let copy = consumer.copy(&import.submit().unwrap()).submit().unwrap();
        assert_eq!(read(&constant(&consumer, 1, 0.0)), [0.0]);
        dropped.drop_when_idle();
        // The sleep gives a premature drop time to show. It cannot make a correct runtime fail.
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert!(!copy.ready().is_finished() && consumer.stats().live_bytes >= 4 << 20);
        drop(gate);
        assert_eq!(read(&copy), [2.0; 4]);
        wait_until(|| consumer.stats().live_bytes < 4 << 20);
    });
}

#[test]
fn a_refused_import_keeps_its_owner_until_its_event_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let (consumer, producer, tracker) =
            (fixture.with_lanes(1).scope(), fixture.with_lanes(1), Arc::new(()));
        let (x, gate) = (constant(&producer, 4, 1.0), Gate::new(fixture));
        gate.hold(&producer, &x);
        let exported = producer.export(&x).submit().unwrap().wait().unwrap();
        let (pointer, ready) = (exported.pointer(), exported.event());
        consumer.cancel();
        // SAFETY: the export keeps the memory and the event, and nothing writes `x` after that.
        let import = unsafe {
            consumer.import(pointer, DType::F32, [4], ready, (exported, tracker.clone()))
        };
        assert!(matches!(import.submit(), Err(Error::Cancelled { .. })));
        // The sleep gives a premature drop time to show. It cannot make a correct runtime fail.
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert_eq!(Arc::strong_count(&tracker), 2);
        drop(gate);
        wait_until(|| Arc::strong_count(&tracker) == 1);
    });
}
