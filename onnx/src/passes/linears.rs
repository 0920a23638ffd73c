//! Turns each product with a constant matrix into a linear layer, which has a bias, a prologue and a
//! weight in the order that tensor cores read fastest.

use super::editing::at_least_f32;
use super::strides::{inverse, permuted};
use super::views::View;
use crate::ir::{Function, Id, Op, Program, Step};

pub(super) fn convert(program: &mut Program) {
    for id in 0..program.steps.len() {
        let Step { ref op, ref inputs, ref shape, is_constant, .. } = program.steps[id];
        if let Op::Product { alpha } = *op
            && shape.len() == 2
            && program.steps[inputs[1]].is_constant
            && !is_constant
        {
            let (x, matrix) = (inputs[0], program.unconverted(inputs[1]));
            let mut weight = program.permuted(matrix, &[1, 0]);
            if alpha != 1.0 {
                let (alpha, element) = (program.number(id, alpha), program.steps[weight].element);
                weight = program.applied(
                    id,
                    Function::Multiply,
                    &[weight, alpha],
                    at_least_f32(element),
                );
            }
            let step = &mut program.steps[id];
            (step.op, step.inputs) = (Op::Linear { has_bias: false }, vec![x, weight]);
        }
        if matches!(program.steps[id].op, Op::Linear { .. }) {
            // Scales may yet be folded in, so the weight and the bias are rounded by a later pass.
            for position in 1..program.steps[id].inputs.len() {
                let source = program.unconverted(program.steps[id].inputs[position]);
                if program.steps[source].is_constant {
                    program.steps[id].inputs[position] = source;
                }
            }
            keep_row_order(program, id);
        }
    }
}

/// If the layer's rows merge axes that were transposed, as from batch-first to sequence-first, it takes
/// them in their earlier order, which needs no copy. Its result is transposed instead.
fn keep_row_order(program: &mut Program, id: Id) {
    let mut step = program.steps[id].clone();
    let view = View::of(program, step.inputs[0]);
    let Some(mut order) = view.original_order(0).filter(|order| !order.is_sorted()) else { return };
    let (rows, input_shape) = (view.lengths().swap_remove(0), &program.steps[step.inputs[0]].shape);
    order.push(rows.len());
    let split = view.reshape(&[&rows, &input_shape[1..]].concat());
    let Some(view) = split.and_then(|it| it.permute(&order).reshape(input_shape)) else { return };
    step.inputs[0] = view.build(program);
    let shape = permuted(&[&rows, &step.shape[1..]].concat(), &order);
    let layer = program.push(step);
    let split = program.reshaped(layer, &shape);
    let transposed = program.permuted(split, &inverse(&order));
    program.replace(id, transposed);
}
