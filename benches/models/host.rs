//! The cost of inputs and outputs on the host.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use gpulanes::{Runtime, block_on};
use gpulanes_onnx::Array;

use crate::load::{self, client, device_round, medians, round, warm_up};

/// A batch of 64 images in f32, which is 38 MB.
const LARGE: [usize; 4] = [64, 3, 224, 224];

fn alone<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<f64> {
    Ok(round(|end| Ok(vec![block_on(client(end, request))??]), 1)?.us_each)
}

fn pinned(rt: &Runtime, array: &Array) -> Result<Array> {
    let elements = array.to_vec::<f32>()?;
    let mut pinned = rt.pinned(elements.len())?;
    pinned.copy_from_slice(&elements);
    Ok(Array::from_pinned(pinned, array.shape())?)
}

pub fn run(rt: &Runtime, paths: &[PathBuf]) -> Result<()> {
    println!("{:<32}input bytes  on the device  added: ordinary   pinned", "latency in µs");
    for path in paths {
        let model = &load::network(rt, path, 64)?;
        let ordinary = &load::random(&load::input_shape(model, 1)?, 0)?;
        let (tensor, pinned) = (&[load::on_device(rt, ordinary)?], &pinned(rt, ordinary)?);
        let name = model.inputs()[0].name();
        let from_host = |array: &Array| alone(|| async { Ok(model.run([(name, array)]).await?) });
        let on_device = || Ok(device_round(model, tensor)?.us_each);
        warm_up(rt, model, || on_device().and(from_host(ordinary)))?;
        let [base, slow, fast] =
            medians([&on_device, &|| from_host(ordinary), &|| from_host(pinned)])?;
        let (name, bytes) = (load::short_name(path), ordinary.as_bytes().len());
        println!("{name:<32}{bytes:>11}{base:>15.1}{:>17.1}{:>9.1}", slow - base, fast - base);
    }

    struct Bytes(Arc<Array>);
    impl AsRef<[u8]> for Bytes {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    let ordinary = load::random(&LARGE, 0)?;
    let arrays = [pinned(rt, &ordinary)?, ordinary].map(Arc::new);
    let rate = |array: &Arc<Array>| {
        let upload = || rt.prepare_upload_bytes(Bytes(array.clone()), gpulanes::DType::F32, LARGE);
        let time = alone(|| async { Ok(upload().submit_async().await?.ready().await?) })?;
        Ok(array.as_bytes().len() as f64 / time / 1e3)
    };
    let [fast, slow] = medians([&|| rate(&arrays[0]), &|| rate(&arrays[1])])?;
    println!("an upload of 38 MB: {slow:.1} GB/s from ordinary memory, {fast:.1} GB/s from pinned");
    Ok(())
}
