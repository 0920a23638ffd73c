//! Makes the element-wise work that follows a convolution or a matrix product its epilogue.
//!
//! This pass comes last and moves only whole fused steps. So it splits no run of element-wise work,
//! computes nothing twice and keeps no siblings apart. An algorithm that cannot take the epilogue
//! runs it as the one kernel that it would have been anyway.

use gpulanes::Layout;

use super::fusion::is_wide;
use super::placement::{Placement, placements};
use crate::ir::{Conv, Formula, Id, Op, Program, Step, Term};

/// The runtime's limit on the tensors that an epilogue reads.
const MAX_TENSORS: usize = 12;

pub(super) fn attach(program: &mut Program) {
    let analysis = Analysis {
        readers: program.readers(),
        placements: placements(program),
        depths: depths(program),
    };
    // All choices are made first, so a layer takes one fused step and stays within an expression's
    // limits.
    let choose = |id| Some((id, analysis.layer_before(program, id)?));
    for (id, (position, layer)) in Vec::from_iter((0..program.steps.len()).filter_map(choose)) {
        absorb(program, id, position, layer);
    }
}

/// What is known of each step before the pass changes any.
struct Analysis {
    readers: Vec<Vec<Option<Id>>>,
    placements: Vec<Placement>,
    depths: Vec<usize>,
}

/// For each step, the number of tasks in the longest chain that ends with it.
fn depths(program: &Program) -> Vec<usize> {
    let mut depths = Vec::<usize>::new();
    for step in &program.steps {
        let is_task = !step.is_constant && !step.is_view() && !matches!(step.op, Op::Input(_));
        let deepest = step.inputs.iter().map(|&input| depths[input]).max().unwrap_or(0);
        depths.push(deepest + usize::from(is_task));
    }
    depths
}

impl Analysis {
    /// The convolution or product that can take over the step `id`, and the position of its result
    /// among that step's inputs.
    fn layer_before(&self, program: &Program, id: Id) -> Option<(usize, Id)> {
        let fused = &program.steps[id];
        if !matches!(fused.op, Op::Fused(_)) || fused.is_constant || fused.len() == 0 {
            return None;
        }
        let (position, &input) =
            fused.inputs.iter().enumerate().max_by_key(|&(_, &input)| self.depths[input])?;
        let source = self.sole_source(program, input)?;
        let layer = &program.steps[source];
        let is_reshaped = layer.shape != fused.shape;
        // A layer that had to wait for another branch would no longer overlap with that branch.
        let may_read = |&other: &Id| {
            self.depths[other] < self.depths[source]
                && (is_wide(layer) || !is_wide(&program.steps[other]))
                && (!is_reshaped || self.can_regroup(program, other, &fused.shape, &layer.shape))
        };
        // A product writes only row-major results of its own, and any other would cost a copy.
        let writes_in_place = match layer.op {
            Op::Conv(Conv { output_padding: None, .. }) if !is_reshaped => true,
            Op::Conv(Conv { output_padding: None, .. }) | Op::Product { .. } | Op::Linear => {
                self.is_row_major(program, source) && self.is_row_major(program, id)
            }
            _ => false,
        };
        let fits = writes_in_place
            && program.steps[input].shape == fused.shape
            && layer.element == fused.element
            && !layer.is_constant
            && fused.inputs.len() <= 1 + MAX_TENSORS
            && fused.inputs.iter().filter(|&&other| other != input).all(may_read);
        fits.then_some((position, source))
    }

    /// The step that `id` is or is a reshape of, if nothing else reads it or any of those reshapes.
    fn sole_source(&self, program: &Program, mut id: Id) -> Option<Id> {
        while self.readers[id].len() == 1 {
            match program.steps[id].op {
                Op::Reshape => id = program.steps[id].inputs[0],
                _ => return Some(id),
            }
        }
        None
    }

