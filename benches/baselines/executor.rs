//! Measures the longest time for which one poll blocks a single-threaded executor while the runtime
//! does slow work.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpulanes::DType;

use crate::on_gpu;

pub fn run() -> Result<()> {
    let rt = on_gpu(4).build()?;
    let mut work = pin!(async {
        let image = rt.full(DType::F32, [1, 8, 9, 9], 1.0).submit_async().await?;
        rt.conv(&image, &image).submit_async().await?.ready().await?;
        let large = rt.full(DType::F32, [1 << 14; 2], 1.0).submit_async().await?;
        rt.gemm(&large, &large).submit_async().await?.ready().await?;
        rt.prepare_read::<f32>(&large).submit_async().await?.await
    });
    let (start, mut longest) = (Instant::now(), Duration::ZERO);
    let timed = std::future::poll_fn(|context| {
        let polled = Instant::now();
        let outcome = work.as_mut().poll(context);
        longest = longest.max(polled.elapsed());
        outcome
    });
    tokio::runtime::Builder::new_current_thread().build()?.block_on(timed)?;
    let whole = start.elapsed();
    println!("a first conv, 2 GiB of growth, a long GEMM and a 1 GiB read took {whole:.0?}");
    println!("the longest poll took {longest:.0?}");
    Ok(rt.shutdown(None)?)
}
