//! A model as it was loaded: every node has a supported operator, but no shapes are known yet.

use std::ops::RangeInclusive;

use super::operator::Operator;
use super::registry;
use crate::error::{Error, Problem, Result, unsupported};
use crate::file::{Graph, LAST_OPSET, Node};

const OPSETS: RangeInclusive<i64> = 6..=LAST_OPSET;

pub(crate) struct Network {
    pub(crate) graph: Graph,
    /// The operator of each of the graph's nodes.
    pub(super) operators: Vec<&'static Operator>,
}

impl Network {
    /// Finds each node's operator. One error lists everything that is unsupported.
    pub(crate) fn new(graph: Graph) -> Result<Self, Error> {
        let (mut operators, mut items) = (Vec::new(), Vec::new());
        if !OPSETS.contains(&graph.opset) {
            let (first, last) = OPSETS.into_inner();
            items.push(format!("opset {}: only {first} to {last} are supported", graph.opset));
        }
        for node in &graph.nodes {
            match operator_of(node) {
                Ok(operator) => operators.push(operator),
                Err(Problem::Unsupported(what)) => items.push(format!("{}: {what}", node.label)),
                Err(Problem::Invalid(problem)) => {
                    return Err(Error::model(format_args!("{}: {problem}", node.label)));
                }
            }
        }
        items.extend(graph.unsupported.iter().map(|(_, item)| item.clone()));
        if items.is_empty() {
            Ok(Self { graph, operators })
        } else {
            Err(Error::Unsupported { items })
        }
    }

    /// For each input, the label of a node whose shapes depend on that input's elements, if any do.
    pub(crate) fn nodes_shaped_by_inputs(&self) -> Vec<Option<String>> {
        let mut needed_by = vec![None; self.graph.value_count];
        for (node, operator) in self.graph.nodes.iter().zip(&self.operators).rev() {
            let of_outputs = node.outputs.iter().flatten().find_map(|&output| needed_by[output]);
            for (index, &input) in node.inputs.iter().enumerate() {
                let direct = operator.on_host.contains(&index).then_some(&node.label);
                let passed = of_outputs.filter(|_| operator.reads_elements_of(index));
                if let (Some(input), Some(label)) = (input, direct.or(passed)) {
                    needed_by[input] = Some(label);
                }
            }
        }
        needed_by[..self.graph.inputs.len()].iter().map(|label| label.cloned()).collect()
    }
}

fn operator_of(node: &Node) -> Result<&'static Operator> {
    let operator = registry::find(&node.operator)
        .ok_or_else(|| unsupported!("the operator is not supported"))?;
    node.problem.clone().map_or_else(|| operator.check(&node.attributes), Err)?;
    Ok(operator)
}
