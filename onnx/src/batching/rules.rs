//! What each kind of step does with the request axis.

use super::axis::Batcher;
use super::joined_shape;
use crate::array::Array;
use crate::element::ElementType;
use crate::ir::{Function, Id, Op, Step};
use crate::passes::with_rank;

/// The runtime's attention takes three batch axes before its matrices.
const MAX_ATTENTION_RANK: usize = 5;
const IMAGE_RANK: usize = 4;
/// The axis of a recurrent step's sequences and states that counts the sequences.
const SEQUENCES: usize = 1;

impl Batcher {
    /// Adds the batched form of the step `id`, which depends on an input.
    pub(super) fn rewrite(&mut self, id: Id) {
        let step = self.program.steps[id].clone();
        let shape = self.with_requests(&step.shape);
        let has_constant_weights = step.inputs.iter().skip(1).all(|&it| self.is_constant(it));
        let value = match step.op {
            Op::Input(_) => {
                self.program.push(Step { shape: joined_shape(&step.shape, self.size), ..step })
            }
            Op::Reshape => self.stacked(step.inputs[0]),
            Op::Permute(ref order) => {
                let order = Vec::from_iter([0].into_iter().chain(order.iter().map(|it| it + 1)));
                let x = self.stacked(step.inputs[0]);
                self.program.permuted(x, &order)
            }
            Op::Slice { axis, start, step: stride } => {
                let x = self.stacked(step.inputs[0]);
                self.program.sliced(x, axis + 1, [start, step.shape[axis], stride])
            }
            Op::Apply(_)
            | Op::Concat(_)
            | Op::Pad(..)
            | Op::Reduce(..)
            | Op::Softmax { .. }
            | Op::CumSum(_)
            | Op::TopK { .. }
            | Op::Norm(_) => self.on_a_free_axis(step),
            Op::Gather(_) | Op::Resample(_) if has_constant_weights => self.on_a_free_axis(step),
            Op::Gather(axis) => self.gather(id, step, axis),
            Op::Pool(_) | Op::Lrn(_) | Op::Conv(_) | Op::Linear { .. } if has_constant_weights => {
                self.along(step, 0, 0)
            }
            Op::Scatter(axis, combine) => {
                self.scatter(Step { op: Op::Scatter(axis + 1, combine), ..step })
            }
            Op::Suppress { .. } => self.suppress(step),
            Op::Product { .. } => self.product(step),
            Op::Attention(_) => self.attention(step),
            Op::Rnn { has_lengths, .. } if self.is_constant(step.inputs[1]) => {
                self.rnn(id, step, has_lengths)
            }
            Op::FinalState(_) => self.final_state(step),
            _ => self.for_each_request(id, step),
        };
        let value = self.program.reshaped(value, &shape);
        self.values.insert(id, value);
    }

    /// Merges the requests into an `axis` that the input at `position` shares with the result.
    fn along(&mut self, mut step: Step, position: usize, axis: usize) -> Id {
        let input = step.inputs[position];
        step.inputs[position] = self.merged(input, &self.shape(input), axis);
        let layer = self.push_merged(step, axis);
        self.split(layer, axis)
    }

    /// Puts the requests on the axis of images, or on the first axis of extent one that the step leaves
    /// alone. That gives the steps that a model with a batch axis has. Otherwise they get a new first axis.
    fn on_a_free_axis(&mut self, mut step: Step) -> Id {
        let rank = step.shape.len();
        let is_free = |&axis: &usize| step.shape[axis] == 1 && !works_along(&step.op, axis);
        let free = self.has_images(&step).then_some(0);
        let free = free.or_else(|| (0..rank.saturating_sub(1)).find(is_free));
        if free.is_none() {
            step.shape.insert(0, 1);
            shift_axes(&mut step.op);
        }
        let (axis, added) = (free.unwrap_or(0), step.shape.len() - rank);
        for input in &mut step.inputs {
            let own = self.shape(*input);
            let own_rank = if matches!(step.op, Op::Apply(_)) { rank } else { own.len() };
            if !self.is_constant(*input) || matches!(step.op, Op::Concat(_)) {
                *input = self.merged(*input, &with_rank(&own, own_rank + added), axis);
            }
        }
        let result = self.push_merged(step, axis);
        self.split(result, axis)
    }

