//! Invalid calls are refused at submit, with a message that names the values.

use gpulanes::ops::{Cell, Direction, Output, Part, RnnSpec, RnnWeights, WeightOrder};
use gpulanes::{DType, Error};
use gpulanes_tests::{Fixture, on_every_device};

on_every_device!(bad_operands_are_named);

#[track_caller]
fn refused<T>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.err().expect("it is refused").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn impossible_networks_and_wrong_counts_are_named() {
    let [lstm, gru] = [Cell::Lstm, Cell::Gru].map(|cell| RnnSpec::new(cell, 2, 3));
    refused(gru.projection(2).weight_count(), "Gru has no projection");
    refused(gru.clip_cell(-1.0, 1.0).weight_count(), "Gru has no cell state");
    for features in [0, 3, usize::MAX] {
        refused(lstm.projection(features).weight_count(), &format!("has {features} features"));
    }
    refused(lstm.clip_cell(2.0, 1.0).weight_count(), "between 2 and 1");
    refused(lstm.clip_cell(f32::NAN, 1.0).weight_count(), "between NaN and 1");
    refused(lstm.import(WeightOrder::Onnx, &[0f32; 80]), "80 parameters, but the network has 84");
    refused(gru.export(WeightOrder::PyTorch, &[0f32; 64]), "64 parameters, but the network has 63");
    refused(lstm.projection(1).import(WeightOrder::Onnx, &[0f32; 63]), "projection to 1 features");
}

fn bad_operands_are_named(fixture: &Fixture) {
    let (rt, spec) = (&fixture.with_lanes(1), RnnSpec::new(Cell::Gru, 2, 3));
    let zeros = |dtype, shape: &[usize]| rt.full(dtype, shape, 0.0).submit().unwrap();
    refused(RnnWeights::new(spec, &zeros(DType::I64, &[63])), "the flat tensor is i64");
    let weights = RnnWeights::new(spec, &zeros(DType::F32, &[63])).unwrap();
    refused(weights.part(0, Direction::Forward, Part::ProjectionMatrix), "has no projection");
    for probability in [-0.5, 1.5, f64::NAN] {
        refused(rt.rnn_dropout(probability, 0).submit(), &format!("probability is {probability}"));
    }

    let packed = |sizes: &[usize]| {
        rt.rnn(&zeros(DType::F32, &[5, 2]), &weights).packed(sizes).training().submit()
    };
    refused(packed(&[2, 3]), "grows from 2 to 3 at step 1");
    refused(packed(&[5, 0]), "step 1 has a batch size of 0");
    refused(packed(&[3, 1]), "the input is [5, 2], but the batch sizes need [4, 2]");
    refused(packed(&[usize::MAX; 2]), "the sum of the batch sizes");

    let (x, state) = (zeros(DType::F32, &[4, 1, 2]), zeros(DType::F32, &[1, 1, 3]));
    let run = || rt.rnn(&x, &weights);
    refused(run().lengths([5]).training().submit(), "length 5, but the input has 4 steps");
    refused(
        run().final_hidden_to(Output::Overwrite(x.clone())).submit(),
        "the final hidden state is [4, 1, 2], but [1, 1, 3] is needed",
    );
    refused(
        run().initial_hidden(&state).final_hidden_to(Output::Overwrite(state.clone())).submit(),
        "the final hidden state overlaps the initial hidden state",
    );

    let data = || rt.rnn_backward_data(run().training().submit().unwrap().tape);
    refused(data().output_gradient(&x).submit(), "gradient is [4, 1, 2], but [4, 1, 3] is needed");
    refused(data().output_gradient(&zeros(DType::F16, &[4, 1, 3])).submit(), "is f16, but f32");
    refused(data().final_cell_gradient(&state).submit(), "Gru has no cell state");
    refused(data().initial_cell_gradient_to(Output::New).submit(), "Gru has no cell state");
    refused(data().input_gradient_to(Output::Overwrite(x.clone())).submit(), "overlaps the input");

    let gradient = || rt.rnn_backward_weights(data().submit().unwrap().tape);
    refused(gradient().overwrite(&zeros(DType::F32, &[62])).submit(), "is [62], but [63]");
    refused(gradient().accumulate(weights.flat()).submit(), "overlaps the weights");
}
