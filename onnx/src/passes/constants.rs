//! Computes on the host the biases, scales and zeros that earlier passes have made.
//!
//! Each layer can ask for another mix of sums, products and casts here, and on a device every mix
//! would be one more kernel to compile and use once. Filters stay on the device: they are large, and
//! a few kernels prepare them all.

use crate::ir::{HostEvaluator, Op, Program};

/// Once the pass has made this many elements, it leaves the remaining steps to the device.
const MAX_ELEMENTS: usize = 1 << 24;

pub(super) fn evaluate(program: &mut Program) {
    let (host, mut elements) = (HostEvaluator::default(), 0);
    for id in 0..program.steps.len() {
        let step = &program.steps[id];
        let is_vector = step.shape.iter().filter(|&&extent| extent != 1).count() <= 1;
        let is_fill = step.inputs.iter().all(|&it| matches!(program.steps[it].op, Op::Number(_)));
        // The builder has evaluated the integers that it could, within its own limits.
        if step.is_constant
            && step.element.is_float()
            && (is_vector || is_fill)
            && elements < MAX_ELEMENTS
            && let Some(inputs) = HostEvaluator::inputs(step, &program.steps)
            && let Some(array) = host.evaluate(step, &program.steps, &inputs)
        {
            elements += array.len();
            (program.steps[id].op, program.steps[id].inputs) = (Op::Known(array, None), Vec::new());
        }
    }
}
