//! Branches, loops, sequences and functions.

use std::task::{Context, Waker};

use futures_util::FutureExt;
use gpulanes_onnx::{Array, Error, Model};
use gpulanes_tests::onnx::{BOOL, FLOAT, Graph, INT64, function};
use gpulanes_tests::values::read;
use gpulanes_tests::{Fixture, on_every_device};

use super::{first, list, ones, refused, scalar};

on_every_device!(
    a_branch_on_data_runs_only_its_own_nodes,
    a_counted_loop_needs_no_reads,
    a_loop_ends_on_a_condition_and_fills_a_sequence,
    an_endless_loop_is_cancelled_or_refused,
    a_scan_goes_along_any_axis_in_either_direction,
    loops_and_splits_follow_onnx_runtime,
    a_misused_sequence_is_refused_by_name,
    functions_are_inlined_with_their_attributes,
    functions_that_never_end_are_refused,
);

fn load(fixture: &Fixture, graph: Graph) -> Model {
    Model::builder().parse(&fixture.with_lanes(2), graph.model(17)).unwrap()
}

/// The start of a loop's body, which carries `h`.
fn body() -> Graph {
    Graph::default()
        .input("i", INT64, "")
        .input("go", BOOL, "")
        .input("h", FLOAT, "n")
        .typed_output("again", BOOL)
}

fn a_branch_on_data_runs_only_its_own_nodes(fixture: &Fixture) {
    let then = Graph::default().node("a = Concat x x axis=0").output("a");
    let otherwise = Graph::default().ints("pair", &[2]).node("b = Reshape x pair").output("b");
    let graph = Graph::default().input("x", FLOAT, "n").floats("zero", &[], [0.0]).output("y");
    let graph = graph.node("sum = ReduceSum x").node("test = Greater sum zero");
    let model = load(
        fixture,
        graph.node_with("y = If test", [("then_branch", then), ("else_branch", otherwise)]),
    );
    for x in 1..20u8 {
        assert_eq!(first::<f32>(model.run([("x", list(&[f32::from(x); 3]))])), [f32::from(x); 6]);
    }
    assert_eq!((model.graphs(), model.stats().host_reads), (2, 19));
    assert_eq!(first::<f32>(model.run([("x", list(&[-1f32, 0.5]))])), [-1.0, 0.5]);
    refused(model.run([("x", list(&[-1f32; 3]))]).wait(), "\"b\": [3] cannot be reshaped");
}

fn a_counted_loop_needs_no_reads(fixture: &Fixture) {
    let body = body()
        .node("again = Identity go")
        .node("step = Cast i to=1")
        .node("more = Mul step weight");
    let body = body.node("next = Add h more").output("next").output("step");
    let graph =
        Graph::default().input("count", INT64, "").input("go_on", BOOL, "").input("x", FLOAT, "n");
    let graph =
        graph.floats("root", &[], [2.0]).node("weight = Mul root root").output("y").output("steps");
    let rt = fixture.with_lanes(2);
    let model = graph.node_with("y steps = Loop count go_on x", [("body", body)]).model(17);
    let model = Model::builder().parse(&rt, model).unwrap();
    let run = |count: i64, go| {
        model.run([("count", scalar(count)), ("go_on", scalar(go)), ("x", ones(&[2]))])
    };
    let outputs = run(200, true).wait().unwrap();
    assert_eq!(outputs[0].to_vec::<f32>().unwrap(), [1.0 + 4.0 * 19_900.0; 2]);
    assert_eq!(outputs[1].to_vec::<f32>().unwrap(), Vec::from_iter((0..200u8).map(f32::from)));
    assert_eq!((model.graphs(), model.stats().host_reads), (1, 0));
    for outputs in [run(0, true), run(-3, true), run(5, false)].map(|run| run.wait().unwrap()) {
        assert_eq!(
            (outputs[0].to_vec::<f32>().unwrap(), outputs[1].shape()),
            (vec![1.0; 2], &[0][..])
        );
    }

    // Even without a trip, the output is no alias of the input.
    let x = rt.upload([7f32], [1]).unwrap();
    let inputs = [
        ("count", scalar(0i64).into()),
        ("go_on", scalar(true).into()),
        ("x", gpulanes_onnx::Input::from(&x)),
    ];
    let y = model.run_on_device(inputs).wait().unwrap().remove(0);
    rt.fill(&x, 0.0).submit().unwrap();
    assert_eq!(read(&y), [7.0]);
}

