//! Attention becomes one task that reads and writes its projections in place.

use gpulanes::DType::{F16, F32};
use gpulanes_tests::{Fixture, on_every_device};

use super::rewriting::Case;

on_every_device!(
    scales_and_masks_become_part_of_the_attention,
    a_query_that_sees_no_key_keeps_its_result,
    sequence_first_attention_and_shared_keys_copy_nothing,
    what_the_kernel_cannot_do_stays_apart,
    several_masks_rank_the_keys_of_a_hidden_row_as_the_model_does,
);

const TOKENS: &[usize] = &[2, 6, 16];

/// A layer with two heads, in which `middle` makes the weights `p` from `q` and the transposed `k`.
fn layer(middle: &str) -> String {
    format!(
        "q0 = MatMul x q:16x16; q1 = Add q0 q:16; q2 = Reshape q1 [2,6,2,8]; q = Transpose q2 perm=0,2,1,3;
        k0 = MatMul x k:16x16; k1 = Reshape k0 [2,6,2,8]; k = Transpose k1 perm=0,2,3,1;
        v0 = MatMul x v:16x16; v1 = Reshape v0 [2,6,2,8]; v = Transpose v1 perm=0,2,1,3; {middle};
        o0 = MatMul p v; o1 = Transpose o0 perm=0,2,1,3; o2 = Reshape o1 [2,6,16]; y = MatMul o2 o:16x16"
    )
}

fn scales_and_masks_become_part_of_the_attention(fixture: &Fixture) {
    let lower = "one = Expand #1 [6,6]; l = Trilu one upper=0; c = Greater l #0";
    for middle in [
        "a = Mul q #0.6; b = Mul #0.6 k; s = MatMul a b; p = Softmax s",
        "s = MatMul q k; d = Div s #3; m = Add m:2x6x6 d; p = Softmax m",
        "s = MatMul q k; m = Add s m:2x1x1x6; d = Mul m #2; n = Add d n:6x6; p = Softmax n",
        "s = MatMul q k; c = Less m:6x6 #0.2; m = Where c s #-1e9; p = Softmax m",
        &format!("{lower}; s = MatMul q k; m = Where c s #-inf; p = Softmax m"),
    ] {
        Case::new(TOKENS, &layer(middle)).check(fixture, F16, "linear attention linear");
    }
}

fn a_query_that_sees_no_key_keeps_its_result(fixture: &Fixture) {
    let scores = "s = MatMul q k; c = Less m:6x1 #0";
    // Equal scores give equal weights.
    let finite = layer(&format!("{scores}; m = Where c #-1e4 s; p = Softmax m"));
    Case::new(TOKENS, &finite).check(fixture, F16, "linear attention linear");
    let guard = "m = Where c #-inf s; w = Softmax m; n = IsNaN w; p = Where n #0 w";
    Case::new(TOKENS, &layer(&format!("{scores}; {guard}"))).check(
        fixture,
        F16,
        "linear attention evaluate linear",
    );
    let needless = layer("s = MatMul q k; w = Softmax s; n = IsNaN w; p = Where n #0 w");
    Case::new(TOKENS, &needless).check(fixture, F16, "linear attention linear");
}

fn sequence_first_attention_and_shared_keys_copy_nothing(fixture: &Fixture) {
    let sequence_first = "t = Transpose x perm=1,0,2; a = MatMul t w:16x48; q0 k0 v0 = Split a axis=2 num_outputs=3;
        q1 = Reshape q0 [6,4,8]; q = Transpose q1 perm=1,0,2; k1 = Reshape k0 [6,4,8]; k = Transpose k1 perm=1,2,0;
        v1 = Reshape v0 [6,4,8]; v = Transpose v1 perm=1,0,2; s = MatMul q k; p = Softmax s; o0 = MatMul p v;
        o1 = Transpose o0 perm=1,0,2; o2 = Reshape o1 [12,16]; o3 = Gemm o2 o:16x16 b:16;
        o4 = Reshape o3 [6,2,16]; y = Transpose o4 perm=1,0,2";
    Case::new(TOKENS, sequence_first).check(fixture, F16, "linear attention linear");
    let grouped = "q0 = MatMul x q:16x32; q1 = Reshape q0 [2,6,4,8]; q = Transpose q1 perm=0,2,1,3;
        v0 = MatMul x v:16x16; v1 = Reshape v0 [2,6,2,1,8]; v2 = Transpose v1 perm=0,2,3,1,4;
        v3 = Expand v2 [2,2,2,6,8]; v = Reshape v3 [2,4,6,8]; k = Transpose v perm=0,1,3,2;
        s = MatMul q k; p = Softmax s; y = MatMul p v";
    Case::new(TOKENS, grouped).check(fixture, F16, "linear attention");
}

fn what_the_kernel_cannot_do_stays_apart(fixture: &Fixture) {
    let check = |shape: &[usize], dtype, middle: &str, ops| {
        let keys = format!("l = MatMul x w:{0}x{0}; k = Transpose l perm=0,2,1", shape[2]);
        let nodes = format!("{keys}; s = MatMul x k; {middle}; y = MatMul p x");
        Case::new(shape, &nodes).check(fixture, dtype, &format!("linear {ops}"));
    };
    let (plain, apart) = ("m = Mul s #0.1; p = Softmax m", "gemm softmax gemm");
    check(TOKENS, F16, plain, "attention");
    check(TOKENS, F32, plain, apart);
    check(&[2, 3, 136], F16, plain, apart);
    check(TOKENS, F16, "p = Softmax s axis=1", apart);
    check(TOKENS, F16, "t = Tanh s; p = Softmax t", apart);
    check(TOKENS, F16, "c = Less m:6x6 #0; m = Where c s #-2; p = Softmax m", apart);
}

fn several_masks_rank_the_keys_of_a_hidden_row_as_the_model_does(fixture: &Fixture) {
    let check = |fill: &str, ops| {
        let nodes = format!(
            "l = MatMul x w:16x16; k = Transpose l perm=0,2,1; s = MatMul x k; a = Add s #-3e38; \
            c = Less m:6x6 #0; m = Where c a #{fill}; p = Softmax m; y = MatMul p x"
        );
        Case::new(TOKENS, &nodes).check(fixture, F16, ops);
    };
    check("-3e38", "linear attention");
    check("-1e30", "linear attention");
}
