//! Measures how the time grows with ten times as many tasks, tensors or graph nodes.

use std::sync::{Mutex, mpsc};

use anyhow::Result;
use gpulanes::{DType, Runtime, RuntimeBuilder, Scope, Tensor, Token};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::{ROUNDS, compare, microseconds};

type Work = fn(&Runtime, usize) -> Result<()>;

pub fn eager() -> Result<()> {
    run(
        Runtime::builder(),
        &[
            ("tasks in 8 chains", 10_000, chains),
            ("tasks that read one tensor and one token", 10_000, readers),
            ("tasks that each write a row of one tensor", 10_000, rows),
            ("fills of shuffled rows", 1_000, |rt, count| fill_all(rt, &shuffled_rows(rt, count)?)),
            ("fills of shuffled tiles", 1_000, |rt, count| {
                fill_all(rt, &shuffled_tiles(rt, count)?)
            }),
            ("live tensors", 10_000, tensors),
        ],
    )?;
    let builder = Runtime::builder().queue_capacity(1 << 15);
    run(
        builder,
        &[
            ("shuffled tiles, written and read while pending", 1_000, pending_tiles),
            ("listeners of one pending task", 10_000, listeners),
        ],
    )
}

pub fn graphs() -> Result<()> {
    run(
        Runtime::builder(),
        &[
            ("graph nodes in 8 chains", 1_600, |rt, count| graph(rt, |on| chain_ends(on, count))),
            ("independent graph nodes", 1_600, |rt, count| graph(rt, |on| independent(on, count))),
            ("graph nodes of mixed sizes in one chain", 1_600, |rt, count| {
                graph(rt, |on| mixed(on, count))
            }),
            ("graph nodes that fill columns of a reshaped vector", 20, columns),
            ("graph nodes that fill columns of a reshaped vector", 1_000, columns),
        ],
    )
}

fn run(builder: RuntimeBuilder, rows: &[(&str, usize, Work)]) -> Result<()> {
    let rt = builder.lanes(4).build()?;
    for &(name, count, work) in rows {
        let time =
            |count| microseconds(|| work(&rt, count).and_then(|()| Ok(rt.flush().wait()?)));
        let [few, many] = compare(ROUNDS, [&mut || time(count), &mut || time(10 * count)])?;
        let [few_ms, many_ms] = [few / 1e3, many / 1e3];
        println!(
            "{count} {name}: {few_ms:.1} ms, ten times as many {many_ms:.1} ms: ratio {:.1}",
            many / few
        );
    }
    Ok(rt.shutdown(None)?)
}

fn small(scope: &Scope) -> Result<Tensor> {
    Ok(scope.full(DType::F32, [16], 1.0).submit()?)
}

fn chain_ends(scope: &Scope, count: usize) -> Result<Vec<Tensor>> {
    let step = small(scope)?;
    let mut sums = vec![step.clone(); 8];
    for index in 0..count {
        sums[index % 8] = scope.add(&sums[index % 8], &step).submit()?;
    }
    Ok(sums)
}

fn chains(rt: &Runtime, count: usize) -> Result<()> {
    chain_ends(rt, count).map(drop)
}

fn readers(rt: &Runtime, count: usize) -> Result<()> {
    let (shared, token) = (small(rt)?, Token::new());
    let reading = rt.reading(&token);
    (0..count).try_for_each(|_| reading.copy(&shared).submit().map(drop))?;
    Ok(rt.writing(&token).fill(&shared, 0.0).submit().map(drop)?)
}

fn rows(rt: &Runtime, count: usize) -> Result<()> {
    let table = rt.empty(DType::F32, [count, 16]).submit()?;
    Ok((0..count).try_for_each(|row| rt.fill(&table.narrow(0, row, 1)?, 1.0).submit().map(drop))?)
}

fn shuffled(count: usize, part: impl Fn(usize) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let mut order = Vec::from_iter(0..count);
    order.shuffle(&mut StdRng::seed_from_u64(0));
    order.into_iter().map(part).collect()
}

fn shuffled_rows(scope: &Scope, count: usize) -> Result<Vec<Tensor>> {
    let table = scope.empty(DType::F32, [count, 16]).submit()?;
    shuffled(count, |row| Ok(table.narrow(0, row, 1)?))
}

fn shuffled_tiles(scope: &Scope, count: usize) -> Result<Vec<Tensor>> {
    let image = scope.empty(DType::F32, [count / 50 * 4, 50 * 4]).submit()?;
    shuffled(count, |tile| Ok(image.narrow(0, tile / 50 * 4, 4)?.narrow(1, tile % 50 * 4, 4)?))
}

fn fill_all(scope: &Scope, parts: &[Tensor]) -> Result<()> {
    Ok(parts.iter().try_for_each(|part| scope.fill(part, 1.0).submit().map(drop))?)
}

/// Calls `submit` with a scope whose tasks a host task holds back until all are submitted.
fn held_back(rt: &Runtime, submit: impl FnOnce(&Scope) -> Result<()>) -> Result<()> {
    let (token, (open, gate)) = (Token::new(), mpsc::channel::<()>());
    let gate = Mutex::new(gate);
    let wait = rt.writing(&token).host_task("gate", move |_| {
        _ = gate.lock().map(|gate| gate.recv());
        Ok(())
    });
    wait?.submit()?;
    submit(&rt.reading(&token))?;
    drop(open);
    Ok(())
}

fn pending_tiles(rt: &Runtime, count: usize) -> Result<()> {
    let tiles = shuffled_tiles(rt, count)?;
    held_back(rt, |scope| {
        fill_all(scope, &tiles)?;
        tiles.iter().try_for_each(|tile| scope.copy(tile).submit().map(drop))?;
        fill_all(scope, &tiles)
    })
}

fn listeners(rt: &Runtime, count: usize) -> Result<()> {
    let (report, outcomes) = mpsc::channel();
    held_back(rt, |scope| {
        let tensor = small(scope)?;
        for report in std::iter::repeat_n(report, count) {
            tensor.ready().on_finish(move |outcome| _ = report.send(outcome));
        }
        Ok(())
    })?;
    Ok(outcomes.iter().collect::<Result<(), _>>()?)
}

fn columns(rt: &Runtime, count: usize) -> Result<()> {
    let matrix = rt.empty(DType::F32, [256 * count]).submit()?.reshape([256, count])?;
    let columns = shuffled(count, |column| Ok(matrix.narrow(1, column, 1)?))?;
    graph(rt, |on| fill_all(on, &columns).map(|()| Vec::new()))
}

fn independent(scope: &Scope, count: usize) -> Result<Vec<Tensor>> {
    (0..count).map(|_| small(scope)).collect()
}

fn tensors(rt: &Runtime, count: usize) -> Result<()> {
    independent(rt, count).map(drop)
}

fn mixed(scope: &Scope, count: usize) -> Result<Vec<Tensor>> {
    let (wide, mut last) = (scope.full(DType::F32, [512], 1.0).submit()?, small(scope)?);
    for index in 0..count {
        let part = wide.narrow(0, 0, 64 * (1 + index % 7))?;
        last = scope.add(&part, &last.narrow(0, 0, 1)?).submit()?;
    }
    Ok(vec![last])
}

/// Records a graph, instantiates it and replays it once.
fn graph(rt: &Runtime, record: impl FnOnce(&Scope) -> Result<Vec<Tensor>>) -> Result<()> {
    let recording = rt.record();
    let ends = record(&recording)?;
    let graph = recording.finish(ends.last()).submit()?;
    Ok(rt.replay(&graph, []).submit().map(drop)?)
}