fn a_loop_ends_on_a_condition_and_fills_a_sequence(fixture: &Fixture) {
    let body =
        body().input("all", FLOAT, "").node("next = Add h h").node("again = Less next limit");
    let body = body.node("longer = SequenceInsert all next").output("next").output("longer");
    let graph = Graph::default().input("x", FLOAT, "1").input("limit", FLOAT, "").output("y");
    let graph = graph.node("start = Less x limit").node("none = SequenceEmpty");
    let graph = graph.node_with("last list = Loop _ start x none", [("body", body)]);
    let model = load(
        fixture,
        graph.node("same = Identity list").node("y = ConcatFromSequence same axis=0"),
    );
    let run = |limit: f32| model.run([("x", ones(&[1])), ("limit", scalar(limit))]);
    assert_eq!(first::<f32>(run(10.0)), [2.0, 4.0, 8.0, 16.0]);
    assert_eq!((model.graphs(), model.stats().host_reads), (2, 5));
    assert_eq!(
        first::<f32>(run(2f32.powi(100))),
        Vec::from_iter((1..=100).map(|it| 2f32.powi(it)))
    );
    refused(run(0.0).wait(), "\"y\": its sequence is empty");
}

fn an_endless_loop_is_cancelled_or_refused(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let endless = |call: &str, body: Graph| {
        let graph = Graph::default()
            .input("x", FLOAT, "1")
            .input("yes", BOOL, "")
            .int("many", 1 << 40)
            .output("y");
        Model::builder().parse(&rt, graph.node_with(call, [("body", body)]).model(17)).unwrap()
    };
    let inputs = || [("x", ones(&[1])), ("yes", scalar(true))];
    let idle = || body().node("again = Identity go").output("h");
    for call in ["y = Loop _ yes x", "y = Loop many _ x", "y = Loop _ _ x"] {
        refused(
            endless(call, idle()).run(inputs()).wait(),
            "\"y\": the run's loops take more than 262144 trips",
        );
    }
    let busy = body().node("next = Neg h").node("again = Equal next next").output("next");
    for body in [idle(), busy] {
        let (model, scope) = (endless("y = Loop _ yes x", body), rt.scope());
        let mut run = model.within(&scope).run(inputs());
        // Each poll returns, so the loop leaves its executor to other tasks.
        while model.stats().graph_hits < 20 {
            assert!(run.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        scope.cancel();
        assert!(
            matches!(run.wait(), Err(Error::Runtime(error)) if error.to_string().contains("cancelled"))
        );
    }
}

fn a_scan_goes_along_any_axis_in_either_direction(fixture: &Fixture) {
    let body = Graph::default()
        .input("sum", FLOAT, "2")
        .input("column", FLOAT, "2")
        .node("next = Add sum column");
    let scan = "total y = Scan start x num_scan_inputs=1 scan_input_axes=-1 scan_input_directions=1 scan_output_axes=1";
    let graph =
        Graph::default().input("x", FLOAT, "2 n").floats("start", &[2], [0.0, 100.0]).output("y");
    let model =
        load(fixture, graph.node_with(scan, [("body", body.output("next").output("next"))]));
    let x = Array::new([1f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3]).unwrap();
    assert_eq!(first::<f32>(model.run([("x", x)])), [3.0, 5.0, 6.0, 106.0, 111.0, 115.0]);
    assert_eq!((model.graphs(), model.stats().host_reads), (1, 0));
    refused(model.run([("x", ones(&[2, 300_000]))]).wait(), "more than 262144 trips");
}

fn loops_and_splits_follow_onnx_runtime(fixture: &Fixture) {
    let body =
        Graph::default().input("i", INT64, "1").input("go", BOOL, "").typed_output("again", BOOL);
    let body = body
        .node("again = Less i one")
        .node("row = SequenceAt rows i")
        .output("row")
        .typed_output("i", INT64);
    let graph = Graph::default()
        .input("x", FLOAT, "3 2")
        .int("one", 1)
        .int("three", 3)
        .output("y")
        .output("trips");
    let graph = graph.node("rows = SplitToSequence x one keepdims=0");
    let model = load(fixture, graph.node_with("y trips = Loop three _", [("body", body)]));
    let outputs = model.run([("x", ones(&[3, 2]))]).wait().unwrap();
    assert_eq!([outputs[0].shape(), outputs[1].shape()], [[2, 2], [2, 1]]);
}

fn a_misused_sequence_is_refused_by_name(fixture: &Fixture) {
    let start = Graph::default().input("x", FLOAT, "5").int("two", 2).int("far", -4).output("y");
    let start = start.node("parts = SplitToSequence x two");
    for (node, words) in [
        ("y = SequenceAt parts far", "\"y\": a sequence of 3 has no position -4"),
        ("y = ConcatFromSequence parts axis=0 new_axis=1", "\"y\": its tensors cannot be joined"),
        ("y = Neg parts", "\"y\": it is given a sequence"),
        ("y = SequenceLength x", "\"y\": its first input is no sequence"),
        ("y = SequenceErase parts", "output \"y\": it is given a sequence"),
    ] {
        refused(load(fixture, start.clone().node(node)).run([("x", ones(&[5]))]).wait(), words);
    }
}

fn functions_are_inlined_with_their_attributes(fixture: &Fixture) {
    let functions = [
        function(
            "y = Leak x low slope=0.5",
            &["leaked = LeakyRelu x alpha=@slope", "y = Clip leaked low"],
        ),
        function("y x = Twice x", &["once = Leak x slope=@first", "y = Leak once"]),
    ];
    let graph = Graph::default()
        .input("x", FLOAT, "2")
        .floats("low", &[], [-1.0])
        .output("a")
        .output("b")
        .output("c");
    let graph = graph.node("a b = Twice x first=0.25").node("c = Leak x low");
    let model =
        Model::builder().parse(&fixture.with_lanes(1), graph.model_with(17, functions)).unwrap();
    let outputs = model.run([("x", list(&[-16f32, 3.0]))]).wait().unwrap();
    let found = Vec::from_iter(outputs.iter().map(|it| it.to_vec::<f32>().unwrap()));
    assert_eq!(found, [[-2.0, 3.0], [-16.0, 3.0], [-1.0, 3.0]]);
    let nodes =
        model.profile([("x", ones(&[2]))]).wait().unwrap().into_iter().flat_map(|task| task.nodes);
    assert!(nodes.into_iter().any(|node| node.name == "a/once/leaked"));
}

fn functions_that_never_end_are_refused(fixture: &Fixture) {
    let (rt, graph) = (
        fixture.with_lanes(1),
        Graph::default().input("x", FLOAT, "1").node("y = F0 x").output("y"),
    );
    let recursive = graph.clone().model_with(17, [function("y = F0 x", &["y = F0 x"])]);
    refused(Model::builder().parse(&rt, recursive), "nested more than 32 deep");
    let doubling = |level: usize| {
        let next = if level < 30 { format!("F{}", level + 1) } else { "Neg".into() };
        function(&format!("y = F{level} x"), &[&format!("h = {next} x"), &format!("y = {next} h")])
    };
    refused(
        Model::builder().parse(&rt, graph.model_with(17, (0..=30).map(doubling))),
        "once they are inlined",
    );
}
