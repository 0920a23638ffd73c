//! Keeps a softmax in 16 bits although a mask such as -1e9 was applied to its scores.
//!
//! A softmax does not change when a number is subtracted from a whole row. Subtracting the largest
//! entry of the row's mask leaves the scores that count at their own size. The others may then
//! overflow to minus infinity, which gives the same weight of zero.

use std::collections::HashMap;

use super::demands::MAX_SCORE_SIZE;
use super::estimate::Estimate;
use crate::element::ElementType;
use crate::element::ElementType::{Bool, F32, F64};
use crate::ir::{Function, Id, Op, Program, Reduction, broadcast};

/// How many masks may be applied to one tensor of scores.
const MAX_DEPTH: usize = 3;
/// In `f32`, adding a score to a mask of this size changes nothing, so a row that is all masked has
/// equal weights.
const ABSORBING_SIZE: f64 = (1 << 27) as f64;

/// The steps that have been added, by their op and inputs. The layers of a model share one mask, and so
/// also share its maximum.
#[derive(Default)]
pub(super) struct Masks {
    added: HashMap<(String, Vec<Id>), Id>,
}

impl Masks {
    /// Adds a 16-bit step that has the same softmax along `axis` as `scores`, if they are the result
    /// of masking.
    pub(super) fn shifted(
        &mut self,
        program: &mut Program,
        estimates: &[Estimate],
        scores: Id,
        axis: usize,
    ) -> Option<Id> {
        let mut writer = Writer { added: &mut self.added, program, estimates, scores };
        let mask = writer.mask_of(scores, MAX_DEPTH)?;
        let [shape, mut rows] = [scores, mask].map(|id| writer.program.steps[id].shape.clone());
        // A mask as large as the scores would itself be a large tensor in `f32`.
        let is_small = writer.program.steps[mask].len() < writer.program.steps[scores].len();
        if !is_small && !writer.program.steps[mask].is_constant && !writer.is_stored(mask) {
            return None;
        }
        let largest = match (axis + rows.len()).checked_sub(shape.len()) {
            Some(axis) if rows[axis] > 1 => {
                rows[axis] = 1;
                let element = writer.program.steps[mask].element;
                writer.add(Op::Reduce(Reduction::Max, vec![axis]), &[mask], element, &rows)
            }
            _ => mask,
        };
        let (limit, magnitude) =
            (writer.number(ABSORBING_SIZE), writer.apply(Function::Abs, &[largest]));
        let absorbs = writer.apply(Function::Less, &[limit, magnitude]);
        let sum = writer.apply(Function::Select, &[absorbs, mask, scores]);
        let (subtract, narrow) = (Op::Apply(Function::Subtract), program.settings.float);
        Some(program.add(scores, subtract, &[sum, largest], narrow, &shape))
    }
}

struct Writer<'a> {
    added: &'a mut HashMap<(String, Vec<Id>), Id>,
    program: &'a mut Program,
    estimates: &'a [Estimate],
    scores: Id,
}

impl Writer<'_> {
    /// The large part of the step `id`, if the rest is small and only the last step is stored.
    fn mask_of(&mut self, id: Id, depth: usize) -> Option<Id> {
        let step = self.program.steps[id].clone();
        let is_large = |id: Id| {
            self.estimates.get(id).is_some_and(|it| it.size > MAX_SCORE_SIZE || it.has_infinity)
        };
        if !is_large(id) {
            return Some(self.number(0.0));
        }
        let is_masking =
            matches!(step.op, Op::Apply(Function::Add | Function::Subtract | Function::Select))
                && !step.is_constant
                && step.shape == self.program.steps[self.scores].shape;
        if !is_masking || depth == 0 {
            return (id != self.scores).then_some(id);
        }
        let (Op::Apply(function), mut inputs) = (step.op, step.inputs) else { return None };
        let first = inputs.len() - 2;
        for input in &mut inputs[first..] {
            *input = self.mask_of(*input, depth - 1)?;
        }
        let is_zero = |id: Id| matches!(self.program.steps[id].op, Op::Number(0.0));
        Some(match (function, &inputs[..]) {
            (Function::Add, &[zero, mask] | &[mask, zero]) if is_zero(zero) => mask,
            _ => self.apply(function, &inputs),
        })
    }

    /// Whether the step is an input of the model, or a view of something, and so costs no memory.
    fn is_stored(&self, id: Id) -> bool {
        let step = &self.program.steps[id];
        step.is_view() || matches!(step.op, Op::Input(_))
    }

    fn number(&mut self, number: f64) -> Id {
        self.add(Op::Number(number), &[], F64, &[])
    }

    fn apply(&mut self, function: Function, inputs: &[Id]) -> Id {
        let shape = inputs.iter().fold(Vec::new(), |shape, &input| {
            broadcast(&shape, &self.program.steps[input].shape).expect("all fit the scores")
        });
        let element = if function == Function::Less { Bool } else { F32 };
        self.add(Op::Apply(function), inputs, element, &shape)
    }

    fn add(&mut self, op: Op, inputs: &[Id], element: ElementType, shape: &[usize]) -> Id {
        *(self.added.entry((format!("{op:?}"), inputs.into())))
            .or_insert_with(|| self.program.add(self.scores, op, inputs, element, shape))
    }
}
