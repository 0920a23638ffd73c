//! One element-wise pass that another op runs as part of its own task, on a GPU.

use super::loop_nest::LoopNest;
use super::source::Spec;
use super::{Place, Sink, Source, gpu};
use crate::backend::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::expr::Expr;
use crate::kernel::Kernel;
use crate::ops::formula::Formula;
use crate::tensor::{DType, Geometry};

/// An expression with its kernel, for operands of fixed layouts.
pub(crate) struct Map {
    nest: LoopNest,
    kernel: Kernel,
}

impl Map {
    /// Compiles `expression`, whose variables are indices of `inputs`. The inputs broadcast to the
    /// output's shape. It returns `None` if the output is empty.
    pub(crate) fn new(
        gpu: &GpuDevice,
        expression: &Expr<usize>,
        inputs: &[(DType, Geometry)],
        (dtype, output): (DType, Geometry),
        accumulate: bool,
    ) -> Result<Option<Self>, DeviceError> {
        let (formula, numbers) = Formula::of_expression(inputs.len(), expression);
        let source =
            |(index, &(dtype, geometry))| Source::from(Place::operand(index, dtype, geometry));
        let sources = Vec::from_iter(inputs.iter().enumerate().map(source));
        let sink = Sink { place: Place::operand(inputs.len(), dtype, output), accumulate };
        let nest = LoopNest::new(&formula, &numbers, &output.dims, &[], &sources, &[Some(sink)]);
        nest.map(|nest| Ok(Self { kernel: gpu.kernels().get(&Spec::of(&nest))?, nest })).transpose()
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with the inputs and then the output at
    /// `addresses`. Each input is the output itself or disjoint from it.
    pub(crate) unsafe fn issue(
        &self,
        lane: &GpuLane,
        addresses: &[usize],
    ) -> Result<(), DeviceError> {
        let address = |place: &Place| addresses[place.operand.expect("a map has no temporaries")];
        // SAFETY: the caller meets this function's contract.
        unsafe { gpu::issue(&self.nest, &self.kernel, lane, address) }
    }
}
