//! Turns each step into a task or a view, on a scope that may run it or record it.

use gpulanes::ops::Upload;
use gpulanes::{Error, Layout, Scope, Tensor};

use super::layers::{self, expression, row_major};
use crate::array::Array;
use crate::ir::{Function, Id, Op, Program, Reduction, Step, Term};
use crate::passes::{Part, Placement, inverse, permuted, placements};

/// A step, and why the runtime refused it.
pub(super) type StepError = (Id, Error);

pub(crate) fn upload(scope: &Scope, array: &Array) -> Upload {
    let (bytes, dtype) = (array.shared_bytes(), array.element_type().stored());
    scope.prepare_upload_bytes(bytes, dtype, array.shape())
}

#[derive(Clone)]
pub(super) struct Emitter<'a> {
    pub(super) program: &'a Program,
    placements: Vec<Placement>,
    /// Each step's result, followed by any final states of an RNN. A concatenation's tensor is
    /// allocated when its first part is written.
    tensors: Vec<Vec<Tensor>>,
}

/// Submits a builder, with its output where the step's placement says.
macro_rules! placed {
    ($emitter:expr, $scope:expr, $id:expr, $task:expr) => {
        match $emitter.layout($id).filter(|_| $emitter.placements[$id].inside.is_none()) {
            Some(layout) => $task.layout(layout),
            None => $task.overwrite(&$emitter.output($scope, $id)?),
        }
        .submit()
    };
}

impl<'a> Emitter<'a> {
    pub(super) fn new(program: &'a Program) -> Self {
        Self {
            program,
            placements: placements(program),
            tensors: vec![Vec::new(); program.steps.len()],
        }
    }

    /// The step's axes from the outermost in memory to the innermost.
    pub(super) fn order(&self, id: Id) -> &[usize] {
        &self.placements[id].order
    }

    /// The runtime's name for that order. An input and an upload always have one.
    pub(super) fn layout(&self, id: Id) -> Option<Layout> {
        self.placements[id].layout(&self.program.steps[id].shape)
    }

    pub(super) fn tensor(&self, id: Id) -> &Tensor {
        &self.tensors[id][0]
    }

    pub(super) fn set(&mut self, id: Id, tensor: Tensor) {
        self.tensors[id] = vec![tensor];
    }

    pub(super) fn forget(&mut self, id: Id) {
        self.tensors[id].clear();
    }

    /// Submits the step `id`, whose inputs must have their tensors.
    pub(super) fn emit(&mut self, scope: &Scope, id: Id) -> Result<(), Error> {
        let step @ Step { op, inputs, element, shape, .. } = &self.program.steps[id];
        let tensors = Vec::from_iter(inputs.iter().map(|&input| self.tensor(input).clone()));
        let x = || &tensors[0];
        let result = match op {
            Op::Input(_) | Op::Number(_) | Op::Apply(_) => unreachable!("{op:?} is no task"),
            Op::Known(array, _) => {
                upload(scope, array).layout(self.layout(id).unwrap_or_default()).submit()
            }
            Op::Reshape => self.reshape(scope, id, x()),
            Op::Permute(order) => x().permute(order),
            &Op::Slice { axis, start, step } => {
                x().slice(axis, start..x().shape()[axis].min(start + shape[axis] * step), step)
            }
            Op::Fused(formula) => match (&formula.terms[..], &tensors[..]) {
                // A plain copy needs no compiled kernel.
                ([_, Term::Call(Function::Identity, _)], [x])
                    if x.shape() == shape && self.program.steps[inputs[0]].element == *element =>
                {
                    placed!(self, scope, id, scope.copy(x))
                }
                _ => {
                    let expression = expression(formula, &tensors, None);
                    placed!(self, scope, id, scope.evaluate(expression, element.stored(), shape))
                }
            },
            Op::Concat(axis) => self.concat(scope, id, *axis),
            Op::Gather(axis) => placed!(self, scope, id, scope.gather(x(), *axis, &tensors[1])),
            Op::Pad(widths, value) => placed!(self, scope, id, scope.pad(x(), widths, *value)),
            Op::Reduce(reduction, axes) => {
                let task = match reduction {
                    Reduction::Sum => scope.sum(x(), axes),
                    Reduction::SumOfSquares => scope.sum_of_squares(x(), axes),
                    Reduction::Mean => scope.mean(x(), axes),
                    Reduction::Product => scope.product(x(), axes),
                    Reduction::Max => scope.max(x(), axes),
                    Reduction::ArgMax => scope.argmax(x(), axes),
                };
                placed!(self, scope, id, task)
            }
            Op::Softmax { axis, log: false } => placed!(self, scope, id, scope.softmax(x(), *axis)),
            Op::Softmax { axis, .. } => placed!(self, scope, id, scope.log_softmax(x(), *axis)),
            Op::Pool(pooling) => placed!(self, scope, id, scope.pool(x(), pooling)),
            Op::Lrn(settings) => placed!(self, scope, id, scope.lrn(x(), *settings)),
            Op::Resample(axes) => {
                let tables = axes.iter().zip(tensors[1..].chunks(2));
                let tables = tables.map(|(&axis, pair)| (axis, &pair[0], &pair[1]));
                placed!(self, scope, id, scope.resample(x(), tables))
            }
            Op::Norm(norm) => placed!(self, scope, id, layers::norm(scope, step, norm, &tensors)),
            Op::Conv(conv) => {
                let image = layers::image(scope, x(), self.order(id))?;
                match &conv.output_padding {
                    Some(padding) => {
                        let task = layers::conv_transpose(scope, conv, &image, &tensors);
                        placed!(self, scope, id, task.output_padding(padding))
                    }
                    None => {
                        placed!(self, scope, id, layers::conv(scope, step, conv, &image, &tensors))
                    }
                }
            }
            Op::Product { alpha } => layers::product(scope, step, *alpha, &tensors)?
                .overwrite(&self.output(scope, id)?)
                .submit(),
            Op::Linear { has_bias } => layers::linear(scope, step, *has_bias, &tensors)?
                .overwrite(&self.output(scope, id)?)
                .submit(),
            Op::Attention(attention) => layers::attention(scope, *attention, &tensors)
                .overwrite(&self.output(scope, id)?)
                .submit(),
            &Op::Rnn { spec, has_lengths } => {
                self.tensors[id] = layers::rnn(scope, spec, has_lengths, &tensors)?;
                return Ok(());
            }
            Op::CumSum(axis) => placed!(self, scope, id, scope.cumsum(x(), *axis)),
            &Op::TopK { axis, is_descending } => {
                let task = scope.top_k(x(), axis, shape[axis]);
                if is_descending { task } else { task.smallest() }.submit().map(|top| top.indices)
            }
            &Op::Scatter(axis, combine) => {
                placed!(
                    self,
                    scope,
                    id,
                    scope.scatter(x(), axis, &tensors[1], &tensors[2], combine)
                )
            }
            &Op::Suppress { max_overlap, min_score } => {
                let task =
                    scope.non_max_suppression(x(), &tensors[1], max_overlap, min_score, shape[2]);
                placed!(self, scope, id, task)
            }
            Op::RoiAlign(pooling) => {
                placed!(self, scope, id, scope.roi_align(x(), &tensors[1], &tensors[2], *pooling))
            }
            Op::Random { is_normal } => {
                // The runtime advances a generator, and no step may write its inputs.
                let draw = if *is_normal { Scope::normal } else { Scope::uniform };
                let generator = scope.copy(x()).submit()?;
                placed!(self, scope, id, draw(scope, element.stored(), shape, 0.0, 1.0, &generator))
            }
            Op::FinalState(index) => Ok(self.tensors[inputs[0]][1 + index].clone()),
        };
        self.set(id, result?);
        Ok(())
    }

