//! `gpulanes bench`: runs a workload once for each lane count.

mod case;
mod check;
mod check_rnn;
mod data;
mod measure;
mod model;
mod report;
mod submission;
mod trace_file;
mod workload;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use gpulanes::{DeviceKind, Error, Runtime, Tensor, Trace};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::case::Case;
use self::measure::{Measurement, measure};
use self::report::{Figures, Report, RowResult, Run};
use self::trace_file::TraceFile;
use self::workload::{Row, Workload};
use crate::compute::{ComputeOptions, Precision, TuningObjective};
use crate::{Common, doctor};

#[derive(Args)]
pub struct Options {
    /// A workload in JSON Lines, or a model whose name ends in .onnx [default: a built-in mix]
    file: Option<PathBuf>,
    #[command(flatten)]
    compute: ComputeOptions,
    /// Each figure is the median of this many rounds
    #[arg(long, default_value_t = 5, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1_000_000))]
    rounds: usize,
    /// Compare every row with an independent reference, and fail on a mismatch
    #[arg(long)]
    check: bool,
    /// Replay each row from a graph that has a branch for each lane
    #[arg(long)]
    graph: bool,
    /// Write a timeline for Perfetto, of all rows together on the last lane count
    #[arg(long, value_name = "OUT.json")]
    trace: Option<PathBuf>,
    #[command(flatten, next_help_heading = "For a model")]
    model: model::Options,
}

impl Options {
    /// What is wrong with the flags as a whole, if anything is.
    pub fn misuse(&self) -> Option<&'static str> {
        let needs_model = self.model.is_any_given() || !self.compute.keep_f32.is_empty();
        (needs_model && self.model_file().is_none()).then_some(
            "--in-flight, --input, --shape, --keep-f32, --single-chain and --profile need a FILE that ends in .onnx",
        )
    }

    pub fn in_flight(&self) -> usize {
        self.model.in_flight.unwrap_or(1)
    }

    fn model_file(&self) -> Option<&Path> {
        let is_model =
            |file: &&Path| file.extension().is_some_and(|it| it.eq_ignore_ascii_case("onnx"));
        self.file.as_deref().filter(is_model)
    }
}

pub fn run(common: &Common, options: &Options) -> Result<()> {
    if let Some(path) = options.model_file() {
        return model::run(common, options, path);
    }
    let workload = Workload::load(options.file.as_deref())?;
    let trace_file = open_trace_file(options)?;
    let (device, kind) = print_device(common, options)?;

    let lane_counts =
        if common.lanes.is_empty() { default_lanes(kind) } else { common.lanes.clone() };
    let progress = ProgressBar::new((lane_counts.len() * (workload.rows.len() + 1)) as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?)
        .with_finish(ProgressFinish::AndClear);
    let bench = Bench { workload: &workload, options, progress };
    let (mut runs, mut last_trace) = (Vec::new(), None);
    for lanes in lane_counts {
        let runtime = options.compute.runtime(common).device(kind).lanes(lanes).build()?;
        let (run, trace) = bench.run(&runtime, runs.first())?;
        runs.push(run);
        last_trace = Some(trace);
        runtime.shutdown(None)?;
    }
    drop(bench);
    if let Some((file, trace)) = trace_file.zip(last_trace) {
        file.write(&trace?)?;
    }

    let report = Report {
        device,
        dtype: options.compute.dtype,
        rounds: options.rounds,
        graph: options.graph,
        tune: options.compute.tune,
        runs,
    };
    let out = &mut io::stdout().lock();
    match common.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
        false => report.write_table(out)?,
    }
    if let Some((lanes, row, result)) = report.mismatches().next() {
        bail!(
            "{} check(s) failed; the first is {} on {lanes} lane(s), off by {:.1e} where {:.1e} is allowed",
            report.mismatches().count(),
            workload.locate(row.line),
            result.error,
            result.tolerance,
        );
    }
    Ok(())
}

fn open_trace_file(options: &Options) -> Result<Option<TraceFile<'_>>> {
    options.trace.as_deref().map(|path| TraceFile::open(path, options.file.as_deref())).transpose()
}

/// Says on stderr which device is used, and returns its description in JSON and its kind.
fn print_device(common: &Common, options: &Options) -> Result<(serde_json::Value, DeviceKind)> {
    let probe = common.runtime().lanes(1).build()?;
    eprintln!("device: {}", doctor::describe_device(&probe));
    if options.compute.tune.is_some() && probe.device_kind() == DeviceKind::Cpu {
        eprintln!(
            "note: the CPU device has no algorithms to choose from, so --tune changes nothing"
        );
    }
    probe.shutdown(None)?;
    Ok((doctor::device_json(&probe), probe.device_kind()))
}

fn default_lanes(device: DeviceKind) -> Vec<usize> {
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
    /// Times each row and then all together, which it also traces. Speed-ups are relative to `first`.
    fn run(&self, runtime: &Runtime, first: Option<&Run>) -> Result<(Run, Result<Trace, Error>)> {
        let locate = |row: &Row| self.workload.locate(row.line);
        // Every row runs once before any is timed, so that a bad one is refused early.
        let prepare = |row| self.prepare(runtime, row).with_context(|| locate(row));
        let prepare_all = || self.workload.rows.iter().map(prepare).collect::<Result<_>>();
        let (cases, flops): (Vec<_>, Vec<_>) =
            self.options.compute.with_progress(runtime, Some(&self.progress), prepare_all)?;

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
        let Measurement { timing, trace, .. } =
            measure(runtime, &cases, flops.iter().sum(), self.options)?;
        self.progress.inc(1);
        let run = Run {
            lanes: runtime.lanes(),
            tuning_trials: runtime.stats().tuning_trials,
            rows,
            workload: Figures::new(timing, first.map(|run| run.workload)),
        };
        Ok((run, trace))
    }

    fn prepare(&self, runtime: &Runtime, row: &'a Row) -> Result<(Case<'a>, f64)> {
        self.progress.set_message(format!("preparing {}", row.task));
        let case = Case::new(runtime, row, self.options.compute.dtype)?;
        let flops = case.flops(&case.submit(runtime, None)?);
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
        let Measurement { timing, output, .. } =
            measure(runtime, slice::from_ref(case), flops, self.options)?;
        let check = self.options.check.then(|| self.check(case, &output)).transpose()?;
        Ok(RowResult { line: case.row.line, task, figures: Figures::new(timing, first), check })
    }

    fn check(&self, case: &Case<'_>, output: &Tensor) -> Result<check::CheckResult> {
        let values =
            tokio::runtime::Builder::new_current_thread().build()?.block_on(data::read(output))?;
        Ok(check::compare(case, self.options.compute.dtype, output.shape(), &values))
    }
}
