//! Times ONNX models as a service uses them: with many clients, from the host, and at many widths.

mod calls;
mod clients;
mod curve;
mod host;
mod load;
mod served;
mod widths;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use gpulanes::{DeviceKind, Runtime};

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    section: Section,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    device: DeviceKind,
    #[arg(long, global = true, default_value_t = 8)]
    lanes: usize,
    /// Cargo passes this to every benchmark
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Section {
    /// 128 clients against a ready-made batch of 64, and few clients against batching turned off
    Clients {
        models: Vec<PathBuf>,
        /// Leave out the few clients
        #[arg(long)]
        many_only: bool,
    },
    /// What a run from the host takes beyond one on the device, and the rate of a large upload
    Host { models: Vec<PathBuf> },
    /// The µs of a request from the host to the host, which benches/peers/python_package.py compares with
    Calls {
        model: PathBuf,
        #[arg(long, default_value_t = 1)]
        clients: usize,
    },
    /// Clients of the server with binary tensors over loopback, against the same clients in the process
    Served {
        model: PathBuf,
        #[arg(long, default_value_t = 1)]
        clients: usize,
    },
    /// The memory, the time and the kernels of 200 widths of PP-OCR's recogniser
    Widths { recogniser: PathBuf },
    /// Throughput and latency at rising loads, with and without batching, as JSON lines
    Curve { network: PathBuf, silero: PathBuf },
    /// Draws the output of `curve`
    Plot { points: PathBuf, svg: PathBuf },
}

fn main() -> Result<()> {
    tracing_subscriber::fmt::init();
    // A plain `cargo bench` has no models to give.
    if std::env::args().skip(1).eq(["--bench"]) {
        println!("SKIPPED: this benchmark needs models; see --help");
        return Ok(());
    }
    let Arguments { section, device, lanes, .. } = Arguments::parse();
    if let Section::Plot { points, svg } = &section {
        return curve::plot(points, svg);
    }
    let rt = &Runtime::builder().device(device).lanes(lanes).build()?;
    eprintln!("device: {}, {lanes} lanes", rt.device_name());
    match section {
        Section::Clients { models, many_only } => clients::run(rt, &models, many_only),
        Section::Host { models } => host::run(rt, &models),
        Section::Calls { model, clients } => calls::run(rt, &model, clients),
        Section::Served { model, clients } => served::run(rt, &model, clients),
        Section::Widths { recogniser } => widths::run(rt, &recogniser),
        Section::Curve { network, silero } => curve::run(rt, &network, &silero),
        Section::Plot { .. } => Ok(()),
    }?;
    Ok(rt.shutdown(None)?)
}
