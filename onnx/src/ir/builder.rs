//! Collects a program's steps, and bounds what a model can make the host do.

use std::cell::{Cell, Ref, RefCell};

use super::function::Function;
use super::host::{HostEvaluator, MAX_HOST_INTEGERS};
use super::program::{LengthsInput, Program, Settings};
use super::step::{Id, Op, Step};
use crate::array::{Array, element_count};
use crate::element::ElementType;
use crate::error::{Problem, Result, require};

/// The limit on the elements of all arrays that the host reads and makes for one program.
const MAX_HOST_ELEMENTS: usize = 1 << 27;
/// The limit on a program's steps and their inputs, counted together.
const MAX_STEPS_AND_INPUTS: usize = 1 << 21;

const MAX_COUNTED_ON_HOST: usize = 1 << 16;

pub(crate) struct Builder {
    steps: RefCell<Vec<Step>>,
    pub(super) settings: Settings,
    pub(super) node: Cell<Option<usize>>,
    pub(super) lengths_inputs: RefCell<Vec<LengthsInput>>,
    /// The first problem in the current node's arithmetic. It is kept here because the operators `+`
    /// and `*` cannot return a `Result`.
    problem: RefCell<Option<Problem>>,
    host: HostEvaluator,
    host_elements: Cell<usize>,
    steps_and_inputs: Cell<usize>,
}

impl Builder {
    pub(crate) fn new(settings: Settings) -> Self {
        let (steps, node, lengths_inputs, problem, host, host_elements, steps_and_inputs) =
            Default::default();
        Self {
            steps,
            settings,
            node,
            lengths_inputs,
            problem,
            host,
            host_elements,
            steps_and_inputs,
        }
    }

    /// Runs `body`, whose steps come from the node with this index.
    pub(crate) fn for_node<T>(
        &self,
        node: Option<usize>,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.node.set(node);
        let outcome = body();
        self.problem.take().map_or(outcome, Err)
    }

    pub(crate) fn finish(&self, outputs: &[Value<'_>]) -> Program {
        let outputs = outputs.iter().map(|output| output.id).collect();
        let (steps, settings) = (self.steps.take(), self.settings.clone());
        let lengths_inputs = self.lengths_inputs.take();
        Program { steps, outputs, probed_nodes: Vec::new(), lengths_inputs, settings }
            .sorted_and_pruned()
    }

    pub(crate) fn input(
        &self,
        position: usize,
        element: ElementType,
        shape: &[usize],
    ) -> Result<Value<'_>> {
        self.add(Op::Input(position), &[], element, shape)
    }

