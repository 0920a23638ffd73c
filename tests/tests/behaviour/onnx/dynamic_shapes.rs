//! Models whose shapes depend on data, and inputs that override an initializer.

use std::task::{Context, Waker};
use std::time::Instant;

use futures_util::FutureExt;
use gpulanes::{DType, Priority, Runtime};
use gpulanes_onnx::{Array, Error, Model};
use gpulanes_tests::onnx::{FLOAT, Graph, INT64};
use gpulanes_tests::values::read;
use gpulanes_tests::{Fixture, Gate, batches, on_every_device};

use super::{first, list, ones, refused, scalar};

on_every_device!(
    a_count_is_read_once_and_only_later_graphs_change,
    every_kind_of_argument_may_be_computed,
    an_absurd_size_is_refused_by_name,
    a_read_blocks_no_executor_and_keeps_the_scope,
    the_first_graph_is_batched,
    the_tools_see_every_graph,
    a_stream_carries_state_of_changing_size,
    a_feed_overrides_an_initializer,
);

/// `y` is the positive elements of `x · w`, where `w` is twice the identity.
fn positives(len: usize) -> Vec<u8> {
    let weights = (0..len * len).map(|at| if at % (len + 1) == 0 { 2.0 } else { 0.0 });
    let graph = Graph::default().input("x", FLOAT, "n").output("y").floats("zero", &[], [0.0]);
    let graph = graph
        .floats("w", &[len as i64; 2], weights)
        .node("h = MatMul x w")
        .node("m = Greater h zero");
    graph.node("y = Compress h m").model(17)
}

fn with_positives(len: usize, count: usize) -> Array {
    list(&Vec::from_iter((0..len).map(|at| if at < count { 1f32 } else { -1.0 })))
}

fn a_count_is_read_once_and_only_later_graphs_change(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = Model::builder().graph_limit(3).parse(&rt, positives(40)).unwrap();
    assert!(!model.inputs()[0].is_needed_on_host());
    for count in 0..=40 {
        assert_eq!(first::<f32>(model.run([("x", with_positives(40, count))])), vec![2.0; count]);
    }
    let stats = model.stats();
    assert_eq!(
        (stats.host_reads, stats.graph_hits, stats.graph_misses, model.graphs()),
        (41, 40, 42, 4)
    );

    let x = rt.upload(with_positives(40, 39).to_vec::<f32>().unwrap(), [40]).unwrap();
    assert_eq!(read(&model.run_on_device([("x", x)]).wait().unwrap()[0]), [2.0; 39]);
    assert_eq!(model.stats().graph_misses, 42);
}

fn every_kind_of_argument_may_be_computed(fixture: &Fixture) {
    let graph =
        Graph::default().input("x", FLOAT, "6").int("zero", 0).int("one", 1).ints("rest", &[-1]);
    let graph =
        graph.node("n = ArgMax x").node("count = Squeeze n").node("shape = Concat n rest axis=0");
    let graph = graph.node("range = Range zero count one").typed_output("range", INT64);
    let graph = graph
        .node("rows = Reshape x shape")
        .node("top at = TopK x n")
        .node("tail = Slice x n rest");
    let graph = graph.node("head = Gather x zero").node("many = Expand head n");
    // The host cannot evaluate a sort, though its result depends on shapes alone.
    let graph = graph.node("dims = Shape rows").ints("two", &[2]).node("sorted i = TopK dims two");
    let graph = graph.node("wide = Reshape x sorted");
    let graph = ["rows", "top", "tail", "many", "wide"].into_iter().fold(graph, Graph::output);
    let model = Model::builder().parse(&fixture.with_lanes(2), graph.model(17)).unwrap();
    for (x, n) in [([1f32, 2., 9., 4., 5., 6.], 2), ([1., 2., 3., 9., 5., 6.], 3)] {
        let outputs = model.run([("x", list(&x))]).wait().unwrap();
        let shapes = Vec::from_iter(outputs.iter().map(Array::shape));
        assert_eq!(shapes, [&[n][..], &[n, 6 / n], &[n], &[5 - n], &[n], &[3, 2]]);
        assert_eq!(outputs[2].to_vec::<f32>().unwrap(), [9.0, 6.0, 5.0][..n]);
    }
    assert_eq!(model.stats().host_reads, 2);
}

fn an_absurd_size_is_refused_by_name(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().memory_limit(64 << 20));
    let start = Graph::default().input("x", FLOAT, "1").int("zero", 0).int("one", 1).output("y");
    let start = start.node("twice = Add x x").node("n = Cast twice to=7").node("count = Squeeze n");
    for node in [
        "y = Expand x n",
        "y = ConstantOfShape n",
        "y = Range zero count one",
        "y = Tile x n",
        "y i = TopK x n",
    ] {
        let model = Model::builder().parse(&rt, start.clone().node(node).model(17)).unwrap();
        for size in [1e8f32, 1e11, 1e18] {
            let error = model.run([("x", list(&[size]))]).wait().unwrap_err();
            assert!(
                matches!(&error, Error::Node { node, .. } if node.contains("\"y\"")),
                "{node}, {size}: {error}"
            );
        }
        assert_eq!(model.run([("x", list(&[0.5f32]))]).wait().unwrap()[0].shape(), [1]);
    }
}