    /// Whether the step's result is sure to be row-major and without gaps.
    fn is_row_major(&self, program: &Program, mut id: Id) -> bool {
        while matches!(program.steps[id].op, Op::Reshape) {
            id = program.steps[id].inputs[0];
        }
        let (step, Placement { layout, inside }) = (&program.steps[id], &self.placements[id]);
        let is_one_pixel = step.shape.iter().skip(2).all(|&extent| extent == 1);
        !step.is_view() && inside.is_none() && (*layout == Layout::RowMajor || is_one_pixel)
    }

    /// Whether `operand`, which broadcasts to `from`, has a view that does the same for `to`.
    fn can_regroup(&self, program: &Program, operand: Id, from: &[usize], to: &[usize]) -> bool {
        let step = &program.steps[operand];
        regrouped(&step.shape, from, to).is_some()
            && (step.is_constant || self.is_row_major(program, operand))
    }
}

/// Replaces the fused step `id` by `layer`, with the step's formula as its epilogue.
fn absorb(program: &mut Program, id: Id, position: usize, layer: Id) {
    let (fused, mut step) = (program.steps[id].clone(), program.steps[layer].clone());
    let Op::Fused(formula) = fused.op else { unreachable!("only fused steps are absorbed") };
    let mut terms = step.epilogue.take().map_or(vec![Term::Accumulator], |earlier| earlier.terms);
    let (accumulator, mut new_indices) = (terms.len() - 1, Vec::<usize>::new());
    for term in formula.terms {
        terms.push(match term {
            Term::Operand(index) if index == position => {
                new_indices.push(accumulator);
                continue;
            }
            Term::Operand(index) => {
                let mut operand = fused.inputs[index];
                if step.shape != fused.shape {
                    let Step { element, ref shape, .. } = program.steps[operand];
                    let shape =
                        regrouped(shape, &fused.shape, &step.shape).expect("it was checked");
                    operand = program.add(id, Op::Reshape, &[operand], element, &shape);
                }
                step.inputs.push(operand);
                Term::Operand(step.inputs.len() - 1)
            }
            Term::Call(function, arguments) => Term::Call(
                function,
                arguments.iter().map(|&earlier| new_indices[earlier]).collect(),
            ),
            other => other,
        });
        new_indices.push(terms.len() - 1);
    }
    step.epilogue = Some(Formula { terms });
    step.nodes.extend(fused.nodes);
    if step.shape == fused.shape {
        program.steps[id] = step;
    } else {
        program.steps.push(step);
        let layer = program.steps.len() - 1;
        (program.steps[id].op, program.steps[id].inputs) = (Op::Reshape, vec![layer]);
    }
}

/// A tensor of the shape `dims` broadcasts to `from`. Returns the shape in which it broadcasts alike
/// to `to`, which merges axes of `from`, unless that merges a broadcast axis with a full one.
fn regrouped(dims: &[usize], from: &[usize], to: &[usize]) -> Option<Vec<usize>> {
    let dims = dims.iter().rev().chain(std::iter::repeat(&1));
    let mut axes = from.iter().rev().zip(dims);
    let mut shape = vec![1; to.len()];
    for (part, &extent) in shape.iter_mut().zip(to).rev() {
        let mut whole = 1;
        while whole < extent {
            let (full, dims) = axes.next()?;
            (whole, *part) = (whole * full, *part * dims);
        }
        if whole != extent || ![1, extent].contains(part) {
            return None;
        }
    }
    Some(shape)
}

#[cfg(test)]
mod tests {
    use super::regrouped;

    #[test]
    fn an_operand_is_regrouped_unless_it_varies_along_part_of_an_axis() {
        let for_rows = |dims: &[usize]| regrouped(dims, &[2, 3, 4], &[6, 4, 1]);
        assert_eq!(for_rows(&[4]), Some(vec![1, 4, 1]));
        assert_eq!(for_rows(&[2, 3, 1]), Some(vec![6, 1, 1]));
        assert_eq!(for_rows(&[2, 3, 4]), Some(vec![6, 4, 1]));
        assert_eq!(for_rows(&[3, 4]), None);
        assert_eq!(regrouped(&[1], &[4, 6], &[6, 4]), None);
    }
}
