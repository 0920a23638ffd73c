//! Recording and replaying.
#![allow(unsafe_code, reason = "CUDA bodies call the driver")]

use std::sync::{Arc, Barrier};
use std::thread;

use cudarc::driver::sys;
use gpulanes::ops::CustomOp;
use gpulanes::{DType, DeviceKind, Error, Graph, Layout, Runtime, Scope, Tensor};
use gpulanes_tests::values::{Placement, constant, is_pending, read};
use gpulanes_tests::{Fixture, Gate, Kind, on_every_device};

use crate::failures::host_op;
use crate::refusals::refused;

on_every_device!(
    a_graph_has_the_true_dependencies_and_no_others,
    replays_take_new_inputs_and_see_the_weights_at_their_submit,
    a_graph_may_write_part_of_a_tensor_that_was_never_written,
    an_input_that_is_only_overwritten_is_not_read,
    joined_inputs_are_parts_of_one_tensor,
    custom_tasks_and_uploads_are_recorded,
    many_threads_replay_one_graph,
    a_replay_that_waits_blocks_no_other,
    errors_propagate_through_a_replay,
    what_cannot_be_recorded_is_refused_by_name,
    graphs_may_be_empty_and_may_outlive_their_runtime,
);

/// A graph with the outputs `x·weights + x` and `x + x`, where `x` is a row as wide as `weights`.
pub fn affine(scope: &Scope, weights: &Tensor) -> Graph {
    let recording = scope.record();
    let x = recording.input(DType::F32, [1, weights.shape()[0]], Layout::RowMajor).unwrap();
    let product = recording.gemm(&x, weights).submit().unwrap();
    let outputs = [&product, &x].map(|term| recording.add(term, &x).submit().unwrap());
    recording.finish(&outputs).submit().unwrap()
}

pub fn matrix(scope: &Scope, shape: [usize; 2], value: f32) -> Tensor {
    scope.full(DType::F32, shape, value).submit().unwrap()
}

fn edges(graph: &Graph) -> Vec<String> {
    graph
        .to_dot()
        .lines()
        .filter(|line| line.contains("->"))
        .map(|line| line.replace([' ', 't', ';'], ""))
        .collect()
}

