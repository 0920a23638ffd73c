//! The built-in kernels for forward convolutions and matrix products.
//!
//! Both kinds of problem become a `Layer`. Each kernel has a folder with its code and its
//! tilings, and applies the prologue, the bias, the residual and the epilogue itself. The kernels
//! read and write any strides, so a slice of channels needs no copy.
//!
//! | kernel | for | needs |
//! |---|---|---|
//! | `direct` | depthwise convolutions and other narrow groups, in 16 or 32 bits | any GPU |
//! | `mma` | small layers in 16 bits | Ampere |
//! | `wgmma` | all other layers in 16 bits | Hopper |

mod direct;
mod estimate;
mod launch;
mod layer;
mod mma;
mod spec;
mod wgmma;

use std::fmt::Display;
use std::hash::Hash;
use std::marker::PhantomData;
use std::time::Duration;

use self::estimate::Bounds;
use self::launch::Grid;
pub(super) use self::launch::TiledLaunch;
pub(super) use self::layer::{Groups, Layer, Window};
use self::spec::Spec;
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::kernel::{MAX_SHARED_TASKS, Source};
use crate::plan::{Algorithm, Candidate, Plan, Problem, Target};

pub(super) const DIRECT: Tiled<direct::Tiling> = Tiled(PhantomData);
pub(super) const MMA: Tiled<mma::Tiling> = Tiled(PhantomData);
pub(super) const WGMMA: Tiled<wgmma::Tiling> = Tiled(PhantomData);

/// This many of a kernel's tilings are promising by each estimate. The tuner has to compile each one that it times.
const TIMED_TILINGS: usize = 3;

/// A problem that the built-in kernels may be able to run.
pub(super) trait AsLayer: Problem {
    /// Returns `None` if no built-in kernel can run the problem.
    fn as_layer(&self) -> Option<Layer>;

    /// Returns the plan that runs this problem with `launch`.
    fn tiled_plan(&self, launch: TiledLaunch) -> Plan;
}

/// One way for a kernel to divide a layer among its threads. Its text is the name that the tuning
/// cache stores.
pub(super) trait Tiling: Copy + Display + Sync + 'static {
    /// The kernel's name.
    const KERNEL: &'static str;
    /// All tilings of the kernel.
    const ALL: &'static [Self];

    /// Everything of the tiling and the layer that the kernel's own code depends on.
    type Code: Code;

    /// Returns whether the tiling can run `layer` on this GPU.
    fn suits(self, layer: &Layer, gpu: &GpuDevice) -> bool;

    /// Estimates what bounds the time with the GPU to itself.
    fn bounds(self, layer: &Layer, multiprocessors: usize) -> Bounds;

    fn grid(self, layer: &Layer) -> Grid;

    fn code(self, layer: &Layer) -> Self::Code;
}

/// The part of a kernel's source that follows `layer.cuh`.
pub(super) trait Code: Clone + Eq + Hash + Send + Sync + 'static {
    /// Returns the number of neighbouring channels that a thread accesses together.
    fn width(&self) -> usize {
        layer::CHUNK
    }

    /// Returns the number of filters in a range that no thread's channels reach out of.
    fn filter_range(&self, layer: &Layer) -> usize {
        layer.filters
    }

    /// Returns the source, given the `header` that it starts with and the `suffix` of its name.
    fn source(&self, header: String, suffix: &str) -> Source;
}

/// A kernel as an algorithm.
pub(super) struct Tiled<T>(PhantomData<T>);

/// Returns the tilings that can run `layer` with their estimates, the best first.
fn ranked<T: Tiling>(layer: &Layer, gpu: &GpuDevice) -> Vec<(Duration, T)> {
    let suitable = T::ALL.iter().filter(|tiling| tiling.suits(layer, gpu));
    let timed = |&tiling: &T| (tiling.bounds(layer, gpu.info().multiprocessors).time(), tiling);
    let mut ranked = Vec::from_iter(suitable.map(timed));
    ranked.sort_by_key(|(estimate, _)| *estimate);
    ranked
}

/// Estimates a tiling's time on the part of the GPU that is left to a task while many run at once.
fn time_when_shared(tiling: impl Tiling, layer: &Layer, gpu: &GpuDevice) -> Duration {
    tiling.bounds(layer, gpu.info().multiprocessors.div_ceil(2 * MAX_SHARED_TASKS)).time()
}

