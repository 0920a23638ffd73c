//! Runs of a model: the checks of their inputs, their cached graphs, and concurrent runs.

use std::time::Instant;

use gpulanes::{DType, Runtime, f16};
use gpulanes_onnx::{Array, ElementType, Error, Input, Model};
use gpulanes_tests::onnx::{FLOAT, Graph, INT64, Message, two_outputs};
use gpulanes_tests::values::read;
use gpulanes_tests::{Fixture, batches, on_every_device};

use super::{ones, refused};

on_every_device!(
    many_tasks_share_one_model,
    graphs_are_bounded_and_share_the_weights,
    wrong_inputs_are_refused_with_the_cause,
    tensors_stay_on_the_device,
    only_the_named_outputs_are_returned,
    the_metadata_is_that_of_the_file,
    a_scope_cancels_only_its_own_runs,
    idle_graphs_give_up_their_memory,
    older_graphs_are_evicted_for_their_constants,
);

fn many_tasks_share_one_model(fixture: &Fixture) {
    let model =
        Model::builder().graph_limit(2).parse(&fixture.with_lanes(4), two_outputs()).unwrap();
    let executor = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    let start = |index: usize| {
        let rows = 1 + index % 3;
        let x = Array::new([index as f32, 1.0].repeat(rows), [rows, 2]).unwrap();
        // Dropping one run does not affect the others.
        executor.spawn(model.run([("x", &x)])).abort();
        executor.spawn(model.run([("x", x)]))
    };
    for (index, run) in Vec::from_iter((0..200).map(start)).into_iter().enumerate() {
        let (outputs, x) = (executor.block_on(run).unwrap().unwrap(), index as f32);
        let row = [x + 4.0, 2.0 * x + 5.0, 3.0 * x + 6.0];
        assert_eq!(outputs[0].to_vec::<f32>().unwrap(), row.repeat(1 + index % 3));
    }
}

fn graphs_are_bounded_and_share_the_weights(fixture: &Fixture) {
    const SIDE: usize = 1024;
    let graph = Graph::default().input("x", FLOAT, "n 1024").output("y");
    let graph = graph.floats("w", &[1024, 1024], vec![1.0; SIDE * SIDE]).floats("half", &[], [0.5]);
    let graph = graph.node("v = Mul w half").node("t = Transpose v").node("y = MatMul x t");
    let rt = fixture.with_lanes(1);
    let model = Model::builder().graph_limit(3).parse(&rt, graph.model(17)).unwrap();
    model.warm_up([("x", ones(&[1, SIDE]))]).wait().unwrap();
    let (with_one, plans) = (rt.stats().live_bytes, rt.stats().plans.misses);
    assert!(with_one >= 4 * SIDE * SIDE);
    model.run([("x", ones(&[1, SIDE]))]).wait().unwrap();
    assert_eq!((model.graphs(), rt.stats().plans.misses), (1, plans));

    let uploads = || rt.stats().copy_lanes.iter().map(|lane| lane.tasks).sum::<u64>();
    for rows in 2..8 {
        let before = uploads();
        let outputs = model.run([("x", ones(&[rows, SIDE]))]).wait().unwrap();
        assert_eq!(outputs[0].to_vec::<f32>().unwrap(), vec![512.0; rows * SIDE]);
        assert_eq!((model.graphs(), uploads() - before), (rows.min(3), 0));
    }
    let stats = model.stats();
    assert_eq!((stats.graph_hits, stats.graph_misses, stats.graph_evictions), (1, 7, 4));
    drop(model);
    gpulanes_tests::wait_until(|| rt.stats().live_bytes == 0);
}

