//! What a linear layer or a convolution takes over from the nodes around it.

use gpulanes::DType::{F16, F32};
use gpulanes_tests::{Fixture, on_every_device};

use super::rewriting::Case;

on_every_device!(
    sibling_layers_merge_and_their_gate_becomes_a_prologue,
    an_epilogue_reaches_through_transposes,
    a_squeeze_and_excite_block_computes_each_activation_once,
    a_step_with_another_reader_or_no_full_operand_is_no_prologue,
);

const IMAGE: &[usize] = &[2, 8, 3, 5];

fn sibling_layers_merge_and_their_gate_becomes_a_prologue(fixture: &Fixture) {
    let swiglu =
        "g = MatMul x g:16x24; h = Add g b:24; u = MatMul x u:16x24; v = Div u #2; s = Sigmoid h;
        a = Mul h s; m = Mul a v; y = MatMul m d:24x16";
    let glu = "c = Conv x w:16x8x3; a b = Split c axis=1 num_outputs=2; t = Tanh a; s = Sigmoid b;
        m = Mul t s; y = Conv m w:8x8x3 pads=2,0";
    for dtype in [F32, F16] {
        Case::new(&[2, 5, 16], swiglu).check(fixture, dtype, "linear linear");
        Case::new(&[2, 8, 7], glu).check(fixture, dtype, "conv conv");
    }
}

fn an_epilogue_reaches_through_transposes(fixture: &Fixture) {
    let block = "d = Conv x w:8x1x3x3 group=8 pads=1,1,1,1; t = Transpose d perm=0,2,3,1;
        n = LayerNormalization t g:8 b:8; a = MatMul n w:8x16; b = Add a b:16; g = Tanh b; c = MatMul g w:16x8;
        u = Transpose c perm=0,3,1,2; s = Mul s:8x1x1 u; r = Add s x; y = Conv r w:8x8x1x1";
    Case::new(IMAGE, block).check(fixture, F16, "conv layer_norm linear linear conv");
    let chain = "a = Tanh x; t = Transpose a perm=0,2,3,1; b = Add t b:3x1x8; y = Sigmoid b";
    Case::new(IMAGE, chain).check(fixture, F32, "evaluate");
}

fn a_squeeze_and_excite_block_computes_each_activation_once(fixture: &Fixture) {
    let block = "d = Conv x w:8x1x3x3 group=8; s = Sigmoid d; a = Mul d s; p = GlobalAveragePool a;
        f = Conv p w:2x8x1x1; r = Relu f; e = Conv r w:8x2x1x1; g = Sigmoid e; m = Mul g a; y = Conv m w:8x8x1x1";
    for dtype in [F32, F16] {
        Case::new(IMAGE, block).check(fixture, dtype, "conv mean conv conv conv");
    }
}

fn a_step_with_another_reader_or_no_full_operand_is_no_prologue(fixture: &Fixture) {
    let check = |nodes, ops| Case::new(IMAGE, nodes).check(fixture, F32, ops);
    check("t = Tanh x; y = Conv t w:8x8x3x3 pads=1,1,1,1", "conv");
    check("t = Tanh x; c = Conv t w:8x8x1x1; y = Add c t", "evaluate conv");
    check("m = ReduceMean x [3]; t = Add m b:5; y = Conv t w:8x8x1x1", "mean evaluate conv");
    check("t = Tanh x; y = ConvTranspose t w:8x8x1x1", "evaluate conv_transpose");
}
