//! `gpulanes bench`: runs a workload once for each lane count.

mod case;
mod check;
mod check_rnn;
mod data;
mod measure;
mod report;
mod workload;

use std::io::{self, Write};
use std::path::PathBuf;
use std::slice;

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use gpulanes::{DType, DeviceKind, Layout, Runtime};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use self::case::Case;
use self::report::{Figures, Report, RowResult, Run};
use self::workload::{Row, Workload};
use crate::{Common, doctor};

#[derive(Args)]
pub struct Options {
    /// A workload in JSON Lines [default: a built-in mix]
    file: Option<PathBuf>,
    /// The type of all tensors; tf32 is f32 that may use tensor cores
    #[arg(long, default_value = "f32")]
    dtype: Precision,
    /// Each figure is the median of this many rounds
    #[arg(long, default_value_t = 5, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1_000_000))]
    rounds: usize,
    /// Compare every row with an independent reference, and fail on a mismatch
    #[arg(long)]
    check: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Precision {
    F32,
    Tf32,
    F16,
    Bf16,
}

impl Precision {
    fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::Tf32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    /// Of convolutions. Tensor cores want the channels innermost.
    fn layout(self) -> Layout {
        if self == Self::F32 { Layout::RowMajor } else { Layout::ChannelsLast }
    }

    /// A few roundings of a value near one. TF32 would miss that of `F32`.
    fn tolerance(self) -> f64 {
        match self {
            Self::F32 => 2e-5,
            Self::Tf32 | Self::F16 => 3e-3,
            Self::Bf16 => 2.4e-2,
        }
    }
}

pub fn run(common: &Common, options: &Options) -> Result<()> {
    let workload = Workload::load(options.file.as_deref())?;
    let builder = Runtime::builder().tf32(options.dtype == Precision::Tf32);
    let probe = builder.clone().device(common.device).lanes(1).build()?;
    eprintln!("device: {}", doctor::describe_device(&probe));
    let (device, kind) = (doctor::device_json(&probe), probe.device_kind());
    probe.shutdown()?;

    let lane_counts =
        if common.lanes.is_empty() { usual_lanes(kind) } else { common.lanes.clone() };
    let progress = ProgressBar::new((lane_counts.len() * (workload.rows.len() + 1)) as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?)
        .with_finish(ProgressFinish::AndClear);
    let bench = Bench { workload: &workload, options, progress };
    let mut runs = Vec::new();
    for lanes in lane_counts {
        let runtime = builder.clone().device(kind).lanes(lanes).build()?;
        runs.push(bench.run(&runtime, runs.first())?);
        runtime.shutdown()?;
    }
    drop(bench);

    let report = Report { device, dtype: options.dtype, rounds: options.rounds, runs };
    let out = &mut io::stdout().lock();
    match common.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
        false => report.write_table(out)?,
    }
    if let Some((lanes, row, verdict)) = report.mismatches().next() {
        bail!(
            "{} check(s) failed; the first is {} on {lanes} lane(s), off by {:.1e} where {:.1e} is allowed",
            report.mismatches().count(),
            workload.locate(row.line),
            verdict.error,
            verdict.tolerance,
        );
    }
    Ok(())
}

fn usual_lanes(device: DeviceKind) -> Vec<usize> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut lanes = vec![1, if device == DeviceKind::Cpu { cores.min(8) } else { 8 }];
    lanes.dedup();
    lanes
}

struct Bench<'a> {
    workload: &'a Workload,
    options: &'a Options,
    progress: ProgressBar,
}

impl<'a> Bench<'a> {
    /// `first` is the run that speed-ups refer to.
    fn run(&self, runtime: &Runtime, first: Option<&Run>) -> Result<Run> {
        let locate = |row: &Row| self.workload.locate(row.line);
        // Every row runs once before any is timed, so that a bad one is refused early.
        let prepare = |row| self.prepare(runtime, row).with_context(|| locate(row));
        let prepared = self.workload.rows.iter().map(prepare);
        let (cases, flops): (Vec<_>, Vec<_>) = prepared.collect::<Result<_>>()?;

        let mut rows = Vec::new();
        for (index, case) in cases.iter().enumerate() {
            let first = first.map(|run| run.rows[index].figures);
            rows.push(
                self.run_row(runtime, case, flops[index], first)
                    .with_context(|| locate(case.row))?,
            );
            self.progress.inc(1);
        }
        self.progress.set_message("all rows together");
        let timing = measure::time(runtime, &cases, flops.iter().sum(), self.options.rounds)?;
        self.progress.inc(1);
        Ok(Run {
            lanes: runtime.lanes(),
            rows,
            workload: Figures::new(timing, first.map(|run| run.workload)),
        })
    }

    fn prepare(&self, runtime: &Runtime, row: &'a Row) -> Result<(Case<'a>, f64)> {
        self.progress.set_message(format!("preparing {}", row.task));
        let case = Case::new(runtime, row, self.options.dtype)?;
        let flops = case.flops(&case.submit()?);
        runtime.flush().wait()?;
        Ok((case, flops))
    }

    fn run_row(
        &self,
        runtime: &Runtime,
        case: &Case<'_>,
        flops: f64,
        first: Option<Figures>,
    ) -> Result<RowResult> {
        let task = case.row.task.to_string();
        self.progress.set_message(format!("{task} on {} lane(s)", runtime.lanes()));
        let timing = measure::time(runtime, slice::from_ref(case), flops, self.options.rounds)?;
        let check = self.options.check.then(|| self.check(case)).transpose()?;
        Ok(RowResult { line: case.row.line, task, figures: Figures::new(timing, first), check })
    }

    fn check(&self, case: &Case<'_>) -> Result<check::Verdict> {
        let output = case.submit()?;
        let values =
            tokio::runtime::Builder::new_current_thread().build()?.block_on(data::read(&output))?;
        Ok(check::compare(case, self.options.dtype, output.shape(), &values))
    }
}
