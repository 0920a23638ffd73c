//! Recognises the layers that an exporter has spelled out as several nodes.
//!
//! Each pattern is matched from its last step back, through a bounded number of steps. The steps that
//! it spells stay in the program for as long as something else reads them.

mod attention;
mod masks;
mod matching;
mod norms;
mod softmax;

use self::masks::MaskReader;
use self::matching::{root, unscaled};
use super::editing::Readers;
use crate::element::ElementType;
use crate::ir::{Function, Op, Program, Reduction};

/// The largest scale that a product takes over from one of its factors.
const MAX_SCALE: f64 = 2048.0;

pub(super) fn recognise(program: &mut Program) {
    for id in 0..program.steps.len() {
        let step = &program.steps[id];
        let found = match step.op {
            _ if step.is_constant || step.len() == 0 || !step.element.is_float() => None,
            Op::Apply(Function::Multiply | Function::Divide) => {
                norms::of_product(program, id).or_else(|| softmax::of_quotient(program, id))
            }
            Op::Apply(Function::Add) => norms::of_sum(program, id),
            _ => None,
        };
        found.into_iter().for_each(|found| program.replace(id, found));
    }
}

/// This is a pass of its own, because it needs to know who reads a softmax that was spelled out.
pub(super) fn recognise_attention(program: &mut Program) {
    let (readers, mut masks) = (Readers::of(program), MaskReader::default());
    for id in 0..program.steps.len() {
        if let Some(found) = attention::of_product(program, id, &readers, &mut masks) {
            program.replace(id, found);
        }
    }
    // The products that remain, as in `f32`, at least take over the scales of their factors.
    for id in 0..program.steps.len() {
        let Op::Product { alpha } = program.steps[id].op else { continue };
        let [(a, one), (b, other)] =
            [0, 1].map(|it| unscaled(program, program.steps[id].inputs[it]));
        // The library skips a product whose scale is zero, and would lose its NaNs. A large scale stays a
        // step, from which the choice of types learns that its operand may be tiny.
        let is_moderate = [one, other].iter().all(|scale| scale.abs() <= MAX_SCALE);
        if is_moderate && ((alpha * one * other) as f32).is_normal() {
            let step = &mut program.steps[id];
            (step.op, step.inputs) = (Op::Product { alpha: alpha * one * other }, vec![a, b]);
        }
    }
}

/// Lets each sum of squares read the tensor that is squared, so that the squares are never stored. It
/// follows the choice of types, which keeps the squares and their sum in `f32`.
pub(super) fn recognise_sums_of_squares(program: &mut Program) {
    for id in 0..program.steps.len() {
        let step = &program.steps[id];
        if let Op::Reduce(Reduction::Sum, axes) = step.op.clone()
            && let Some(squared) = root(program, step.inputs[0])
            && let (square, x) = (&program.steps[step.inputs[0]], program.unconverted(squared))
            && [step, square].iter().all(|it| it.element == ElementType::F32)
            && program.steps[x].shape == square.shape
            && program.steps[x].element.is_float()
            && program.steps[x].element.size() <= 4
        {
            let (nodes, step) = (square.nodes.clone(), &mut program.steps[id]);
            (step.op, step.inputs) = (Op::Reduce(Reduction::SumOfSquares, axes), vec![x]);
            step.nodes.extend(nodes);
        }
    }
}
