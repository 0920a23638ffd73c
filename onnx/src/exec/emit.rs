//! Turns each step into a task or a view, on a scope that may run it or record it.

use gpulanes::ops::{Expr, RnnSpec, RnnWeights, Upload};
use gpulanes::{Error, Layout, Scope, Tensor};

use crate::array::Array;
use crate::element::ElementType;
use crate::ir::{Conv, Formula, Function, Id, Op, Program, Reduction, Step, Term, Window};
use crate::passes::{Placement, placements};

/// A step, and why the runtime refused it.
pub(super) type StepError = (Id, Error);

pub(crate) fn upload(scope: &Scope, array: &Array) -> Upload {
    let dtype = array.element_type().dtype();
    let bytes = array.cast(ElementType::from(dtype)).shared_bytes();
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
        match $emitter.part_of_concat($scope, $id)? {
            Some(part) => $task.overwrite(&part),
            None => $task.layout($emitter.layout($id)),
        }
        .submit()
    };
}

/// Gives a builder the step's epilogue, if the step has one.
macro_rules! with_epilogue {
    ($task:expr, $step:expr, $tensors:expr) => {
        match ($task, &$step.epilogue) {
            (task, None) => task,
            (task, Some(formula)) => task.epilogue(|y| expression(formula, $tensors, Some(y))),
        }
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

    pub(super) fn layout(&self, id: Id) -> Layout {
        self.placements[id].layout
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
            Op::Known(array, _) => upload(scope, array).layout(self.layout(id)).submit(),
            Op::Reshape => x().reshape(shape).or_else(|_| row_major(scope, x())?.reshape(shape)),
            Op::Permute(order) => x().permute(order),
            &Op::Slice { axis, start, step } => {
                x().slice(axis, start..x().shape()[axis].min(start + shape[axis] * step), step)
            }
            Op::Fused(formula) => match (&formula.terms[..], &tensors[..]) {
                // A plain copy needs no compiled kernel, and keeps integers exact.
                ([_, Term::Call(Function::Identity, _)], [x])
                    if x.shape() == shape && self.program.steps[inputs[0]].element == *element =>
                {
                    placed!(self, scope, id, scope.copy(x))
                }
                _ => {
                    let expression = wrapped(expression(formula, &tensors, None), *element);
                    placed!(self, scope, id, scope.evaluate(expression, element.dtype(), shape))
                }
            },
            Op::Concat(axis) => self.concat(scope, id, *axis),
            Op::Gather(axis) => placed!(self, scope, id, scope.gather(x(), *axis, &tensors[1])),
            Op::Pad(widths, value) => placed!(self, scope, id, scope.pad(x(), widths, *value)),
            Op::Reduce(reduction, axes) => {
                let task = match reduction {
                    Reduction::Sum => scope.sum(x(), axes),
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
            Op::Conv(conv) => self.conv(scope, id, conv, &tensors),
            Op::Product { alpha } => {
                let [a, b] = [x(), &tensors[1]].map(|factor| as_matrices(scope, factor));
                with_epilogue!(scope.gemm(&a?, &b?).alpha(*alpha), step, &tensors).submit()
            }
            Op::Linear => {
                let [x, weight] = [x(), &tensors[1]].map(|factor| as_matrices(scope, factor));
                with_epilogue!(scope.linear(&x?, &weight?).bias(&tensors[2]), step, &tensors)
                    .submit()
            }
            Op::Rnn(spec, lengths) => {
                self.tensors[id] = rnn(scope, *spec, lengths, &tensors)?;
                return Ok(());
            }
            Op::FinalState(index) => Ok(self.tensors[inputs[0]][1 + index].clone()),
        };
        self.set(id, result?);
        Ok(())
    }

    /// The view that the step is to write, if it lies inside a concatenation.
    fn part_of_concat(&mut self, scope: &Scope, id: Id) -> Result<Option<Tensor>, Error> {
        let (mut chain, mut outermost) = (Vec::new(), id);
        while let Some((concat, start)) = self.placements[outermost].inside
            && self.tensors[outermost].is_empty()
        {
            chain.push((outermost, concat, start));
            outermost = concat;
        }
        if !chain.is_empty() {
            self.allocate(scope, outermost)?;
        }
        for (part, concat, start) in chain.into_iter().rev() {
            let Op::Concat(axis) = self.program.steps[concat].op else {
                unreachable!("it has parts")
            };
            let len = self.program.steps[part].shape[axis];
            self.set(part, self.tensor(concat).narrow(axis, start, len)?);
        }
        Ok(self.tensors[id].first().cloned())
    }

    fn allocate(&mut self, scope: &Scope, id: Id) -> Result<(), Error> {
        let Step { element, shape, .. } = &self.program.steps[id];
        if self.tensors[id].is_empty() {
            self.set(id, scope.empty(element.dtype(), shape).layout(self.layout(id)).submit()?);
        }
        Ok(())
    }

    /// Copies the parts that were not written in place, each in a task of its own.
    fn concat(&mut self, scope: &Scope, id: Id, axis: usize) -> Result<Tensor, Error> {
        self.part_of_concat(scope, id)?;
        self.allocate(scope, id)?;
        let (whole, mut start) = (self.tensor(id), 0);
        for &part in &self.program.steps[id].inputs {
            let len = self.program.steps[part].shape[axis];
            if self.placements[part].inside != Some((id, start)) {
                scope
                    .copy(self.tensor(part))
                    .overwrite(&whole.narrow(axis, start, len)?)
                    .submit()?;
            }
            start += len;
        }
        Ok(whole.clone())
    }

    fn conv(
        &mut self,
        scope: &Scope,
        id: Id,
        conv: &Conv,
        tensors: &[Tensor],
    ) -> Result<Tensor, Error> {
        let (Window { stride, dilation, before, after }, mut x) =
            (&conv.window, tensors[0].clone());
        // cuDNN computes in the layout of its input, so a view in the other layout is copied first.
        let is_pixel = x.shape()[2..].iter().all(|&extent| extent == 1);
        if (x.strides()[1] == 1) != (self.layout(id) == Layout::ChannelsLast) && !is_pixel {
            x = scope.copy(&x).layout(self.layout(id)).submit()?;
        }
        macro_rules! configured {
            ($task:expr) => {{
                let task = $task.uneven_padding(before, after).stride(stride).dilation(dilation);
                let task = task.groups(conv.groups);
                if conv.has_bias { task.bias(&tensors[2]) } else { task }
            }};
        }
        if let Some(padding) = &conv.output_padding {
            let task = configured!(scope.conv_transpose(&x, &tensors[1]).output_padding(padding));
            return placed!(self, scope, id, task);
        }
        let task = configured!(scope.conv(&x, &tensors[1]));
        let task = conv.residual().into_iter().fold(task, |task, at| task.residual(&tensors[at]));
        let step = &self.program.steps[id];
        // Only a ReLU that is asked for by name can run inside cuDNN's kernel.
        let task = match step.epilogue == Some(Formula::epilogue(Function::Relu)) {
            true => task.relu(),
            false => with_epilogue!(task, step, tensors),
        };
        placed!(self, scope, id, task)
    }
}

/// The expression of a fused step, which has no accumulator, or of an epilogue.
fn expression(formula: &Formula, tensors: &[Tensor], accumulator: Option<Expr>) -> Expr {
    formula.to_expr(|term| match term {
        Term::Operand(index) => (&tensors[*index]).into(),
        _ => accumulator.clone().expect("only an epilogue reads the accumulator"),
    })
}

/// A device holds every integer in 64 bits, so a narrower one has to be wrapped by hand.
fn wrapped(result: Expr, element: ElementType) -> Expr {
    if !element.is_integer() || element == ElementType::I64 {
        return result;
    }
    let ([min, max], truncated) = (element.range(), result.clone() - result % 1.0);
    let count = max - min + 1.0;
    truncated.clone() - ((truncated - min) / count).floor() * count
}

fn row_major(scope: &Scope, tensor: &Tensor) -> Result<Tensor, Error> {
    scope.copy(tensor).layout(Layout::RowMajor).submit()
}

/// Copies `tensor` unless its rows or its columns are contiguous, as cuBLAS requires.
fn as_matrices(scope: &Scope, tensor: &Tensor) -> Result<Tensor, Error> {
    match tensor.strides().iter().rev().take(2).any(|&stride| stride == 1) {
        true => Ok(tensor.clone()),
        false => row_major(scope, tensor),
    }
}

fn rnn(
    scope: &Scope,
    spec: RnnSpec,
    lengths: &[usize],
    tensors: &[Tensor],
) -> Result<Vec<Tensor>, Error> {
    let task = scope.rnn(&tensors[0], &RnnWeights::new(spec, &tensors[1])?).lengths(lengths);
    let task = task.initial_hidden(&tensors[2]).final_hidden();
    let run =
        tensors.get(3).into_iter().fold(task, |task, cell| task.initial_cell(cell).final_cell());
    let run = run.submit()?;
    Ok([Some(run.output), run.hidden, run.cell].into_iter().flatten().collect())
}
