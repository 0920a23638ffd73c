//! `gpulanes bench MODEL.onnx`: a model's latency and throughput, from the device and from the host.

mod check;
mod inputs;
mod profile;
mod report;
mod timing;

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use gpulanes_onnx::{Error, ModelBuilder};

use self::check::Reference;
use self::inputs::Shape;
use self::profile::Profile;
use self::report::{Report, Run};
use self::timing::Requests;
use crate::Common;
use crate::inputs::InputFile;

/// All rounds of a profile are kept until their medians are taken.
const MAX_PROFILE_ROUNDS: usize = 100;

#[derive(Args)]
#[group(id = "model")]
pub struct Options {
    /// How many requests run at once for the throughput [default: 1]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub(super) in_flight: Option<usize>,
    /// How many requests may share one replay; 1 turns batching off [default: 64]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    max_batch: Option<usize>,
    /// An input's elements, from a .npy or .pb file [default: random floats]
    #[arg(long = "input", value_name = "NAME=FILE")]
    inputs: Vec<InputFile>,
    /// The shape of a random input [default: 1 for each extent that the model leaves open]
    #[arg(long = "shape", value_name = "NAME=N,...")]
    shapes: Vec<Shape>,
    /// Let no branches of the model overlap
    #[arg(long)]
    single_chain: bool,
    /// Print where the time goes, by kernel and by ONNX node
    #[arg(long)]
    profile: bool,
}

impl Options {
    pub fn is_any_given(&self) -> bool {
        self.in_flight.is_some()
            || self.max_batch.is_some()
            || self.single_chain
            || self.profile
            || self.inputs.len() + self.shapes.len() > 0
    }
}

pub fn run(common: &Common, options: &super::Options, path: &Path) -> Result<()> {
    let (compute, flags, in_flight) = (&options.compute, &options.model, options.in_flight());
    let trace_file = super::open_trace_file(options)?;
    let (device, kind) = super::print_device(common, options)?;
    let lane_counts =
        if common.lanes.is_empty() { vec![in_flight.min(32)] } else { common.lanes.clone() };

    let (mut runs, mut reference, mut last_trace) = (Vec::<Run>::new(), None, None);
    let mut profile = None;
    for lanes in lane_counts {
        let runtime = compute.runtime(common).device(kind).lanes(lanes).build()?;
        let builder = compute.model().single_chain(flags.single_chain);
        let builder = flags.max_batch.into_iter().fold(builder, ModelBuilder::max_batch);
        let model = builder.load(&runtime, path)?;
        let inputs = inputs::read_or_generate(&model, &flags.inputs, &flags.shapes)?;
        let first_run = || model.run(inputs.iter().cloned()).wait();
        if let Err(error) = compute.with_progress(&runtime, None, first_run) {
            let is_about_shapes = matches!(error, Error::Node { .. });
            let hint = is_about_shapes.then(|| inputs::hint(&model, &flags.inputs, &flags.shapes));
            return Err(hint.flatten().into_iter().fold(error.into(), anyhow::Error::context));
        }
        let requests = Requests::new(&runtime, &model, &inputs, compute.dtype.dtype())?;
        let [on_device, from_host] = requests.measure(in_flight, options.rounds)?;
        if options.check && reference.is_none() {
            reference = Some(Reference::new(path, &inputs)?);
        }
        let check = reference.as_ref().map(|it| it.check(&model, compute.dtype)).transpose()?;
        last_trace = trace_file.as_ref().map(|_| requests.trace(in_flight)).transpose()?;
        if flags.profile && profile.is_none() {
            let rounds = (0..options.rounds.min(MAX_PROFILE_ROUNDS)).map(|_| requests.profile());
            profile = Some(Profile::new(&rounds.collect::<Result<Vec<_>>>()?));
        }
        let first = runs.first().map_or(on_device, |first| first.on_device);
        let speedup = first.us_per_run / on_device.us_per_run;
        let tuning_trials = runtime.stats().tuning_trials;
        runs.push(Run { lanes, tuning_trials, on_device, from_host, speedup, check });
        runtime.shutdown(None)?;
    }
    if let Some((file, trace)) = trace_file.zip(last_trace) {
        file.write(&trace)?;
    }

    let (dtype, tune, rounds, single_chain) =
        (compute.dtype, compute.tune, options.rounds, flags.single_chain);
    let report = Report { device, dtype, rounds, tune, in_flight, single_chain, runs, profile };
    let out = &mut io::stdout().lock();
    match common.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
        false => report.write_table(out)?,
    }
    let mut checks = report.runs.iter().filter_map(|run| run.check.as_ref());
    checks.try_for_each(|check| check.require_passed(dtype))
}
