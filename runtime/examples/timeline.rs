//! Runs a few Inception-style blocks, and writes their timeline and their graph.
//!
//! `cargo run --release --example timeline -- trace.json graph.dot`

use std::fs::{self, File};

use gpulanes::{DType, Error, Layout, Runtime, Scope, Tensor};

const CHANNELS: usize = 256;
const BLOCKS: usize = 3;
/// The filter sizes of the convolutions along each of a block's four branches.
const BRANCHES: [&[usize]; 4] = [&[1], &[1, 3], &[1, 5], &[1, 3, 3]];
const WIDTH: usize = CHANNELS / BRANCHES.len();

fn constant(scope: &Scope, shape: [usize; 4], value: f32) -> Result<Tensor, Error> {
    scope.full(DType::F16, shape, value).layout(Layout::ChannelsLast).submit()
}

/// One block. Its branches write their slices of one output tensor concurrently.
fn block(scope: &Scope, x: &Tensor, filters: &[Vec<Tensor>]) -> Result<Tensor, Error> {
    let joined = scope.empty(DType::F16, x.shape()).layout(Layout::ChannelsLast).submit()?;
    for (branch, filters) in filters.iter().enumerate() {
        let mut y = x.clone();
        for (depth, filter) in filters.iter().enumerate() {
            let conv = scope.conv(&y, filter).padding([filter.shape()[2] / 2; 2]).relu();
            y = match depth + 1 == filters.len() {
                true => conv.overwrite(&joined.narrow(1, branch * WIDTH, WIDTH)?).submit()?,
                false => conv.submit()?,
            };
        }
    }
    Ok(joined)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, trace_file, graph_file] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: timeline TRACE.json GRAPH.dot".into());
    };
    let rt = Runtime::builder().lanes(4).build()?;
    let filter = |(depth, &side): (usize, &usize)| {
        let channels = if depth == 0 { CHANNELS } else { WIDTH };
        constant(&rt, [WIDTH, channels, side, side], 1.0 / (channels * side * side) as f32)
    };
    let filters = BRANCHES.iter().map(|sides| sides.iter().enumerate().map(filter).collect());
    let filters: Vec<Vec<_>> = filters.collect::<Result<_, _>>()?;
    let network = |scope: &Scope, x: &Tensor| {
        (0..BLOCKS).try_fold(x.clone(), |x, _| block(scope, &x, &filters))
    };
    let image = constant(&rt, [4, CHANNELS, 28, 28], 1.0)?;

    // Only the last trace is kept. The earlier runs let every lane build its plans.
    let mut trace = None;
    for _ in 0..10 {
        let tracing = rt.trace()?;
        network(&rt, &image)?;
        rt.flush().wait()?;
        trace = Some(tracing.finish());
    }
    let trace = trace.ok_or("nothing ran")?;
    trace.write_json(File::create(trace_file)?)?;
    println!("{}: {} tasks, overlap {:.1}", rt.device_name(), trace.tasks(), trace.overlap());

    let recording = rt.record();
    let y =
        network(&recording, &recording.input(DType::F16, image.shape(), Layout::ChannelsLast)?)?;
    Ok(fs::write(graph_file, recording.finish([&y]).submit()?.to_dot())?)
}
