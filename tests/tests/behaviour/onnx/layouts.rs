//! Views, pads, resizes and concatenations cost no copy that a neighbour can save.

use gpulanes::DType::{F16, F32};
use gpulanes_tests::{Fixture, on_every_device};

use super::rewriting::Case;

on_every_device!(
    only_zeros_around_the_pixels_become_a_convolutions_padding,
    an_image_of_three_channels_is_padded_in_one_task,
    a_resize_a_reflection_and_a_roll_are_one_task_each,
    growing_concatenations_share_one_tensor,
    a_layer_writes_into_a_concatenation_through_a_view,
    a_reshape_that_is_no_view_copies_once_or_joins_a_neighbour,
    work_on_a_concatenation_moves_to_its_parts,
);

const IMAGE: &[usize] = &[2, 8, 4, 6];

fn only_zeros_around_the_pixels_become_a_convolutions_padding(fixture: &Fixture) {
    let conv = "y = Conv p w:8x8x3x3 pads=1,0,0,1";
    // A pad that is followed by another step is the reference.
    let apart = format!("q = Pad x [0,0,2,0,0,0,1,3]; p = Mul q #1; {conv}");
    let nodes = format!("p = Pad x [0,0,2,0,0,0,1,3]; {conv}");
    Case::new(IMAGE, &nodes).check_against(&Case::new(IMAGE, &apart), fixture, F32, "conv");
    for pad in ["p = Pad x [0,0,2,0,0,0,1,3] #1", "p = Pad x [1,0,0,0,0,0,1,3]"] {
        Case::new(IMAGE, &format!("{pad}; {conv}")).check(fixture, F32, "pad conv");
    }
}

fn an_image_of_three_channels_is_padded_in_one_task(fixture: &Fixture) {
    for (width, taps, stride, pad) in
        [(9, 3, 2, 1), (8, 3, 1, 1), (8, 3, 2, 1), (14, 4, 4, 0), (10, 7, 4, 3), (12, 1, 6, 0)]
    {
        let nodes = format!("y = Conv x w:8x3x2x{taps} strides=1,{stride} pads=0,{pad},0,{pad}");
        Case::new(&[2, 3, 3, width], &nodes).check(fixture, F16, "evaluate conv");
    }
}

fn a_resize_a_reflection_and_a_roll_are_one_task_each(fixture: &Fixture) {
    let roll = "a b = Split x [1,3] axis=2; c = Concat b a axis=2; d e = Split c [2,4] axis=3; r = Concat e d axis=3";
    for start in [
        "r = Resize x   [2,8,6,9]",
        "g = Gather x [1,0,-1] axis=2; r = Gather g [5,5] axis=3",
        roll,
    ] {
        let nodes = format!("{start}; t = Tanh r; y = Concat t r axis=1");
        Case::new(IMAGE, &nodes).check(fixture, F32, "resample evaluate");
    }
    Case::new(IMAGE, "g = Gather x [0,1,2,-1] axis=2; y = Tanh g").check(fixture, F32, "evaluate");
}

fn growing_concatenations_share_one_tensor(fixture: &Fixture) {
    let nodes = "a = Conv x w:8x8x1x1; n = Relu a; b = Conv n v:8x8x3x3 pads=1,1,1,1;
        ab = Concat a b axis=1; m = Mul ab s:16x1x1; o = Relu m; c = Conv o w:8x16x1x1;
        abc = Concat a b c axis=1; p = Relu abc; d = Conv p w:8x24x3x3 pads=1,1,1,1; y = Concat a b c d axis=1";
    for dtype in [F32, F16] {
        Case::new(IMAGE, nodes).check(fixture, dtype, "conv conv conv conv");
    }
}

fn a_layer_writes_into_a_concatenation_through_a_view(fixture: &Fixture) {
    let nodes = "a = Conv x w:8x8x1x1; b = Conv x w:8x8x3x3; c = Transpose a perm=0,2,3,1; d = Transpose b perm=0,2,3,1;
        e = Reshape c [2,-1,4]; f = Reshape d [2,-1,4]; y = Concat e f axis=1";
    Case::new(IMAGE, nodes).check(fixture, F16, "conv conv");
    Case::new(IMAGE, nodes).check(fixture, F32, "conv copy conv copy");
}

fn a_reshape_that_is_no_view_copies_once_or_joins_a_neighbour(fixture: &Fixture) {
    let shuffle =
        "r = Reshape a [2,2,4,4,6]; t = Transpose r perm=0,2,1,3,4; s = Reshape t [2,8,4,6]";
    let nodes = format!("a = Conv x w:8x8x1x1; {shuffle}; y = Conv s v:8x8x1x1");
    Case::new(IMAGE, &nodes).check(fixture, F16, "conv copy conv");
    let windows = "n = LayerNormalization x g:8; r = Reshape n [2,2,2,2,3,8]; t = Transpose r perm=0,1,3,2,4,5;
        w = Reshape t [8,6,8]; l = MatMul w w:8x8; s = Reshape l [2,2,2,2,3,8]; u = Transpose s perm=0,1,3,2,4,5;
        v = Reshape u [2,4,6,8]; a = Add v x; y = MatMul a v:8x8";
    Case::new(&[2, 4, 6, 8], windows).check(fixture, F32, "layer_norm linear evaluate linear");
}

fn work_on_a_concatenation_moves_to_its_parts(fixture: &Fixture) {
    let joined = "a = Conv x w:3x8x1x1; b = Conv x w:5x8x3x3 pads=1,1,1,1; c = Concat a b axis=1";
    let work = "m = Mul c s:8x1x1; n = Add m r:6; t = Tanh n; z = Add t x";
    let check = |end: &str, ops| {
        Case::new(IMAGE, &format!("{joined}; {work}; {end}")).check(fixture, F32, ops);
    };
    check("y = Relu z", "conv conv");
    // A concatenation that has another reader must keep its values.
    check("y = Concat z c axis=0", "conv conv evaluate");
    let rotary = "a b = Split x [2,4] axis=3; n = Neg b; r = Concat n a axis=3;
        s = Mul r s:4x6; c = Mul x c:4x6; y = Add c s";
    Case::new(IMAGE, rotary).check(fixture, F32, "evaluate evaluate");
}
