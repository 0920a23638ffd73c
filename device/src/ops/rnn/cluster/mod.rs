//! Inference with the recurrent weights in registers: those of one block, or on Hopper and later those of a
//! cluster of blocks.
//!
//! A layer is one kernel, which runs all its steps in both directions. The input's share of the gates is
//! either a matrix product before that kernel, or for short sequences part of it. Blocks wait only for
//! others of their cluster, so any number of these kernels can run at once. `kernel.cu` describes a step.

mod estimate;
mod launch;
mod spec;
mod tiling;

use std::time::Duration;

use self::estimate::Estimate;
use self::launch::ClusterLaunch;
use self::tiling::{Shape, Tiling};
use super::{Purpose, Rnn};
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::plan::{Algorithm, Candidate, Plan, Target};
use crate::tensor::DType;

/// The tuner times this many tilings that are fastest alone, and as many that take least of the GPU.
const TIMED_TILINGS: usize = 3;

pub(super) fn supports(rnn: &Rnn, capability: (u32, u32)) -> bool {
    matches!(rnn.dtype, DType::F16 | DType::BF16 | DType::F32)
        && rnn.purpose == Purpose::Inference
        && rnn.network.projection.is_none()
        && rnn.network.clip.is_none()
        && !rnn.packed
        && rnn.steps > 0
        && rnn.batch > 0
        && Tiling::exists(Shape::of(rnn, capability))
}

/// Returns the tilings that can run `rnn`, with the one to use without tuning first.
fn ranked(rnn: &Rnn, gpu: &GpuDevice) -> Vec<(Estimate, Tiling)> {
    let mut ranked = estimate::all(rnn, gpu);
    ranked.sort_by_key(|(estimate, _)| estimate.score());
    ranked
}

pub(super) struct Cluster;

impl Algorithm<Rnn> for Cluster {
    fn name(&self) -> &'static str {
        "cluster"
    }

    fn supports(&self, rnn: &Rnn, gpu: &GpuDevice) -> bool {
        supports(rnn, gpu.capability())
    }

    fn estimate(&self, rnn: &Rnn, gpu: &GpuDevice) -> Duration {
        ranked(rnn, gpu).first().map_or_else(|| rnn.stepwise_estimate(), |(best, _)| best.time)
    }

    /// If the GPU has no room for a cluster, only smaller ones are tried after it.
    fn build(&self, rnn: &Rnn, target: Target<'_>) -> Result<Plan, DeviceError> {
        let mut too_many = usize::MAX;
        for (estimate, tiling) in ranked(rnn, target.gpu) {
            if tiling.cluster() < too_many {
                match ClusterLaunch::new(rnn, tiling, estimate.time, target)? {
                    Some(launch) => return Ok(rnn.gpu_plan(launch)),
                    None => too_many = tiling.cluster(),
                }
            }
        }
        Err(no_room())
    }

    fn candidates<'a>(
        &'a self,
        rnn: &'a Rnn,
        target: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        let ranked = ranked(rnn, target.gpu);
        let mut timed = Vec::from_iter(ranked.first().map(|(_, tiling)| *tiling));
        let measures: [fn(&Estimate) -> Duration; 2] = [|it| it.time, Estimate::time_in_a_full_gpu];
        for measure in measures {
            let mut sorted = ranked.clone();
            sorted.sort_by_key(|(estimate, _)| measure(estimate));
            timed.extend(sorted.iter().take(TIMED_TILINGS).map(|(_, tiling)| *tiling));
        }
        let candidate = |(estimate, tiling): (Estimate, Tiling)| {
            let build = move || {
                let launch = ClusterLaunch::new(rnn, tiling, estimate.time, target)?;
                Ok(rnn.gpu_plan(launch.ok_or_else(no_room)?))
            };
            Candidate::new(tiling.to_string(), build)
                .with_prefetch(move || launch::prefetch(rnn, tiling, target.gpu))
                .promising(timed.contains(&tiling), false)
        };
        Ok(ranked.into_iter().map(candidate).collect())
    }
}

fn no_room() -> DeviceError {
    DeviceError::Unsupported("this GPU has no room for a cluster that holds the weights".into())
}
