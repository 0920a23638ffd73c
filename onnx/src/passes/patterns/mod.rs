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
use self::matching::unscaled;
use super::editing::Readers;
use crate::ir::{Function, Op, Program};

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
        // The library skips a product whose scale is zero, and would lose its NaNs.
        if ((alpha * one * other) as f32).is_normal() {
            let step = &mut program.steps[id];
            (step.op, step.inputs) = (Op::Product { alpha: alpha * one * other }, vec![a, b]);
        }
    }
}
