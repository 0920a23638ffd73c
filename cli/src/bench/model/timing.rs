//! Times requests by the wall clock. One thread drives them all, and each client waits for its result.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use gpulanes::{DType, Runtime, Trace, block_on};
use gpulanes_onnx::{ElementType, Input, Model, ProfiledTask};
use serde::Serialize;

use crate::bench::measure::median;
use crate::inputs::NamedInput;

/// A round repeats its requests for about this long.
const ROUND_TIME: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Serialize)]
pub struct Timing {
    /// The time of a request that runs alone.
    pub latency_us: f64,
    /// The time for each request when all are in flight.
    pub us_per_run: f64,
    /// The median and the 99th percentile of a request's latency when all are in flight.
    pub median_us: f64,
    pub p99_us: f64,
    /// How many requests then share a replay, on average over the replays.
    pub mean_batch: f64,
    /// How often a request waits for values that decide a shape or a branch.
    pub host_reads: f64,
}

/// The results of one round.
struct Round {
    seconds_per_run: f64,
    latencies: Vec<Duration>,
}

#[derive(Clone, Copy)]
enum DataLocation {
    OnDevice,
    FromHost,
}

pub struct Requests<'a> {
    runtime: &'a Runtime,
    model: &'a Model,
    on_host: &'a [NamedInput],
    on_device: Vec<(&'a str, Input)>,
}

impl<'a> Requests<'a> {
    /// `float` is what the model computes `float32` in.
    pub fn new(
        runtime: &'a Runtime,
        model: &'a Model,
        on_host: &'a [NamedInput],
        float: DType,
    ) -> Result<Self> {
        let moved = |(name, array): &'a NamedInput| {
            let name = name.as_str();
            let stays = model.inputs().iter().any(|it| it.name() == name && it.is_needed_on_host());
            if stays {
                return Ok((name, array.into()));
            }
            let dtype = match array.element_type() {
                ElementType::F32 => float,
                other => other.dtype(),
            };
            let bytes = array.cast(dtype.into()).as_bytes().to_vec();
            Ok((name, runtime.prepare_upload_bytes(bytes, dtype, array.shape()).submit()?.into()))
        };
        let on_device = on_host.iter().map(moved).collect::<Result<_>>()?;
        Ok(Self { runtime, model, on_host, on_device })
    }

    /// Times requests with inputs and outputs on the device, and then on the host.
    pub fn measure(&self, in_flight: usize, rounds: usize) -> Result<[Timing; 2]> {
        let timing = |location| -> Result<_> {
            let alone = self.timing(location, 1, rounds)?;
            let many = (in_flight > 1).then(|| self.timing(location, in_flight, rounds));
            Ok(Timing { latency_us: alone.us_per_run, ..many.unwrap_or(Ok(alone))? })
        };
        Ok([timing(DataLocation::OnDevice)?, timing(DataLocation::FromHost)?])
    }

    /// Profiles the graph that the requests with inputs on the device replay.
    pub fn profile(&self) -> Result<Vec<ProfiledTask>> {
        Ok(self.model.profile(self.on_device.iter().cloned()).wait()?)
    }

    pub fn trace(&self, in_flight: usize) -> Result<Trace> {
        let tracing = self.runtime.trace()?;
        self.round(DataLocation::FromHost, in_flight, 4)?;
        self.runtime.flush().wait()?;
        Ok(tracing.finish())
    }

    /// Leaves the latency of a lone request at zero.
    fn timing(&self, location: DataLocation, clients: usize, rounds: usize) -> Result<Timing> {
        let repeats = self.warm_up(location, clients)?;
        let (before, mut latencies) = (self.counts(), Vec::new());
        let seconds = median((0..rounds).map(|_| {
            let round = self.round(location, clients, repeats)?;
            latencies.extend(round.latencies);
            anyhow::Ok(round.seconds_per_run)
        }))?;
        let after = self.counts();
        let [replays, served, reads] = [0, 1, 2].map(|it| (after[it] - before[it]) as f64);
        latencies.sort_unstable();
        let percentile = |rank: usize| latencies[latencies.len() * rank / 100].as_secs_f64() * 1e6;
        Ok(Timing {
            latency_us: 0.0,
            us_per_run: 1e6 * seconds,
            median_us: percentile(50),
            p99_us: percentile(99),
            mean_batch: served / replays.max(1.0),
            host_reads: reads / latencies.len() as f64,
        })
    }

    /// The model's replays so far, the requests that each has served in all, and its host reads.
    fn counts(&self) -> [u64; 3] {
        let stats = self.model.stats();
        let served = stats.batches.iter().map(|(&size, count)| size as u64 * count).sum();
        [stats.batches.values().sum(), served, stats.host_reads]
    }

    /// Runs rounds until they make no more graphs or instances. Returns how many requests of each client
    /// fill a round.
    fn warm_up(&self, location: DataLocation, clients: usize) -> Result<usize> {
        let instances = || self.runtime.stats().graph_instances;
        let (mut repeats, mut settled) = (1, 0);
        while settled < 2 {
            let before = instances();
            let each = self.round(location, clients, repeats)?.seconds_per_run * clients as f64;
            repeats = (ROUND_TIME.as_secs_f64() / each).ceil() as usize;
            while self.model.stats().pending_graphs > 0 {
                thread::sleep(POLL_INTERVAL);
            }
            settled = if instances() > before { 0 } else { settled + 1 };
        }
        Ok(repeats)
    }

    fn round(&self, location: DataLocation, clients: usize, repeats: usize) -> Result<Round> {
        let client = |_| async {
            let (mut latencies, mut sent) = (Vec::with_capacity(repeats), Instant::now());
            for _ in 0..repeats {
                self.request(location).await?;
                let now = Instant::now();
                latencies.push(now - std::mem::replace(&mut sent, now));
            }
            anyhow::Ok(latencies)
        };
        let start = Instant::now();
        let latencies = block_on(try_join_all((0..clients).map(client)))??;
        let seconds_per_run = start.elapsed().as_secs_f64() / (clients * repeats) as f64;
        Ok(Round { seconds_per_run, latencies: latencies.concat() })
    }

    async fn request(&self, location: DataLocation) -> Result<()> {
        match location {
            DataLocation::OnDevice => {
                for output in self.model.run_on_device(self.on_device.iter().cloned()).await? {
                    output.ready().await?;
                }
            }
            DataLocation::FromHost => {
                self.model.run(self.on_host.iter().map(|(name, array)| (name, array))).await?;
            }
        }
        Ok(())
    }
}
