//! Sorts the nodes that the outputs need, drops the others, and refuses a cycle.

use std::collections::{BTreeSet, HashMap};

use super::graph::{Body, Graph, Node, ValueId};
use crate::error::Error;

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    NotStarted,
    InProgress,
    Done,
}

struct Sorter {
    nodes: Vec<Node>,
    visits: Vec<Visit>,
    is_read: Vec<bool>,
}

pub(super) fn sort(mut graph: Graph) -> Result<Graph, Error> {
    let (visits, is_read) =
        (vec![Visit::NotStarted; graph.nodes.len()], vec![false; graph.value_count]);
    let mut sorter = Sorter { nodes: std::mem::take(&mut graph.nodes), visits, is_read };
    sorter.sort(&mut graph.body)?;
    sorter.renumber(&mut graph.body, &mut graph.nodes);
    graph.constants.retain(|&value, _| sorter.is_read[value]);
    graph.unsupported.retain(|it| it.value.is_none_or(|value| sorter.is_read[value]));
    Ok(graph)
}

impl Sorter {
    /// Leaves `body` with its needed nodes in order, and returns the values that it reads but does not compute.
    fn sort(&mut self, body: &mut Body) -> Result<BTreeSet<ValueId>, Error> {
        let mut producers = HashMap::new();
        for index in body.nodes.drain(..) {
            producers
                .extend(self.nodes[index].outputs.iter().flatten().map(|&output| (output, index)));
        }
        // A model can be deeper than the call stack, so the search keeps its own. A value is popped a
        // second time once the inputs of its producer are done.
        let mut stack = Vec::from_iter(body.outputs.iter().rev().map(|&value| (value, false)));
        let mut outer = BTreeSet::new();
        while let Some((value, inputs_are_done)) = stack.pop() {
            self.is_read[value] = true;
            let Some(&producer) = producers.get(&value) else {
                outer.insert(value);
                continue;
            };
            match (self.visits[producer], inputs_are_done) {
                (_, true) => {
                    self.visits[producer] = Visit::Done;
                    body.nodes.push(producer);
                }
                (Visit::NotStarted, _) => {
                    self.visits[producer] = Visit::InProgress;
                    stack.push((value, true));
                    let mut bodies = std::mem::take(&mut self.nodes[producer].bodies);
                    for inner in &mut bodies {
                        stack.extend(self.sort(inner)?.into_iter().map(|it| (it, false)));
                    }
                    let node = &mut self.nodes[producer];
                    node.bodies = bodies;
                    stack.extend(node.inputs.iter().flatten().rev().map(|&it| (it, false)));
                }
                (Visit::InProgress, _) => {
                    let label = &self.nodes[producer].label;
                    return Err(Error::model(format_args!(
                        "the model has a cycle through {label}"
                    )));
                }
                (Visit::Done, _) => {}
            }
        }
        Ok(outer)
    }

    /// Moves the nodes of `body` to the end of `sorted`.
    fn renumber(&mut self, body: &mut Body, sorted: &mut Vec<Node>) {
        for index in &mut body.nodes {
            let mut node = std::mem::take(&mut self.nodes[*index]);
            node.bodies.iter_mut().for_each(|inner| self.renumber(inner, sorted));
            node.outputs.iter_mut().for_each(|it| *it = it.filter(|&value| self.is_read[value]));
            *index = sorted.len();
            sorted.push(node);
        }
    }
}
