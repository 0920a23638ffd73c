//! Gives each convolution its operands as cuDNN's fastest engines want them.

use gpulanes::Layout;

use crate::plan::{Conv, Function, Id, Op, Plan, Step};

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

/// Tensor cores take no image of three channels, so the input and the filter get one of zeros.
fn pad_channels(plan: &mut Plan, conv: Id) {
    let knob: usize = std::env::var("X_PAD").map_or(4, |v| v.parse().unwrap());
    let channels = plan.steps[plan.steps[conv].inputs[0]].shape[1];
    if channels != 3 || knob == 3 {
        return;
    }
    for index in 0..2 {
        let operand = plan.steps[conv].inputs[index];
        let Step { element, mut shape, is_constant, .. } = plan.steps[operand].clone();
        shape[1] = knob - 3;
        let zero = plan.add(conv, Op::Number(0.0), &[], element, &[]);
        let zeros = plan.add(conv, Op::Apply(Function::Identity), &[zero], element, &shape);
        // Each run fills them in, beside whatever makes the image.
        plan.steps[zeros].is_constant = is_constant;
        shape[1] += channels;
        plan.steps[conv].inputs[index] =
            plan.add(conv, Op::Concat(1), &[operand, zeros], element, &shape);
    }
}
