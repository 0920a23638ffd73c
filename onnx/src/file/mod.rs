//! Reads a model, which may be damaged in any way, into a sorted [`Graph`]. This module does not
//! know which operators are supported.

mod attributes;
mod disk;
mod functions;
mod graph;
mod names;
mod order;
mod proto;
mod size_check;
mod tensors;

use std::path::Path;

use bytes::Bytes;
use prost::Message;

use self::disk::read_file;
pub(crate) use self::graph::{Attribute, Body, Graph, Node, ValueId};
use self::tensors::ExternalData;
use crate::array::Array;
use crate::error::{Error, Result, invalid};
use crate::metadata::Metadata;

/// The newest supported opset. It is assumed for a model that does not import ONNX's own operators.
pub(crate) const LAST_OPSET: i64 = 27;
/// This is protobuf's own limit on a message.
const MAX_MODEL_BYTES: u64 = 2 << 30;

pub(crate) fn load(path: &Path) -> Result<Graph, Error> {
    let bytes = read_file(path, MAX_MODEL_BYTES).map_err(|cause| Error::file(path, cause))?;
    read_graph(bytes, ExternalData::of(path), &path.display().to_string())
}

pub(crate) fn parse(bytes: Bytes) -> Result<Graph, Error> {
    read_graph(bytes, ExternalData::default(), "the data")
}

impl Array {
    /// Decodes a `TensorProto`, as in the `.pb` files of ONNX's test data.
    pub fn from_proto(bytes: &[u8]) -> Result<Self, Error> {
        decode(Bytes::copy_from_slice(bytes), size_check::Message::Tensor)
            .and_then(|tensor| ExternalData::default().array(tensor))
            .map_err(|problem| {
                Error::argument(format_args!("the tensor cannot be read: {}", problem.into_text()))
            })
    }
}

fn read_graph(bytes: Bytes, external: ExternalData, source: &str) -> Result<Graph, Error> {
    let refuse =
        |problem: &str| Error::model(format_args!("{source} is not an ONNX model: {problem}"));
    if bytes.is_empty() {
        return Err(refuse("it is empty"));
    }
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(refuse("it is a Git LFS pointer; fetch the file with `git lfs pull`"));
    }
    let model: proto::Model = decode(bytes, size_check::Message::Model)
        .map_err(|problem| refuse(&problem.into_text()))?;
    let graph = model.graph.ok_or_else(|| refuse("it has no graph, and may be truncated"))?;
    if model.opsets.is_empty() {
        return Err(refuse("it names no opset, and may be truncated"));
    }
    let opset = proto::onnx_version(&model.opsets).unwrap_or(LAST_OPSET);
    let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
    let metadata = Metadata {
        producer_name: text(&model.producer_name),
        producer_version: text(&model.producer_version),
        graph_name: text(&graph.name),
        domain: text(&model.domain),
        version: model.version,
        description: text(&model.description),
        properties: model.properties.iter().map(|it| (text(&it.key), text(&it.value))).collect(),
    };
    order::sort(Graph { metadata, ..names::resolve(graph, opset, model.functions, external)? })
}

fn decode<M: Message + Default>(bytes: Bytes, message: size_check::Message) -> Result<M> {
    size_check::check(&bytes, message)?;
    M::decode(bytes).map_err(|error| invalid!("it is damaged: {error}"))
}
