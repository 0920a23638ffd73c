//! Runs given requests as exactly one batch.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use gpulanes::{Scope, Tensor, block_on};
use gpulanes_onnx::{Array, Input, Model, ModelBuilder, Port, Run};

use crate::wait_until;

/// The inputs of one run, in the model's order.
pub type Request<'a> = Vec<(&'a str, Array)>;

/// Makes a model wait for batches of this `size`. The wait ends only if that size has been given up.
pub fn of(size: usize, builder: ModelBuilder) -> ModelBuilder {
    builder.max_batch(size).max_wait(Duration::from_secs(10))
}

/// Returns each request's outputs. `model` was built by [`of`] for this many requests.
pub fn from_host(model: &Model, requests: &[Request<'_>]) -> Result<Vec<Vec<Array>>> {
    together(model, || requests.iter().map(|request| model.run(request.clone())).collect())
}

/// Like [`from_host`], but the model gets tensors and returns tensors.
pub fn on_device(rt: &Scope, model: &Model, requests: &[Request<'_>]) -> Result<Vec<Vec<Array>>> {
    let mut inputs = Vec::new();
    for request in requests {
        let moved = model.inputs().iter().zip(request).map(|(port, (name, array))| {
            Ok((*name, if port.is_needed_on_host() { array.into() } else { upload(rt, array)? }))
        });
        inputs.push(moved.collect::<Result<Vec<_>>>()?);
    }
    let runs = || inputs.iter().map(|inputs| model.run_on_device(inputs.clone())).collect();
    let read_all = |tensors: &Vec<_>| {
        tensors.iter().zip(model.outputs()).map(|(tensor, port)| read(rt, tensor, port)).collect()
    };
    together(model, runs)?.iter().map(read_all).collect()
}

/// Returns a tensor that has been written, so that a run may take it into a batch.
pub fn upload(rt: &Scope, array: &Array) -> Result<Input> {
    let dtype = array.element_type().dtype();
    let bytes = array.cast(dtype.into()).as_bytes().to_vec();
    let tensor = rt.prepare_upload_bytes(bytes, dtype, array.shape()).submit()?;
    tensor.ready().wait()?;
    Ok(tensor.into())
}

/// Copies the output at `port` to the host.
pub fn read(rt: &Scope, tensor: &Tensor, port: &Port) -> Result<Array> {
    let bytes = rt.read_bytes(tensor).wait()?;
    Ok(Array::from_bytes(tensor.dtype().into(), bytes, tensor.shape())?.cast(port.element_type()))
}

/// The first round has the batch's graph made, and the second must use it.
fn together<T>(model: &Model, runs: impl Fn() -> Vec<Run<T>>) -> Result<Vec<T>> {
    let size = block_on(try_join_all(runs()))??.len();
    wait_until(|| model.stats().pending_graphs == 0);
    let mut expected = model.stats().batches;
    *expected.entry(size).or_default() += 1;
    let results = block_on(try_join_all(runs()))??;
    ensure!(model.stats().batches == expected, "the requests did not run as one batch");
    Ok(results)
}
