//! What automatic batching gains for many clients, and what it costs a few.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use gpulanes::{Runtime, Tensor, block_on, f16};
use gpulanes_onnx::Model;

use crate::load::{self, device_round, medians, run_on_device, tokio_round, warm_up};

const MANY: usize = 128;
const THREADS: usize = 4;
const BATCH: usize = 64;
const FEW: [usize; 5] = [1, 2, 4, 8, 16];
/// Batching may change a result by this share of the largest value.
const TOLERANCE: f32 = 2e-2;

pub fn run(rt: &Runtime, paths: &[PathBuf], many_only: bool) -> Result<()> {
    println!(
        "{:<32}128 clients: 1 thread  {THREADS} threads  mean batch  batch 64  x as fast  on / off: {FEW:?}",
        "µs a request"
    );
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(THREADS).build()?;
    for path in paths {
        let (on, off) = (load::network(rt, path, BATCH)?, load::network(rt, path, 1)?);
        let input = |batch, seed| {
            load::on_device(rt, &load::random(&load::input_shape(&on, batch)?, seed)?)
        };
        let inputs = (0..MANY).map(|seed| input(1, seed)).collect::<Result<Vec<_>>>()?;
        let time = |model, inputs| Ok(device_round(model, inputs)?.us_each);
        let mut ratios = String::new();
        for few in FEW.iter().filter(|_| !many_only).map(|&count| &inputs[..count]) {
            [&on, &off].into_iter().try_for_each(|it| warm_up(rt, it, || time(it, few)))?;
            let [with, without] = medians([&|| time(&on, few), &|| time(&off, few)])?;
            ratios += &format!(" {:.2}", with / without);
        }

        // A file whose batch is fixed has no larger batch to compare with.
        let whole = &[input(BATCH, 0)?];
        let items = (whole[0].len() / inputs[0].len()) as f64;
        off.warm_up([(off.inputs()[0].name(), &whole[0])]).wait()?;
        warm_up(rt, &off, || time(&off, whole))?;
        let threaded = || Ok(tokio_round(&tokio, &on, &inputs)?.us_each);
        warm_up(rt, &on, || time(&on, &inputs).and(threaded()))?;
        let before = on.stats().batches;
        let [one, many, batch] =
            medians([&|| time(&on, &inputs), &threaded, &|| Ok(time(&off, whole)? / items)])?;
        let (mut requests, mut replays) = (0.0, 0.0);
        for (size, count) in on.stats().batches {
            let count = (count - before.get(&size).unwrap_or(&0)) as f64;
            (requests, replays) = (requests + size as f64 * count, replays + count);
        }
        let against = match items > 1.0 {
            true => format!("{batch:>10.2}{:>6.2}{:>5.2}", batch / one, batch / many),
            false => format!("{:>10}{:>11}", "-", "-"),
        };
        let (name, mean) = (load::short_name(path), requests / replays);
        println!("{name:<32}{one:>21.2}{many:>11.2}{mean:>12.1}{against}           {ratios}");
        check(&on, &off, &inputs)?;
    }
    Ok(())
}

fn check(on: &Model, off: &Model, inputs: &[Tensor]) -> Result<()> {
    let all = |model| block_on(try_join_all(inputs.iter().map(|it| run_on_device(model, it))));
    let read = |tensor: &Tensor| {
        anyhow::Ok(Vec::from_iter(tensor.read::<f16>().wait()?.into_iter().map(f32::from)))
    };
    let read = |tensor: &Tensor| read(tensor).or_else(|_| anyhow::Ok(tensor.read().wait()?));
    for (batched, alone) in all(on)??.iter().zip(&all(off)??) {
        let (batched, alone) = (read(batched)?, read(alone)?);
        let limit = TOLERANCE * alone.iter().fold(0.0, |most, it| it.abs().max(most));
        let agree = batched.iter().zip(&alone).all(|(a, b)| (a - b).abs() <= limit);
        ensure!(agree, "batching changed a result");
    }
    Ok(())
}
