//! Matrix products by cuBLAS, which supports every product without a prologue and so is the fallback.
//!
//! cuBLAS's fastest kernels need rows that start and end at multiples of 16 bytes. Otherwise it uses kernels for
//! older GPUs, so a large product is faster on copies whose rows are padded.

mod call;
mod launch;
mod staging;

use std::time::Duration;

use self::call::Call;
use self::launch::CublasLaunch;
use self::staging::{Staging, has_aligned_rows};
use super::Product;
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::ops::MAX_CANDIDATES;
use crate::ops::epilogue_pass::pass_time;
use crate::plan::{Algorithm, Candidate, Plan, Target};
use crate::tensor::TensorDesc;

pub(super) const DIRECT: Cublas = Cublas { pads: false };
pub(super) const PADDED: Cublas = Cublas { pads: true };

/// The most scratch memory that padded copies may take.
const MAX_PADDED_BYTES: usize = 256 << 20;

pub(super) struct Cublas {
    /// Operands whose rows are not aligned go through padded copies.
    pads: bool,
}

impl Cublas {
    /// Returns the operands' staging, and a call for each of up to `count` algorithms, best first.
    fn suggested(
        &self,
        product: &Product,
        Target { gpu, memory_limit }: Target<'_>,
        count: usize,
    ) -> Result<(Staging, Vec<Call>), DeviceError> {
        let staging = Staging::new(product, self.pads);
        let limit = product.numerics.workspace_limit(MAX_PADDED_BYTES, memory_limit);
        if self.pads && staging.bytes > limit {
            return Err(DeviceError::Unsupported(format!(
                "padded copies take {} bytes, and the limit is {limit}",
                staging.bytes
            )));
        }
        let workspace = product.workspace_limit(memory_limit);
        let calls = Call::suggested(&staging.multiplication, gpu, workspace, count)?;
        Ok((staging, calls))
    }
}

impl Algorithm<Product> for Cublas {
    fn name(&self) -> &'static str {
        if self.pads { "padded cuBLAS" } else { "cuBLAS" }
    }

    /// Deterministic mode never pads, because its results must not depend on whether the copies fit the pool.
    fn supports(&self, product: &Product, _: &GpuDevice) -> bool {
        let is_worth_padding = || {
            product.dtype.size() == 2
                && !product.numerics.deterministic
                && product
                    .operands
                    .iter()
                    .all(|it| it.geometry.dims.len() > 1 && !it.geometry.is_empty())
                && !product.operands.iter().all(has_aligned_rows)
                && Staging::new(product, true).bytes <= MAX_PADDED_BYTES
        };
        product.prologue.is_identity() && (!self.pads || is_worth_padding())
    }

    /// The bias, the epilogue, each copy and its zeros are one more kernel. The figures for unaligned rows
    /// are a fit to 170 such products on an H200, which favours the right order of the algorithms.
    fn estimate(&self, product: &Product, _: &GpuDevice) -> Duration {
        let staging = Staging::new(product, self.pads);
        let bytes = |operand: &TensorDesc| operand.geometry.len() * product.dtype.size();
        let [a, b, c] = product.operands.each_ref().map(bytes);
        let extra = [
            (staging.copies[0].is_some(), a),
            (staging.copies[1].is_some(), b),
            (product.bias.is_some(), c),
            (!product.epilogue.is_identity() || staging.copies[2].is_some(), c),
        ];
        let sizes = extra.iter().filter(|it| it.0).map(|it| it.1);
        let passes: Duration = sizes.chain(staging.zeros.iter().map(|_| 0)).map(pass_time).sum();
        let (flops, moved) = (product.flops(), (a + b + c) as f64);
        let seconds = match staging.multiplication.operands.iter().all(has_aligned_rows) {
            true => 3.4e-6 + (flops / 8.4e14).max(moved / 4.5e12),
            false => 4.5e-6 + flops / 1.7e14 + moved / 1.6e12,
        };
        passes + Duration::from_secs_f64(seconds)
    }

    fn build(&self, product: &Product, target: Target<'_>) -> Result<Plan, DeviceError> {
        let (staging, mut calls) = self.suggested(product, target, 1)?;
        let call = calls.pop().unwrap_or_else(|| Call::plain(&staging.multiplication));
        Ok(product.gpu_plan(CublasLaunch::new(product, staging, call, target.gpu)?))
    }

    fn candidates<'a>(
        &'a self,
        product: &'a Product,
        target: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        let (staging, calls) = self.suggested(product, target, MAX_CANDIDATES)?;
        let candidate = |call: Call| {
            let staging = staging.clone();
            Ok(Candidate::new(staging.name(&call)?, move || {
                let launch = CublasLaunch::new(product, staging.clone(), call.clone(), target.gpu)?;
                Ok(product.gpu_plan(launch))
            }))
        };
        calls.into_iter().map(candidate).collect()
    }
}
