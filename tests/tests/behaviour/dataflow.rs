//! Tests the `dataflow` example, which runs gpulanes inside timely-dataflow.

#[path = "../../../runtime/examples/dataflow/model.rs"]
mod model;
#[path = "../../../runtime/examples/dataflow/offload.rs"]
mod offload;
#[path = "../../../runtime/examples/dataflow/pipeline.rs"]
mod pipeline;

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use gpulanes::Runtime;
use gpulanes_tests::{Fixture, Gate, on_every_device};
use timely::dataflow::ProbeHandle;
use timely::dataflow::operators::capture::Extract;
use timely::dataflow::operators::{Capture, Probe, ToStream};

use self::model::{Model, images};

on_every_device!(
    two_processes_give_the_result_of_one,
    the_worker_keeps_running_while_the_device_is_blocked
);

const ADDRESSES: &str = "GPULANES_TEST_ADDRESSES";

/// Runs the pipeline, and returns its tallies and how many kernels this process ran.
fn run(fixture: &Fixture, process: usize, addresses: Vec<String>) -> (Vec<pipeline::Tally>, u64) {
    let rt = fixture.runtime(Runtime::builder().lanes(2).deterministic(true));
    let tallies = pipeline::run(Model::new(&rt).unwrap(), 3, process, addresses).unwrap();
    (tallies, rt.stats().lanes.iter().map(|lane| lane.tasks).sum())
}

struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        drop(self.0.kill());
    }
}

fn two_processes_give_the_result_of_one(fixture: &Fixture) {
    if let Ok(addresses) = env::var(ADDRESSES) {
        let (tallies, kernels) = run(fixture, 1, addresses.split(',').map(String::from).collect());
        return assert!(tallies.is_empty() && kernels > 0);
    }
    let (single, all_kernels) = run(fixture, 0, Vec::new());
    assert_eq!(single.len(), 3);
    for tally in &single {
        assert_eq!(tally.images_per_class.iter().sum::<usize>(), 800, "{tally:?}");
        assert!(tally.images_per_class.iter().all(|&images| images > 0), "{tally:?}");
    }

    let free_ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = Vec::from(free_ports.map(|port| port.local_addr().unwrap().to_string()));
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    let mut peer =
        Peer(command.env(ADDRESSES, addresses.join(",")).stdout(Stdio::null()).spawn().unwrap());
    let (shared, kernels) = run(fixture, 0, addresses);
    assert!(peer.0.wait().unwrap().success());
    assert_eq!(shared, single);
    assert!(kernels < all_kernels * 2 / 3, "{kernels} of {all_kernels} kernels ran here");
}

/// Only the timely worker can open the gate, and it has more batches than the queue has room for.
/// So the test hangs if a submit blocks the worker.
fn the_worker_keeps_running_while_the_device_is_blocked(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().queue_capacity(4));
    let (model, gate) = (Model::new(&rt).unwrap(), Gate::new(fixture));
    let executor = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let expected = executor.block_on(model.clone().scores(images(0))).unwrap();
    gate.hold(&rt, &model.filter);
    let results = timely::execute_directly(move |worker| {
        let (offloaded, unrelated) = (ProbeHandle::new(), ProbeHandle::<u64>::new());
        let results = worker.dataflow(|scope| {
            (0..100_000).to_stream(scope).container::<Vec<_>>().probe_with(&unrelated);
            let classify = move |_| {
                let scores = model.clone().scores(images(0));
                async { Vec::from_iter(scores.await.unwrap().into_iter().map(f32::to_bits)) }
            };
            let batches = (0..100).to_stream(scope).container::<Vec<_>>();
            offload::offload(batches, classify).probe_with(&offloaded).capture()
        });
        worker.step_while(|| !unrelated.done() || rt.stats().pending_tasks < 4);
        assert!(!offloaded.done());
        drop(gate);
        worker.step_or_park_while(None, || !offloaded.done());
        results
    });
    let expected = Vec::from_iter(expected.into_iter().map(f32::to_bits));
    assert_eq!(results.extract(), [(0, vec![expected; 100])]);
}
