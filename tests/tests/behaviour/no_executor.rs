//! What an engine with a scheduler of its own uses: listeners, polling, host tasks, tokens and
//! statistics.

use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use gpulanes::ops::CpuTask;
use gpulanes::{DType, Error, Runtime, Token, f16};
use gpulanes_tests::values::{constant, is_pending, read, scalar};
use gpulanes_tests::{Fixture, Gate, IssueLog, on_every_device, wait_until};

on_every_device!(
    a_listener_is_called_once_with_the_status,
    a_listener_may_submit_and_panic_but_not_wait,
    many_listeners_and_host_tasks_may_wait_for_one_task,
    polling_alone_sees_a_task_finish,
    host_tasks_are_ordered_by_their_operands,
    a_blocked_host_task_holds_no_lane,
    host_tasks_have_lanes_of_their_own,
    a_dropped_flush_leaves_failures_for_the_next,
    tokens_order_tasks_as_tensors_do,
    errors_propagate_through_tokens,
    bytes_are_uploaded_without_a_host_copy,
    stats_count_the_queue_the_lanes_and_the_caches,
);

fn a_listener_is_called_once_with_the_status(fixture: &Fixture) {
    let (rt, gate) = (fixture.with_lanes(2), Gate::new(fixture));
    let (sender, received) = mpsc::channel();
    let listener = |name| {
        let sender = sender.clone();
        move |status: Result<(), Error>| sender.send((name, status.is_ok())).unwrap()
    };
    let x = constant(&rt, 1, 1.0);
    gate.hold(&rt, &x).on_finish(listener("gate"));
    let failing = rt.host_task("failing", |_| Err("no".into())).unwrap();
    failing.reads(&x).submit().unwrap().on_finish(listener("host task"));
    rt.flush().on_finish(listener("flush"));
    let on_read = listener("read");
    x.read::<f32>()
        .on_finish(move |values| on_read(values.map(|values| assert_eq!(values, [1.0]))));
    let on_refusal = listener("refused");
    x.read::<f16>().on_finish(move |values| on_refusal(values.map(drop)));
    assert_eq!(Vec::from_iter(received.try_iter()), [("refused", false)]);

    drop((gate, sender));
    let mut statuses = Vec::from_iter(received);
    statuses.sort_unstable();
    assert_eq!(statuses, [("flush", false), ("gate", true), ("host task", false), ("read", true)]);
}

fn a_listener_may_submit_and_panic_but_not_wait(fixture: &Fixture) {
    let (rt, gate) = (fixture.with_lanes(1), Gate::new(fixture));
    let (x, (sender, received)) = (constant(&rt, 1, 1.0), mpsc::channel());
    gate.hold(&rt, &x).on_finish(|_| panic!("on purpose"));
    let scope = rt.scope();
    x.ready().on_finish(move |_| {
        let sum = scope.add(&x, &x).submit().unwrap();
        sender.send((sum.ready().wait(), sum)).unwrap();
    });
    drop(gate);
    let (waited, sum) = received.recv().unwrap();
    assert!(matches!(waited, Err(Error::WouldDeadlock)) && read(&sum) == [2.0]);
}

fn many_listeners_and_host_tasks_may_wait_for_one_task(fixture: &Fixture) {
    const COUNT: usize = 200;
    let (rt, gate) = (fixture.with_lanes(1), Gate::new(fixture));
    let (x, (sender, received)) = (constant(&rt, 1, 1.0), mpsc::channel());
    let token = Token::new();
    gate.hold(&rt.writing(&token), &x);
    for number in 0..COUNT {
        let (listener, body) = (sender.clone(), sender.clone());
        x.ready().on_finish(move |status| status.map(|()| listener.send(number)).unwrap().unwrap());
        let task = rt.reading(&token).host_task("waiter", move |_| Ok(body.send(COUNT + number)?));
        task.unwrap().submit().unwrap();
    }
    assert!(received.try_recv().is_err());

    drop((gate, sender));
    let mut numbers = Vec::from_iter(received);
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..2 * COUNT));
}

