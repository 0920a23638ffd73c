//! Embeds gpulanes in a timely dataflow, which spreads the work over processes and machines.

mod model;
mod offload;
mod pipeline;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use gpulanes::{DeviceKind, Runtime};

use self::model::Model;

/// Classifies made-up images in a timely dataflow. Process 0 prints a tally for each epoch, which is the
/// same for any number of processes on one kind of device.
#[derive(Parser)]
struct Options {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceKind,
    #[arg(long, default_value_t = 4)]
    epochs: u64,
    /// Where each process listens, such as 127.0.0.1:2101,127.0.0.1:2102. Without it there is only one
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT")]
    addresses: Vec<String>,
    /// The index of this process among the addresses, counted from 0
    #[arg(long, default_value_t = 0)]
    process: usize,
}

fn main() -> Result<()> {
    let Options { device, epochs, addresses, process } = Options::parse();
    let processes = addresses.len().max(1);
    ensure!(
        process < processes,
        "there is no process {process} among {processes}; see --addresses"
    );
    let rt = Runtime::builder().device(device).deterministic(true).build()?;
    let tallies = pipeline::run(Model::new(&rt)?, epochs, process, addresses);
    for (epoch, tally) in tallies.map_err(|error| anyhow!(error))?.iter().enumerate() {
        ensure!(tally.failures.is_empty(), "epoch {epoch}: {}", tally.failures[0]);
        println!("epoch {epoch}: {:?}, checksum {:x}", tally.images_per_class, tally.checksum);
    }
    let tasks: u64 = rt.stats().lanes.iter().map(|lane| lane.tasks).sum();
    eprintln!("process {process} ran {tasks} kernels on {}", rt.device_name());
    Ok(rt.shutdown(None)?)
}
