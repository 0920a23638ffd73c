//! Measures how the time grows with ten times as many tasks, tensors or graph nodes.

use anyhow::Result;
use gpulanes::{DType, Runtime, Scope, Tensor, Token};

use crate::{ROUNDS, compare, microseconds};

type Work = fn(&Runtime, usize) -> Result<()>;

pub fn eager() -> Result<()> {
    run(&[
        ("tasks in 8 chains", 10_000, chains),
        ("tasks that read one tensor and one token", 10_000, readers),
        ("tasks that each write a row of one tensor", 10_000, rows),
        ("live tensors", 10_000, tensors),
    ])
}

pub fn graphs() -> Result<()> {
    run(&[
        ("graph nodes in 8 chains", 1_600, |rt, count| graph(rt, |on| chain_ends(on, count))),
        ("independent graph nodes", 1_600, |rt, count| graph(rt, |on| independent(on, count))),
        ("graph nodes of mixed sizes in one chain", 1_600, |rt, count| {
            graph(rt, |on| mixed(on, count))
        }),
    ])
}

fn run(rows: &[(&str, usize, Work)]) -> Result<()> {
    let rt = Runtime::builder().lanes(4).build()?;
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
