//! Times tasks by the wall clock, from the first submit to the last completion.

use std::time::{Duration, Instant};

use gpulanes::{Error, Runtime};
use serde::Serialize;

use super::case::Case;

/// A round repeats its tasks until it takes about this long.
const ROUND: Duration = Duration::from_millis(10);
const MOST_REPEATS: usize = 20_000;
const MOST_LATENCY_SAMPLES: usize = 31;

#[derive(Clone, Copy, Serialize)]
pub struct Timing {
    /// With many queued at once, each into a new tensor.
    pub us_per_task: f64,
    /// From submit to completion, with nothing else queued.
    pub latency_us: f64,
    pub gflops: f64,
}

/// `flops` is the work of all `cases` together, and the latency is that of all of them too.
pub fn time(
    runtime: &Runtime,
    cases: &[Case<'_>],
    flops: f64,
    rounds: usize,
) -> Result<Timing, Error> {
    let round = |repeats: usize| {
        let start = Instant::now();
        for case in (0..repeats).flat_map(|_| cases) {
            case.submit()?;
        }
        runtime.flush().wait()?;
        Ok(start.elapsed().as_secs_f64() / repeats as f64)
    };
    // Finding the number of repeats also grows the pool and gives each lane its plans.
    let fewest = runtime.lanes().div_ceil(cases.len());
    let mut repeats = fewest;
    for _ in 0..3 {
        repeats = ((ROUND.as_secs_f64() / round(repeats)?) as usize).clamp(fewest, MOST_REPEATS);
        if repeats == fewest {
            break;
        }
    }
    let queued = median((0..rounds).map(|_| round(repeats)))?;
    let alone = match repeats {
        1 => queued,
        _ => median((0..repeats.min(MOST_LATENCY_SAMPLES)).map(|_| round(1)))?,
    };
    Ok(Timing {
        us_per_task: queued * 1e6 / cases.len() as f64,
        latency_us: alone * 1e6,
        gflops: flops / queued / 1e9,
    })
}

fn median(samples: impl Iterator<Item = Result<f64, Error>>) -> Result<f64, Error> {
    let mut samples = samples.collect::<Result<Vec<_>, _>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}
