//! Makes the element-wise work that follows a layer its epilogue, also across reshapes and transposes.
//!
//! This pass moves only whole fused steps. So it splits no run of element-wise work, computes nothing
//! twice and keeps no siblings apart. An algorithm that cannot take the epilogue runs it as the one
//! kernel that it would have been anyway. A fused step can take the place of the layer, which joins two
//! runs that had a view or a concatenation between them.

use super::editing::Readers;
use super::fusion::{MAX_TERMS, is_wide, reads_wide_tensors, takes_epilogue};
use super::placement::{Placement, fixed_order, placements};
use super::strides::{dense, follows};
use super::views::{Regrouping, View};
use crate::ir::{Formula, Function, Id, Op, Program, Step, Term};

/// The runtime's limit on the tensors that an epilogue or a prologue reads.
pub(super) const MAX_TENSORS: usize = 12;

pub(super) fn attach(program: &mut Program) {
    let (readers, placements) = (Readers::of(program), placements(program));
    let mut analysis = Analysis { readers, placements, depths: Vec::new() };
    for id in 0..program.steps.len() {
        let step = &program.steps[id];
        let mut is_task = !step.is_constant && !step.is_view() && !matches!(step.op, Op::Input(_));
        let deepest = step.inputs.iter().map(|&input| analysis.depths[input]).max().unwrap_or(0);
        if let Some((position, view)) = analysis.layer_before(program, id) {
            absorb(program, id, position, view);
            is_task = false;
        }
        analysis.depths.push(deepest + usize::from(is_task));
    }
}

struct Analysis {
    readers: Readers,
    /// The placements from before the pass changed any step.
    placements: Vec<Placement>,
    /// For each step so far, the number of tasks in the longest chain that ends with it.
    depths: Vec<usize>,
}

impl Analysis {
    /// The position of an input of the step `id` that is a view of a layer, if that layer can take over
    /// the step.
    fn layer_before(&self, program: &Program, id: Id) -> Option<(usize, View)> {
        let fused = &program.steps[id];
        let Op::Fused(formula) = &fused.op else { return None };
        let (position, &input) =
            fused.inputs.iter().enumerate().max_by_key(|&(_, &input)| self.depths[input])?;
        let view = View::of(program, input);
        let (layer, back) = (&program.steps[view.base], view.regrouping()?.inverse());
        let is_fused = matches!(layer.op, Op::Fused(_))
            && !is_wide(layer)
            && !layer.element.is_integer()
            && !reads_wide_tensors(program, layer);
        // A layer that had to wait for another branch would no longer overlap with that branch.
        let may_read = |&other: &Id| {
            let step = &program.steps[other];
            (is_fused || self.depths[other] < self.depths[input])
                && (is_wide(layer) || !is_wide(step))
                && can_regroup(step, &self.placements[other], &back)
        };
        let fits = (takes_epilogue(layer) || is_fused)
            && fused.len() > 0
            && !layer.is_constant
            && program.steps[input].shape == fused.shape
            && (layer.element == fused.element
                || (is_fused && !is_wide(fused) && !fused.element.is_integer()))
            && has_room(layer, formula, fused.inputs.len() - 1)
            && self.readers.is_private(program, input, view.base)
            && fused.inputs.iter().filter(|&&other| other != input).all(may_read)
            && self.writes_in_place(program, id, layer, back);
        fits.then_some((position, view))
    }

    /// Whether `layer` can write the result of the step `id` in an order that suits its readers.
    fn writes_in_place(&self, program: &Program, id: Id, layer: &Step, back: Regrouping) -> bool {
        let (shape, placement) = (&program.steps[id].shape, &self.placements[id]);
        let in_place = back.strides(shape, &placement.strides);
        let Some(order) = fixed_order(program, layer) else { return in_place.is_some() };
        if placement.inside.is_some() {
            let is_direct_conv = back.is_identity() && matches!(layer.op, Op::Conv(_));
            return is_direct_conv || in_place.is_some_and(|it| follows(&layer.shape, &it, &order));
        }
        let strides = back.inverse().strides(&layer.shape, &dense(&layer.shape, &order));
        strides.is_some_and(|strides| placement.allows(shape, &strides))
    }
}

/// Whether `operand` can be regrouped without a copy in each run.
pub(super) fn can_regroup(operand: &Step, placement: &Placement, regrouping: &Regrouping) -> bool {
    match operand.is_constant {
        true => regrouping.stages(&operand.shape).is_some(),
        false => regrouping.strides(&operand.shape, &placement.strides).is_some(),
    }
}

/// The element-wise work that the step does last.
fn last_formula(step: &Step) -> Option<&Formula> {
    match &step.op {
        Op::Fused(formula) => Some(formula),
        _ => step.epilogue.as_ref(),
    }
}

/// Whether `formula`, which reads this many more `tensors`, can follow the work that `layer` does.
fn has_room(layer: &Step, formula: &Formula, tensors: usize) -> bool {
    let earlier = last_formula(layer).map_or(&[][..], |formula| &formula.terms);
    let earlier_tensors = earlier.iter().filter(|term| matches!(term, Term::Operand(_))).count();
    // The model's own cast rounds only if its result is stored.
    !matches!(earlier.last(), Some(Term::Call(Function::Convert, _)))
        && earlier_tensors + tensors <= MAX_TENSORS
        && earlier.len() + formula.terms.len() <= MAX_TERMS
}

/// Replaces the fused step `id` by a `view` of a layer that ends with the step's formula.
fn absorb(program: &mut Program, id: Id, position: usize, view: View) {
    let (fused, mut layer) = (program.steps[id].clone(), program.steps[view.base].clone());
    let Op::Fused(formula) = fused.op else { unreachable!("only fused steps are absorbed") };
    let back = view.regrouping().expect("the view keeps every element").inverse();
    let mut terms = last_formula(&layer).map_or(vec![Term::Accumulator], |it| it.terms.clone());
    let (accumulator, mut new_indices) = (terms.len() - 1, Vec::<usize>::new());
    for term in formula.terms {
        terms.push(match term {
            Term::Operand(index) if index == position => {
                new_indices.push(accumulator);
                continue;
            }
            Term::Operand(index) => {
                layer.inputs.push(back.apply(program, fused.inputs[index]));
                Term::Operand(layer.inputs.len() - 1)
            }
            Term::Call(function, arguments) => Term::Call(
                function,
                arguments.iter().map(|&earlier| new_indices[earlier]).collect(),
            ),
            other => other,
        });
        new_indices.push(terms.len() - 1);
    }
    match &mut layer.op {
        Op::Fused(formula) => *formula = Formula { terms },
        _ => layer.epilogue = Some(Formula { terms }),
    }
    layer.nodes.extend(fused.nodes);
    let layer = program.push(Step { element: fused.element, ..layer });
    let result = view.of_other(layer).build(program);
    program.replace(id, result);
}
