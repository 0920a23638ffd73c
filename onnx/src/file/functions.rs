//! A model's local functions, which are inlined at each call.

use std::collections::HashMap;

use prost::Message;

use super::proto::{self, is_onnx_domain};
use crate::error::{Result, require};

/// Functions that call each other several times can grow exponentially, so all copies together are limited
/// to about this much memory.
const MAX_BYTES: usize = 1 << 29;
/// What a decoded name, node or attribute takes, beyond its bytes in the file.
const BYTES_PER_PART: usize = 256;

/// A function's domain, name and overload.
type Key = [String; 3];

pub(super) struct Functions {
    by_key: HashMap<Key, proto::Function>,
    bytes: usize,
}

fn key(domain: &str, name: &str, overload: &str) -> Key {
    [if is_onnx_domain(domain) { "" } else { domain }, name, overload].map(Into::into)
}

impl Functions {
    pub(super) fn new(all: Vec<proto::Function>) -> Self {
        let keyed = all.into_iter().map(|it| (key(&it.domain, &it.name, &it.overload), it));
        Self { by_key: keyed.collect(), bytes: 0 }
    }

    /// If `call` calls a function, returns a copy of that with the call's attributes filled in.
    pub(super) fn instance(&mut self, call: &proto::Node) -> Result<Option<proto::Function>> {
        let Some(function) = self.by_key.get(&key(&call.domain, &call.operator, &call.overload))
        else {
            return Ok(None);
        };
        let parts = function.inputs.len() + function.outputs.len() + function.opsets.len();
        let parts = parts + function.nodes.iter().map(node_parts).sum::<usize>();
        let parts = parts + function.defaults.iter().map(attribute_parts).sum::<usize>();
        spend(&mut self.bytes, parts, function.encoded_len())?;
        let given = function.defaults.iter().chain(&call.attributes).map(|it| (&*it.name, it));
        let mut instance = function.clone();
        bind(&mut instance.nodes, &given.collect(), &mut self.bytes)?;
        Ok(Some(instance))
    }
}

fn spend(total: &mut usize, parts: usize, encoded_len: usize) -> Result<()> {
    *total += (parts + 1) * BYTES_PER_PART + encoded_len;
    require!(
        *total <= MAX_BYTES,
        "the model's functions take over {MAX_BYTES} bytes once they are inlined"
    );
    Ok(())
}

fn node_parts(node: &proto::Node) -> usize {
    1 + node.inputs.len()
        + node.outputs.len()
        + node.attributes.iter().map(attribute_parts).sum::<usize>()
}

fn attribute_parts(attribute: &proto::Attribute) -> usize {
    // A number of one byte in the file takes eight once it is decoded.
    let of_tensor = |it: &proto::Tensor| {
        let numbers = it.dims.len() + it.int32s.len() + it.int64s.len() + it.uint64s.len();
        1 + it.external.len() + numbers * 8 / BYTES_PER_PART
    };
    let of_graph = |it: &proto::Graph| {
        let ports = it.inputs.iter().chain(&it.outputs).map(Message::encoded_len).sum::<usize>();
        let lists = it.inputs.len() + it.outputs.len() + it.sparse_initializers.len() + ports / 8;
        lists
            + it.nodes
                .iter()
                .map(node_parts)
                .chain(it.initializers.iter().map(of_tensor))
                .sum::<usize>()
    };
    1 + attribute.strings.len()
        + attribute.ints.len() * 8 / BYTES_PER_PART
        + attribute.tensor.as_deref().map_or(0, of_tensor)
        + attribute.graph.as_deref().map_or(0, of_graph)
}

/// Replaces each reference by the attribute that is `given` for it, and drops it if there is none.
fn bind(
    nodes: &mut [proto::Node],
    given: &HashMap<&str, &proto::Attribute>,
    bytes: &mut usize,
) -> Result<()> {
    for node in nodes {
        for mut attribute in std::mem::take(&mut node.attributes) {
            if attribute.reference.is_empty() {
                attribute.graph.iter_mut().try_for_each(|it| bind(&mut it.nodes, given, bytes))?;
                node.attributes.push(attribute);
            } else if let Some(&actual) = given.get(&*attribute.reference) {
                // A graph that is passed on could nest deeper with each call, without any limit on its depth.
                require!(actual.graph.is_none(), "it passes a graph to a function");
                spend(bytes, attribute_parts(actual), actual.encoded_len())?;
                node.attributes.push(proto::Attribute { name: attribute.name, ..actual.clone() });
            }
        }
    }
    Ok(())
}
