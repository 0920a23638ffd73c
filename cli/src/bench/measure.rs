//! Times tasks by the wall clock, from the first submit to the last completion.

use std::time::{Duration, Instant};

use gpulanes::{Error, Runtime, Tensor, Trace};
use serde::Serialize;

use super::Options;
use super::case::Case;
use super::submission::Submission;

/// A round repeats its tasks until it takes about this long.
const ROUND_TIME: Duration = Duration::from_millis(10);
const MAX_REPEATS: usize = 20_000;
const MAX_LATENCY_SAMPLES: usize = 31;
const MAX_TRACED_TASKS: usize = 1000;
/// A branch of a graph repeats its task for about this long, and at most this often.
const BRANCH_TIME: Duration = Duration::from_millis(1);
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, Serialize)]
pub struct Timing {
    /// The time for each task when many are queued at once.
    pub us_per_task: f64,
    /// The time from submit to completion, with nothing else queued.
    pub latency_us: f64,
    pub gflops: f64,
    /// The mean number of lanes that are running a task. A graph has none, because its branches are not
    /// lanes.
    pub overlap: Option<f64>,
}

pub struct Measurement {
    pub timing: Timing,
    /// The trace comes from an extra round, since tracing slows tasks down.
    pub trace: Result<Trace, Error>,
    /// The output of the last row, from a run that was submitted like the timed ones.
    pub output: Tensor,
}

/// `flops` is the work of all `cases` together, and the latency is that of all of them too.
pub fn measure(
    runtime: &Runtime,
    cases: &[Case<'_>],
    flops: f64,
    options: &Options,
) -> Result<Measurement, Error> {
    let (submission, alone) = match options.graph {
        false => (Submission::eager(runtime, cases), None),
        true => {
            let alone = latency(&Submission::recorded(runtime, cases, 1, 1)?)?;
            let depth =
                ((BRANCH_TIME.as_secs_f64() / alone) as usize / cases.len()).clamp(1, MAX_DEPTH);
            (
                Submission::recorded(runtime, cases, runtime.lanes().div_ceil(cases.len()), depth)?,
                Some(alone),
            )
        }
    };
    let repeats = warm_up(&submission)?;
    let queued = median((0..options.rounds).map(|_| round(&submission, repeats)))?;
    let alone = alone.map_or_else(|| latency(&submission), Ok)?;

    let tracing = runtime.trace();
    round(&submission, repeats.min(MAX_TRACED_TASKS / cases.len()).max(submission.min_submits()))?;
    let trace = tracing.map(|tracing| tracing.finish());
    let timing = Timing {
        us_per_task: queued * 1e6 / cases.len() as f64,
        latency_us: alone * 1e6,
        gflops: flops / queued / 1e9,
        overlap: trace.as_ref().ok().filter(|_| !options.graph).map(Trace::overlap),
    };
    let output = submission.submit()?;
    runtime.flush().wait()?;
    Ok(Measurement { timing, trace, output })
}

/// The seconds for each pass over the rows.
fn round(submission: &Submission<'_>, submits: usize) -> Result<f64, Error> {
    let start = Instant::now();
    (0..submits).try_for_each(|_| submission.submit().map(drop))?;
    submission.runtime().flush().wait()?;
    Ok(start.elapsed().as_secs_f64() / (submits * submission.passes) as f64)
}

/// Finds how many submits fill a round. That also grows the pool and makes each lane's plans and
/// graphs.
fn warm_up(submission: &Submission<'_>) -> Result<usize, Error> {
    const MIN_ROUNDS: usize = 3;
    let (min_submits, instances) =
        (submission.min_submits(), || submission.runtime().stats().graph_instances);
    let (mut submits, mut settled) = (min_submits, 0);
    while settled < MIN_ROUNDS {
        let before = instances();
        let each = round(submission, submits)? * submission.passes as f64;
        submits = ((ROUND_TIME.as_secs_f64() / each) as usize).clamp(min_submits, MAX_REPEATS);
        settled = match instances() > before && submission.rows() == 1 {
            true => 0,
            false if each > ROUND_TIME.as_secs_f64() / 2.0 => MIN_ROUNDS,
            false => settled + 1,
        };
    }
    Ok(submits)
}

fn latency(submission: &Submission<'_>) -> Result<f64, Error> {
    let samples = (ROUND_TIME.as_secs_f64() / round(submission, 1)?) as usize;
    median((0..samples.clamp(1, MAX_LATENCY_SAMPLES)).map(|_| round(submission, 1)))
}

pub fn median<E>(samples: impl Iterator<Item = Result<f64, E>>) -> Result<f64, E> {
    let mut samples = samples.collect::<Result<Vec<_>, _>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}