    /// Whether the step treats each image along its first axis alike, as the convolutions around it do.
    fn has_images(&self, step: &Step) -> bool {
        let (rank, is_apply) = (step.shape.len(), matches!(step.op, Op::Apply(_)));
        let is_aligned = |&input: &Id| {
            let extent = if self.is_constant(input) { 1 } else { step.shape[0] };
            with_rank(&self.shape(input), rank)[0] == extent
        };
        rank >= IMAGE_RANK
            && !works_along(&step.op, 0)
            && (!is_apply || step.inputs.iter().all(is_aligned))
    }

    /// A gather whose indices depend on an input.
    fn gather(&mut self, id: Id, mut step: Step, axis: usize) -> Id {
        let (data, indices) = (step.inputs[0], self.stacked(step.inputs[1]));
        step.inputs[1] = indices;
        if !self.is_constant(data) {
            let shape = self.shape(data);
            step.inputs[0] = self.merged(data, &shape, axis);
            step.inputs[1] = self.own_indices(id, indices, shape[axis]);
        }
        step.shape.insert(axis, 1);
        let result = self.push_merged(step, axis);
        self.split(result, axis)
    }

    /// Turns each request's `indices` into an axis of this `extent` into indices into that axis of all
    /// requests. An index that is out of range stays so (rule 2).
    fn own_indices(&mut self, like: Id, indices: Id, extent: usize) -> Id {
        use ElementType::{Bool, F64, I64};
        let mut shape = vec![1; self.shape(indices).len()];
        shape[0] = self.size;
        let starts = Array::of_numbers(F64, (0..self.size).map(|it| (it * extent) as f64), &shape);
        let (program, extent) = (&mut self.program, extent as f64);
        let starts = program.add(like, Op::Known(starts, None), &[], F64, &shape);
        let [lowest, zero, end, outside] =
            [-extent, 0.0, extent, extent * self.size as f64].map(|it| program.number(like, it));
        let mut apply = |function, inputs: &[Id], to| program.applied(like, function, inputs, to);
        let [is_below, is_negative, is_inside] =
            [lowest, zero, end].map(|bound| apply(Function::Less, &[indices, bound], Bool));
        let origins = apply(Function::Select, &[is_negative, end, zero], F64);
        let origins = apply(Function::Add, &[origins, starts], F64);
        let own = apply(Function::Add, &[indices, origins], F64);
        let own = apply(Function::Select, &[is_inside, own, outside], F64);
        apply(Function::Select, &[is_below, outside, own], I64)
    }

    /// The op of `step` already counts the request axis.
    fn scatter(&mut self, mut step: Step) -> Id {
        step.inputs.iter_mut().for_each(|input| *input = self.stacked(*input));
        step.shape = self.with_requests(&step.shape);
        self.program.push(step)
    }

    fn suppress(&mut self, mut step: Step) -> Id {
        step.inputs
            .iter_mut()
            .for_each(|input| *input = self.merged(*input, &self.shape(*input), 0));
        self.push_merged(step, 0)
    }

    /// A constant factor is never repeated: the requests become further rows or columns of the other.
    fn product(&mut self, mut step: Step) -> Id {
        let rank = step.shape.len();
        match [0, 1].map(|position| self.is_constant(step.inputs[position])) {
            [_, true] => self.along(step, 0, rank - 2),
            [true, _] => self.along(step, 1, rank - 1),
            _ => {
                step.shape = with_rank(&step.shape, 3);
                for input in &mut step.inputs {
                    let shape = with_rank(&self.shape(*input), 3);
                    *input = self.merged_as(*input, &shape, 0, step.shape[0]);
                }
                let result = self.push_merged(step, 0);
                self.split(result, 0)
            }
        }
    }