/// Lets shared launches use the best tiling of one kernel, if its time is under the `best` so far.
fn improve_sharing<T: Tiling>(
    launch: &mut TiledLaunch,
    best: &mut Duration,
    layer: &Layer,
    gpu: &GpuDevice,
) {
    let suitable = T::ALL.iter().filter(|tiling| tiling.suits(layer, gpu));
    let timed = suitable.map(|&tiling| (time_when_shared(tiling, layer, gpu), tiling));
    if let Some((time, tiling)) = timed.min_by_key(|(time, _)| *time)
        && time < *best
    {
        *best = time;
        launch.share_with(layer, tiling, MAX_SHARED_TASKS / 2, gpu);
    }
}

fn supported_layer(problem: &impl AsLayer) -> Layer {
    problem.as_layer().expect("the algorithm supports the problem")
}

impl<P: AsLayer, T: Tiling> Algorithm<P> for Tiled<T> {
    fn name(&self) -> &'static str {
        T::KERNEL
    }

    fn supports(&self, problem: &P, gpu: &GpuDevice) -> bool {
        problem.as_layer().is_some_and(|layer| T::ALL.iter().any(|it| it.suits(&layer, gpu)))
    }

    fn estimate(&self, problem: &P, gpu: &GpuDevice) -> Duration {
        ranked::<T>(&supported_layer(problem), gpu)[0].0
    }

    fn build(&self, problem: &P, Target { gpu, .. }: Target<'_>) -> Result<Plan, DeviceError> {
        let layer = supported_layer(problem);
        let tiling = ranked::<T>(&layer, gpu)[0].1;
        let mut launch = TiledLaunch::new(&layer, tiling, gpu)?;
        // Each kernel replaces the choice so far only with a better one.
        let mut best = time_when_shared(tiling, &layer, gpu);
        improve_sharing::<direct::Tiling>(&mut launch, &mut best, &layer, gpu);
        improve_sharing::<mma::Tiling>(&mut launch, &mut best, &layer, gpu);
        improve_sharing::<wgmma::Tiling>(&mut launch, &mut best, &layer, gpu);
        Ok(problem.tiled_plan(launch))
    }

    fn loaded<'a>(
        &'a self,
        problem: &'a P,
        gpu: &'a GpuDevice,
    ) -> Option<(Duration, Candidate<'a>)> {
        let layer = supported_layer(problem);
        let is_loaded = |(_, tiling): &(_, T)| gpu.kernels().is_loaded(&Spec::new(&layer, *tiling));
        let (estimate, tiling) = ranked(&layer, gpu).into_iter().find(is_loaded)?;
        let build = move || Ok(problem.tiled_plan(TiledLaunch::new(&layer, tiling, gpu)?));
        Some((estimate, Candidate::new(tiling.to_string(), build)))
    }

    fn candidates<'a>(
        &'a self,
        problem: &'a P,
        Target { gpu, .. }: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        let layer = supported_layer(problem);
        let ranked = ranked::<T>(&layer, gpu);
        let mut shared = Vec::from_iter(0..ranked.len());
        shared.sort_by_cached_key(|&rank| time_when_shared(ranked[rank].1, &layer, gpu));
        shared.truncate(TIMED_TILINGS);
        let candidate = |(rank, (_, tiling)): (usize, (Duration, T))| {
            let build = move || {
                Ok(problem.tiled_plan(TiledLaunch::new(&supported_layer(problem), tiling, gpu)?))
            };
            Candidate::new(tiling.to_string(), build)
                .with_prefetch(move || {
                    gpu.kernels().prefetch(&Spec::new(&supported_layer(problem), tiling))
                })
                .promising(rank < TIMED_TILINGS, shared.contains(&rank))
        };
        Ok(ranked.into_iter().enumerate().map(candidate).collect())
    }
}

/// Returns each kernel's name with the name of each of its tilings, so that tests can force them.
pub fn tiling_names() -> Vec<(&'static str, String)> {
    fn names<T: Tiling>(_: Tiled<T>) -> Vec<(&'static str, String)> {
        T::ALL.iter().map(|tiling| (T::KERNEL, tiling.to_string())).collect()
    }
    [names(DIRECT), names(MMA), names(WGMMA)].concat()
}
