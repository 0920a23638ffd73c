//! Control flow and sequences. This file only reads and checks such nodes, and `flow` runs them.

use super::attributes::Attributes;
use super::control::{Control, Direction, SequenceOp};
use super::operator::{Operator, control};
use crate::error::{Result, require, unsupported};

pub(super) const OPERATORS: &[Operator] = &[
    control("If", branches).host(&[0]),
    control("Loop", repeat).host(&[0, 1]),
    control("Scan", scan),
    control("ConcatFromSequence", |it| {
        sequence(SequenceOp::Concat { axis: it.int("axis", 0)?, is_new_axis: it.flag("new_axis")? })
    }),
    control("SequenceAt", |_| sequence(SequenceOp::At)).host(&[1]),
    control("SequenceConstruct", |_| sequence(SequenceOp::Construct)),
    control("SequenceEmpty", |_| sequence(SequenceOp::Construct)),
    control("SequenceErase", |_| sequence(SequenceOp::Erase)).host(&[1]),
    control("SequenceInsert", |_| sequence(SequenceOp::Insert)).host(&[2]),
    control("SequenceLength", |_| sequence(SequenceOp::Length)),
    control("SplitToSequence", |it| {
        sequence(SequenceOp::Split {
            axis: it.int("axis", 0)?,
            keeps_axis: it.int("keepdims", 1)? != 0,
        })
    })
    .host(&[1]),
];

fn sequence(op: SequenceOp) -> Result<Control> {
    Ok(Control::Sequence(op))
}

fn branches(Attributes { node, .. }: Attributes<'_>) -> Result<Control> {
    let count = node.outputs.len();
    require!(matches!(node.inputs[..], [Some(_)]), "it needs a condition as its one input");
    for (body, name) in node.bodies.iter().zip(["then_branch", "else_branch"]) {
        require!(
            body.inputs.is_empty() && body.outputs.len() == count,
            "it has no {name} with {count} outputs and no inputs"
        );
    }
    Ok(Control::If)
}

fn repeat(Attributes { node, .. }: Attributes<'_>) -> Result<Control> {
    let (body, carried) = (&node.bodies[0], node.inputs.get(2..).unwrap_or_default());
    require!(
        carried.iter().all(Option::is_some)
            && body.inputs.len() == 2 + carried.len()
            && body.outputs.len() > carried.len().max(node.outputs.len()),
        "it carries {} value(s) and has {} output(s), but its body has {} input(s) and {} output(s)",
        carried.len(),
        node.outputs.len(),
        body.inputs.len(),
        body.outputs.len()
    );
    Ok(Control::Loop)
}

fn scan(attributes: Attributes<'_>) -> Result<Control> {
    if attributes.opset < 9 {
        return Err(unsupported!("its form in opset 8 is not supported"));
    }
    let (node, scanned) = (attributes.node, attributes.count("num_scan_inputs", None)?);
    let (body, given) = (&node.bodies[0], node.inputs.len());
    require!(
        node.inputs.iter().all(Option::is_some)
            && scanned <= given
            && body.inputs.len() == given
            && body.outputs.len() >= (given - scanned).max(node.outputs.len()),
        "it scans {scanned} of {given} input(s), but its body has {} input(s) and {} output(s)",
        body.inputs.len(),
        body.outputs.len()
    );
    let directions = |role: &str, count: usize| {
        let list = |name: &str| {
            let list = attributes.ints(&format!("scan_{role}_{name}"))?;
            require!(
                list.is_none_or(|it| it.len() == count),
                "its scan_{role}_{name} are not {count}"
            );
            Ok(list.map_or(vec![0; count], <[i64]>::to_vec))
        };
        let pairs = list("axes")?.into_iter().zip(list("directions")?);
        Ok(pairs.map(|(axis, direction)| Direction { axis, is_reversed: direction != 0 }).collect())
    };
    let outputs = body.outputs.len() - (given - scanned);
    Ok(Control::Scan([directions("input", scanned)?, directions("output", outputs)?]))
}
