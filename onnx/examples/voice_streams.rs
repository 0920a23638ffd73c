//! Runs Silero's voice detector on many streams at once, without batching and then with it.
//!
//! The model is `silero_vad_16k_op15.onnx` from the Python package `silero-vad`. Each stream gets a hum of
//! its own pitch in place of a caller's voice.

use std::f32::consts::TAU;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use gpulanes::{DeviceKind, Runtime};
use gpulanes_onnx::{Array, Model, Stream};

const RATE: i64 = 16_000;
/// The model takes 512 new samples after the last 64 of the chunk before.
const STEP: usize = 512;
const WINDOW: usize = 576;

#[derive(Parser)]
struct Arguments {
    model: PathBuf,
    #[arg(long, default_value_t = 1000)]
    streams: usize,
    /// How many chunks of 32 ms each stream sends
    #[arg(long, default_value_t = 30)]
    chunks: usize,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceKind,
}

/// Sends one caller's chunks, and returns the probability of speech in each.
async fn call(stream: Stream, chunks: Arc<[Array]>) -> Result<Vec<f32>> {
    let (rate, mut probabilities) = (Array::new([RATE], [])?, Vec::new());
    for chunk in &*chunks {
        let outputs = stream.run([("input", chunk), ("sr", &rate)]).await?;
        probabilities.extend(outputs[0].to_vec::<f32>()?);
    }
    Ok(probabilities)
}

fn hum(caller: usize, chunk: usize) -> Result<Array> {
    let pitch = 90.0 + (caller % 160) as f32;
    let sample = |at: usize| {
        let time = (chunk * STEP + at) as f32 / RATE as f32;
        0.3 * (TAU * pitch * time).sin().powi(5) * (15.0 * time).sin()
    };
    Ok(Array::new(Vec::from_iter((0..WINDOW).map(sample)), [1, WINDOW])?)
}

/// Returns all probabilities, and how long the calls took.
async fn all_calls(model: &Model, audio: &[Arc<[Array]>]) -> Result<(Vec<f32>, Duration)> {
    let silence = Array::new(vec![0f32; 2 * 128], [2, 1, 128])?;
    let streams = model.streams(audio.len(), [("stateN", "state", silence)])?;
    let (start, mut calls, mut probabilities) = (Instant::now(), Vec::new(), Vec::new());
    for chunks in audio {
        calls.push(tokio::spawn(call(streams.open()?, chunks.clone())));
    }
    for call in calls {
        probabilities.extend(call.await??);
    }
    Ok((probabilities, start.elapsed()))
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { model: path, streams, chunks, device } = Arguments::parse();
    ensure!(streams > 0 && chunks > 0, "there must be at least one stream and one chunk");
    let rt = Runtime::builder().device(device).build()?;
    let chunks_of = |caller| (0..chunks).map(|chunk| hum(caller, chunk)).collect();
    let audio = (0..streams).map(chunks_of).collect::<Result<Vec<_>>>()?;

    let mut results = Vec::new();
    for (name, builder) in [("alone", Model::builder().max_batch(1)), ("batched", Model::builder())]
    {
        let model = builder.load(&rt, &path)?;
        let replays = || model.stats().batches.values().sum::<u64>();
        // The first calls have the graphs made, those for batches in the background.
        for _ in 0..2 {
            all_calls(&model, &audio).await?;
            while model.stats().pending_graphs > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        let before = replays();
        let (probabilities, time) = all_calls(&model, &audio).await?;
        let count = probabilities.len() as f64;
        let (each, batch) = (time.as_secs_f64() * 1e6 / count, count / (replays() - before) as f64);
        println!("{name}: {each:.1} µs a chunk on {}, in batches of {batch:.1}", rt.device_name());
        results.push(probabilities);
    }
    let mut differences = results[0].iter().zip(&results[1]).map(|(a, b)| (a - b).abs());
    ensure!(differences.all(|it| it < 1e-3), "batching changed a result");
    println!("both ways agree on all {} chunks", results[0].len());
    Ok(rt.shutdown(None)?)
}
