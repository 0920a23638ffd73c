//! `gpulanes serve`: models behind the Open Inference Protocol.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use gpulanes_serve::{Limits, Server};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::compute::ComputeOptions;
use crate::{Common, parse_size};

/// All requests have ended before the runtime shuts down, so only the work of those that were cancelled is left.
const SHUTDOWN_TIME: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    /// A model and its name; repeat the flag for each model
    #[arg(long, value_name = "NAME=FILE.onnx", value_parser = parse_model, required_unless_present = "model_repository")]
    model: Vec<(String, PathBuf)>,
    /// A folder with models as NAME/VERSION/model.onnx, of which the highest versions are served
    #[arg(long, value_name = "FOLDER")]
    model_repository: Option<PathBuf>,
    /// The address for HTTP and for the metrics
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8000")]
    listen: String,
    /// The address for gRPC, such as 127.0.0.1:8001 [default: no gRPC]
    #[arg(long, value_name = "ADDRESS")]
    grpc: Option<String>,
    /// Serve sequences, in which this input takes the last request's output; repeat the flag for each state
    #[arg(long, value_name = "NAME:INPUT=OUTPUT", value_parser = parse_state)]
    state: Vec<[String; 3]>,
    /// How many requests may share a batch
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    max_batch: usize,
    /// Require the bearer token that this file holds
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Let clients load and unload the models
    #[arg(long)]
    allow_loading: bool,
    #[command(flatten)]
    compute: ComputeOptions,
    #[command(flatten)]
    limits: LimitOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
struct LimitOptions {
    /// Connections on each port [default: 1000]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_connections: Option<usize>,
    /// Requests that are being read or run [default: 1024]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_requests: Option<usize>,
    /// Open sequences of each model [default: 10000]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_sequences: Option<usize>,
    /// The bytes of one request [default: 128MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_body: Option<usize>,
    /// The bytes of all requests and answers together [default: 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_held: Option<usize>,
    /// The time to send headers, to send a body, and to read an answer [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    client_timeout: Option<Duration>,
    /// The time that a request may wait for its result [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    run_timeout: Option<Duration>,
    /// The time after which an idle sequence ends [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    sequence_timeout: Option<Duration>,
}

impl LimitOptions {
    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        for (limit, given) in [
            (&mut limits.connections, self.max_connections),
            (&mut limits.requests, self.max_requests),
            (&mut limits.sequences, self.max_sequences),
            (&mut limits.body_bytes, self.max_body),
            (&mut limits.held_bytes, self.max_held),
        ] {
            *limit = given.unwrap_or(*limit);
        }
        for (limit, given) in [
            (&mut limits.header_time, self.client_timeout),
            (&mut limits.transfer_time, self.client_timeout),
            (&mut limits.run_time, self.run_timeout),
            (&mut limits.sequence_time, self.sequence_timeout),
        ] {
            *limit = given.unwrap_or(*limit);
        }
        limits
    }
}

fn parse_model(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, file)| !name.is_empty() && !file.is_empty());
    parts
        .map(|(name, file)| (name.into(), file.into()))
        .ok_or("write a name and a file, as in resnet=resnet50.onnx")
}

/// The names of tensors may have colons, as in `state:0`, so the first colon ends the model's name.
fn parse_state(text: &str) -> Result<[String; 3], &'static str> {
    let parts = text.split_once(':').and_then(|(model, rest)| Some((model, rest.split_once('=')?)));
    parts
        .map(|(model, (input, output))| [model, input, output].map(String::from))
        .ok_or("write a model, its input and its output, as in vad:state=stateN")
}

fn parse_count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&it| it > 0).ok_or("write a positive count")
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    time.filter(|it| !it.is_zero()).ok_or("write a positive number of seconds, as in 30 or 0.5")
}

async fn listen(address: &str) -> Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address:?} (HOST:PORT, as in 127.0.0.1:8000)")
    })?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

pub fn run(common: &Common, options: &Options) -> Result<()> {
    let read_token = |file: &PathBuf| {
        fs::read_to_string(file)
            .with_context(|| format!("cannot read a token from {}", file.display()))
    };
    let token = options.token_file.as_ref().map(read_token).transpose()?;
    // A device has up to 62 lanes, and one more than was asked for serves urgent requests if it can.
    let builder = options.compute.runtime(common).urgent_lanes((common.lanes != [62]).into());
    let rt = common.lanes.iter().fold(builder, |it, &lanes| it.lanes(lanes)).build()?;

    let mut server = (Server::new(&rt).limits(options.limits.limits()))
        .loading(options.compute.model(), options.max_batch)
        .allow_loading(options.allow_loading);
    server = options.model.iter().fold(server, |it, (name, file)| it.model(name, file));
    server = options.model_repository.iter().fold(server, Server::repository);
    server = options
        .state
        .iter()
        .fold(server, |it, [model, input, output]| it.state(model, input, output));
    server = token
        .iter()
        .fold(server, |it, token| it.token(token.trim_start_matches('\u{feff}').trim()));

    let executor = tokio::runtime::Runtime::new()?;
    let outcome = executor.block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (http, http_address) = listen(&options.listen).await?;
        let (grpc, grpc_address) = match &options.grpc {
            Some(address) => Some(listen(address).await?).unzip(),
            None => (None, None),
        };
        if common.json {
            println!("{}", json!({"http": http_address, "grpc": grpc_address, "device": rt.device_name()}));
        } else {
            let grpc = grpc_address.map(|it| format!(" and gRPC on {it}")).unwrap_or_default();
            println!("listening on http://{http_address}{grpc}, and loading the models on {}", rt.device_name());
        }
        if let Some(reason) = rt.fallback_reason() {
            eprintln!("note: the models run on the CPU, because {reason}");
        }
        if token.is_none() {
            let is_local = [Some(http_address), grpc_address].iter().flatten().all(|it| it.ip().is_loopback());
            let who = if is_local { "any user of this machine" } else { "anyone who can reach this machine" };
            let control = if options.allow_loading { ", load and unload them," } else { "" };
            eprintln!("note: without --token-file, {who} can run the models{control} and read their metadata and metrics");
        }
        let stop = async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        };
        anyhow::Ok(server.serve(http, grpc, stop).await?)
    });
    // A model that is still loading must not keep the process alive.
    executor.shutdown_background();
    outcome?;
    Ok(rt.shutdown(Instant::now() + SHUTDOWN_TIME)?)
}