fn a_graph_has_the_true_dependencies_and_no_others(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (weights, recording) = (constant(&rt, 2, 1.0), rt.record());
    let joined = recording.empty(DType::F32, [4]).submit().unwrap();
    let [low, high] = [0, 2].map(|start| joined.narrow(0, start, 2).unwrap());
    let first = recording.add(&weights, &weights).submit().unwrap(); // 0
    recording.copy(&first).overwrite(&low).submit().unwrap(); // 1
    recording.copy(&weights).overwrite(&high).submit().unwrap(); // 2
    recording.copy(&first).accumulate(&low).submit().unwrap(); // 3, after 0 through 1
    let sum = recording.add(&joined, &joined).submit().unwrap(); // 4
    recording.fill(&weights, 5.0).submit().unwrap(); // 5, after the readers
    let graph = recording.finish([&sum]).submit().unwrap();
    assert_eq!(edges(&graph), ["0->1", "1->3", "2->4", "3->4", "0->5", "2->5"]);
    assert!(
        graph.tasks() == 6
            && graph.to_dot().contains(r#"t4 [label="add\nf32 [4]", tooltip="tests/"#)
    );

    assert_eq!(read(&weights), [1.0; 2], "recording runs nothing");
    let version = weights.version();
    assert_eq!(read(&rt.replay(&graph, []).submit().unwrap()[0]), [8.0, 8.0, 2.0, 2.0]);
    assert_eq!(read(&rt.replay(&graph, []).submit().unwrap()[0]), [40.0, 40.0, 10.0, 10.0]);
    assert!(weights.version() > version);
}

fn replays_take_new_inputs_and_see_the_weights_at_their_submit(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let weights = matrix(&rt, [2, 2], 0.0);
    let graph = affine(&rt, &weights);
    let replay = |(index, placement): (usize, Placement)| {
        rt.fill(&weights, index as f32).submit().unwrap();
        let x = placement.place(&rt, DType::F32, &[1, 2], &[1.0, index as f32]);
        (index as f32, rt.replay(&graph, [&x.tensor]).submit().unwrap())
    };
    let replays: Vec<_> = Placement::ALL.into_iter().enumerate().map(replay).collect();
    drop((graph, weights));
    for (n, outputs) in replays {
        assert_eq!(read(&outputs[0]), [n * (1.0 + n) + 1.0, n * (1.0 + n) + n]);
        assert_eq!(read(&outputs[1]), [2.0, 2.0 * n]);
    }
}

fn a_graph_may_write_part_of_a_tensor_that_was_never_written(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (table, recording) = (rt.empty(DType::F32, [3, 2]).submit().unwrap(), rt.record());
    let [first, second, third] = [0, 1, 2].map(|row| table.narrow(0, row, 1).unwrap());
    recording.fill(&first, 1.0).submit().unwrap();
    let graph = recording.finish([&table.narrow(0, 0, 2).unwrap()]).submit().unwrap();
    refused(
        rt.replay(&graph, []).submit(),
        "a tensor that the graph uses has memory that was never written",
    );
    rt.fill(&second, 2.0).submit().unwrap();
    assert_eq!(read(&rt.replay(&graph, []).submit().unwrap()[0]), [1.0, 1.0, 2.0, 2.0]);
    assert_eq!(read(&first), [1.0; 2]);
    assert!(matches!(third.ready().wait(), Err(Error::NeverWritten { .. })));
}

fn joined_inputs_are_parts_of_one_tensor(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let recording = rt.record();
    let join = |shape: &[usize], count| {
        recording.joined_inputs(DType::F32, shape, Layout::RowMajor, count)
    };
    for (shape, count) in [(&[4, 2][..], 3), (&[4, 2], 0), (&[], 1)] {
        assert!(join(shape, count).unwrap_err().to_string().contains("equal parts"));
    }
    let all = join(&[3, 2], 3).unwrap();
    let sums = recording.sum(&all, [0]).submit().unwrap();
    recording.fill(&all.narrow(0, 1, 1).unwrap(), 9.0).submit().unwrap();
    let graph = recording.finish([&sums]).submit().unwrap();
    let rows = [[1f32, 2.0], [10.0, 20.0], [100.0, 200.0]].map(|it| rt.upload(it, [1, 2]).unwrap());
    assert_eq!(read(&rt.replay(&graph, &rows).submit().unwrap()[0]), [111.0, 222.0]);
    assert_eq!(rows.map(|row| read(&row)), [[1.0, 2.0], [9.0, 9.0], [100.0, 200.0]]);
}

fn an_input_that_is_only_overwritten_is_not_read(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let recording = rt.record();
    let [whole, half] =
        [(); 2].map(|()| recording.input(DType::F32, [2], Layout::RowMajor).unwrap());
    recording.fill(&whole, 3.0).submit().unwrap();
    recording
        .copy(&whole.narrow(0, 0, 1).unwrap())
        .overwrite(&half.narrow(0, 1, 1).unwrap())
        .submit()
        .unwrap();
    let graph = recording.finish([]).submit().unwrap();
    let inputs = [rt.empty(DType::F32, [2]).submit().unwrap(), constant(&rt, 2, 1.0)];
    rt.replay(&graph, &inputs).submit().unwrap();
    assert_eq!(inputs.each_ref().map(read), [[3.0, 3.0], [1.0, 3.0]]);
}

fn custom_tasks_and_uploads_are_recorded(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (swap, recording) = (crate::custom::swap(), rt.record());
    let x = recording.input(DType::F32, [2], Layout::RowMajor).unwrap();
    let data = recording.upload([1f32, 2.0], [2]).unwrap();
    let wait = recording.custom(&swap).updates(&x).updates(&data).scratch(9).submit().unwrap();
    refused(wait.wait(), "swap: a wait cannot be recorded");
    let graph = recording.finish([&data]).submit().unwrap();
    for value in [3.0, 4.0] {
        let input = constant(&rt, 2, value);
        assert_eq!(read(&rt.replay(&graph, [&input]).submit().unwrap()[0]), [value; 2]);
        assert_eq!(read(&input), [1.0, 2.0]);
    }
}

fn many_threads_replay_one_graph(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().lanes(4).poison_memory(true));
    let graph = &affine(rt, &matrix(rt, [64, 64], 1.0));
    thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                let replay = |round| {
                    let value = (1000 * thread + round) as f32;
                    (value, rt.replay(graph, [&matrix(rt, [1, 64], value)]).submit().unwrap())
                };
                for (value, outputs) in Vec::from_iter((0..fixture.scale(100, 1000)).map(replay)) {
                    assert_eq!(
                        [read(&outputs[0]), read(&outputs[1])],
                        [[65.0 * value; 64], [2.0 * value; 64]]
                    );
                }
            });
        }
    });
    assert!((1..=4).contains(&rt.stats().graph_instances));
}