fn a_read_blocks_no_executor_and_keeps_the_scope(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().lanes(3));
    let model = Model::builder().parse(&rt, positives(4)).unwrap();
    let (x, gate) = (rt.upload([1f32; 4], [4]).unwrap(), Gate::new(fixture));
    model.warm_up([("x", &x)]).wait().unwrap();
    let held = gate.hold(&rt, &x);
    let scope = rt.scope();
    let mut runs = [&model, &model.within(&scope)].map(|model| model.run([("x", &x)]));
    assert!(
        runs.iter_mut()
            .all(|run| run.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending())
    );

    let urgent = model.within(&rt.with_priority(Priority::Urgent));
    assert_eq!(first::<f32>(urgent.run([("x", ones(&[4]))])), [2.0; 4]);
    refused(
        model.within(&rt.with_deadline(Instant::now())).run([("x", ones(&[4]))]).wait(),
        "deadline",
    );
    scope.cancel();
    let [waiting, cancelled] = runs;
    drop(gate);
    refused(cancelled.wait(), "cancelled");
    held.wait().unwrap();
    assert_eq!(first::<f32>(waiting), [2.0; 4]);
}

fn the_first_graph_is_batched(fixture: &Fixture) {
    let model =
        batches::of(3, Model::builder()).parse(&fixture.with_lanes(2), positives(5)).unwrap();
    let requests = [0, 5, 2].map(|count| vec![("x", with_positives(5, count))]);
    let found = batches::all(batches::from_host(&model, &requests));
    assert_eq!(Vec::from_iter(found.iter().map(|outputs| outputs[0].shape()[0])), [0, 5, 2]);
    assert!(model.stats().batches.contains_key(&3));
}

fn the_tools_see_every_graph(fixture: &Fixture) {
    let (rt, x) = (fixture.with_lanes(2), || [("x", list(&[0.1f32, -1.0, 3.0]))]);
    let model = Model::builder().parse(&rt, positives(3)).unwrap();
    model.warm_up(x()).wait().unwrap();
    assert_eq!(model.graphs(), 2);
    let tasks = model.profile(x()).wait().unwrap();
    assert_eq!(tasks.last().unwrap().nodes[0].operator, "Compress");
    assert!((1..tasks.len()).contains(&model.graph_for(x()).wait().unwrap().tasks()));
    let (half, same) = (
        Model::builder().dtype(DType::F16).parse(&rt, positives(3)).unwrap(),
        |a: &Array, b: &Array| a.cast(b.element_type()).as_bytes() == b.as_bytes(),
    );
    assert_eq!(half.first_mismatch(&model, x(), same).wait().unwrap().unwrap().name, "h");
    assert_eq!(model.first_mismatch(&model, x(), same).wait().unwrap(), None);
}

fn a_stream_carries_state_of_changing_size(fixture: &Fixture) {
    let graph = Graph::default()
        .input("new", INT64, "n")
        .input("seen", INT64, "m")
        .typed_output("all", INT64);
    let graph =
        graph.node("both = Concat seen new axis=0").node("all = Unique both").node("y = Size all");
    let model = Model::builder()
        .parse(&fixture.with_lanes(2), graph.typed_output("y", INT64).model(17))
        .unwrap();
    let stream = model.streams(1, [("all", "seen", list::<i64>(&[]))]).unwrap().open().unwrap();
    assert_eq!(first::<i64>(stream.run([("new", list(&[5i64, 3, 5]))])), [2]);
    assert_eq!(first::<i64>(stream.run([("new", list(&[4i64, 3]))])), [3]);
    assert_eq!(first::<i64>(stream.state()), [3, 4, 5]);
}

fn a_feed_overrides_an_initializer(fixture: &Fixture) {
    let graph = Graph::default()
        .input("x", FLOAT, "4")
        .input("scale", FLOAT, "")
        .input("shape", INT64, "2");
    let graph = graph
        .floats("scale", &[], [3.0])
        .ints("shape", &[2, 2])
        .node("root = Sqrt scale")
        .output("y");
    let graph =
        graph.node("square = Mul scale scale").node("z = Mul x square").node("y = Reshape z shape");
    let model = Model::builder().parse(&fixture.with_lanes(2), graph.model(17)).unwrap();
    assert_eq!((model.inputs().len(), model.optional_inputs().len()), (1, 2));
    let x = || ("x", ones(&[4]));
    for scale in [2f32, 5.0] {
        assert_eq!(first::<f32>(model.run([x(), ("scale", scalar(scale))])), [scale * scale; 4]);
        assert_eq!(first::<f32>(model.run([x()])), [9.0; 4]);
    }
    assert_eq!(model.graphs(), 2);
    let nodes = model.profile([x()]).wait().unwrap().into_iter().flat_map(|task| task.nodes);
    assert!(nodes.into_iter().all(|node| node.name != "square"), "the default is folded");
    assert_eq!(model.run([("shape", list(&[4i64, 1])), x()]).wait().unwrap()[0].shape(), [4, 1]);
    refused(model.run([x(), ("scale", ones(&[2]))]).wait(), "\"scale\" has the shape [2]");
}