fn wrong_inputs_are_refused_with_the_cause(fixture: &Fixture) {
    let graph =
        Graph::default().input("a", FLOAT, "n 2").input("b", FLOAT, "n 1").input("to", INT64, "1");
    let graph = graph.node("c = Add a b").node("y = Reshape c to").output("y");
    let rt = fixture.with_lanes(2);
    let model = Model::builder().parse(&rt, graph.model(17)).unwrap();
    assert_eq!(model.inputs()[0].to_string(), "float32 [n, 2]");
    assert!(model.inputs()[2].is_needed_on_host() && !model.inputs()[0].is_needed_on_host());
    let to = |extent: i64| Input::from(Array::new([extent], [1]).unwrap());
    let run = |a: Array, to: Input| {
        model.run([("a", a.into()), ("b", ones(&[3, 1]).into()), ("to", to)]).wait()
    };

    refused(
        model.run([("A", ones(&[1]))]).wait(),
        r#""A" is unknown; the model takes ["a", "b", "to"]"#,
    );
    refused(model.run([("a", ones(&[3, 2]))]).wait(), r#""b" is missing; it is float32 [n, 1]"#);
    refused(model.run([("a", ones(&[1])), ("a", ones(&[1]))]).wait(), "is given twice");
    refused(run(ones(&[3]), to(6)), "has the shape [3], but the model takes float32 [n, 2]");
    refused(run(ones(&[3, 3]), to(6)), "has the shape [3, 3]");
    refused(run(ones(&[1, 2]), to(6)), r#"and n is 1 in "a""#);
    refused(
        run(ones(&[3, 2]).cast(ElementType::F64), to(6)),
        "is float64, but the model takes float32",
    );
    refused(
        run(ones(&[3, 2]), to(5)),
        r#"the Reshape node that makes "y": [3, 2] cannot be reshaped to [5]"#,
    );
    assert_eq!(model.graphs(), 0);
    assert_eq!(run(ones(&[3, 2]), to(-1)).unwrap()[0].to_vec::<f32>().unwrap(), [2.0; 6]);
    let on_device = run(ones(&[3, 2]), rt.upload([6i64], [1]).unwrap().into());
    assert_eq!((on_device.unwrap()[0].shape(), model.stats().host_reads), (&[6][..], 1));
    refused(Model::builder().dtype(DType::I64).parse(&rt, two_outputs()), "not i64");
    refused(Model::builder().graph_limit(0).parse(&rt, two_outputs()), "the graph limit is 0");
}

fn tensors_stay_on_the_device(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = Model::builder().dtype(DType::F16).parse(&rt, two_outputs()).unwrap();
    let columns = rt.upload([1.0, 0.0, 1.0, 2.0].map(f16::from_f32), [2, 2]).unwrap();
    let first = model.run_on_device([("x", columns.transpose(0, 1).unwrap())]).wait().unwrap();
    let second = model.run_on_device([("x", &first[1])]).wait().unwrap();
    assert_eq!(second[0].dtype(), DType::F32);
    assert_eq!(read(&second[0]), [-5.0, -7.0, -9.0, -8.0, -10.0, -12.0]);
    assert_eq!(model.run([("x", ones(&[0, 2]))]).wait().unwrap()[0].shape(), [0, 3]);
}

fn only_the_named_outputs_are_returned(fixture: &Fixture) {
    let (rt, x) = (fixture.with_lanes(2), || vec![("x", ones(&[1, 2]))]);
    let model = Model::builder().parse(&rt, two_outputs()).unwrap();
    let swapped = model.with_outputs(["z", "y"]).unwrap();
    assert_eq!(Vec::from_iter(swapped.outputs().iter().map(|port| port.name())), ["z", "y"]);
    let tensors = swapped.run_on_device(x()).wait().unwrap();
    assert_eq!([read(&tensors[0]), read(&tensors[1])], [vec![-1.0; 2], vec![5.0, 7.0, 9.0]]);

    // Each of these transfers is too large to be part of the replay.
    let transfers = || rt.stats().copy_lanes.iter().map(|lane| lane.tasks).sum::<u64>();
    let (only_z, large) = (model.with_outputs(["z"]).unwrap(), || [("x", ones(&[1 << 18, 2]))]);
    model.warm_up(large()).wait().unwrap();
    let (before, found) = (transfers(), only_z.run(large()).wait().unwrap().len());
    assert_eq!((found, transfers() - before, model.graphs()), (1, 2, 2));
    let outputs = only_z.run(x()).wait().unwrap();
    let batched = batches::of(2, Model::builder()).parse(&rt, two_outputs()).unwrap();
    for found in
        batches::all(batches::from_host(&batched.with_outputs(["z"]).unwrap(), &[x(), x()]))
    {
        assert_eq!((found.len(), found[0].as_bytes()), (1, outputs[0].as_bytes()));
    }
    refused(model.with_outputs(["x"]), r#"output "x" is unknown; the model has ["y", "z"]"#);
    refused(model.with_outputs([""; 0]), "no output is named");
}

fn the_metadata_is_that_of_the_file(fixture: &Fixture) {
    let property = Message::default().bytes(1, "character").bytes(2, "a\n字");
    let more =
        Message::default().bytes(2, "tool").bytes(3, "1.2").bytes(4, "org.example").int(5, 7);
    let more =
        more.bytes(6, b"caf\xe9").bytes(14, property).bytes(7, Message::default().bytes(2, "main"));
    let file = [&two_outputs(), more.as_ref()].concat();
    let model = Model::builder().parse(&fixture.with_lanes(1), file).unwrap();
    let it = model.metadata();
    let texts =
        [&it.producer_name, &it.producer_version, &it.domain, &it.graph_name, &it.description];
    assert_eq!(texts, ["tool", "1.2", "org.example", "main", "caf\u{fffd}"]);
    assert_eq!((it.version, &*it.properties["character"]), (7, "a\n字"));
}

fn a_scope_cancels_only_its_own_runs(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = Model::builder().parse(&rt, two_outputs()).unwrap();
    let run = |model: Model| model.run([("x", ones(&[1, 2]))]).wait();
    let late = run(model.within(&rt.with_deadline(Instant::now())));
    assert!(matches!(late, Err(Error::Runtime(gpulanes::Error::DeadlineExceeded { .. }))));
    let cancelled = rt.scope();
    cancelled.cancel();
    refused(run(model.within(&cancelled)), "cancelled");
    assert_eq!(run(model.clone()).unwrap()[0].to_vec::<f32>().unwrap(), [5.0, 7.0, 9.0]);
    rt.shutdown(None).unwrap();
    refused(model.run([("x", ones(&[9, 2]))]).wait(), "shut down");
}

fn idle_graphs_give_up_their_memory(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(1).memory_limit(fixture.mebibytes(64)));
    let graph = Graph::default().input("x", FLOAT, "1").input("n", INT64, "1").output("y");
    let graph = graph.node("wide = Expand x n").node("y = ReduceMax wide");
    let model = Model::builder().parse(&rt, graph.model(17)).unwrap();
    // No two of these arenas fit together.
    for extra in 0..10 {
        let len = Array::new([fixture.mebibytes(40 + extra) as i64 / 4], [1]).unwrap();
        model.run([("x", ones(&[1])), ("n", len)]).wait().unwrap();
    }
    let kept = rt.stats().graph_instances;
    assert_eq!(kept, 1);
    let too_large = Array::new([fixture.mebibytes(64) as i64 / 4], [1]).unwrap();
    refused(model.run([("x", ones(&[1])), ("n", too_large)]).wait(), "out of memory");
    assert_eq!((model.graphs(), rt.stats().graph_instances), (10, kept));
}

fn older_graphs_are_evicted_for_their_constants(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(1).memory_limit(fixture.mebibytes(64)));
    let graph = Graph::default().input("x", FLOAT, "n 1").output("y");
    let graph = graph.floats("w", &[1, 1024], (0..1024).map(|at| at as f32)).node("s = Shape x");
    let graph = graph.node("wide = Expand w s").node("k = Sin wide").node("y = Max x k");
    let model = Model::builder().parse(&rt, graph.model(17)).unwrap();
    for extra in 0..12 {
        model.run([("x", ones(&[fixture.mebibytes(10) / 4096 + extra, 1]))]).wait().unwrap();
    }
    assert!(model.graphs() < 7);
}
