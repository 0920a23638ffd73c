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
use crate::plan::{Algorithm, Candidate, Plan, Target};

pub(super) struct Cudnn;

impl Algorithm<Conv> for Cudnn {
    fn name(&self) -> &'static str {
        "cuDNN"
    }

    fn supports(&self, conv: &Conv, _: &GpuDevice) -> bool {
        conv.prologue.is_identity()
    }

    /// cuDNN's large tiles take long to start, but then run near the peak of the tensor cores. It
    /// copies a slice of channels before and after its kernel, and any epilogue but ReLU is one
    /// more kernel.
    fn estimate(&self, conv: &Conv, _: &GpuDevice) -> Duration {
        let has_gaps = [&conv.x, &conv.y].iter().any(|operand| !operand.geometry.is_dense());
        let copies = if has_gaps { 8e-6 } else { 0.0 };
        let epilogue = if conv.epilogue.as_floor().is_none() { 2.5e-6 } else { 0.0 };
        Duration::from_secs_f64(6e-6 + copies + epilogue + conv.flops() / 5e14)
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
