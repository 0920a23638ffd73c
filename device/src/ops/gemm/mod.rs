//! Matrix products.

mod cpu;
mod gpu;

use std::any::Any;
use std::sync::Arc;

use super::{Candidate, Numerics, Planned, Problem};
use crate::backend::{MIN_BLAS_WORKSPACE, Op, Progress};
use crate::cpu::Host;
use crate::cuda::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::tensor::{Access, DType, Geometry, Operand, TensorDesc};

/// The largest extent or stride of a matrix, and the largest batch.
pub const MAX_EXTENT: usize = i32::MAX as usize;

/// `c = a·b`, summed in `f32` at least. [`scale`] makes its plan compute `c = alpha·a·b + beta·c`.
///
/// The operands are `a`, `b`, `c`, and scratch memory if the plan asks for it. Each is a row, a matrix or a
/// batch of matrices for which [`is_blas_layout`] holds. A batch of one serves every product, and `c`
/// overlaps neither input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The type of all operands.
    pub dtype: DType,
    /// `a`, `b` and `c`.
    pub operands: [TensorDesc; 3],
    /// What arithmetic is acceptable.
    pub numerics: Numerics,
}

impl Problem for Product {
    fn plan(&self, gpu: Option<&GpuDevice>, memory_limit: usize) -> Result<Planned, DeviceError> {
        let Some(gpu) = gpu else {
            return Ok(self.planned(None));
        };
        let best = gpu::Route::suggested(self, gpu, self.workspace_limit(memory_limit), 1)?.pop();
        Ok(self.planned(Some(best.unwrap_or_else(|| gpu::Route::plain(self)))))
    }

    fn candidates(
        &self,
        gpu: &GpuDevice,
        memory_limit: usize,
        only: Option<&str>,
    ) -> Result<Vec<Candidate>, DeviceError> {
        let routes = gpu::Route::suggested(
            self,
            gpu,
            self.workspace_limit(memory_limit),
            super::MAX_CANDIDATES,
        )?;
        let mut candidates = Vec::new();
        for route in routes {
            let name = route.name()?;
            if only.is_none_or(|only| only == name) {
                let planned = self.planned(Some(route));
                candidates.push(Candidate { name, needs_graph: false, planned });
            }
        }
        Ok(candidates)
    }

    fn operands(&self) -> (DType, Vec<(TensorDesc, Access)>) {
        (
            self.dtype,
            self.operands.into_iter().zip([Access::Read, Access::Read, Access::Update]).collect(),
        )
    }

    fn numerics(&self) -> Numerics {
        self.numerics
    }

    fn settings(&self, memory_limit: usize) -> String {
        format!("gemm workspace {}", self.workspace_limit(memory_limit))
    }
}

impl Product {
    fn planned(&self, route: Option<gpu::Route>) -> Planned {
        let [a, b, c] = self.operands.each_ref().map(|operand| &operand.geometry);
        let flops = 2.0 * c.len() as f64 * Matrices::of(a).columns as f64;
        Planned {
            scratch: route.as_ref().map_or(0, gpu::Route::workspace),
            cost: super::estimate(
                flops,
                (a.len() + b.len() + c.len()) * self.dtype.size(),
                self.dtype,
            ),
            exclusive: false,
            launch_bound: false,
            for_graphs: None,
            op: Arc::new(Gemm {
                name: "gemm",
                alpha: 1.0,
                beta: 0.0,
                bias: false,
                route: route.map(Arc::new),
            }),
        }
    }

    fn workspace_limit(&self, memory_limit: usize) -> usize {
        self.numerics.workspace_limit(32 << 20, memory_limit)
    }
}

/// Sets the factors of a [`Product`]'s plan. They are no part of its key, since they may change with
/// every task. If `beta` is zero, `c` is not read.
pub fn scale(planned: &mut Planned, alpha: f64, beta: f64) {
    if (alpha, beta) != (1.0, 0.0) {
        planned.op = Arc::new(Gemm { alpha, beta, ..Gemm::of(planned) });
    }
}

