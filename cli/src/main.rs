//! The `gpulanes` program.

mod bench;
mod compute;
mod doctor;
mod inputs;
mod npy;
mod progress;
mod queues;
mod run;
mod serve;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand};
use gpulanes::{DeviceKind, Runtime, RuntimeBuilder};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// A multi-stream GPU runtime.
#[derive(Parser)]
#[command(name = "gpulanes", version)]
struct Arguments {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

/// The flags that every command takes.
#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
struct Common {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    device: DeviceKind,
    /// How many lanes; bench takes several counts, separated by commas [default for a workload: 1 and 8,
    /// or the CPU's cores]
    #[arg(long, global = true, value_delimiter = ',', value_name = "N,...")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=62))]
    lanes: Vec<usize>,
    /// The most memory for tensors, in bytes or with a unit, as in 512MiB or 2GB [default: four
    /// fifths of the GPU's free memory, or half of the host's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// Choose among gpulanes' own kernels as if the GPU were no newer than this, as in 8.0
    #[arg(long, global = true, value_name = "X.Y", value_parser = parse_capability)]
    max_compute_capability: Option<(u32, u32)>,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

impl Common {
    /// The settings of a runtime with this device and these limits.
    fn runtime(&self) -> RuntimeBuilder {
        let mut builder = Runtime::builder().device(self.device);
        if let Some((major, minor)) = self.max_compute_capability {
            builder = builder.max_compute_capability(major, minor);
        }
        self.memory_limit.into_iter().fold(builder, RuntimeBuilder::memory_limit)
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes =
        text.trim().parse().ok().and_then(|size: ByteSize| usize::try_from(size.as_u64()).ok());
    bytes.filter(|&bytes| bytes > 0).ok_or("write a positive size, as in 1048576, 512MiB or 2GB")
}

/// Reads `8.0`, `8`, or a compiler's spelling of the same: `80` or `sm_80`.
fn parse_capability(text: &str) -> Result<(u32, u32), &'static str> {
    let text = text.trim().to_lowercase();
    let number = text.strip_prefix("sm").map_or(&*text, |rest| rest.trim_start_matches('_'));
    let capability = match number.split_once('.') {
        Some((major, minor)) => major.parse().ok().zip(minor.parse().ok()),
        None => number.parse().ok().map(|n| if n < 20 { (n, 0) } else { (n / 10, n % 10) }),
    };
    (capability.filter(|&(major, minor)| major >= 7 && minor < 10))
        .ok_or("write a compute capability of 7.0 or later, as in 8.0 or sm_80")
}

#[derive(Subcommand)]
enum Command {
    /// Show the GPUs and libraries that were found, and what to install if one is missing
    Doctor,
    /// Time a workload or a model: throughput, latency and speed-up for each lane count
    Bench(bench::Options),
    /// Run an ONNX model on .npy files
    Run(run::Options),
    /// Serve ONNX models to clients of KServe and Triton, over HTTP and gRPC
    Serve(Box<serve::Options>),
}

fn main() -> ExitCode {
    let Arguments { common, command } = Arguments::parse();
    let misuse = match &command {
        Command::Bench(options) => options.misuse(),
        Command::Run(_) if common.lanes.len() > 1 => Some("run takes one lane count"),
        Command::Serve(_) if common.lanes.len() > 1 => Some("serve takes one lane count"),
        _ => None,
    };
    if let Some(misuse) = misuse {
        Arguments::command().error(ErrorKind::ArgumentConflict, misuse).exit();
    }
    if let Command::Bench(options) = &command {
        let lanes = common.lanes.iter().copied().max().unwrap_or(options.in_flight());
        #[allow(unsafe_code, reason = "only `main` knows that no thread has started")]
        // SAFETY: no other thread has been started yet.
        unsafe {
            queues::request_for(lanes);
        }
    }
    // A server also says when each model is ready.
    let levels = std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or("warn,gpulanes_serve=info".into());
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.parse_lossy(levels))
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        .init();
    let outcome = match command {
        Command::Doctor => doctor::run(&common),
        Command::Bench(options) => bench::run(&common, &options),
        Command::Run(options) => run::run(&common, &options),
        Command::Serve(options) => serve::run(&common, &options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A closed pipe means that the reader wants no more output, which is not a failure.
            if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
                eprintln!("error: {error:#}");
            }
            ExitCode::FAILURE
        }
    }
}
