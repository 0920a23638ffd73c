//! Serves an ONNX model in plain JSON over HTTP, until an interrupt or a termination signal.
//!
//! ```sh
//! cargo run --release --example serve -- MODEL.onnx
//! curl localhost:8080/run --json '{"x": {"shape": [1, 2], "data": [0.5, 1]}}'
//! ```

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use gpulanes::{DType, DeviceKind, Runtime};
use gpulanes_onnx::Model;
use gpulanes_serve::{Limits, Server};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Parser)]
struct Arguments {
    model: PathBuf,
    /// It asks for no credentials, so think before you leave the loopback interface
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    #[arg(long, default_value = "auto")]
    device: DeviceKind,
    /// Compute in f16
    #[arg(long)]
    half: bool,
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    deadline_ms: u32,
    #[arg(long, default_value_t = 8 << 20)]
    body_bytes: usize,
    /// How many requests may be under way
    #[arg(long, default_value = "64")]
    requests: NonZeroUsize,
}

fn main() -> Result<()> {
    let Arguments { model, listen, device, half, deadline_ms, body_bytes, requests } =
        Arguments::parse();
    let rt = Runtime::builder().device(device).build()?;
    let model =
        Model::builder().dtype(if half { DType::F16 } else { DType::F32 }).load(&rt, model)?;
    let deadline = Duration::from_millis(deadline_ms.into());
    let mut limits = Limits::default();
    (limits.run_time, limits.body_bytes, limits.requests) = (deadline, body_bytes, requests.get());
    // The largest body must still fit, with the room to decode it and with its answer.
    limits.held_bytes = limits.held_bytes.max(body_bytes.saturating_mul(16));

    tokio::runtime::Runtime::new()?.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let stop = async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        };
        let listener = TcpListener::bind(listen)
            .await
            .with_context(|| format!("cannot listen on {listen}"))?;
        println!("serving on http://{} with {}", listener.local_addr()?, rt.device_name());
        anyhow::Ok(
            Server::new(&rt).limits(limits).plain_routes(model).serve(listener, None, stop).await?,
        )
    })?;
    Ok(rt.shutdown(Instant::now() + deadline)?)
}
