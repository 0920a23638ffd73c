//! The flags that choose a precision and whether algorithms are tuned.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gpulanes::{DType, DeviceKind, Layout, Objective, Runtime, RuntimeBuilder};
use gpulanes_onnx::{Model, ModelBuilder};
use indicatif::ProgressBar;
use serde::Serialize;

use crate::Common;
use crate::progress;

#[derive(Args)]
pub struct ComputeOptions {
    /// What to compute in; tf32 is f32 that may use tensor cores
    #[arg(long, default_value = "f32")]
    pub dtype: Precision,
    /// Keep this node of a model in f32; repeat the flag for each node
    #[arg(long, value_name = "NODE", allow_hyphen_values = true)]
    pub keep_f32: Vec<String>,
    /// Choose algorithms by timing them
    #[arg(long, value_name = "OBJECTIVE")]
    pub tune: Option<TuningObjective>,
    /// Where tuning choices are kept [default: in the user's cache folder]
    #[arg(long, value_name = "FILE", requires = "tune")]
    tuning_cache: Option<PathBuf>,
}

impl ComputeOptions {
    pub fn runtime(&self, common: &Common) -> RuntimeBuilder {
        let builder = common.runtime().tf32(self.dtype == Precision::Tf32);
        let builder = self.tuning_cache.iter().fold(builder, RuntimeBuilder::tuning_cache);
        match self.tune {
            None => builder,
            Some(TuningObjective::Latency) => builder.tune(Objective::Latency),
            Some(TuningObjective::Throughput) => builder.tune(Objective::Throughput),
        }
    }

    /// Calls `work`, and shows the tuner's progress meanwhile if tuning was asked for.
    pub fn with_progress<T>(
        &self,
        runtime: &Runtime,
        bar: Option<&ProgressBar>,
        work: impl FnOnce() -> T,
    ) -> T {
        match self.tune.is_some() && runtime.device_kind() != DeviceKind::Cpu {
            true => progress::while_tuning(runtime, bar, work),
            false => work(),
        }
    }

    pub fn model(&self) -> ModelBuilder {
        let builder = Model::builder().dtype(self.dtype.dtype());
        let builder = self.keep_f32.iter().fold(builder, ModelBuilder::keep_f32);
        if self.dtype == Precision::Tf32 { builder.layout(self.dtype.layout()) } else { builder }
    }
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum TuningObjective {
    Latency,
    Throughput,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[value(alias = "float32", alias = "fp32")]
    F32,
    Tf32,
    #[value(alias = "float16", alias = "fp16")]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
}

impl Precision {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::Tf32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    /// The layout of convolutions. Tensor cores need the channels innermost.
    pub fn layout(self) -> Layout {
        if self == Self::F32 { Layout::RowMajor } else { Layout::ChannelsLast }
    }

    /// The error that `--check` allows, which is a few roundings of a value near one. The tolerance for
    /// `F32` is tight enough to reveal a use of TF32.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::F32 => 2e-5,
            Self::Tf32 | Self::F16 => 3e-3,
            Self::Bf16 => 2.4e-2,
        }
    }
}
