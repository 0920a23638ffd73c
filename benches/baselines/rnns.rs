//! The persistent RNN algorithms beside the standard one, on both sides of where each is chosen.

use anyhow::Result;
use gpulanes::Runtime;
use gpulanes::ops::{Cell, RnnSpec, RnnWeights};

use crate::{contest, on_gpu, queued, random_halves};

/// Hidden size, batch and steps.
const SHAPES: [[usize; 3]; 12] = [
    [128, 1, 50],
    [256, 4, 50],
    [512, 4, 25],
    [1024, 4, 25],
    [256, 4, 2],
    [256, 4, 4],
    [256, 16, 50],
    [256, 32, 50],
    [256, 96, 50],
    [1024, 16, 25],
    [1024, 32, 25],
    [128, 128, 50],
];

pub fn run() -> Result<()> {
    let builder = |lanes, persistent| on_gpu(lanes).persistent_rnns(persistent).build();
    let runtimes = [builder(1, true)?, builder(1, false)?, builder(8, true)?, builder(8, false)?];
    println!("f16 LSTM, µs          1 lane: chosen  standard   8 lanes: chosen  standard");
    for shape in SHAPES {
        let times =
            runtimes.iter().map(|runtime| time(runtime, shape)).collect::<Result<Vec<_>>>()?;
        let name = format!("{shape:?}");
        println!(
            "{name:<28}{:>8.1}  {:>8.1}  {:>16.1}  {:>8.1}",
            times[0], times[1], times[2], times[3]
        );
    }
    Ok(runtimes.iter().try_for_each(Runtime::shutdown)?)
}

fn time(runtime: &Runtime, [hidden, batch, steps]: [usize; 3]) -> Result<f64> {
    let spec = RnnSpec::new(Cell::Lstm, hidden, hidden);
    let count = spec.weight_count()?;
    let weights = RnnWeights::new(spec, &runtime.upload(random_halves(count, 0.03), [count])?)?;
    let x = runtime.upload(random_halves(steps * batch * hidden, 1.0), [steps, batch, hidden])?;
    let submit = |_| Ok(runtime.rnn(&x, &weights).submit().map(drop)?);
    Ok(contest(3, [&mut || queued(runtime, 64, submit)])?[0])
}
