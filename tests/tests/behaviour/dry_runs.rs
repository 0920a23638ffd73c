//! A dry run starts the plans of its tasks, and does nothing else.

use gpulanes::{DType, Layout, Recording, Tensor};
use gpulanes_tests::values::read;
use gpulanes_tests::{Fixture, on_every_device, wait_until};

use crate::refusals::refused;

on_every_device!(
    no_submit_waits_and_the_plans_are_there_afterwards,
    it_runs_nothing_and_has_no_graph
);

/// Three problems, none of which may have to wait for its plan.
fn network(recording: &Recording, filter: &Tensor, matrix: &Tensor) -> Tensor {
    let x = recording.input(DType::F32, [1, 1, 6, 6], Layout::RowMajor).unwrap();
    let x = recording.conv(&x, filter).try_submit().unwrap();
    let x = recording.conv(&x, filter).epilogue(|y| y * 0.5).try_submit().unwrap();
    recording.gemm(&x.reshape([2, 2]).unwrap(), matrix).try_submit().unwrap()
}

fn no_submit_waits_and_the_plans_are_there_afterwards(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let ones = |shape: &[usize]| rt.full(DType::F32, shape, 1.0).submit().unwrap();
    let (filter, matrix) = (ones(&[1, 1, 3, 3]), ones(&[2, 1]));
    let dry_run = rt.dry_run();
    dry_run.tanh(&network(&dry_run, &filter, &matrix)).try_submit().unwrap();
    wait_until(|| rt.stats().pending_plans == 0);
    assert_eq!(rt.stats().plans.entries, 3);

    let recording = rt.record();
    let y = network(&recording, &filter, &matrix);
    let graph = recording.finish([&y]).submit().unwrap();
    assert_eq!(read(&rt.replay(&graph, [&ones(&[1, 1, 6, 6])]).submit().unwrap()[0]), [81.0; 2]);
}

fn it_runs_nothing_and_has_no_graph(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let kept = rt.upload([1f32, 2.0], [2]).unwrap();
    rt.flush().wait().unwrap();
    let (before, dry_run) = (rt.stats().live_bytes, rt.dry_run());
    let uploaded = dry_run.upload(vec![0f32; 1 << 16], [1 << 16]).unwrap();
    dry_run.fill(&kept, 9.0).submit().unwrap();
    refused(dry_run.add(&kept, &uploaded).submit(), "broadcast");
    assert_eq!((dry_run.tasks(), rt.stats().live_bytes), (2, before));
    refused(dry_run.finish([&uploaded]).submit(), "a dry run makes no graph");
    assert_eq!(read(&kept), [1.0, 2.0]);
}
