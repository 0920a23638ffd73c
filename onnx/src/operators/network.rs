//! A model as it was loaded: every node has a supported operator, but no shapes are known yet.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

use super::attributes::Attributes;
use super::control::Control;
use super::operator::Operator;
use super::registry;
use crate::error::{Error, Problem, Result, unsupported};
use crate::file::{Attribute, Body, Graph, LAST_OPSET, Node, ValueId};

const OPSETS: RangeInclusive<i64> = 6..=LAST_OPSET;

pub(crate) struct Network {
    pub(crate) graph: Graph,
    /// The operator of each of the graph's nodes, and what the host does for those that control the flow.
    pub(crate) operators: Vec<&'static Operator>,
    pub(crate) controls: Vec<Option<Control>>,
    /// The value that random nodes take their counter from. No node computes it.
    pub(crate) counter: ValueId,
}

/// What is unsupported in a model, with one line for all parts of one kind that have the same reason.
#[derive(Default)]
struct Refusals {
    /// The first part's label and the reason, what the parts are called, and their count.
    lines: Vec<(String, &'static str, usize)>,
    positions: HashMap<[String; 2], usize>,
}

impl Refusals {
    fn add(&mut self, kind: &str, noun: &'static str, label: &str, reason: &str) {
        let position = *self.positions.entry([kind, reason].map(Into::into)).or_insert_with(|| {
            self.lines.push((format!("{label}: {reason}"), noun, 0));
            self.lines.len() - 1
        });
        self.lines[position].2 += 1;
    }

    fn into_items(self) -> Vec<String> {
        let item = |(line, noun, count)| {
            if count == 1 { line } else { format!("{line} ({count} {noun}s)") }
        };
        self.lines.into_iter().map(item).collect()
    }
}

impl Network {
    /// Finds each node's operator. One error lists everything that is unsupported.
    pub(crate) fn new(mut graph: Graph) -> Result<Self, Error> {
        let (mut found, mut refusals) = (Vec::new(), Refusals::default());
        let opsets = [graph.opset].into_iter().chain(graph.nodes.iter().map(|node| node.opset));
        if let Some(opset) = opsets.into_iter().find(|opset| !OPSETS.contains(opset)) {
            let reason = format!("only {} to {} are supported", OPSETS.start(), OPSETS.end());
            refusals.add("", "opset", &format!("opset {opset}"), &reason);
        }
        for node in &graph.nodes {
            match operator_of(node) {
                Ok(operator) => found.push(operator),
                Err(Problem::Unsupported(what)) => {
                    refusals.add(&node.operator, "node", &node.label, &what)
                }
                Err(Problem::Invalid(problem)) => {
                    return Err(Error::model(format_args!("{}: {problem}", node.label)));
                }
            }
        }
        for part in &graph.unsupported {
            let kind = if part.value.is_some() { "" } else { &part.label };
            refusals.add(kind, "constant", &part.label, &part.reason);
        }
        if !refusals.lines.is_empty() {
            return Err(Error::Unsupported { items: refusals.into_items() });
        }
        let (nodes, counter) = (std::mem::take(&mut graph.nodes), graph.value_count);
        graph.value_count += 1;
        let mut network = Self { graph, operators: Vec::new(), controls: Vec::new(), counter };
        let mut new_indices = Vec::new();
        for (mut node, (operator, control)) in nodes.into_iter().zip(found) {
            node.bodies.iter_mut().for_each(|body| renumber(body, &new_indices));
            let first = network.graph.nodes.len();
            network.add(node, operator, control);
            new_indices.push(first..=network.graph.nodes.len() - 1);
        }
        renumber(&mut network.graph.body, &new_indices);
        Ok(network)
    }

    fn add(&mut self, mut node: Node, operator: &'static Operator, control: Option<Control>) {
        if let Some(counting) = operator.counting {
            let first = self.graph.value_count;
            self.graph.value_count += counting.results;
            let results = Vec::from_iter((first..self.graph.value_count).map(Some));
            self.add(Node { outputs: results.clone(), ..node.clone() }, &counting.operator, None);
            node.inputs = results.into_iter().chain(node.inputs.first().copied()).collect();
        }
        if operator.is_random {
            node.inputs = vec![node.inputs.first().copied().flatten(), Some(self.counter)];
            // The seed is chosen here, so that it is the same in the graphs for all shapes.
            let any = || f32::from_bits(RandomState::new().hash_one(()) as u32);
            node.attributes.entry("seed".into()).or_insert_with(|| Attribute::Floats(vec![any()]));
        }
        self.graph.nodes.push(node);
        self.operators.push(operator);
        self.controls.push(control);
    }

    /// The description of a node in error messages.
    pub(crate) fn label(&self, node: usize) -> &str {
        &self.graph.nodes[node].label
    }
}

fn renumber(body: &mut Body, new_indices: &[RangeInclusive<usize>]) {
    body.nodes = body.nodes.iter().flat_map(|&old| new_indices[old].clone()).collect();
}

fn operator_of(node: &Node) -> Result<(&'static Operator, Option<Control>)> {
    let operator = registry::find(&node.operator)
        .ok_or_else(|| unsupported!("the operator is not supported"))?;
    Ok((operator, node.problem.clone().map_or_else(|| operator.check(Attributes::of(node)), Err)?))
}
