//! A workload's results, as a table or as JSON. The field names are part of the JSON output.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::Value;

use super::check::CheckResult;
use super::measure::Timing;
use super::{Precision, TuningObjective};

#[derive(Serialize)]
pub struct Report {
    pub device: Value,
    pub dtype: Precision,
    pub rounds: usize,
    pub graph: bool,
    pub tune: Option<TuningObjective>,
    pub runs: Vec<Run>,
}

/// The results for one lane count.
#[derive(Serialize)]
pub struct Run {
    pub lanes: usize,
    pub tuning_trials: usize,
    pub rows: Vec<RowResult>,
    /// The figures for all rows queued together.
    pub workload: Figures,
}

#[derive(Serialize)]
pub struct RowResult {
    pub line: usize,
    pub task: String,
    #[serde(flatten)]
    pub figures: Figures,
    pub check: Option<CheckResult>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Figures {
    #[serde(flatten)]
    timing: Timing,
    /// The throughput, relative to that of the first lane count.
    speedup: f64,
}

impl Figures {
    pub fn new(timing: Timing, first: Option<Self>) -> Self {
        Self {
            timing,
            speedup: first.map_or(1.0, |first| first.timing.us_per_task / timing.us_per_task),
        }
    }
}

impl Report {
    pub fn write_table(&self, out: &mut impl Write) -> io::Result<()> {
        let rows = &self.runs[0].rows;
        let width =
            rows.iter().map(|row| row.task.len()).fold("all rows together".len(), usize::max);
        let checked = if rows[0].check.is_some() { "  check" } else { "" };
        writeln!(
            out,
            "line  {:width$}  lanes     µs/task  latency µs    GFLOP/s  speed-up  overlap{checked}",
            "task"
        )?;
        let mut write = |line: &str,
                         task: &str,
                         lanes: usize,
                         figures: Figures,
                         check: Option<CheckResult>| {
            let Figures { timing: Timing { us_per_task, latency_us, gflops, overlap }, speedup } =
                figures;
            let overlap = overlap.map_or("-".into(), |overlap| format!("{overlap:.1}"));
            let result = check.map_or(String::new(), |CheckResult { passed, error, .. }| {
                format!("  {} ({error:.0e})", if passed { "ok" } else { "MISMATCH" })
            });
            write!(out, "{line:>4}  {task:width$}  {lanes:>5}  {us_per_task:>10.2}  ")?;
            writeln!(
                out,
                "{latency_us:>10.1}  {gflops:>9.1}  {speedup:>7.2}x  {overlap:>7}{result}"
            )
        };
        for index in 0..rows.len() {
            for run in &self.runs {
                let row = &run.rows[index];
                write(&row.line.to_string(), &row.task, run.lanes, row.figures, row.check)?;
            }
        }
        for run in &self.runs {
            write("", "all rows together", run.lanes, run.workload, None)?;
        }
        let trials: usize = self.runs.iter().map(|run| run.tuning_trials).sum();
        self.tune.map_or(Ok(()), |_| writeln!(out, "the tuner ran {trials} trial(s)"))
    }

    /// The lane count, row and result of each check that failed.
    pub fn mismatches(&self) -> impl Iterator<Item = (usize, &RowResult, CheckResult)> {
        let rows = self.runs.iter().flat_map(|run| run.rows.iter().map(|row| (run.lanes, row)));
        rows.filter_map(|(lanes, row)| Some((lanes, row, row.check.filter(|check| !check.passed)?)))
    }
}
