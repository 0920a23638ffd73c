//! What a trace says about tasks.

use std::pin::pin;

use gpulanes::{DType, Runtime, Trace};
use gpulanes_tests::values::{constant, is_pending, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};
use serde_json::Value;

use crate::failures::host_op;
use crate::refusals::refused;

on_every_device!(
    a_trace_has_tracks_arrows_and_memory,
    a_task_says_why_it_waited,
    only_tasks_submitted_while_tracing_are_traced,
);

struct Events(Vec<Value>);

impl Events {
    fn of(trace: &Trace) -> Self {
        let mut json = Vec::new();
        trace.write_json(&mut json).unwrap();
        Self(
            serde_json::from_slice::<Value>(&json).unwrap()["traceEvents"]
                .as_array()
                .unwrap()
                .clone(),
        )
    }

    fn in_phase(&self, phase: &str) -> Vec<&Value> {
        self.0.iter().filter(|event| event["ph"] == phase).collect()
    }

    fn task(&self, name: &str) -> &Value {
        self.in_phase("X").into_iter().find(|task| task["name"] == name).expect(name)
    }
}

fn start(event: &Value) -> f64 {
    event["ts"].as_f64().unwrap()
}

fn end(task: &Value) -> f64 {
    start(task) + task["dur"].as_f64().unwrap()
}

fn a_trace_has_tracks_arrows_and_memory(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let tracing = rt.trace().unwrap();
    let x = rt.upload(vec![1f32; 1024], [1024]).unwrap();
    x.ready().wait().unwrap();
    read(&rt.add(&x, &x).submit().unwrap());
    // The read can resolve before the other lane has seen the sum finish.
    rt.flush().wait().unwrap();
    rt.custom(&host_op("say \"no\"", || Err("no".into()))).submit().unwrap().wait().unwrap_err();
    let trace = tracing.finish();
    assert!(trace.tasks() == 4 && (1.0..1.5).contains(&trace.overlap()));

    let events = Events::of(&trace);
    let track = |task: &Value| {
        events.in_phase("M").into_iter().find(|track| track["tid"] == task["tid"]).unwrap()["args"]
            ["name"]
            .as_str()
            .unwrap()
    };
    let [upload, add, reading] = ["upload", "add", "read"].map(|name| events.task(name));
    assert!(track(upload).starts_with("copy lane") && track(add).starts_with("lane"));
    assert!(
        add["args"]["submitted_at"].as_str().unwrap().contains("traces.rs")
            && add["args"]["failed"] == false
    );
    assert_eq!(events.task("say \"no\"")["args"]["failed"], true);

    let (tails, heads) = (events.in_phase("s"), events.in_phase("f"));
    assert_eq!((tails.len(), heads.len()), (2, 2));
    for (index, (from, to)) in [(upload, add), (add, reading)].into_iter().enumerate() {
        assert!(end(from) <= start(to) + 0.1 && tails[index]["id"] == heads[index]["id"]);
        for (point, task) in [(tails[index], from), (heads[index], to)] {
            assert!(
                point["tid"] == task["tid"] && (start(task)..=end(task)).contains(&start(point))
            );
        }
    }
    let live = events
        .in_phase("C")
        .into_iter()
        .map(|sample| sample["args"]["live bytes"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(live), [4096, 8192, 8192, 4096, 4096]);
}

fn a_task_says_why_it_waited(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(1).memory_limit(fixture.mebibytes(64)));
    let elements = fixture.mebibytes(40) / 4;
    let (held, free, large) =
        (constant(&rt, 1, 1.0), constant(&rt, 1, 1.0), constant(&rt, elements, 1.0));
    rt.flush().wait().unwrap();
    let (gate, tracing) = (Gate::new(fixture), rt.trace().unwrap());
    gate.task(&rt).updates(&held).reads(&large).submit().unwrap();
    drop(large);
    rt.prepare_upload([2f32], [1]).overwrite(&held).submit().unwrap();
    rt.copy(&held).overwrite(&held).submit().unwrap();
    rt.add(&free, &free).overwrite(&free).submit().unwrap();
    let mut filling = pin!(rt.full(DType::F32, [elements], 0.0).submit_async());
    assert!(is_pending(&mut filling));
    drop(gate);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(filling).unwrap();
    rt.flush().wait().unwrap();

    let events = Events::of(&tracing.finish());
    let waited =
        |name, reason| events.task(name)["args"]["waits_us"][reason].as_f64().unwrap() > 0.0;
    let reasons = ["memory", "dependency", "lane"];
    assert!(waited("copy", "dependency") && !waited("copy", "memory"));
    assert_eq!(reasons.map(|reason| waited("add", reason)), [false, false, true]);
    assert!(waited("fill", "memory") && !waited("fill", "dependency"));
    assert_eq!(events.task("add")["args"]["waited_for"], "lane");
}

fn only_tasks_submitted_while_tracing_are_traced(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let x = constant(&rt, 1, 1.0);
    let submit = |count| (0..count).for_each(|_| drop(rt.add(&x, &x).submit().unwrap()));
    let abandoned = rt.trace().unwrap();
    refused(rt.trace(), "is being traced already");
    submit(100);
    drop(abandoned);
    submit(100);
    let tracing = rt.trace().unwrap();
    submit(300);
    rt.flush().wait().unwrap();
    let trace = tracing.finish();
    assert!(trace.tasks() == 300 && (1.0..=2.0).contains(&trace.overlap()), "{}", trace.overlap());
    let events = Events::of(&trace);
    let mut tasks = events.in_phase("X");
    tasks.sort_by_key(|task| task["tid"].as_u64());
    assert!(
        tasks
            .windows(2)
            .all(|pair| pair[0]["tid"] != pair[1]["tid"] || end(pair[0]) <= start(pair[1]) + 0.001)
    );
    assert_eq!(rt.trace().unwrap().finish().overlap(), 0.0);
    rt.shutdown(None).unwrap();
    refused(rt.trace(), "shut down");
}
