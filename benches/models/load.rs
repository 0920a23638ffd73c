//! Random inputs, and clients that each await one request after another.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use gpulanes::{DType, Runtime, Tensor, block_on};
use gpulanes_onnx::{Array, Dimension, ElementType, Model};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::Runtime as Executor;

const ROUND_TIME: Duration = Duration::from_millis(30);

/// What one round has measured.
pub struct Round {
    pub us_each: f64,
    pub latencies: Vec<Duration>,
}

/// Loads a model in f16, with this limit on its batches.
pub fn network(rt: &Runtime, path: &Path, max_batch: usize) -> Result<Model> {
    Ok(Model::builder().dtype(DType::F16).max_batch(max_batch).load(rt, path)?)
}

/// The last two parts of `path`, since exported models differ in their folders.
pub fn short_name(path: &Path) -> String {
    let folder = path.parent().and_then(Path::file_name).unwrap_or_default();
    Path::new(folder).join(path.file_stem().unwrap_or_default()).display().to_string()
}

/// The shape of a model's first input, with `batch` for each open extent.
pub fn input_shape(model: &Model, batch: usize) -> Result<Vec<usize>> {
    let declared = model.inputs()[0].shape().context("the model's input has no shape")?;
    let extent = |it: &Dimension| if let Dimension::Fixed(extent) = it { *extent } else { batch };
    Ok(declared.iter().map(extent).collect())
}

pub fn random(shape: &[usize], seed: usize) -> Result<Array> {
    let mut rng = StdRng::seed_from_u64(seed as u64);
    let elements = (0..shape.iter().product::<usize>()).map(|_| rng.random_range(-1f32..1.0));
    Ok(Array::new(Vec::from_iter(elements), shape)?)
}

/// Uploads `array` in f16, and waits for that.
pub fn on_device(rt: &Runtime, array: &Array) -> Result<Tensor> {
    let bytes = array.cast(ElementType::F16).as_bytes().to_vec();
    let tensor = rt.prepare_upload_bytes(bytes, DType::F16, array.shape()).submit()?;
    tensor.ready().wait()?;
    Ok(tensor)
}

/// Runs `model` on its only input, and waits for its first output on the device.
pub async fn run_on_device(model: &Model, input: &Tensor) -> Result<Tensor> {
    let output = model.run_on_device([(model.inputs()[0].name(), input)]).await?.swap_remove(0);
    output.ready().await?;
    Ok(output)
}

/// Repeats `request` until `end`, and returns the latencies.
pub async fn client<T, F: Future<Output = Result<T>>>(
    end: Instant,
    request: impl Fn() -> F,
) -> Result<Vec<Duration>> {
    let (mut latencies, mut sent) = (Vec::new(), Instant::now());
    while sent < end || latencies.is_empty() {
        request().await?;
        let now = Instant::now();
        latencies.push(now - std::mem::replace(&mut sent, now));
    }
    Ok(latencies)
}

/// Times `clients`, which is given the time at which they are to send no more requests.
pub fn round(
    clients: impl FnOnce(Instant) -> Result<Vec<Vec<Duration>>>,
    scale: u32,
) -> Result<Round> {
    let start = Instant::now();
    let latencies = clients(start + scale * ROUND_TIME)?.concat();
    Ok(Round { us_each: start.elapsed().as_secs_f64() * 1e6 / latencies.len() as f64, latencies })
}

/// One thread drives a client for each of `inputs`. Many clients get a longer round, so that its start and
/// its end count for little.
pub fn device_round(model: &Model, inputs: &[Tensor]) -> Result<Round> {
    let all =
        |end| inputs.iter().map(move |input| client(end, move || run_on_device(model, input)));
    round(|end| block_on(try_join_all(all(end)))?, if inputs.len() > 16 { 3 } else { 1 })
}

/// Like [`device_round`], with each client as a task of `tokio`.
pub fn tokio_round(tokio: &Executor, model: &Model, inputs: &[Tensor]) -> Result<Round> {
    let spawn = |end, (model, input): (Model, Tensor)| {
        tokio.spawn(async move { client(end, || run_on_device(&model, &input)).await })
    };
    let all = |end| inputs.iter().map(move |input| spawn(end, (model.clone(), input.clone())));
    round(|end| tokio.block_on(try_join_all(all(end)))?.into_iter().collect(), 3)
}

/// Repeats `round` until it makes no more graphs or instances.
pub fn warm_up<T>(rt: &Runtime, model: &Model, mut round: impl FnMut() -> Result<T>) -> Result<()> {
    for _ in 0..20 {
        let before = rt.stats().graph_instances;
        round()?;
        while model.stats().pending_graphs > 0 {
            std::thread::sleep(Duration::from_millis(2));
        }
        if rt.stats().graph_instances <= before {
            break;
        }
    }
    Ok(())
}

/// Returns the median of each variant. They run in turns, so that a drift in the host's speed affects all alike.
pub fn medians<const N: usize>(variants: [&dyn Fn() -> Result<f64>; N]) -> Result<[f64; N]> {
    let mut samples = [[0.0; 5]; N];
    for turn in 0..5 {
        for (variant, samples) in variants.iter().zip(&mut samples) {
            samples[turn] = variant()?;
        }
    }
    Ok(samples.map(|mut samples| *samples.select_nth_unstable_by(2, f64::total_cmp).1))
}
