//! Clients that send requests from the host and take their results there, as the baseline of the Python package.

use std::path::Path;

use anyhow::Result;
use futures_util::future::try_join_all;
use gpulanes::{Runtime, block_on};
use gpulanes_onnx::{Array, ElementType};

use crate::load::{self, client, medians, round, warm_up};

/// A round takes this many times as long as the other sections' do.
const SCALE: u32 = 10;

/// Prints the µs that a request takes in f16, with `clients` at once. They are on one thread, or on four if that is faster.
pub fn run(rt: &Runtime, path: &Path, clients: usize) -> Result<()> {
    let model = &load::network(rt, path, 64)?;
    let shape = load::input_shape(model, 1)?;
    let inputs = (0..clients).map(|seed| Ok(load::random(&shape, seed)?.cast(ElementType::F16)));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let start = |end, input: &Array| {
        let (model, input) = (model.clone(), input.clone());
        async move {
            let request = || async { Ok(model.run([(model.inputs()[0].name(), &input)]).await?) };
            client(end, request).await
        }
    };
    let on_one_thread = || {
        let all = |end| block_on(try_join_all(inputs.iter().map(|it| start(end, it))))?;
        Ok(round(all, SCALE)?.us_each)
    };
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build()?;
    let on_four_threads = || {
        let all = |end| {
            let tasks = inputs.iter().map(|it| tokio.spawn(start(end, it)));
            tokio.block_on(try_join_all(tasks))?.into_iter().collect()
        };
        Ok(round(all, SCALE)?.us_each)
    };
    warm_up(rt, model, on_one_thread)?;
    let [one, four] = medians([&on_one_thread, &on_four_threads])?;
    println!("{:.2}", one.min(four));
    Ok(())
}