#[test]
fn replays_of_one_graph_run_concurrently_on_the_cpu() {
    Fixture::run(Kind::Cpu, |fixture| {
        let (rt, all_three) = (fixture.with_lanes(3), Arc::new(Barrier::new(3)));
        let meet = CustomOp::recordable("meet").on_cpu(move |_| {
            all_three.wait();
            Ok(())
        });
        let recording = rt.record();
        let x = recording.input(DType::F32, [1], Layout::RowMajor).unwrap();
        recording.custom(&meet).reads(&x).submit().unwrap();
        let graph = recording.finish([&x]).submit().unwrap();
        let inputs = [1f32, 2.0, 3.0].map(|value| rt.upload([value], [1]).unwrap());
        let outputs = inputs.map(|x| rt.replay(&graph, [&x]).submit().unwrap());
        assert_eq!(outputs.map(|outputs| read(&outputs[0])[0]), [1.0, 2.0, 3.0]);
    });
}

fn a_replay_that_waits_blocks_no_other(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let graph = affine(&rt, &matrix(&rt, [2, 2], 1.0));
    let [held, free] = [1.0, 2.0].map(|value| matrix(&rt, [1, 2], value));
    read(&rt.replay(&graph, [&free]).submit().unwrap()[0]);
    let gate = Gate::new(fixture);
    gate.hold(&rt, &held);
    let waiting = rt.replay(&graph, [&held]).submit().unwrap();
    for _ in 0..100 {
        assert_eq!(read(&rt.replay(&graph, [&free]).submit().unwrap()[0]), [6.0; 2]);
    }
    assert!(is_pending(&mut waiting[0].ready()));
    drop(gate);
    assert_eq!(read(&waiting[0]), [3.0; 2]);
}

fn errors_propagate_through_a_replay(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (weights, x) = (matrix(&rt, [2, 2], 1.0), matrix(&rt, [1, 2], 1.0));
    let graph = affine(&rt, &weights);
    rt.custom(&host_op("failing", || Err("no luck".into()))).updates(&weights).submit().unwrap();
    let outcome = rt.replay(&graph, [&x]).submit().unwrap()[1].ready().wait();
    assert!(
        matches!(outcome, Err(Error::Skipped { task, origin, .. }) if task.name == "replay" && origin.name == "failing")
    );
    rt.fill(&weights, 2.0).submit().unwrap();
    assert_eq!(read(&rt.replay(&graph, [&x]).submit().unwrap()[0]), [5.0; 2]);

    // A CUDA body runs while the graph is made, and a CPU body at each replay.
    let panicking = CustomOp::recordable("panicking").on_cpu(|_| panic!("on purpose"));
    // SAFETY: the body enqueues nothing.
    let panicking = unsafe { panicking.on_cuda(|_| panic!("on purpose")) };
    let recording = rt.record();
    recording.custom(&panicking).updates(&x).submit().unwrap();
    let replayed = recording.finish([]).submit().and_then(|graph| rt.replay(&graph, []).submit());
    let error = replayed.and_then(|_| x.ready().wait()).unwrap_err().to_string();
    assert!(
        ["panicking", "on purpose", "graphs.rs"].iter().all(|word| error.contains(word)),
        "{error}"
    );
}

