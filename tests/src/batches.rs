//! Runs given requests as one batch.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use gpulanes::{DType, Scope, Tensor, block_on};
use gpulanes_onnx::{Array, Error, Input, Model, ModelBuilder, Port, Run};

use crate::wait_until;

/// The inputs of one run, in the model's order.
pub type Request<'a> = Vec<(&'a str, Array)>;

/// The outputs of one run.
pub type Outcome = Result<Vec<Array>>;

/// The outputs of runs that must all succeed.
pub fn all(outcomes: Result<Vec<Outcome>>) -> Vec<Vec<Array>> {
    outcomes.and_then(Result::from_iter).expect("every run succeeds")
}

/// Makes a model wait for batches of this `size`. The wait ends only if that size has been given up.
pub fn of(size: usize, builder: ModelBuilder) -> ModelBuilder {
    builder.max_batch(size).max_wait(Duration::from_secs(10))
}

/// Returns each request's outputs. `model` was built by [`of`] for this many requests.
pub fn from_host(model: &Model, requests: &[Request<'_>]) -> Result<Vec<Outcome>> {
    let runs = || requests.iter().map(|request| model.run(request.clone())).collect();
    Ok(together(model, runs)?.into_iter().map(|outcome| Ok(outcome?)).collect())
}

/// Like [`from_host`], but the model gets tensors and returns tensors.
pub fn on_device(rt: &Scope, model: &Model, requests: &[Request<'_>]) -> Result<Vec<Outcome>> {
    let mut inputs = Vec::new();
    for request in requests {
        let moved = model.inputs().iter().zip(request).map(|(port, (name, array))| {
            Ok((*name, if port.is_needed_on_host() { array.into() } else { upload(rt, array)? }))
        });
        inputs.push(moved.collect::<Result<Vec<_>>>()?);
    }
    let runs = || inputs.iter().map(|inputs| model.run_on_device(inputs.clone())).collect();
    let read_all = |tensors: Result<Vec<_>, Error>| {
        tensors?.iter().zip(model.outputs()).map(|(tensor, port)| read(rt, tensor, port)).collect()
    };
    Ok(together(model, runs)?.into_iter().map(read_all).collect())
}

/// Returns a tensor that has been written, so that a run may take it into a batch.
pub fn upload(rt: &Scope, array: &Array) -> Result<Input> {
    use DType::*;
    let dtypes = [F32, F16, BF16, F64, I64, I32, I16, I8, U64, U32, U16, U8, Bool];
    let dtype = dtypes.into_iter().find(|&dtype| array.element_type() == dtype.into());
    let (dtype, bytes) = (dtype.context("the type has no dtype")?, array.as_bytes().to_vec());
    let tensor = rt.prepare_upload_bytes(bytes, dtype, array.shape()).submit()?;
    tensor.ready().wait()?;
    Ok(tensor.into())
}

/// Copies the output at `port` to the host.
pub fn read(rt: &Scope, tensor: &Tensor, port: &Port) -> Result<Array> {
    let bytes = rt.read_bytes(tensor).wait()?;
    Ok(Array::from_bytes(tensor.dtype().into(), bytes, tensor.shape())?.cast(port.element_type()))
}

/// The first round has the batch's graph made, and the second must use it. So may the first, if the graph is made
/// quickly, so callers cannot know how many batches have run. Only a model that starts with control flow has no
/// graph that its runs wait for.
fn together<T>(model: &Model, runs: impl Fn() -> Vec<Run<T>>) -> Result<Vec<Result<T, Error>>> {
    let size = block_on(join_all(runs()))?.len();
    wait_until(|| model.stats().pending_graphs == 0);
    let (before, results, after) = (model.stats(), block_on(join_all(runs()))?, model.stats());
    let is_batched =
        after.batches.get(&size) == Some(&(before.batches.get(&size).unwrap_or(&0) + 1));
    ensure!(is_batched || after.queue_time.is_zero(), "the requests did not run as one batch");
    Ok(results)
}