    fn attention(&mut self, mut step: Step) -> Id {
        let rank = MAX_ATTENTION_RANK.min(step.shape.len() + 1);
        step.shape = with_rank(&step.shape, rank);
        for (position, input) in step.inputs.iter_mut().enumerate() {
            let shape = with_rank(&self.shape(*input), rank);
            // The queries always have the request axis, because a mask cannot give it to the result.
            *input = match position > 0 && self.is_constant(*input) && shape[0] == 1 {
                true => self.program.reshaped(*input, &shape),
                false => self.merged_as(*input, &shape, 0, step.shape[0]),
            };
        }
        let result = self.push_merged(step, 0);
        self.split(result, 0)
    }

    fn rnn(&mut self, id: Id, mut step: Step, has_lengths: bool) -> Id {
        let lengths = has_lengths.then_some(step.inputs.len() - 1);
        for (position, input) in step.inputs.iter_mut().enumerate().filter(|(it, _)| *it != 1) {
            let axis = if Some(position) == lengths { 0 } else { SEQUENCES };
            *input = self.merged(*input, &self.shape(*input), axis);
        }
        let rnn = self.push_merged(step, SEQUENCES);
        self.rnns.insert(id, vec![rnn]);
        self.split(rnn, SEQUENCES)
    }

    fn final_state(&mut self, step: Step) -> Id {
        let of = |rnn| Step { inputs: vec![rnn], ..step.clone() };
        match self.rnns[&step.inputs[0]].clone()[..] {
            [rnn] => {
                let state = self.push_merged(of(rnn), SEQUENCES);
                self.split(state, SEQUENCES)
            }
            ref rnns => {
                let states = Vec::from_iter(rnns.iter().map(|&rnn| self.program.push(of(rnn))));
                self.joined(step, &states)
            }
        }
    }

    /// See rule 3.
    fn for_each_request(&mut self, id: Id, step: Step) -> Id {
        let mut copies = Vec::new();
        for request in 0..self.size {
            let mut copy = step.clone();
            for input in &mut copy.inputs {
                if let Some(&all) = self.values.get(input) {
                    let own = self.program.sliced(all, 0, [request, 1, 1]);
                    *input = self.program.reshaped(own, &self.shape(*input));
                }
            }
            copies.push(self.program.push(copy));
        }
        if matches!(step.op, Op::Rnn { .. }) {
            self.rnns.insert(id, copies.clone());
        }
        self.joined(step, &copies)
    }

    /// Joins the `results` that `step` has for the requests.
    fn joined(&mut self, step: Step, results: &[Id]) -> Id {
        self.push_merged(Step { op: Op::Concat(0), inputs: results.into(), ..step }, 0)
    }
}

/// Whether the op reads along `axis`, or moves it.
fn works_along(op: &Op, axis: usize) -> bool {
    match op {
        Op::Concat(own)
        | Op::Softmax { axis: own, .. }
        | Op::CumSum(own)
        | Op::TopK { axis: own, .. } => axis == *own,
        Op::Gather(own) => axis >= *own,
        Op::Pad(widths, _) => widths[axis] != [0; 2],
        Op::Reduce(_, axes) | Op::Resample(axes) => axes.contains(&axis),
        Op::Norm(norm) => norm.axes.contains(&axis),
        _ => false,
    }
}

/// Adapts the op to operands that have one more axis in front.
fn shift_axes(op: &mut Op) {
    match op {
        Op::Concat(axis)
        | Op::Gather(axis)
        | Op::Softmax { axis, .. }
        | Op::CumSum(axis)
        | Op::TopK { axis, .. } => *axis += 1,
        Op::Pad(widths, _) => widths.insert(0, [0; 2]),
        Op::Reduce(_, axes) | Op::Resample(axes) => axes.iter_mut().for_each(|axis| *axis += 1),
        Op::Norm(norm) => norm.axes.iter_mut().for_each(|axis| *axis += 1),
        _ => {}
    }
}
