//! Convolution by cuDNN, which supports every convolution without a prologue and so is the fallback.

mod bare;
mod batches;
mod call;
mod lane_plan;
mod launch;
mod staging;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

pub use self::bare::BareConv;
use self::call::is_compiled;
use self::launch::CudnnLaunch;
use super::Conv;
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::ops::MAX_CANDIDATES;
use crate::ops::epilogue_pass::pass_time;
use crate::plan::{Algorithm, Candidate, Plan, Target};

pub(super) struct Cudnn;

impl Algorithm<Conv> for Cudnn {
    fn name(&self) -> &'static str {
        "cuDNN"
    }

    fn supports(&self, conv: &Conv, _: &GpuDevice) -> bool {
        conv.prologue.is_identity()
    }

    /// cuDNN's large tiles take long to start, but then run near the peak of the tensor cores. Its
    /// kernels for narrow groups are slow. It copies a slice of channels before or after its kernel, pads
    /// channels that are no multiple of 8 in the same way, and any epilogue is one more kernel.
    fn estimate(&self, conv: &Conv, _: &GpuDevice) -> Duration {
        let [x, y] = [&conv.x, &conv.y].map(|it| &it.geometry);
        let [x_bytes, y_bytes] = [x, y].map(|geometry| geometry.len() * conv.dtype.size());
        let extra = [
            (!x.is_dense(), x_bytes),
            (!y.is_dense(), y_bytes),
            (conv.dtype.size() == 2 && (x.dims[1] | y.dims[1]) % 8 != 0, 3 * (x_bytes + y_bytes)),
            (!conv.epilogue.is_identity(), y_bytes),
        ];
        let passes: Duration = extra.iter().filter(|it| it.0).map(|it| pass_time(it.1)).sum();
        let channels = conv.w.geometry.dims[1].min(conv.w.geometry.dims[0] / conv.groups).max(1);
        let flops_per_second = match (conv.dtype.size(), conv.groups) {
            (2, _) if channels < 8 && conv.groups > 1 => 6e11 * channels as f64,
            (2, _) => 6.2e14 * (channels as f64 / 112.0).min(1.0),
            _ => 3e13 * (channels as f64 / 32.0).min(1.0),
        };
        let work = (conv.flops() / flops_per_second).max((x_bytes + y_bytes) as f64 / 2.8e12);
        passes + Duration::from_secs_f64(5e-6 + work)
    }

    fn build(&self, conv: &Conv, target: Target<'_>) -> Result<Plan, DeviceError> {
        Ok(conv.gpu_plan(CudnnLaunch::choose(conv, target)?))
    }

    /// Returns the engines that cuDNN's heuristics suggest. Those that it compiles at run time
    /// would stall each lane in turn, so they are listed only where there are no others.
    fn candidates<'a>(
        &'a self,
        conv: &'a Conv,
        target: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        let (launch, mut names) = (Arc::new(CudnnLaunch::choose(conv, target)?), HashSet::new());
        let engines = &launch.choice.engines;
        let wanted = (engines.iter()).filter(|engine| {
            is_compiled(engine) == is_compiled(&engines[0]) && names.insert(engine.to_string())
        });
        let candidates = wanted.take(MAX_CANDIDATES).map(|engine| {
            let (launch, engine) = (launch.clone(), engine.clone());
            Candidate::new(engine.to_string(), move || {
                Ok(conv.gpu_plan(launch.with_engine(conv, &engine, target)?))
            })
        });
        Ok(candidates.collect())
    }
}
