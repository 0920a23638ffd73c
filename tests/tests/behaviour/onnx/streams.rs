//! Streams, whose state stays on the device from one chunk to the next.

use std::time::Instant;

use futures_util::future::try_join_all;
use gpulanes::{Runtime, block_on};
use gpulanes_onnx::{Array, ElementType, Error, Model, ModelBuilder, Run, Stream, Streams};
use gpulanes_tests::onnx::{FLOAT, Graph};
use gpulanes_tests::{Fixture, Gate, batches, on_every_device, wait_until};

use super::{ones, refused};
use crate::waiting::Polled;

on_every_device!(
    calls_take_effect_in_the_order_in_which_they_were_made,
    chunks_of_different_streams_share_a_batch,
    a_chunk_that_does_not_succeed_leaves_the_state,
    streams_are_limited_and_free_their_state,
    wrong_states_are_refused_with_the_cause,
);

/// Appends the digit `x` to the number in its state, and returns the negated result.
fn digits(rt: &Runtime, builder: ModelBuilder) -> Model {
    let graph = Graph::default().input("x", FLOAT, "1").input("number", FLOAT, "1");
    let graph = graph.floats("ten", &[], [10.0]).node("shifted = Mul number ten");
    let graph = graph.node("next = Add shifted x").node("y = Neg next");
    builder.parse(rt, graph.output("next").output("y").model(17)).unwrap()
}

fn number(value: f32) -> Array {
    Array::new([value], [1]).unwrap()
}

fn streams(model: &Model, limit: usize) -> Streams {
    model.streams(limit, [("next", "number", number(0.0))]).unwrap()
}

fn send(stream: &Stream, digit: usize) -> Run<Vec<Array>> {
    stream.run([("x", number(digit as f32))])
}

#[track_caller]
fn only(arrays: Result<Vec<Array>, Error>) -> f32 {
    let [array] = &arrays.unwrap()[..] else { panic!("there is not exactly one array") };
    array.to_vec().unwrap()[0]
}

fn calls_take_effect_in_the_order_in_which_they_were_made(fixture: &Fixture) {
    let stream = streams(&digits(&fixture.with_lanes(2), Model::builder()), 1).open().unwrap();
    let [first, dropped, second] = [1, 9, 2].map(|digit| send(&stream, digit));
    let (state, set, third) = (stream.state(), stream.set_state([number(7.0)]), send(&stream, 3));
    let [third, state, second] = [third, state, second].map(Polled::pending);
    assert_eq!(only(first.wait()), -1.0);
    drop(dropped);
    assert_eq!([only(second.finish()), only(state.finish())], [-12.0, 12.0]);
    set.wait().unwrap();
    assert_eq!(only(third.finish()), -73.0);
    stream.reset().wait().unwrap();
    assert_eq!([only(stream.state().wait()), only(send(&stream, 4).wait())], [0.0, -4.0]);
}

fn chunks_of_different_streams_share_a_batch(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = digits(&rt, batches::of(8, Model::builder()));
    let opener = streams(&model, 8);
    let all = [(); 8].map(|()| opener.open().unwrap());
    let transfers = || rt.stats().copy_lanes.iter().map(|lane| lane.tasks).sum::<u64>();
    for repunit in [1.0, 11.0, 111.0, 1111.0] {
        let (before, batches) = (transfers(), model.stats().batches.get(&8).copied().unwrap_or(0));
        let chunks = all.iter().enumerate().map(|(digit, stream)| send(stream, digit));
        for (digit, outputs) in
            block_on(try_join_all(chunks)).unwrap().unwrap().into_iter().enumerate()
        {
            assert_eq!(only(Ok(outputs)), -repunit * digit as f32);
        }
        wait_until(|| model.stats().pending_graphs == 0);
        if repunit > 100.0 {
            assert_eq!((model.stats().batches[&8] - batches, transfers() - before), (1, 0));
        }
    }
}

fn a_chunk_that_does_not_succeed_leaves_the_state(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let stream = streams(&digits(&rt, Model::builder()), 1).open().unwrap();
    assert_eq!(only(send(&stream, 1).wait()), -1.0);
    refused(stream.run([("x", ones(&[2]))]).wait(), "has the shape [2]");
    refused(stream.run([("x", ones(&[1])), ("number", ones(&[1]))]).wait(), "is given twice");
    refused(send(&stream.within(&rt.with_deadline(Instant::now())), 9).wait(), "deadline");

    let (gate, scope) = (Gate::without_kernel(fixture), rt.scope());
    gate.occupy(&rt);
    drop(Polled::pending(send(&stream, 9)));
    let [submitted, behind] =
        [9, 9].map(|digit| Polled::pending(send(&stream.within(&scope), digit)));
    scope.cancel();
    refused(behind.finish(), "cancelled");
    drop(gate);
    refused(submitted.finish(), "cancelled");
    assert_eq!(only(send(&stream, 2).wait()), -12.0);
}

fn streams_are_limited_and_free_their_state(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let model = digits(&rt, Model::builder());
    model.warm_up([("x", number(0.0)), ("number", number(0.0))]).wait().unwrap();
    let opener = streams(&model, 2);
    let [first, second] = [(); 2].map(|()| opener.open().unwrap());
    assert!(matches!(opener.open(), Err(Error::TooManyStreams { limit: 2, .. })));
    [&first, &second].into_iter().for_each(|it| assert_eq!(only(send(it, 5).wait()), -5.0));
    rt.flush().wait().unwrap();
    let with_both = rt.stats().live_bytes;
    drop(first);
    wait_until(|| rt.stats().live_bytes < with_both);
    assert_eq!(only(send(&opener.open().unwrap(), 3).wait()), -3.0);
}

fn wrong_states_are_refused_with_the_cause(fixture: &Fixture) {
    let model = digits(&fixture.with_lanes(1), Model::builder());
    let link = |from, to, initial| model.streams(1, [(from, to, initial)]);
    refused(
        link("n", "number", number(0.0)),
        r#"output "n" is unknown; the model has ["next", "y"]"#,
    );
    refused(link("next", "n", number(0.0)), r#"input "n" is unknown"#);
    refused(link("next", "number", ones(&[3])), "has the shape [3]");
    refused(model.streams(1, ["next", "y"].map(|it| (it, "x", number(0.0)))), "is fed twice");
    refused(model.streams(0, [("next", "number", number(0.0))]), "the limit on streams is 0");
    let stream = streams(&model, 1).open().unwrap();
    refused(stream.set_state([]).wait(), "the state has 1 array(s), but 0 are given");
    refused(stream.set_state([number(1.0).cast(ElementType::I64)]).wait(), "is int64");
    assert_eq!(only(stream.state().wait()), 0.0);
}