fn polling_alone_sees_a_task_finish(fixture: &Fixture) {
    let (rt, gate) = (fixture.with_lanes(2), Gate::new(fixture));
    let x = constant(&rt, 1, 1.0);
    gate.hold(&rt, &x);
    let (reading, flush) = (x.read::<f32>(), rt.flush());
    assert!(!reading.is_finished() && !flush.is_finished());
    drop(gate);
    wait_until(|| reading.is_finished() && flush.is_finished());
    assert_eq!(reading.wait().unwrap(), [1.0]);
}

fn host_tasks_are_ordered_by_their_operands(fixture: &Fixture) {
    let (rt, gate) = (fixture.with_lanes(2), Gate::new(fixture));
    let x = rt.upload([3f32, 1.0, 2.0], [3]).unwrap();
    gate.hold(&rt, &x);
    let doubled = rt.add(&x, &x).submit().unwrap();
    let sorted = rt.on_host().unwrap().empty(DType::F32, [3]).submit().unwrap();
    let sort = |mut task: CpuTask| {
        let output = task.write::<f32>(1)?;
        output.copy_from_slice(task.read(0)?);
        output.sort_by(f32::total_cmp);
        Ok(())
    };
    let task = rt.host_task("sort", sort).unwrap().reads(&doubled).overwrites(&sorted);
    task.clone().submit().unwrap();
    rt.fill(&doubled, 0.0).submit().unwrap();
    let sum = rt.add(&sorted, &x).submit().unwrap();
    drop(gate);
    assert_eq!((sorted.device(), read(&sum)), (None, vec![5.0, 5.0, 8.0]));
    assert!(task.submit().unwrap().wait().unwrap_err().to_string().contains("runs once"));
    assert!(matches!(rt.record().host_task("no", |_| Ok(())), Err(Error::Recording { .. })));
}

fn a_blocked_host_task_holds_no_lane(fixture: &Fixture) {
    let (rt, token) = (fixture.with_lanes(1), Token::new());
    let (sender, file) = mpsc::channel::<()>();
    rt.writing(&token).host_task("load", move |_| Ok(file.recv()?)).unwrap().submit().unwrap();
    let successor = constant(&rt.reading(&token), 1, 1.0);
    assert_eq!(read(&constant(&rt, 1, 2.0)), [2.0]);
    let flush = rt.flush();
    assert!(!flush.is_finished() && !successor.ready().is_finished());
    sender.send(()).unwrap();
    flush.wait().unwrap();
}

fn host_tasks_have_lanes_of_their_own(fixture: &Fixture) {
    let one_lane = Runtime::builder().lanes(1);
    for (builder, lanes) in
        [(one_lane.clone(), 4), (one_lane.host_device(Runtime::builder().lanes(6)), 6)]
    {
        let (rt, all_running) = (fixture.runtime(builder), Arc::new(Barrier::new(lanes)));
        for barrier in vec![all_running; lanes] {
            rt.host_task("meet", move |_| Ok(_ = barrier.wait())).unwrap().submit().unwrap();
        }
        rt.flush().wait().unwrap();
    }
}

fn a_dropped_flush_leaves_failures_for_the_next(fixture: &Fixture) {
    let (rt, token) = (fixture.with_lanes(1), Token::new());
    let failing = rt.writing(&token).host_task("failing", |_| Err("no".into())).unwrap();
    failing.submit().unwrap().wait().unwrap_err();
    let request = rt.scope();
    scalar(&constant(&request.reading(&token), 1, 0.0)).unwrap_err();
    let (sender, file) = mpsc::channel::<()>();
    request.host_task("load", move |_| Ok(file.recv()?)).unwrap().submit().unwrap();
    assert!(is_pending(&mut request.flush()));
    sender.send(()).unwrap();
    assert!(matches!(request.flush().wait(), Err(Error::Skipped { .. })));
}

fn tokens_order_tasks_as_tensors_do(fixture: &Fixture) {
    let (rt, gate, log) = (fixture.with_lanes(4), Gate::new(fixture), IssueLog::default());
    let (token, host) = (Token::new(), rt.on_host().unwrap());
    log.task(&host.writing(&token), "first writer").submit().unwrap();
    gate.task(&rt.reading(&token)).submit().unwrap();
    let readers = [&rt, &host].map(|on| log.task(&on.reading(&token), "reader").submit().unwrap());
    let writer = log.task(&host.writing(&token), "second writer").submit().unwrap();
    log.task(&rt.reading(&token), "last reader").submit().unwrap();
    readers.into_iter().try_for_each(|reader| reader.wait()).unwrap();
    assert!(!writer.is_finished());
    drop(gate);
    rt.flush().wait().unwrap();
    assert_eq!(log.entries(), ["first writer", "reader", "reader", "second writer", "last reader"]);
    let refusal = rt.reading(&token).record().full(DType::F32, [1], 0.0).submit().unwrap_err();
    assert!(matches!(refusal, Error::Recording { .. }), "{refusal}");
}

