//! Makes the zeros that a `Pad` puts around a convolution's input part of the convolution's padding.

use crate::ir::{Conv, Op, Program};

/// Wider padding stays a step, so that the sum of two paddings is within the runtime's limit.
const MAX_WIDTH: usize = 1 << 16;

pub(super) fn fold(program: &mut Program) {
    for id in 0..program.steps.len() {
        let Op::Conv(Conv { output_padding: None, .. }) = program.steps[id].op else { continue };
        let pad = &program.steps[program.steps[id].inputs[0]];
        let Op::Pad(widths, 0.0) = pad.op.clone() else { continue };
        let (image, nodes) = (pad.inputs[0], pad.nodes.clone());
        if widths[..2] != [[0; 2]; 2]
            || widths.iter().flatten().any(|&width| width > MAX_WIDTH)
            || program.steps[image].len() == 0
        {
            continue;
        }
        let step = &mut program.steps[id];
        let Op::Conv(Conv { window, .. }) = &mut step.op else { unreachable!("it was matched") };
        for (axis, [before, after]) in widths[2..].iter().enumerate() {
            window.before[axis] += before;
            window.after[axis] += after;
        }
        step.inputs[0] = image;
        step.nodes.extend(nodes);
    }
}
