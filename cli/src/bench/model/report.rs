//! A model's results, as a table or as JSON. The field names are part of the JSON output.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::Value;

use super::check::Check;
use super::profile::Profile;
use super::timing::Timing;
use crate::compute::{Precision, TuningObjective};

#[derive(Serialize)]
pub struct Report {
    pub device: Value,
    pub dtype: Precision,
    pub rounds: usize,
    pub tune: Option<TuningObjective>,
    pub in_flight: usize,
    pub single_chain: bool,
    pub runs: Vec<Run>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

/// The results for one lane count.
#[derive(Serialize)]
pub struct Run {
    pub lanes: usize,
    pub tuning_trials: usize,
    pub on_device: Timing,
    pub from_host: Timing,
    /// The throughput on the device, relative to that of the first lane count.
    pub speedup: f64,
    pub check: Option<Check>,
}

impl Report {
    pub fn write_table(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, "lanes  data       latency µs  in flight      µs/run      runs/s  speed-up")?;
        writeln!(out, "   median µs      p99 µs  mean batch")?;
        for run in &self.runs {
            let first = &self.runs[0];
            let rows = [
                ("on device", run.on_device, first.on_device),
                ("from host", run.from_host, first.from_host),
            ];
            for (
                data,
                Timing { latency_us, us_per_run, median_us, p99_us, mean_batch, .. },
                first,
            ) in rows
            {
                let (rate, speedup) = (1e6 / us_per_run, first.us_per_run / us_per_run);
                write!(
                    out,
                    "{:>5}  {data}  {latency_us:>10.1}  {:>9}  ",
                    run.lanes, self.in_flight
                )?;
                write!(out, "{us_per_run:>10.1}  {rate:>10.1}  {speedup:>7.2}x")?;
                writeln!(out, "  {median_us:>10.1}  {p99_us:>10.1}  {mean_batch:>10.1}")?;
            }
            if let Some(Check { passed, error, first_mismatch, .. }) = &run.check {
                let outcome = if *passed { "ok" } else { "MISMATCH" };
                write!(out, "       check: {outcome} ({error:.0e})")?;
                first_mismatch.iter().try_for_each(|node| write!(out, ", first at {node}"))?;
                writeln!(out)?;
            }
        }
        if let Some(run) = self.runs.first().filter(|run| run.from_host.host_reads > 0.0) {
            writeln!(
                out,
                "each request waits for {:.0} read(s) from the device",
                run.from_host.host_reads
            )?;
        }
        let trials: usize = self.runs.iter().map(|run| run.tuning_trials).sum();
        self.tune.map_or(Ok(()), |_| writeln!(out, "the tuner ran {trials} trial(s)"))?;
        self.profile.iter().try_for_each(|profile| profile.write_tables(out))
    }
}