/// Makes a [`Product`]'s plan that of a linear layer, whose `c` is no batch. With `bias`, an operand
/// between `b` and `c` has a value for each column, which is added to every row.
pub fn make_linear(planned: &mut Planned, bias: bool, accumulate: bool) {
    let beta = f64::from(u8::from(accumulate));
    planned.op = Arc::new(Gemm { name: "linear", beta, bias, ..Gemm::of(planned) });
}

#[derive(Clone)]
struct Gemm {
    name: &'static str,
    alpha: f64,
    /// With a bias, zero or one.
    beta: f64,
    bias: bool,
    route: Option<Arc<gpu::Route>>,
}

impl Gemm {
    fn of(planned: &Planned) -> Self {
        (&*planned.op as &dyn Any).downcast_ref::<Self>().expect("it is a product's plan").clone()
    }

    /// The position of `c` among the operands.
    fn output(&self) -> usize {
        2 + usize::from(self.bias)
    }
}

/// Whether the rows or the columns have no gaps, and no number exceeds [`MAX_EXTENT`].
pub fn is_blas_layout(geometry: &Geometry) -> bool {
    let matrices = Matrices::of(geometry);
    let pitch = matrices.column_pitch().or(matrices.transposed().column_pitch());
    let numbers = |pitch| [pitch, matrices.batch, matrices.rows, matrices.columns];
    geometry.is_empty()
        || pitch.is_some_and(|pitch| numbers(pitch).iter().all(|&n| n <= MAX_EXTENT))
}

/// A geometry of rank one to three, by name. Rank one is a single row.
#[derive(Clone, Copy)]
struct Matrices {
    batch: usize,
    rows: usize,
    columns: usize,
    /// Zero for a batch of one, which is then repeated.
    batch_stride: usize,
    row_stride: usize,
    column_stride: usize,
}

impl Matrices {
    fn of(Geometry { dims, strides }: &Geometry) -> Self {
        let (row, column) = (dims.len().checked_sub(2), dims.len() - 1);
        let batch = dims[..row.unwrap_or(0)].iter().product();
        Self {
            batch,
            rows: row.map_or(1, |row| dims[row]),
            columns: dims[column],
            batch_stride: if batch > 1 { strides[0] } else { 0 },
            row_stride: row.map_or(0, |row| strides[row]),
            column_stride: strides[column],
        }
    }

    fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    /// The leading dimension, if it is column-major.
    fn column_pitch(&self) -> Option<usize> {
        let pitch = if self.columns > 1 { self.column_stride } else { self.rows };
        (self.rows <= 1 || self.row_stride == 1).then_some(pitch.max(self.rows).max(1))
    }
}

impl Op for Gemm {
    fn keeps_to_its_stream(&self) -> bool {
        true
    }

    fn is_inert(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        self.name
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        match host.operands()[0].dtype {
            DType::F64 => cpu::run::<f64>(self, &mut host),
            _ => cpu::run::<f32>(self, &mut host),
        }
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let route = self.route.as_ref().expect("a GPU's planner gives a route");
        // SAFETY: the caller's promise.
        unsafe { route.issue(self, lane, operands) }?;
        Ok(Progress::Issued)
    }

    fn recorded_blas_workspace(&self) -> usize {
        if self.route.as_ref().is_some_and(|route| route.is_plain()) {
            MIN_BLAS_WORKSPACE
        } else {
            0
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::PlanKey;

    #[test]
    fn its_description_keeps_the_words_that_tuning_caches_have_stored() {
        let numerics = Numerics { tf32: true, deterministic: false };
        let desc = |dims: &[usize]| TensorDesc {
            geometry: Geometry::channels_last(dims),
            aligned: dims[0] != 3,
        };
        let product = Product {
            dtype: DType::F32,
            operands: [[2, 3], [3, 4], [2, 4]].map(|dims| desc(&dims)),
            numerics,
        };
        assert_eq!(
            PlanKey::Gemm(product).describe(1 << 20),
            "gemm workspace 131072; f32 tf32; 2,3 by 3,1; 3,4 by 4,1 unaligned; 2,4 by 4,1"
        );
    }
}
