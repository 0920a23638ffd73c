//! Makes a concatenation that starts with all the parts of another one start with that one instead.
//!
//! A DenseNet joins the same growing list of parts again for each layer. Once each concatenation is the
//! first part of the next, they all lie in one tensor, and each part is written once.

use std::collections::HashMap;

use crate::ir::{Id, Op, Program};

pub(super) fn share_prefixes(program: &mut Program) {
    // The lists of parts form a tree. Each edge is a node, an axis and one more part, and leads to a node.
    let mut edges = HashMap::<(usize, usize, Id), usize>::new();
    let (mut paths, mut concat_at) = (Vec::new(), HashMap::<usize, Id>::new());
    for (id, step) in program.steps.iter().enumerate() {
        let (Op::Concat(axis), false) = (&step.op, step.is_constant) else { continue };
        let (mut path, mut node) = (Vec::new(), 0);
        for &part in &step.inputs {
            let new = edges.len() + 1;
            node = *edges.entry((node, *axis, part)).or_insert(new);
            path.push(node);
        }
        concat_at.entry(node).or_insert(id);
        paths.push((id, path));
    }
    for (id, path) in paths {
        let other_at = |(last, node)| Some((last, *concat_at.get(node).filter(|&&it| it != id)?));
        match path.iter().enumerate().rev().find_map(other_at) {
            Some((last, same)) if last + 1 == path.len() => program.replace(id, same),
            Some((last, prefix)) => drop(program.steps[id].inputs.splice(..=last, [prefix])),
            None => {}
        }
    }
}
