//! Sorts the nodes that the outputs need, drops the others, and refuses a cycle.

use super::graph::Graph;
use crate::error::Error;

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    NotStarted,
    InProgress,
    Done,
}

pub(super) fn sort(mut graph: Graph) -> Result<Graph, Error> {
    let (order, is_read) = needed_in_order(&graph)?;
    let mut nodes = Vec::from_iter(graph.nodes.drain(..).map(Some));
    graph.nodes.extend(order.into_iter().filter_map(|index| nodes[index].take()));
    for output in graph.nodes.iter_mut().flat_map(|node| &mut node.outputs) {
        *output = output.filter(|&value| is_read[value]);
    }
    graph.constants.retain(|&(value, _)| is_read[value]);
    graph.unsupported.retain(|(value, _)| value.is_none_or(|value| is_read[value]));
    Ok(graph)
}

/// Returns the indices of the needed nodes in order, and whether each value is read.
fn needed_in_order(graph: &Graph) -> Result<(Vec<usize>, Vec<bool>), Error> {
    let Graph { nodes, outputs, value_count, .. } = graph;
    let mut producers = vec![None; *value_count];
    for (index, node) in nodes.iter().enumerate() {
        node.outputs.iter().flatten().for_each(|&output| producers[output] = Some(index));
    }
    let (mut order, mut is_read) = (Vec::new(), vec![false; *value_count]);
    let mut visits = vec![Visit::NotStarted; nodes.len()];
    // A model can be deeper than the call stack, so the search keeps its own. A value is popped a
    // second time once the inputs of its producer are done.
    let mut stack = Vec::from_iter(outputs.iter().rev().map(|&(_, value)| (value, false)));
    while let Some((value, inputs_are_done)) = stack.pop() {
        is_read[value] = true;
        let Some(producer) = producers[value] else { continue };
        match (visits[producer], inputs_are_done) {
            (_, true) => {
                visits[producer] = Visit::Done;
                order.push(producer);
            }
            (Visit::NotStarted, _) => {
                visits[producer] = Visit::InProgress;
                stack.push((value, true));
                stack.extend(nodes[producer].inputs.iter().flatten().rev().map(|&it| (it, false)));
            }
            (Visit::InProgress, _) => {
                let label = &nodes[producer].label;
                return Err(Error::model(format_args!("the model has a cycle through {label}")));
            }
            (Visit::Done, _) => {}
        }
    }
    Ok((order, is_read))
}