fn errors_propagate_through_tokens(fixture: &Fixture) {
    let (rt, token) = (fixture.with_lanes(2), Token::new());
    let (reading, writing) = (rt.reading(&token), rt.writing(&token));
    writing.host_task("connect", |_| Err("refused".into())).unwrap().submit().unwrap();
    for scope in [&reading, &reading.writing(&token), &reading] {
        let error = scalar(&constant(scope, 1, 0.0)).unwrap_err();
        assert!(
            matches!(&error, Error::Skipped { origin, .. } if origin.name == "connect"),
            "{error}"
        );
    }
    for scope in [&writing, &reading] {
        assert_eq!(read(&constant(scope, 1, 1.0)), [1.0]);
    }
}

/// The payload of a message, which starts at an odd address.
struct Payload(Arc<[u8]>);

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        &self.0[1..]
    }
}

fn bytes_are_uploaded_without_a_host_copy(fixture: &Fixture) {
    let (rt, gate) = (fixture.with_lanes(2), Gate::new(fixture));
    let values = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0];
    let message: Arc<[u8]> =
        [0].into_iter().chain(values.iter().flat_map(|it| it.to_ne_bytes())).collect();
    let upload =
        |dtype, shape: [usize; 2]| rt.prepare_upload_bytes(Payload(message.clone()), dtype, shape);
    let x = rt.full(DType::F32, [3, 2], 0.0).submit().unwrap().transpose(0, 1).unwrap();
    gate.hold(&rt, &x);
    upload(DType::F32, [2, 3]).overwrite(&x).submit().unwrap();
    assert_eq!(Arc::strong_count(&message), 2, "the runtime keeps the bytes rather than a copy");
    drop(gate);
    x.ready().wait().unwrap();
    assert_eq!((Arc::strong_count(&message), read(&x)), (1, values.to_vec()));

    let error = upload(DType::F16, [2, 3]).submit().unwrap_err();
    assert_eq!(error.to_string(), "upload: [2, 3] has 6 elements, but the data has 12");
    let error = rt.prepare_upload_bytes([0; 5], DType::F32, [1]).submit().unwrap_err();
    assert!(error.to_string().ends_with("5 bytes, which is no whole number of f32"), "{error}");
}

fn stats_count_the_queue_the_lanes_and_the_caches(fixture: &Fixture) {
    // A first run loads the GEMM's kernel, because loading it later could wait for the gate.
    let warm = fixture.with_lanes(1);
    let a = warm.upload([1f32; 4], [2, 2]).unwrap();
    read(&warm.gemm(&a, &a).submit().unwrap());

    let (rt, gate) = (fixture.with_lanes(2), Gate::new(fixture));
    let a = rt.upload([1f32; 4], [2, 2]).unwrap();
    a.ready().wait().unwrap();
    let busy = || Vec::from_iter(rt.stats().lanes.iter().map(|lane| lane.busy));
    assert_eq!(busy(), [Duration::ZERO; 2]);
    gate.occupy(&rt);
    (0..3).for_each(|_| drop(rt.gemm(&a, &a).submit().unwrap()));
    let stats = rt.stats();
    assert_eq!((stats.pending_tasks, stats.queued_tasks), (5, 3));
    assert_eq!((stats.plans.entries, stats.plans.misses, stats.plans.hits), (1, 1, 2));
    wait_until(|| busy().iter().all(|time| *time > Duration::from_millis(1)));

    drop(gate);
    rt.flush().wait().unwrap();
    wait_until(|| busy() == busy());
    let stats = rt.stats();
    let tasks =
        [&stats.lanes, &stats.copy_lanes].map(|lanes| lanes.iter().map(|it| it.tasks).sum::<u64>());
    assert_eq!((tasks, stats.pending_tasks, stats.queued_tasks), ([5, 1], 0, 0));
}