    /// The tensor that the step is to write: its part of a concatenation, or a new one.
    fn output(&mut self, scope: &Scope, id: Id) -> Result<Tensor, Error> {
        let (mut chain, mut outermost) = (Vec::new(), id);
        while let Some(part) = &self.placements[outermost].inside
            && self.tensors[outermost].is_empty()
        {
            chain.push((outermost, part.clone()));
            outermost = part.concat;
        }
        if self.tensors[outermost].is_empty() {
            let (Step { element, shape, .. }, order) =
                (&self.program.steps[outermost], self.order(outermost));
            let stored = scope.empty(element.stored(), permuted(shape, order)).submit()?;
            self.set(outermost, stored.permute(inverse(order))?);
        }
        for (writer, Part { concat, start, len, back }) in chain.into_iter().rev() {
            let Op::Concat(axis) = self.program.steps[concat].op else {
                unreachable!("it has parts")
            };
            let mut part = self.tensor(concat).narrow(axis, start, len)?;
            if let Some(back) = back {
                part = part.reshape(back.split)?.permute(back.order)?.reshape(back.merged)?;
            }
            self.set(writer, part);
        }
        Ok(self.tensor(id).clone())
    }

    /// Copies the parts that were not written in place, each in a task of its own.
    fn concat(&mut self, scope: &Scope, id: Id, axis: usize) -> Result<Tensor, Error> {
        let (whole, mut start) = (self.output(scope, id)?, 0);
        for (position, &part) in self.program.steps[id].inputs.iter().enumerate() {
            let len = self.program.steps[part].shape[axis];
            if !self.placements[id].written_parts.contains(&position) {
                scope
                    .copy(self.tensor(part))
                    .overwrite(&whole.narrow(axis, start, len)?)
                    .submit()?;
            }
            start += len;
        }
        Ok(whole)
    }

    /// Returns a view of `x` if there is one, and otherwise copies it straight to where it is wanted.
    fn reshape(&mut self, scope: &Scope, id: Id, x: &Tensor) -> Result<Tensor, Error> {
        let shape = &self.program.steps[id].shape;
        if self.placements[id].inside.is_none()
            && let Ok(view) = x.reshape(shape)
        {
            return Ok(view);
        }
        if !self.placements[id].can_copy_from(shape, x.shape()) {
            return row_major(scope, x)?.reshape(shape);
        }
        let output = self.output(scope, id)?;
        scope.copy(x).overwrite(&output.reshape(x.shape())?).submit()?;
        Ok(output)
    }
}
