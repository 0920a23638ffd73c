//! A model as it was loaded: checked, in order, without dead nodes, and as yet without shapes.

use std::collections::HashMap;

use crate::operators::Operator;
use crate::{Array, Port};

/// Counts the inputs, then the constants and the nodes' outputs in any order.
pub(crate) type ValueId = usize;

pub(crate) struct Network {
    /// The version of ONNX's own operator set.
    pub(crate) opset: i64,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<(Port, ValueId)>,
    pub(crate) constants: Vec<(ValueId, Array)>,
    /// Each comes after those whose outputs it reads.
    pub(crate) nodes: Vec<Node>,
    pub(crate) value_count: usize,
}

/// The branches of an `If` are nodes of their own. Its inputs are the condition, and then the
/// outputs of each branch.
pub(crate) struct Node {
    /// What errors call it.
    pub(crate) label: String,
    pub(crate) operator: &'static Operator,
    pub(crate) attributes: HashMap<String, Attribute>,
    pub(crate) inputs: Vec<Option<ValueId>>,
    /// `None` for one that nothing reads.
    pub(crate) outputs: Vec<Option<ValueId>>,
}

/// A single value counts as a list of one.
pub(crate) enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Tensor(Array),
}

impl Network {
    /// For each input, a node whose shapes depend on that input's elements, if there is one.
    pub(crate) fn nodes_shaped_by_inputs(&self) -> Vec<Option<String>> {
        let mut needed_by = vec![None; self.value_count];
        for node in self.nodes.iter().rev() {
            let of_outputs = node.outputs.iter().flatten().find_map(|&output| needed_by[output]);
            for (index, &input) in node.inputs.iter().enumerate() {
                let own = node.operator.on_host.contains(&index).then_some(&node.label);
                let passed = of_outputs.filter(|_| node.operator.reads_elements_of(index));
                if let (Some(input), Some(label)) = (input, own.or(passed)) {
                    needed_by[input] = Some(label);
                }
            }
        }
        needed_by[..self.inputs.len()].iter().map(|label| label.cloned()).collect()
    }
}
