//! Gives each convolution its operands as the fastest kernels want them.

use gpulanes::Layout;

use crate::plan::{Conv, Function, Id, Op, Plan, Step, Window};

pub(super) fn prepare(plan: &mut Plan) {
    for id in 0..plan.steps.len() {
        let Step { op: Op::Conv(conv), element, .. } = plan.steps[id].clone() else { continue };
        if matches!(conv, Conv { groups: 1, output_padding: None, .. })
            && plan.settings.conv_layout(element) == Layout::ChannelsLast
        {
            pad_channels(plan, id);
        }
        // A copy of its own is dense, aligned and free to have the convolution's layout.
        for index in 1..2 + usize::from(conv.has_bias) {
            let weight = plan.steps[id].inputs[index];
            let shape = plan.steps[weight].shape.clone();
            let copy = plan.add(id, Op::Apply(Function::Identity), &[weight], element, &shape);
            plan.steps[id].inputs[index] = copy;
        }
    }
}

/// Tensor cores take 8 channels at a time, so an image of three gets zeros, and so does its filter.
fn pad_channels(plan: &mut Plan, id: Id) {
    let Step { op: Op::Conv(mut conv), mut inputs, .. } = plan.steps[id].clone() else { return };
    let ([_, 3, _, width], &[.., taps]) =
        (&plan.steps[inputs[0]].shape[..], &plan.steps[inputs[1]].shape[..])
    else {
        return;
    };
    let (width, Window { stride, dilation, before, after }) = (*width, &mut conv.window);
    // At a stride of two, each pair of pixels can count as one, and then needs few zeros.
    let pairs = (stride[1], dilation[1], width % 2) == (2, 1, 0);
    if pairs {
        let (lead, places) = (before[1] % 2, plan.steps[id].shape[3]);
        let paired_taps = (lead + taps).div_ceil(2);
        let Step { element, mut shape, .. } = plan.steps[inputs[1]].clone();
        shape[3] = 2 * paired_taps;
        let widths = vec![[0, 0], [0, 0], [0, 0], [lead, shape[3] - lead - taps]];
        inputs[1] = plan.add(id, Op::Pad(widths, 0.0), &[inputs[1]], element, &shape);
        (stride[1], before[1]) = (1, before[1].div_ceil(2));
        // The last window reaches into the last pair at least.
        after[1] = places + paired_taps - 1 - before[1] - width / 2;
    }
    for operand in &mut inputs[..2] {
        *operand = with_eight_channels(plan, *operand, 1 + usize::from(pairs));
    }
    (plan.steps[id].op, plan.steps[id].inputs) = (Op::Conv(conv), inputs);
}

/// Each of its pixels stands for so many `pixels` of `image`, which has three channels.
fn with_eight_channels(plan: &mut Plan, image: Id, pixels: usize) -> Id {
    let Step { op, inputs, element, shape, is_constant, .. } = plan.steps[image].clone();
    let [n, _, h, w] = shape[..] else { unreachable!("it has two spatial axes") };
    // If the image is only a cast, that is done last, so that it writes straight to its place.
    let is_cast =
        matches!(op, Op::Apply(Function::Identity)) && plan.steps[inputs[0]].shape == shape;
    let source = if is_cast { inputs[0] } else { image };
    let order = Op::Permute(vec![0, 2, 3, 1]);
    let by_pixel = plan.add(image, order, &[source], plan.steps[source].element, &[n, h, w, 3]);

    let mut add = |op, inputs: &[Id], shape: &[usize]| plan.add(image, op, inputs, element, shape);
    let (copy, channels) = (Op::Apply(Function::Identity), 8 / pixels);
    let colours = add(copy.clone(), &[by_pixel], &[n, h, w, 3]);
    let zero = add(Op::Number(0.0), &[], &[]);
    let zeros = add(copy, &[zero], &[n, h, w, channels - 3]);
    let padded = add(Op::Concat(3), &[colours, zeros], &[n, h, w, channels]);
    let grouped = add(Op::Reshape, &[padded], &[n, h, w / pixels, 8]);
    let result = add(Op::Permute(vec![0, 3, 1, 2]), &[grouped], &[n, 8, h, w / pixels]);
    // Each run fills them in, beside whatever makes the colours.
    plan.steps[zeros].is_constant = is_constant;
    result
}
