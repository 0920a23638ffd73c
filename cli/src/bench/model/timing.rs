//! Times requests by the wall clock. One thread drives them all, and each client waits for its result.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use gpulanes::{DType, Runtime, Trace, block_on};
use gpulanes_onnx::{Array, ElementType, Input, Model};
use serde::Serialize;

use crate::bench::measure::median;
use crate::inputs::Named;

/// A round repeats its requests for about this long.
const ROUND: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Serialize)]
pub struct Timing {
    /// Of one request at a time.
    pub latency_us: f64,
    /// With all requests in flight.
    pub us_per_run: f64,
}

#[derive(Clone, Copy)]
enum Route {
    OnDevice,
    FromHost,
}

pub struct Requests<'a> {
    runtime: &'a Runtime,
    model: &'a Model,
    on_host: &'a [Named],
    on_device: Vec<(&'a str, Input)>,
}

impl<'a> Requests<'a> {
    /// `float` is what the model computes `float32` in.
    pub fn new(
        runtime: &'a Runtime,
        model: &'a Model,
        on_host: &'a [Named],
        float: DType,
    ) -> Result<Self> {
        let arrays = || on_host.iter().map(|(name, array)| (&**name, array));
        model.run(arrays()).wait()?;
        let moved = |(name, array): (&'a str, &Array)| {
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
        let on_device = arrays().map(moved).collect::<Result<_>>()?;
        Ok(Self { runtime, model, on_host, on_device })
    }

    /// With inputs and outputs on the device, and then on the host.
    pub fn measure(&self, in_flight: usize, rounds: usize) -> Result<[Timing; 2]> {
        let timing = |route| -> Result<_> {
            let latency_us = self.microseconds(route, 1, rounds)?;
            let many = (in_flight > 1).then(|| self.microseconds(route, in_flight, rounds));
            Ok(Timing { latency_us, us_per_run: many.unwrap_or(Ok(latency_us))? })
        };
        Ok([timing(Route::OnDevice)?, timing(Route::FromHost)?])
    }

    pub fn trace(&self, in_flight: usize) -> Result<Trace> {
        let tracing = self.runtime.trace()?;
        self.round(Route::FromHost, in_flight, 4)?;
        Ok(tracing.finish())
    }

    fn microseconds(&self, route: Route, clients: usize, rounds: usize) -> Result<f64> {
        let instances = || self.runtime.stats().graph_instances;
        // The first rounds make the graph's instances, and find how many requests fill a round.
        let (mut repeats, mut settled) = (1, 0);
        while settled < 2 {
            let before = instances();
            let each = self.round(route, clients, repeats)? * clients as f64;
            repeats = (ROUND.as_secs_f64() / each).ceil() as usize;
            settled = if instances() > before { 0 } else { settled + 1 };
        }
        Ok(1e6 * median((0..rounds).map(|_| self.round(route, clients, repeats)))?)
    }

    /// The seconds for each request.
    fn round(&self, route: Route, clients: usize, repeats: usize) -> Result<f64> {
        let client = |_| async {
            for _ in 0..repeats {
                self.request(route).await?;
            }
            anyhow::Ok(())
        };
        let start = Instant::now();
        block_on(try_join_all((0..clients).map(client)))??;
        Ok(start.elapsed().as_secs_f64() / (clients * repeats) as f64)
    }

    async fn request(&self, route: Route) -> Result<()> {
        match route {
            Route::OnDevice => {
                for output in self.model.run_on_device(self.on_device.iter().cloned()).await? {
                    output.ready().await?;
                }
            }
            Route::FromHost => {
                self.model.run(self.on_host.iter().map(|(name, array)| (name, array))).await?;
            }
        }
        Ok(())
    }
}
