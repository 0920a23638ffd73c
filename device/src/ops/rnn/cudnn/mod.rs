//! Inference of recurrent networks by cuDNN, which supports every network and so is the fallback.

pub(super) mod choice;
pub(super) mod launch;
pub(super) mod setup;

use std::time::Duration;

use self::launch::CudnnLaunch;
use super::{Purpose, Rnn};
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::plan::{Algorithm, Candidate, Plan, Target};

pub(super) struct Cudnn;

impl Algorithm<Rnn> for Cudnn {
    fn name(&self) -> &'static str {
        "cuDNN"
    }

    fn supports(&self, rnn: &Rnn, _: &GpuDevice) -> bool {
        rnn.purpose == Purpose::Inference
    }

    fn estimate(&self, rnn: &Rnn, _: &GpuDevice) -> Duration {
        rnn.cost()
    }

    fn build(&self, rnn: &Rnn, Target { gpu, .. }: Target<'_>) -> Result<Plan, DeviceError> {
        Ok(rnn.gpu_plan(CudnnLaunch::new(rnn, gpu, choice::promising(rnn))?))
    }

    fn candidates<'a>(
        &'a self,
        rnn: &'a Rnn,
        Target { gpu, .. }: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        let mut algorithms = Vec::from_iter(choice::permitted(rnn));
        algorithms.sort_by_key(|&algorithm| !choice::is_promising(rnn, algorithm));
        let candidate = |algorithm| {
            let build = move || Ok(rnn.gpu_plan(CudnnLaunch::new(rnn, gpu, [algorithm])?));
            let mut candidate = Candidate::new(choice::name(algorithm), build);
            candidate.needs_graph = !choice::is_persistent(algorithm);
            candidate
        };
        Ok(algorithms.into_iter().map(candidate).collect())
    }
}
