//! Small edits and questions that several passes share.

use super::strides::permuted;
use crate::element::ElementType;
use crate::ir::{Function, Id, Op, Program, Step, broadcast};

/// The most axes of a tensor.
pub(crate) const MAX_AXES: usize = 8;

/// Each method that makes a step adds none if the step would change nothing.
impl Program {
    pub(crate) fn reshaped(&mut self, id: Id, shape: &[usize]) -> Id {
        match self.steps[id].shape == shape {
            true => id,
            false => self.add(id, Op::Reshape, &[id], self.steps[id].element, shape),
        }
    }

    pub(crate) fn permuted(&mut self, id: Id, order: &[usize]) -> Id {
        let shape = permuted(&self.steps[id].shape, order);
        match order.is_sorted() {
            true => id,
            false => self.add(id, Op::Permute(order.into()), &[id], self.steps[id].element, &shape),
        }
    }

    /// Takes `len` indices along `axis`, from `start` on and `step` apart.
    pub(crate) fn sliced(&mut self, id: Id, axis: usize, [start, len, step]: [usize; 3]) -> Id {
        let Step { element, ref shape, .. } = self.steps[id];
        let (mut shape, step) = (shape.clone(), if len < 2 { 1 } else { step });
        match std::mem::replace(&mut shape[axis], len) == len {
            true => id,
            false => self.add(id, Op::Slice { axis, start, step }, &[id], element, &shape),
        }
    }

    pub(super) fn converted(&mut self, id: Id, element: ElementType) -> Id {
        if self.steps[id].element == element { id } else { self.copied(id, element) }
    }

    /// Adds a copy, even if it has the same type.
    pub(super) fn copied(&mut self, id: Id, element: ElementType) -> Id {
        let shape = self.steps[id].shape.clone();
        self.add(id, Op::Apply(Function::Identity), &[id], element, &shape)
    }

    pub(crate) fn number(&mut self, like: Id, number: f64) -> Id {
        self.add(like, Op::Number(number), &[], ElementType::F64, &[])
    }

    /// Applies `function` to `inputs`, which must broadcast to each other.
    pub(crate) fn applied(
        &mut self,
        like: Id,
        function: Function,
        inputs: &[Id],
        element: ElementType,
    ) -> Id {
        let shape = inputs.iter().fold(Vec::new(), |shape, &input| {
            broadcast(&shape, &self.steps[input].shape).expect("the inputs broadcast to each other")
        });
        self.add(like, Op::Apply(function), inputs, element, &shape)
    }

    pub(crate) fn push(&mut self, step: Step) -> Id {
        self.steps.push(step);
        self.steps.len() - 1
    }

    /// Makes the step `id` stand for `other`, which has as many elements of the same type. It becomes
    /// a reshape, which costs nothing if the shapes are equal too.
    pub(super) fn replace(&mut self, id: Id, other: Id) {
        let is_constant = self.steps[other].is_constant;
        let step = &mut self.steps[id];
        (step.op, step.inputs, step.is_constant) = (Op::Reshape, vec![other], is_constant);
        (step.prologue, step.epilogue) = (None, None);
    }

    /// The step of which `id` is only a copy, perhaps in another float type, or else `id` itself.
    pub(super) fn unconverted(&self, id: Id) -> Id {
        let step = &self.steps[id];
        let is_alike = |source: &Step| {
            source.shape == step.shape && source.element.is_float() && step.element.is_float()
        };
        match (&step.op, &step.inputs[..]) {
            (Op::Apply(Function::Identity), &[source])
                if is_alike(&self.steps[source])
                    && !matches!(self.steps[source].op, Op::Number(_)) =>
            {
                source
            }
            _ => id,
        }
    }
}

/// `shape` with axes of extent one in front, up to this `rank`.
pub(crate) fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank - shape.len()], shape].concat()
}

pub(super) fn at_least_f32(element: ElementType) -> ElementType {
    if element.is_half() { ElementType::F32 } else { element }
}

/// The answers of [`Program::readers`], for a pass that goes on to add steps.
pub(super) struct Readers(Vec<Vec<Option<Id>>>);

impl Readers {
    pub(super) fn of(program: &Program) -> Self {
        Self(program.readers())
    }

    /// How often the step is read. A step that the pass has added counts as being read once.
    pub(super) fn count(&self, id: Id) -> usize {
        self.0.get(id).map_or(1, Vec::len)
    }

    pub(super) fn has_one(&self, id: Id) -> bool {
        self.count(id) == 1
    }

    /// Whether each step has one reader, from `view` back to `base`, of which it is a view.
    pub(super) fn is_private(&self, program: &Program, mut view: Id, base: Id) -> bool {
        while view != base && self.has_one(view) {
            view = program.steps[view].inputs[0];
        }
        self.has_one(view)
    }
}
