//! Puts the nodes that the outputs need in order, and refuses a cycle or whatever is unsupported.

use super::names::Resolved;
use crate::Error;
use crate::network::{Network, Node};

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Never,
    Open,
    Done,
}

pub(super) fn sort(
    resolved: Resolved,
    opset: i64,
    foreign_opset: Option<String>,
) -> Result<Network, Error> {
    let (order, is_read) = needed_in_order(&resolved)?;
    let Resolved { inputs, outputs, mut constants, drafts, value_count, unsupported } = resolved;
    let mut drafts = Vec::from_iter(drafts.into_iter().map(Some));
    let (mut nodes, mut items) = (Vec::new(), Vec::from_iter(foreign_opset));
    for draft in order.into_iter().filter_map(|index| drafts[index].take()) {
        match draft.meaning {
            Err(what) => items.push(format!("{}: {what}", draft.label)),
            Ok((operator, attributes)) => nodes.push(Node {
                label: draft.label,
                operator,
                attributes,
                inputs: draft.inputs,
                outputs: draft.outputs.iter().map(|it| it.filter(|&it| is_read[it])).collect(),
            }),
        }
    }
    items.extend(unsupported);
    if !items.is_empty() {
        return Err(Error::Unsupported { items });
    }
    constants.retain(|&(value, _)| is_read[value]);
    Ok(Network { opset, inputs, outputs, constants, nodes, value_count })
}

/// The indices of the drafts, and whether each value is read.
fn needed_in_order(resolved: &Resolved) -> Result<(Vec<usize>, Vec<bool>), Error> {
    let Resolved { drafts, outputs, value_count, .. } = resolved;
    let mut makers = vec![None; *value_count];
    for (index, draft) in drafts.iter().enumerate() {
        draft.outputs.iter().flatten().for_each(|&output| makers[output] = Some(index));
    }
    let (mut order, mut is_read) = (Vec::new(), vec![false; *value_count]);
    let mut visits = vec![Visit::Never; drafts.len()];
    // A model can be deeper than the call stack. A value comes up again once its maker's inputs are done.
    let mut stack = Vec::from_iter(outputs.iter().rev().map(|&(_, value)| (value, false)));
    while let Some((value, inputs_are_done)) = stack.pop() {
        is_read[value] = true;
        let Some(maker) = makers[value] else { continue };
        match (visits[maker], inputs_are_done) {
            (_, true) => {
                visits[maker] = Visit::Done;
                order.push(maker);
            }
            (Visit::Never, _) => {
                visits[maker] = Visit::Open;
                stack.push((value, true));
                stack.extend(drafts[maker].inputs.iter().flatten().rev().map(|&it| (it, false)));
            }
            (Visit::Open, _) => {
                let label = &drafts[maker].label;
                return Err(Error::model(format_args!("the model has a cycle through {label}")));
            }
            (Visit::Done, _) => {}
        }
    }
    Ok((order, is_read))
}
