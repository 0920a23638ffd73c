//! Clients that send requests from the host and take their results there, as the baseline of the Python package and the server.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use gpulanes::{Runtime, block_on};
use gpulanes_onnx::{Array, ElementType, Model};
use tokio::runtime::Runtime as Executor;

use crate::load::{self, client, medians, round, warm_up};

/// A round takes this many times as long as the other sections' do.
pub const SCALE: u32 = 10;

/// A random input in f16 for each client.
pub fn inputs(model: &Model, clients: usize) -> Result<Vec<Array>> {
    let shape = load::input_shape(model, 1)?;
    (0..clients).map(|seed| Ok(load::random(&shape, seed)?.cast(ElementType::F16))).collect()
}

async fn calling(end: Instant, model: Model, input: Array) -> Result<Vec<Duration>> {
    client(end, || async { Ok(model.run([(model.inputs()[0].name(), &input)]).await?) }).await
}

/// The µs of a request, with each client as a task of `tokio`.
pub fn on_threads(tokio: &Executor, model: &Model, inputs: &[Array]) -> Result<f64> {
    let all = |end| {
        let tasks = inputs.iter().map(|it| tokio.spawn(calling(end, model.clone(), it.clone())));
        tokio.block_on(try_join_all(tasks))?.into_iter().collect()
    };
    Ok(round(all, SCALE)?.us_each)
}

/// Prints the µs that a request takes in f16, with `clients` at once. They are on one thread, or on four if that is faster.
pub fn run(rt: &Runtime, path: &Path, clients: usize) -> Result<()> {
    let model = &load::network(rt, path, 64)?;
    let inputs = inputs(model, clients)?;
    let on_one_thread = || {
        let all = |end| {
            block_on(try_join_all(inputs.iter().map(|it| calling(end, model.clone(), it.clone()))))?
        };
        Ok(round(all, SCALE)?.us_each)
    };
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build()?;
    warm_up(rt, model, on_one_thread)?;
    let [one, four] = medians([&on_one_thread, &|| on_threads(&tokio, model, &inputs)])?;
    println!("{:.2}", one.min(four));
    Ok(())
}
