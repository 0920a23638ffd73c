//! The dropout between layers depends only on its seed and on the number of runs.

use gpulanes::ops::{Cell, Direction, Output, Part, RnnSpec, RnnWeights};
use gpulanes::{DType, Runtime};
use gpulanes_tests::values::read;
use gpulanes_tests::{Fixture, on_every_device};

use super::step::{Shape, Variant, download};

on_every_device!(
    masks_differ_between_runs_and_repeat_after_seeding,
    dropout_zeroes_its_share_and_scales_the_rest,
    a_probability_of_zero_has_no_state,
);

fn masks_differ_between_runs_and_repeat_after_seeding(fixture: &Fixture) {
    let lengths = vec![16; fixture.scale(2, 32)];
    let shape =
        Shape { layers: 3, hidden: fixture.scale(16, 64), ..Shape::small("lstm", &lengths) };
    let steps = [(1, false), (8, false), (8, true)].map(|(lanes, replayed)| {
        let rt = &fixture.runtime(Runtime::builder().lanes(lanes).deterministic(true));
        let given = shape.upload(rt, &shape.random(0), Variant::plain(DType::F32));
        let dropout = rt.rnn_dropout(0.5, 11).submit().unwrap();
        let recording = rt.record();
        let recorded = shape.submit_step(&recording, &given, &dropout, |_| Output::New).unwrap();
        let graph = recording.finish(recorded.values()).submit().unwrap();
        let step = || match replayed {
            true => recorded.keys().cloned().zip(rt.replay(&graph, []).submit().unwrap()).collect(),
            false => shape.submit_step(rt, &given, &dropout, |_| Output::New).unwrap(),
        };
        let (first, second) = (step(), step());
        rt.reseed_rnn_dropout(&dropout, 11).submit().unwrap();
        let (third, fourth) = (step(), step());
        rt.reseed_rnn_dropout(&dropout, 12).submit().unwrap();
        [first, second, third, fourth, step()].map(|results| download(&results).unwrap())
    });
    for [first, second, third, fourth, reseeded] in &steps {
        assert!(first["y"] != second["y"] && first["y"] != reseeded["y"]);
        assert!(first == third && second == fourth, "the pair does not repeat");
    }
    assert!(steps[0] == steps[1], "the lanes matter");
    assert!(steps[0] == steps[2], "replays differ from eager runs");
}

/// Both layers pass their input on unchanged, so the output is the mask.
fn dropout_zeroes_its_share_and_scales_the_rest(fixture: &Fixture) {
    let (rt, spec) = (&fixture.with_lanes(2), RnnSpec::new(Cell::Relu, 1, 1).layers(2));
    let flat = rt.full(DType::F32, [spec.weight_count().unwrap()], 0.0).submit().unwrap();
    let weights = RnnWeights::new(spec, &flat).unwrap();
    for layer in 0..2 {
        let matrix = weights.part(layer, Direction::Forward, Part::InputMatrix).unwrap();
        rt.fill(&matrix, 1.0).submit().unwrap();
    }
    let x = rt.full(DType::F32, [2, 2000, 1], 3.0).submit().unwrap();
    let dropout = rt.rnn_dropout(0.25, 0).submit().unwrap();
    let forward = rt.rnn(&x, &weights).training().dropout(&dropout).submit().unwrap();
    let output = read(&forward.output.unwrap());
    assert!(output.iter().all(|value| [0.0, 4.0].contains(value)));
    let dropped = output.iter().filter(|&&value| value == 0.0).count();
    assert!((900..1100).contains(&dropped), "{dropped} of 4000 were dropped");
}

fn a_probability_of_zero_has_no_state(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let never = rt.rnn_dropout(0.0, 1).submit().unwrap();
    let _reseeded = rt.reseed_rnn_dropout(&never, 2).submit().unwrap();
    assert_eq!(rt.stats().live_bytes, 0);
    let _sometimes = rt.rnn_dropout(0.1, 1).submit().unwrap();
    assert!(rt.stats().live_bytes > 0);
}