    pub(crate) fn weight(&self, array: &Array, value_id: usize) -> Value<'_> {
        self.leaf(Op::Known(array.clone(), Some(value_id)), array.element_type(), array.shape())
    }

    pub(crate) fn known(&self, array: Array) -> Value<'_> {
        self.leaf(Op::Known(array.clone(), None), array.element_type(), array.shape())
    }

    pub(crate) fn number(&self, number: f64) -> Value<'_> {
        self.leaf(Op::Number(number), ElementType::F64, &[])
    }

    /// Makes an array on the host. `numbers` yields each element, and is not consumed if the shape is
    /// too large.
    pub(crate) fn table(
        &self,
        element: ElementType,
        shape: &[usize],
        numbers: impl IntoIterator<Item = f64>,
    ) -> Result<Value<'_>> {
        let len = element_count(shape)?;
        require!(
            len <= MAX_HOST_INTEGERS,
            "it needs a table of {len} numbers, and the limit is {MAX_HOST_INTEGERS}"
        );
        self.count_host_work(len)?;
        Ok(self.known(Array::of_numbers(element, numbers, shape)))
    }

    /// Makes a list of `len` integers on the host.
    pub(crate) fn indices(&self, len: usize, index: impl Fn(usize) -> usize) -> Result<Value<'_>> {
        self.table(ElementType::I64, &[len], (0..len).map(|at| index(at) as f64))
    }

    /// The integers from zero up to `len`. A long list is the sum of two short ones, which the device forms.
    pub(crate) fn counting(&self, len: usize) -> Result<Value<'_>> {
        if len <= MAX_COUNTED_ON_HOST {
            return self.indices(len, |index| index);
        }
        let width = len.isqrt();
        let rows = self.indices(len.div_ceil(width), |row| row * width)?.trailing(1)?;
        let all = rows + self.indices(width, |column| column)?;
        self.check()?;
        all.reshape(&[all.len()])?.narrow(0, 0, len)
    }

    pub(crate) fn full(
        &self,
        element: ElementType,
        shape: &[usize],
        number: f64,
    ) -> Result<Value<'_>> {
        self.add(Op::Apply(Function::Identity), &[self.number(number)], element, shape)
    }

    /// Adds a step, or its value if the host can evaluate it. The caller has checked the step's shape
    /// and type against its inputs (rule 1 of this module's parent).
    pub(super) fn add(
        &self,
        op: Op,
        inputs: &[Value<'_>],
        element: ElementType,
        shape: &[usize],
    ) -> Result<Value<'_>> {
        element_count(shape)?;
        self.steps_and_inputs.set(self.steps_and_inputs.get() + 1 + inputs.len());
        require!(
            self.steps_and_inputs.get() <= MAX_STEPS_AND_INPUTS,
            "the model takes more than {MAX_STEPS_AND_INPUTS} operations"
        );
        let is_constant = !matches!(op, Op::Input(_)) && inputs.iter().all(|it| it.is_constant());
        let step = Step { is_constant, ..self.new_step(op, inputs, element, shape) };
        Ok(match self.evaluate(&step)? {
            Some(array) => self.known(array),
            None => self.push(step),
        })
    }

    pub(super) fn step(&self, id: Id) -> Ref<'_, Step> {
        Ref::map(self.steps.borrow(), |steps| &steps[id])
    }

    /// Keeps a problem for the end of the node, and meanwhile goes on with `placeholder`.
    pub(super) fn defer_problem<'a>(
        &self,
        outcome: Result<Value<'a>>,
        placeholder: Value<'a>,
    ) -> Value<'a> {
        outcome.unwrap_or_else(|problem| {
            self.problem.borrow_mut().get_or_insert(problem);
            placeholder
        })
    }

    /// Fails if a problem has been deferred, so that a long loop can end early.
    pub(crate) fn check(&self) -> Result<()> {
        self.problem.borrow().clone().map_or(Ok(()), Err)
    }

    /// Counts elements that the host is about to work on.
    pub(crate) fn count_host_work(&self, elements: usize) -> Result<()> {
        self.host_elements.set(self.host_elements.get().saturating_add(elements));
        require!(
            self.host_elements.get() <= MAX_HOST_ELEMENTS,
            "the model computes more than {MAX_HOST_ELEMENTS} numbers on the host"
        );
        Ok(())
    }

    fn evaluate(&self, step: &Step) -> Result<Option<Array>> {
        let Some(arrays) = HostEvaluator::inputs(step, &self.steps.borrow()) else {
            return Ok(None);
        };
        self.count_host_work(step.len() + arrays.iter().map(Array::len).sum::<usize>())?;
        Ok(self.host.evaluate(step, &self.steps.borrow(), &arrays))
    }

    fn leaf(&self, op: Op, element: ElementType, shape: &[usize]) -> Value<'_> {
        self.push(Step { is_constant: true, ..self.new_step(op, &[], element, shape) })
    }

    /// A step of the current node.
    fn new_step(
        &self,
        op: Op,
        inputs: &[Value<'_>],
        element: ElementType,
        shape: &[usize],
    ) -> Step {
        let inputs = inputs.iter().map(|input| input.id).collect();
        Step { nodes: Vec::from_iter(self.node.get()), ..Step::new(op, inputs, element, shape) }
    }

    fn push(&self, step: Step) -> Value<'_> {
        let mut steps = self.steps.borrow_mut();
        steps.push(step);
        Value { builder: self, id: steps.len() - 1 }
    }
}

/// The result of a step. `value` and `layers` add the methods that make further steps from it.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    pub(crate) builder: &'a Builder,
    pub(super) id: Id,
}

impl Value<'_> {
    pub(crate) fn shape(self) -> Vec<usize> {
        self.builder.step(self.id).shape.clone()
    }

    pub(crate) fn rank(self) -> usize {
        self.builder.step(self.id).shape.len()
    }

    pub(crate) fn len(self) -> usize {
        self.builder.step(self.id).len()
    }

    pub(crate) fn element(self) -> ElementType {
        self.builder.step(self.id).element
    }

    pub(crate) fn is_constant(self) -> bool {
        self.builder.step(self.id).is_constant
    }

    /// The value's elements, if the host has them.
    pub(crate) fn known(self) -> Option<Array> {
        self.builder.step(self.id).known()
    }

    /// Makes a constant known, by having `run` compute the one output of its program in full precision.
    pub(crate) fn make_known(self, run: impl FnOnce(Program) -> Result<Array>) -> Result<Array> {
        let steps = self.builder.steps.borrow().clone();
        // Copying a step takes about as long as this many numbers do, so there can be only so many such programs.
        self.builder.count_host_work(MAX_COUNTED_ON_HOST + 16 * steps.len())?;
        let settings = Settings {
            float: ElementType::F32,
            probes_from: None,
            ..self.builder.settings.clone()
        };
        let (outputs, (probed_nodes, lengths_inputs)) = (vec![self.id], Default::default());
        let array =
            run(Program { steps, outputs, probed_nodes, lengths_inputs, settings }
                .sorted_and_pruned())?;
        let step = &mut self.builder.steps.borrow_mut()[self.id];
        (step.op, step.inputs) = (Op::Known(array.clone(), None), Vec::new());
        Ok(array)
    }
}
