//! Reads a model, which may be damaged in any way, into a [`Network`].

mod census;
mod names;
mod order;
mod proto;
mod tensors;

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;

use bytes::Bytes;
use prost::Message;

use self::tensors::Folder;
use crate::error::{Result, invalid};
use crate::network::Network;
use crate::{Array, Error};

const OPSETS: RangeInclusive<i64> = 6..=27;
/// Protobuf's own limit.
const MAX_MODEL_BYTES: u64 = 2 << 30;

pub(crate) fn load(path: &Path) -> Result<Network, Error> {
    let bytes = read_file(path, MAX_MODEL_BYTES).map_err(|cause| Error::file(path, cause))?;
    read_network(bytes, Folder::of(path), &path.display().to_string())
}

pub(crate) fn parse(bytes: Bytes) -> Result<Network, Error> {
    read_network(bytes, Folder::default(), "the data")
}

pub(crate) fn read_array(bytes: Bytes) -> Result<Array> {
    Folder::default().array(decode(bytes, census::Message::Tensor)?)
}

fn read_network(bytes: Bytes, folder: Folder, source: &str) -> Result<Network, Error> {
    let refuse = |problem: &str| Error::model(format_args!("{source} is no ONNX model: {problem}"));
    if bytes.is_empty() {
        return Err(refuse("it is empty"));
    }
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(refuse("it is a Git LFS pointer; fetch the file with `git lfs pull`"));
    }
    let model: proto::Model =
        decode(bytes, census::Message::Model).map_err(|problem| refuse(&problem.into_text()))?;
    let graph = model.graph.ok_or_else(|| refuse("it has no graph, and may be truncated"))?;
    if model.opsets.is_empty() {
        return Err(refuse("it names no opset, and may be truncated"));
    }
    let own = model.opsets.iter().find(|opset| is_own_domain(&opset.domain));
    let opset = own.map_or(*OPSETS.end(), |opset| opset.version);
    let (first, last) = OPSETS.into_inner();
    let foreign_opset =
        (!OPSETS.contains(&opset)).then(|| format!("opset {opset}: {first} to {last} are known"));
    order::sort(names::resolve(graph, folder)?, opset, foreign_opset)
}

fn is_own_domain(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn decode<M: Message + Default>(bytes: Bytes, message: census::Message) -> Result<M> {
    census::check(&bytes, message)?;
    M::decode(bytes).map_err(|error| invalid!("it is damaged: {error}"))
}

fn read_file(path: &Path, limit: u64) -> io::Result<Bytes> {
    let too_large = || io::Error::other(format!("it has more than the {limit} bytes allowed"));
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let len = file.metadata()?.len();
    if len > limit {
        return Err(too_large());
    }
    bytes.try_reserve_exact(len as usize)?;
    // A pipe does not know its length.
    match file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        true => Err(too_large()),
        false => Ok(bytes.into()),
    }
}
