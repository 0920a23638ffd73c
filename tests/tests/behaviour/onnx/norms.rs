//! Norms and softmaxes become one task, however they are spelled.

use gpulanes::DType::{F16, F32};
use gpulanes_tests::{Fixture, on_every_device};

use super::rewriting::Case;

on_every_device!(
    a_layer_norm_is_recognised_in_each_spelling,
    a_norm_takes_the_work_before_and_after_it,
    an_rms_norm_and_a_softmax_are_recognised,
    a_group_norm_between_convolutions_copies_nothing,
    what_only_resembles_a_norm_or_a_softmax_stays_as_it_is,
    a_sum_of_squares_stores_no_squares_and_does_not_overflow,
);

const ROWS: &[usize] = &[2, 5, 16];
const CENTRED: &str = "m = ReduceMean x [-1]; d = Sub x m";

fn a_layer_norm_is_recognised_in_each_spelling(fixture: &Fixture) {
    let reference = Case::new(ROWS, "y = LayerNormalization x g:16 b:16");
    let variances = [
        "s = Pow d #2; v = ReduceMean s [-1]",
        "e = Sub x m; s = Mul d e; t = ReduceSum s [2]; v = Div t #16",
        "s = Mul d d; t = ReduceMean s [2] keepdims=0; v = Unsqueeze t [2]",
        "s = Mul x x; t = ReduceMean s [2]; q = Mul m m; u = Sub t q; v = Max #0 u",
    ];
    let endings = [
        "r = Sqrt a; n = Div d r; z = Mul n g:16; y = Add z b:16",
        "r = Sqrt a; i = Reciprocal r; f = Mul i g:16; z = Mul d f; y = Add b:16 z",
        "i = Pow a #-0.5; n = Mul g:16 d; z = Mul i n; y = Add z b:16",
        "r = Sqrt a; f = Div g:16 r; z = Mul x f; h = Mul m f; j = Sub b:16 h; y = Add z j",
    ];
    for (variance, ending) in variances.iter().flat_map(|it| endings.map(|ending| (it, ending))) {
        let nodes = format!("{CENTRED}; {variance}; a = Add v #1e-5; {ending}");
        Case::new(ROWS, &nodes).check_against(&reference, fixture, F32, "layer_norm");
    }
}

fn a_norm_takes_the_work_before_and_after_it(fixture: &Fixture) {
    let nodes = "a = Add x p:5x16; n = LayerNormalization a g:16 b:16; s = Sigmoid n; y = Mul n s";
    Case::new(ROWS, nodes).check(fixture, F32, "layer_norm");
}

fn an_rms_norm_and_a_softmax_are_recognised(fixture: &Fixture) {
    let rms = "s = Pow x #2; v = ReduceMean s [1]; r = Sqrt v; i = Div #1 r; y = Mul x i";
    let by_length = Case::new(ROWS, "n = LpNormalization x axis=1; r = Sqrt #5; y = Mul n r");
    Case::new(ROWS, rms).check_against(&by_length, fixture, F32, "rms_norm");
    let softmax = Case::new(ROWS, "y = Softmax x axis=1");
    for start in ["m = ReduceMax x [1]; d = Sub x m; e = Exp d", "e = Exp x"] {
        let nodes = format!("{start}; s = ReduceSum e [1]; y = Div e s");
        Case::new(ROWS, &nodes).check_against(&softmax, fixture, F32, "softmax");
    }
}

fn a_group_norm_between_convolutions_copies_nothing(fixture: &Fixture) {
    let nodes =
        "a = Conv x w:16x8x1x1; r = Reshape a [0,4,-1]; n = InstanceNormalization r g:4 b:4;
        s = Reshape n [2,16,3,5]; m = Mul s g:16x1x1; t = Tanh m; y = Conv t w:8x16x1x1";
    for dtype in [F32, F16] {
        Case::new(&[2, 8, 3, 5], nodes).check(fixture, dtype, "conv layer_norm conv");
    }
}

fn what_only_resembles_a_norm_or_a_softmax_stays_as_it_is(fixture: &Fixture) {
    let check = |nodes: &str, ops| Case::new(ROWS, nodes).check(fixture, F32, ops);
    let deviation = "s = Mul d d; v = ReduceMean s [2]; a = Add v #0.1; r = Sqrt a";
    // The mean is over another axis than the variance, so only the division is a norm.
    check(&format!("m = ReduceMean x [1]; d = Sub x m; {deviation}; y = Div d r"), "mean rms_norm");
    check(&format!("{CENTRED}; {deviation}; y = Div x r"), "mean evaluate mean evaluate");
    check(&format!("d = Tanh x; {deviation}; y = Mul x r"), "evaluate mean evaluate");
    check(
        "s = Mul x x; v = ReduceMean s [2]; r = Sqrt v; a = Add r #0.1; y = Div x a",
        "evaluate mean evaluate",
    );
    check("e = Exp x; s = ReduceSum e [1,2]; y = Div e s", "evaluate sum evaluate");
    check(
        "m = ReduceMax x [1]; d = Sub x m; e = Exp d; s = ReduceSum e [2]; y = Div e s",
        "max evaluate softmax",
    );
}

fn a_sum_of_squares_stores_no_squares_and_does_not_overflow(fixture: &Fixture) {
    let large = "l = MatMul x w:16x16; a = Mul l #400";
    let reference = format!("{large}; s = Mul a a; m = ReduceMean s [1]; t = Mul m #5; y = Sqrt t");
    for length in ["y = ReduceL2 a [1]", "s = Pow a #2; t = ReduceSum s [1]; y = Sqrt t"] {
        let (nodes, reference) = (format!("{large}; {length}"), Case::new(ROWS, &reference));
        for dtype in [F32, F16] {
            let ops = "linear sum_of_squares evaluate";
            Case::new(ROWS, &nodes).check_against(&reference, fixture, dtype, ops);
        }
    }
}
