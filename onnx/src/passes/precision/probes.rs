//! Chooses the steps whose values show where two runs of a model start to differ.

use crate::ir::{Id, Program};

/// One run returns about this many elements, which bounds its memory. Later nodes need another run.
const MAX_ELEMENTS: usize = 1 << 25;
/// A stored value can cost a task, and a graph has room for 16,384.
const MAX_PROBES: usize = 1024;

/// The results of some nodes from the node `first` on, each with its node and in their order.
pub(super) fn choose(program: &Program, first: usize) -> Vec<(usize, Id)> {
    let node_of = |id: Id| program.steps[id].nodes.iter().copied().max();
    let mut probes = Vec::new();
    for (id, readers) in program.readers().iter().enumerate() {
        let Some(node) = node_of(id).filter(|&node| node >= first) else { continue };
        let leaves_node = readers.iter().any(|reader| reader.and_then(node_of) != Some(node));
        if leaves_node && !program.steps[id].is_constant {
            probes.push((node, id));
        }
    }
    probes.sort_unstable();
    let (mut chosen, mut elements) = (Vec::new(), 0);
    for of_one_node in probes.chunk_by(|a, b| a.0 == b.0) {
        if elements >= MAX_ELEMENTS || chosen.len() >= MAX_PROBES {
            break;
        }
        elements += of_one_node.iter().map(|&(_, id)| program.steps[id].len()).sum::<usize>();
        chosen.extend(of_one_node);
    }
    chosen
}
