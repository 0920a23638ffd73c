//! Decides which of a model's `float32` values are stored in 16 bits, and which layers compute in them.
//!
//! A program is lowered in the types that its model declares. Arithmetic inside a kernel is in `f32`
//! anyway, so only stored values and the operands of layers lose anything in a 16-bit run. The pass
//! narrows all of those, unless one of these analyses objects:
//!
//! | module | direction | finds |
//! |---|---|---|
//! | `ranges` | forwards | how large each value is, and so what can overflow |
//! | `inputs` | backwards | which inputs are activations, and which go through a signal-processing front end |
//! | `demands` | backwards | what can underflow, and what needs more digits |
//!
//! Each analysis visits a step a bounded number of times, so the pass is linear in the model's size.
//! The pass keeps the id of every step, and adds its conversions at the end.

mod arithmetic;
mod conversions;
mod demands;
mod estimate;
mod inputs;
mod masks;
mod probes;
mod ranges;
mod summary;

use self::ranges::is_layer;
use crate::element::ElementType;
use crate::ir::Program;

pub(super) fn assign(program: &mut Program) {
    // The probes become outputs only afterwards, so that they change no decision.
    let probes = program.settings.probes_from.map(|first| probes::choose(program, first));
    if program.settings.float != ElementType::F32 && !has_16_bit_layers(program) {
        narrow(program);
    }
    if let Some(probes) = probes {
        (program.probed_nodes, program.outputs) = probes.into_iter().unzip();
    }
}

fn narrow(program: &mut Program) {
    let known = ranges::of_known_steps(program);
    // What an input holds is inferred from its uses, and those are recognised by their estimates.
    let roles = inputs::classify(program, &ranges::estimate(program, &known, |_| true));
    let estimates = ranges::estimate(program, &known, |input| roles.is_activation[input]);
    let needs_f32 = demands::needs_f32(program, &estimates, &roles.is_front_end);
    conversions::insert(program, &estimates, &needs_f32);
}

/// The author of such a model has chosen its types, including what stays in `float32`.
fn has_16_bit_layers(program: &Program) -> bool {
    program.steps.iter().any(|step| is_layer(&step.op) && step.element.is_half())
}
