//! Pads an image of three channels and its filter with zeros, because tensor cores take eight channels
//! at a time.

use gpulanes::Layout;

use crate::array::Array;
use crate::element::ElementType;
use crate::ir::{Conv, Formula, Function, Id, Op, Program, Step, Term, Window};

const COLOURS: usize = 3;
const CHANNELS: usize = 8;

pub(super) fn pad_channels(program: &mut Program) {
    for id in 0..program.steps.len() {
        let step = &program.steps[id];
        if matches!(step.op, Op::Conv(Conv { groups: 1, output_padding: None, .. }))
            && program.settings.conv_layout(step.element) == Layout::ChannelsLast
            && matches!(program.steps[step.inputs[0]].shape[..], [_, COLOURS, _, _])
            && program.steps[step.inputs[0]].len() > 0
            && step.len() > 0
        {
            pad(program, id);
        }
    }
}

fn pad(program: &mut Program, id: Id) {
    let Step { op: Op::Conv(mut conv), mut inputs, shape, .. } = program.steps[id].clone() else {
        unreachable!("only convolutions are padded")
    };
    let [width, taps] = [0, 1].map(|position| program.steps[inputs[position]].shape[3]);
    let Window { stride, dilation, before, after } = &mut conv.window;
    // At an even stride, two neighbouring pixels can be treated as one pixel of six channels, which
    // needs less padding.
    let pairs = (stride[1] % 2, dilation[1], width % 2) == (0, 1, 0);
    let mut margins = [0; 2];
    if pairs {
        margins = [before[1] % 2, (before[1] + taps) % 2];
        (stride[1], before[1]) = (stride[1] / 2, before[1].div_ceil(2));
        let end = (shape[3] - 1) * stride[1] + (margins[0] + taps).div_ceil(2);
        after[1] = end.saturating_sub(before[1] + width / 2);
    }
    let pixels = 1 + usize::from(pairs);
    inputs[0] = padded_image(program, id, inputs[0], pixels);
    inputs[1] = padded_filter(program, inputs[1], margins, pixels);
    (program.steps[id].op, program.steps[id].inputs) = (Op::Conv(conv), inputs);
}

/// Adds one step that converts and pads `image`, of which each new pixel holds this many `pixels`. It
/// selects each channel by its index, so that it writes whole pixels.
fn padded_image(program: &mut Program, conv: Id, image: Id, pixels: usize) -> Id {
    let Step { element, ref shape, .. } = program.steps[image];
    let shape = [shape[0], shape[2], shape[3] / pixels, CHANNELS];
    let by_pixel = program.permuted(program.unconverted(image), &[0, 2, 3, 1]);
    let indices =
        Array::of_numbers(ElementType::F32, (0..CHANNELS).map(|it| it as f64), &[CHANNELS]);
    let mut inputs =
        vec![program.add(conv, Op::Known(indices, None), &[], ElementType::F32, &[CHANNELS])];
    let mut terms = vec![Term::Operand(0), Term::Number(0.0)];
    for pixel in 0..pixels {
        let columns = program.sliced(by_pixel, 2, [pixel, shape[2], pixels]);
        for colour in 0..COLOURS {
            let first = terms.len();
            terms.extend([
                Term::Number((pixel * CHANNELS / pixels + colour) as f64),
                Term::Call(Function::Equal, vec![0, first]),
                Term::Operand(inputs.len()),
                Term::Call(Function::Select, vec![first + 1, first + 2, first - 1]),
            ]);
            inputs.push(program.sliced(columns, 3, [colour, 1, 1]));
        }
    }
    let padded = program.add(conv, Op::Fused(Formula { terms }), &inputs, element, &shape);
    program.permuted(padded, &[0, 3, 1, 2])
}

/// Pads `filter` like its image, after adding `margins` of zeros to each row of taps.
fn padded_filter(program: &mut Program, filter: Id, margins: [usize; 2], pixels: usize) -> Id {
    let by_tap = program.permuted(filter, &[0, 2, 3, 1]);
    let Step { element, ref shape, .. } = program.steps[by_tap];
    let [filters, rows, taps] = [shape[0], shape[1], shape[2] + margins[0] + margins[1]];
    let widths = vec![[0; 2], [0; 2], margins, [0, CHANNELS / pixels - COLOURS]];
    let shape = [filters, rows, taps, CHANNELS / pixels];
    let padded = program.add(filter, Op::Pad(widths, 0.0), &[by_tap], element, &shape);
    let grouped = program.reshaped(padded, &[filters, rows, taps / pixels, CHANNELS]);
    program.permuted(grouped, &[0, 3, 1, 2])
}
