//! A list of steps, with the means for passes to rewrite it.

use std::sync::Arc;

use gpulanes::Layout;

use super::step::{Id, Op, Step};
use crate::element::ElementType;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// What `float32` is computed in, where the precision pass allows it.
    pub(crate) float: ElementType,
    /// Whether each node must stay in `f32`.
    pub(crate) is_pinned: Arc<[bool]>,
    /// If set, the program returns the results of some nodes, from this one on, in place of its outputs.
    pub(crate) probes_from: Option<usize>,
    pub(crate) layout: Option<Layout>,
    pub(crate) single_chain: bool,
}

impl Settings {
    /// The layout of convolutions in this type. The default for 16-bit types is channels-last, which
    /// tensor cores need.
    pub(crate) fn conv_layout(&self, element: ElementType) -> Layout {
        let default = if element.is_half() { Layout::ChannelsLast } else { Layout::RowMajor };
        self.layout.unwrap_or(default)
    }
}

/// Says that an input of the model holds the lengths of a node's sequences. One graph serves all
/// lengths, so each run checks its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LengthsInput {
    /// The input's position among the model's, and the node's index.
    pub(crate) input: usize,
    pub(crate) node: usize,
    pub(super) steps: usize,
}

pub(crate) struct Program {
    pub(crate) steps: Vec<Step>,
    pub(crate) outputs: Vec<Id>,
    /// With [`Settings::probes_from`], the node of each output.
    pub(crate) probed_nodes: Vec<usize>,
    pub(crate) lengths_inputs: Vec<LengthsInput>,
    pub(crate) settings: Settings,
}

impl Program {
    /// Adds a step, and attributes it to the same node as the step `like`.
    pub(crate) fn add(
        &mut self,
        like: Id,
        op: Op,
        inputs: &[Id],
        element: ElementType,
        shape: &[usize],
    ) -> Id {
        let is_constant = inputs.iter().all(|&input| self.steps[input].is_constant);
        let nodes = Vec::from_iter(self.steps[like].nodes.first().copied());
        self.steps.push(Step {
            is_constant,
            nodes,
            ..Step::new(op, inputs.into(), element, shape)
        });
        self.steps.len() - 1
    }

    /// For each step, the steps that read it, once for each use. A use as an output is a `None`.
    pub(crate) fn readers(&self) -> Vec<Vec<Option<Id>>> {
        let mut readers = vec![Vec::new(); self.steps.len()];
        for (id, step) in self.steps.iter().enumerate() {
            step.inputs.iter().for_each(|&input| readers[input].push(Some(id)));
        }
        self.outputs.iter().for_each(|&output| readers[output].push(None));
        readers
    }

    /// Drops the steps that no output needs, and puts each after its inputs (rule 2).
    pub(crate) fn sorted_and_pruned(mut self) -> Self {
        let (mut new_ids, mut steps) = (vec![None; self.steps.len()], Vec::new());
        // A step is popped a second time once its inputs have their new ids.
        let mut stack = Vec::from_iter(self.outputs.iter().rev().map(|&id| (id, false)));
        while let Some((id, inputs_are_done)) = stack.pop() {
            let step = &self.steps[id];
            if inputs_are_done {
                let inputs = step.inputs.iter().flat_map(|&input| new_ids[input]).collect();
                new_ids[id] = Some(steps.len());
                steps.push(Step { inputs, ..step.clone() });
            } else if new_ids[id].is_none() {
                stack.push((id, true));
                stack.extend(step.inputs.iter().rev().map(|&input| (input, false)));
            }
        }
        self.outputs = self.outputs.iter().flat_map(|&output| new_ids[output]).collect();
        Self { steps, ..self }
    }
}
