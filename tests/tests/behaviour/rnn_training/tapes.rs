//! Each forward pass has its own tape, which is valid only while its operands are unchanged.

use gpulanes::ops::{Output, RnnTape};
use gpulanes::{DType, Error, Runtime, Scope, Tensor, TrySubmitError};
use gpulanes_tests::values::{assert_close, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};

use super::step::{Shape, Tensors, Variant};

on_every_device!(
    interleaved_runs_keep_their_own_tapes,
    a_write_between_the_passes_is_refused_by_name,
    only_a_write_that_comes_between_the_passes_counts,
    a_tape_cannot_enter_or_leave_a_recording,
    work_that_is_handed_back_still_has_its_tape,
);

fn shape() -> Shape {
    Shape::small("lstm", &[4, 4])
}

fn operands(scope: &Scope, seed: u64) -> Tensors {
    shape().upload(scope, &shape().random(seed), Variant::plain(DType::F32))
}

fn forward(scope: &Scope, given: &Tensors) -> RnnTape {
    shape().run(scope, given).training().submit().unwrap().tape
}

fn backward(scope: &Scope, given: &Tensors, tape: RnnTape) -> Result<Tensor, Error> {
    let gradients = scope.rnn_backward_data(tape).output_gradient(&given["dy"]).submit()?;
    scope.rnn_backward_weights(gradients.tape).submit()
}

fn interleaved_runs_keep_their_own_tapes(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().lanes(8).poison_memory(true));
    let runs = [1, 2, 3].map(|seed| operands(rt, seed));
    let alone = runs.each_ref().map(|run| read(&backward(rt, run, forward(rt, run)).unwrap()));
    let tapes = runs.each_ref().map(|run| forward(rt, run));
    let gradients: Vec<_> =
        runs.iter().zip(tapes).map(|(run, tape)| backward(rt, run, tape).unwrap()).collect();
    assert_ne!(alone[0], alone[1]);
    for (run, gradient) in gradients.iter().enumerate() {
        assert_close(&read(gradient), &alone[run], 1e-6, run);
    }
}

#[track_caller]
fn assert_stale<T>(outcome: Result<T, Error>, name: &str) {
    match outcome.err() {
        Some(Error::Stale { operand, .. }) => assert_eq!(operand, name),
        other => panic!("{name} was written, but the error is {other:?}"),
    }
}

fn only_a_write_that_comes_between_the_passes_counts(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let mut given = operands(rt, 0);
    let states = rt.concat([&given["h0"], &given["h0"]], 0).submit().unwrap();
    let halves = states.split(0, [states.shape()[0] / 2; 2]).unwrap();
    given.insert("h0".into(), halves[0].clone());
    let recording = rt.record();
    let scopes: [&Scope; 2] = [rt, &recording];
    for (scope, other) in scopes.into_iter().zip(scopes.into_iter().rev()) {
        let tape = shape().run(scope, &given).training().submit().unwrap().tape;
        other.fill(&given["w"], 0.0).submit().unwrap();
        let data = scope
            .rnn_backward_data(tape)
            .initial_hidden_gradient_to(Output::Overwrite(halves[1].clone()));
        let gradient = scope.rnn_backward_weights(data.submit().unwrap().tape).submit().unwrap();
        assert_eq!(gradient.shape(), given["w"].shape());
    }
}

fn a_write_between_the_passes_is_refused_by_name(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let mut given = operands(rt, 0);
    given.insert("y".into(), rt.copy(&given["dy"]).submit().unwrap());
    let forward = |scope: &Scope| {
        let run = shape().run(scope, &given).training();
        run.output_to(Output::Overwrite(given["y"].clone())).submit().unwrap().tape
    };
    for (key, name) in [
        ("x", "the input"),
        ("w", "the weights"),
        ("h0", "the initial hidden state"),
        ("c0", "the initial cell state"),
        ("y", "the output"),
    ] {
        let part = given[key].narrow(0, 1, 1).unwrap();
        let write = |scope: &Scope| drop(scope.fill(&part, 0.0).submit().unwrap());
        let tape = forward(rt);
        write(rt);
        assert_stale(rt.rnn_backward_data(tape).submit(), name);

        let tape = rt.rnn_backward_data(forward(rt)).submit().unwrap().tape;
        write(rt);
        assert_stale(rt.rnn_backward_weights(tape).submit(), name);

        let recording = rt.record();
        let tape = forward(&recording);
        write(&recording);
        assert_stale(recording.rnn_backward_data(tape).submit(), name);
    }

    let recording = rt.record();
    recording.fill(&given["w"], 0.0).submit().unwrap();
    let graph = recording.finish([]).submit().unwrap();
    let tape = forward(rt);
    rt.replay(&graph, []).submit().unwrap();
    assert_stale(rt.rnn_backward_data(tape).submit(), "the weights");
}

fn a_tape_cannot_enter_or_leave_a_recording(fixture: &Fixture) {
    let (rt, other) = (&fixture.with_lanes(1), &fixture.with_lanes(1));
    let (given, recording) = (operands(rt, 0), rt.record());
    let refusal =
        |from: &Scope, to: &Scope| backward(to, &given, forward(from, &given)).unwrap_err();
    assert!(refusal(rt, &recording).to_string().contains("record the forward pass too"));
    assert!(refusal(&recording, rt).to_string().contains("the tape exists only inside"));
    assert!(refusal(rt, other).to_string().contains("the tape belongs to another runtime"));
}

fn work_that_is_handed_back_still_has_its_tape(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().queue_capacity(1));
    let given = operands(rt, 0);
    let expected = read(&backward(rt, &given, forward(rt, &given)).unwrap());
    let tape = forward(rt, &given);
    rt.flush().wait().unwrap();
    let gate = Gate::new(fixture);
    gate.task(rt).submit().unwrap();
    let data = rt.rnn_backward_data(tape).output_gradient(&given["dy"]);
    let Err(TrySubmitError::Busy(data)) = data.try_submit() else { panic!("the queue is full") };
    drop(gate);
    let gradient = rt.rnn_backward_weights(data.submit().unwrap().tape).submit().unwrap();
    assert_close(&read(&gradient), &expected, 1e-6, "after the retry");
}