fn what_cannot_be_recorded_is_refused_by_name(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let weights = matrix(&rt, [2, 2], 1.0);
    let (other, recording) = (affine(&rt, &weights), rt.record());
    let x = recording.input(DType::F32, [1, 2], Layout::RowMajor).unwrap();
    let unwritten = recording.empty(DType::F32, [1, 2]).submit().unwrap();
    let inner = recording.scope();
    refused(inner.custom(&host_op("mine", || Ok(()))).submit(), "mine: it cannot be recorded");
    refused(inner.prepare_read::<f32>(&weights).submit(), "read: it cannot be recorded");
    refused(inner.replay(&other, [&x]).submit(), "replay: it cannot be recorded");
    refused(inner.flush().wait(), "flush: a wait cannot be recorded");
    refused(
        inner.add(&x, &unwritten).submit(),
        "the second term has memory that was never written",
    );
    refused(inner.gemm(&weights, &x).submit(), "cannot be multiplied");
    refused(x.read::<f32>().wait(), "read: the tensor exists only inside its recording");
    refused(x.ready().wait(), "ready: the tensor exists only inside");
    refused(rt.copy(&x).submit(), "copy: the source exists only inside");
    refused(rt.record().copy(&x).submit(), "copy: the source exists only inside");
    refused(rt.record().finish([&x]).submit(), "finish: output 0 exists only inside");
    refused(recording.input(DType::F32, [1; 9], Layout::RowMajor), "input: the rank");
    let y = inner.gemm(&x, &weights).submit().unwrap();
    recording.fill(&weights, 1.0).submit().unwrap();
    let graph = recording.finish([&y]).submit().unwrap();
    refused(inner.copy(&weights).submit(), "copy: this scope's recording has ended");

    let half = rt.full(DType::F16, [1, 2], 1.0).submit().unwrap();
    refused(rt.replay(&graph, []).submit(), "the graph has 1 input(s), but got 0");
    refused(rt.replay(&graph, [&weights]).submit(), "input 0 is [2, 2], but [1, 2] is needed");
    refused(rt.replay(&graph, [&half]).submit(), "input 0 is f16, but f32 is needed");
    refused(rt.replay(&graph, [&weights.narrow(0, 0, 1).unwrap()]).submit(), "overlaps input 0");
    let foreign = Runtime::builder().device(DeviceKind::Cpu).build().unwrap();
    refused(foreign.replay(&graph, []).submit(), "the graph belongs to another runtime");

    let recording = rt.record();
    let unwritten = recording.empty(DType::F32, [1]).submit().unwrap();
    refused(recording.finish([&unwritten]).submit(), "output 0 has memory that was never written");
    let recording = rt.record();
    let huge =
        [(); 200].map(|()| recording.full(DType::F32, [usize::MAX >> 8], 0.0).submit().unwrap());
    refused(recording.finish(&huge).submit(), "out of memory");
    let recording = rt.record();
    let overflow = (0..=1 << 14).try_for_each(|_| recording.copy(&weights).submit().map(drop));
    refused(overflow, "the number of recorded tasks is 16385, and the limit is 16384");
    assert_eq!(
        read(&rt.replay(&graph, [&matrix(&rt, [1, 2], 2.0)]).submit().unwrap()[0]),
        [4.0; 2]
    );
}

#[test]
fn a_body_that_breaks_the_capture_is_named_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let rt = fixture.with_lanes(2);
        for (name, reports) in [("waiting", true), ("silent", false)] {
            // SAFETY: the body enqueues nothing.
            let op = unsafe {
                CustomOp::recordable(name).on_cuda(move |task| {
                    let outcome = sys::cuStreamSynchronize(task.stream().as_ptr().cast()).result();
                    if reports { Ok(outcome?) } else { Ok(()) }
                })
            };
            let recording = rt.record();
            recording.custom(&op).reads(&constant(&recording, 1, 0.0)).submit().unwrap();
            refused(recording.finish([]).submit(), &format!("{name}: the task submitted at"));
            let graph = affine(&rt, &matrix(&rt, [2, 2], 1.0));
            assert_eq!(
                read(&rt.replay(&graph, [&matrix(&rt, [1, 2], 1.0)]).submit().unwrap()[0]),
                [3.0; 2]
            );
        }
    });
}

fn graphs_may_be_empty_and_may_outlive_their_runtime(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let nothing = rt.record().finish([]).submit().unwrap();
    assert!(rt.replay(&nothing, []).submit().unwrap().is_empty());
    let recording = rt.record();
    let x = recording.input(DType::F32, [0, 2], Layout::RowMajor).unwrap();
    let zeros = recording.gemm(&x, &x).transpose_a().submit().unwrap();
    let doubled = recording
        .gemm(&x, &x)
        .transpose_a()
        .beta(2.0)
        .accumulate(&matrix(&recording, [2, 2], 3.0))
        .submit()
        .unwrap();
    let outputs = [recording.copy(&x).submit().unwrap(), zeros, doubled];
    let graph = recording.finish(&outputs).submit().unwrap();
    let input = matrix(&rt, [0, 2], 0.0);
    let outputs = rt.replay(&graph, [&input]).submit().unwrap();
    assert_eq!(Vec::from_iter(outputs.iter().map(read)), [vec![], vec![0.0; 4], vec![6.0; 4]]);
    rt.flush().wait().unwrap();

    rt.shutdown(None).unwrap();
    assert_eq!(rt.stats().graph_instances, 0);
    assert!(matches!(rt.replay(&graph, [&input]).submit(), Err(Error::ShutDown)));
    assert!(matches!(rt.record().finish([]).submit(), Err(Error::ShutDown)));
}
