//! Gives each convolution and linear layer its own copy of its weights.
//!
//! Such a copy is dense and aligned, has the layer's type, and gets the order that the layer prefers.

use crate::ir::{Conv, Op, Program};

pub(super) fn prepare(program: &mut Program) {
    for id in 0..program.steps.len() {
        let (has_bias, is_conv) = match program.steps[id].op {
            Op::Conv(Conv { has_bias, .. }) => (has_bias, true),
            Op::Linear { has_bias } => (has_bias, false),
            _ => continue,
        };
        for position in 1..2 + usize::from(has_bias) {
            let (weight, element) = (program.steps[id].inputs[position], program.steps[id].element);
            // A product reads any matrix well enough that a copy in each run would not pay.
            program.steps[id].inputs[position] = match is_conv || program.steps[weight].is_constant
            {
                true => program.copied(weight, element),
                false => program.converted(weight, element),
            };
        }
    }
}
