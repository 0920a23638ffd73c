//! Gives each `float32` step its type, and converts the operands of those that take only one type.

use std::collections::HashMap;

use super::demands::{MAX_SCORE_SIZE, Need};
use super::estimate::Estimate;
use super::masks::Masks;
use super::ranges::{data_inputs, is_layer};
use crate::element::ElementType;
use crate::element::ElementType::F32;
use crate::ir::{Function, Id, Op, Program, Step};

pub(super) fn insert(program: &mut Program, estimates: &[Estimate], needs: &[Need]) {
    let declared = Vec::from_iter(program.outputs.iter().map(|&id| program.steps[id].element));
    let count = program.steps.len();
    let mut converter = Converter {
        narrow: program.settings.float,
        program,
        estimates,
        needs,
        stays_wide: vec![false; count],
        replacements: Vec::from_iter(0..count),
        copies: HashMap::new(),
        masks: Masks::default(),
    };
    (0..count).for_each(|id| converter.visit(id));
    for (position, element) in declared.into_iter().enumerate() {
        let output = converter.replacements[converter.program.outputs[position]];
        converter.program.outputs[position] = converter.copy(output, element, None);
    }
}

struct Converter<'a> {
    program: &'a mut Program,
    narrow: ElementType,
    estimates: &'a [Estimate],
    needs: &'a [Need],
    /// Whether each step is in `f32` for a reason, and not only because it is an input or a constant.
    stays_wide: Vec<bool>,
    /// What readers take in place of each step. A conversion that changes nothing is skipped.
    replacements: Vec<Id>,
    /// The conversion of a step to a type, which all its readers share.
    copies: HashMap<(Id, ElementType), Id>,
    masks: Masks,
}

impl Converter<'_> {
    fn visit(&mut self, id: Id) {
        let step = self.program.steps[id].clone();
        let mut inputs = Vec::from_iter(step.inputs.iter().map(|&it| self.replacements[it]));
        // Constants are computed once, so they stay in `f32` and are rounded only for their readers.
        if step.element != F32 || step.is_constant || inputs.is_empty() {
            self.stays_wide[id] = self.needs[id].is_any();
            self.program.steps[id].inputs = inputs;
            return;
        }
        let (need, operands) = (self.needs[id], data_inputs(&step));
        let first = &self.program.steps[inputs[0]];
        let mut is_wide = need.is_any();
        match step.op {
            Op::Reshape | Op::Permute(_) | Op::Slice { .. } | Op::FinalState(_) => {
                self.stays_wide[id] = self.stays_wide[step.inputs[0]];
                (self.program.steps[id].element, self.program.steps[id].inputs) =
                    (first.element, inputs);
                return;
            }
            Op::Apply(function) => {
                let only_widens = matches!(function, Function::Identity | Function::Convert)
                    && (first.element, &first.shape) == (self.narrow, &step.shape);
                if !is_wide && only_widens {
                    self.replacements[id] = inputs[0];
                } else if !is_wide {
                    inputs.iter_mut().for_each(|input| *input = self.narrowed_input(*input));
                }
            }
            ref op if is_layer(op) => {
                is_wide |= operands.iter().any(|&operand| self.needs[operand].for_range);
            }
            Op::Softmax { axis, log } => {
                let scores = step.inputs[0];
                let is_large = self.estimates[scores].size > MAX_SCORE_SIZE;
                let shifted = (is_large && !log && !is_wide)
                    .then(|| self.masks.shifted(self.program, self.estimates, scores, axis));
                match shifted.flatten() {
                    Some(shifted) => inputs[0] = shifted,
                    None => is_wide |= is_large || self.stays_wide[scores],
                }
            }
            // A reduction reads an input as it is, since narrowing that first would only cost a task.
            Op::Reduce(..) => is_wide |= first.element == F32,
            _ => is_wide |= operands.iter().any(|&operand| self.stays_wide[operand]),
        }
        let element = if is_wide { F32 } else { self.narrow };
        // A kernel for arithmetic reads any types, and a later pass prepares a convolution's filter.
        let converted = match step.op {
            Op::Apply(_) => 0,
            Op::Conv(_) => 1,
            _ => operands.len(),
        };
        for input in &mut inputs[..converted] {
            // A scatter has its indices among its data.
            if self.program.steps[*input].element.is_float() {
                *input = self.converted(*input, element, id);
            }
        }
        self.stays_wide[id] = is_wide;
        (self.program.steps[id].element, self.program.steps[id].inputs) = (element, inputs);
    }

    /// The 16-bit copy of an input of the model, if a layer has needed one. Only that copy can be a
    /// convolution's residual.
    fn narrowed_input(&self, id: Id) -> Id {
        let is_input = matches!(self.program.steps[id].op, Op::Input(_));
        self.copies.get(&(id, self.narrow)).copied().filter(|_| is_input).unwrap_or(id)
    }

    /// Converts the step `id`. A view is narrowed at the tensor behind it, so that all its views share
    /// one task, which can be fused with the arithmetic that makes the tensor.
    fn converted(&mut self, mut id: Id, element: ElementType, reader: Id) -> Id {
        let mut views = Vec::new();
        while let step = &self.program.steps[id]
            && (step.is_view() && !step.is_constant && step.element == F32 && element != F32)
            && !self.copies.contains_key(&(id, element))
        {
            views.push(id);
            id = step.inputs[0];
        }
        views.into_iter().rev().fold(self.copy(id, element, Some(reader)), |tensor, view| {
            let Step { op, shape, .. } = self.program.steps[view].clone();
            let copy = self.program.add(view, op, &[tensor], element, &shape);
            self.copies.insert((view, element), copy);
            copy
        })
    }

    /// A conversion that is a task of its own belongs to its `reader`'s node, unless it converts one of
    /// the model's inputs or outputs.
    fn copy(&mut self, id: Id, element: ElementType, reader: Option<Id>) -> Id {
        if self.program.steps[id].element == element {
            return id;
        }
        *self.copies.entry((id, element)).or_insert_with(|| {
            let Step { op, shape, nodes, .. } = &self.program.steps[id];
            let is_own_task = !matches!(op, Op::Apply(_)) && !nodes.is_empty();
            let (like, shape) = (reader.filter(|_| is_own_task).unwrap_or(id), shape.clone());
            let copy =
                self.program.add(like, Op::Apply(Function::Identity), &[id], element, &shape);
            if reader.is_none() {
                self.program.steps[copy].nodes.clear();
            }
            copy
        })
    }
}
