//! Converts each convolution's operands to the form that the fastest kernels need.

use gpulanes::Layout;

use crate::ir::{Conv, Function, Id, Op, Program, Step, Window};

pub(super) fn prepare(program: &mut Program) {
    for id in 0..program.steps.len() {
        let Step { op: Op::Conv(conv), element, .. } = program.steps[id].clone() else { continue };
        if matches!(conv, Conv { groups: 1, output_padding: None, .. })
            && program.settings.conv_layout(element) == Layout::ChannelsLast
        {
            pad_channels(program, id);
        }
        // A private copy of a weight is dense and aligned, and can have the convolution's layout.
        for index in 1..2 + usize::from(conv.has_bias) {
            let weight = program.steps[id].inputs[index];
            let shape = program.steps[weight].shape.clone();
            let copy = program.add(id, Op::Apply(Function::Identity), &[weight], element, &shape);
            program.steps[id].inputs[index] = copy;
        }
    }
}

/// Pads an image of three channels and its filter with zeros, because tensor cores take 8 channels at a
/// time.
fn pad_channels(program: &mut Program, id: Id) {
    let Step { op: Op::Conv(mut conv), mut inputs, .. } = program.steps[id].clone() else { return };
    let ([_, 3, _, width], &[.., taps]) =
        (&program.steps[inputs[0]].shape[..], &program.steps[inputs[1]].shape[..])
    else {
        return;
    };
    let (width, Window { stride, dilation, before, after }) = (*width, &mut conv.window);
    // At a stride of two, two neighbouring pixels can be treated as one pixel of six channels, which
    // needs less padding.
    let pairs = (stride[1], dilation[1], width % 2) == (2, 1, 0);
    if pairs {
        let (lead, output_width) = (before[1] % 2, program.steps[id].shape[3]);
        let paired_taps = (lead + taps).div_ceil(2);
        let Step { element, mut shape, .. } = program.steps[inputs[1]].clone();
        shape[3] = 2 * paired_taps;
        let widths = vec![[0, 0], [0, 0], [0, 0], [lead, shape[3] - lead - taps]];
        inputs[1] = program.add(id, Op::Pad(widths, 0.0), &[inputs[1]], element, &shape);
        (stride[1], before[1]) = (1, before[1].div_ceil(2));
        // The last window covers at least part of the last pair, so this cannot underflow.
        after[1] = output_width + paired_taps - 1 - before[1] - width / 2;
    }
    for operand in &mut inputs[..2] {
        *operand = with_eight_channels(program, id, *operand, 1 + usize::from(pairs));
    }
    (program.steps[id].op, program.steps[id].inputs) = (Op::Conv(conv), inputs);
}

/// Pads `image`, an operand of `conv`, from three channels to eight. Each new pixel holds this many
/// of the old `pixels`.
fn with_eight_channels(program: &mut Program, conv: Id, image: Id, pixels: usize) -> Id {
    let Step { op, inputs, element, shape, is_constant, .. } = program.steps[image].clone();
    let [n, _, h, w] = shape[..] else { unreachable!("it has two spatial axes") };
    // If the image is only a cast, that is done last, so that it writes straight to its place.
    let is_cast =
        matches!(op, Op::Apply(Function::Identity)) && program.steps[inputs[0]].shape == shape;
    let source = if is_cast { inputs[0] } else { image };
    let order = Op::Permute(vec![0, 2, 3, 1]);
    let by_pixel =
        program.add(conv, order, &[source], program.steps[source].element, &[n, h, w, 3]);

    let mut add =
        |op, inputs: &[Id], shape: &[usize]| program.add(conv, op, inputs, element, shape);
    let (copy, channels) = (Op::Apply(Function::Identity), 8 / pixels);
    let colours = add(copy.clone(), &[by_pixel], &[n, h, w, 3]);
    let zero = add(Op::Number(0.0), &[], &[]);
    let zeros = add(copy, &[zero], &[n, h, w, channels - 3]);
    let padded = add(Op::Concat(3), &[colours, zeros], &[n, h, w, channels]);
    let grouped = add(Op::Reshape, &[padded], &[n, h, w / pixels, 8]);
    let result = add(Op::Permute(vec![0, 3, 1, 2]), &[grouped], &[n, 8, h, w / pixels]);
    // Each run writes the zeros straight into the padded image, in parallel with the colours.
    program.steps[zeros].is_constant = is_constant;
    result
}
