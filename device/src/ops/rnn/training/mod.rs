//! The three tasks that train a recurrent network, which share one plan and one reserve space.
//!
//! | task | operands, before any scratch memory |
//! |---|---|
//! | forward | those of [`Rnn`], the reserve space, and with dropout its state |
//! | backward | those that the run [`retains`], the reserve space, and the gradients by [`Role`] |
//!
//! A dropout state is two contiguous `i64`: the seed and the number of runs since seeding. A
//! gradient has the shape of its role, and is added to its operand if that is declared
//! [`Access::Update`](crate::Access::Update).

mod gpu;
mod layout;
mod stage;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use self::layout::TrainingLayout;
use super::operand_indices::OperandIndices;
pub use super::operand_indices::retains;
use super::{Presence, Purpose, Rnn, Role, cpu};
use crate::backend::{GpuDevice, GpuLane, Op, Progress};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::plan::{Algorithm, Plan, Target};
use crate::tensor::{DType, Geometry, Operand};

pub(super) fn cpu_plan(rnn: &Rnn) -> Plan {
    Plan::new(Arc::new(Forward { rnn: rnn.clone(), layout: None }), 0, rnn.cost())
}

/// Trains any network on a GPU with cuDNN.
pub(super) struct CudnnTraining;

impl Algorithm<Rnn> for CudnnTraining {
    fn name(&self) -> &'static str {
        "cuDNN"
    }

    fn supports(&self, rnn: &Rnn, _: &GpuDevice) -> bool {
        rnn.purpose != Purpose::Inference
    }

    fn estimate(&self, rnn: &Rnn, _: &GpuDevice) -> Duration {
        rnn.cost()
    }

    fn build(&self, rnn: &Rnn, Target { gpu, .. }: Target<'_>) -> Result<Plan, DeviceError> {
        let layout = TrainingLayout::new(rnn, gpu)?;
        let scratch = layout.forward_scratch;
        Ok(Plan::new(
            Arc::new(Forward { rnn: rnn.clone(), layout: Some(layout) }),
            scratch,
            rnn.cost(),
        ))
    }
}

/// The forward task's op. The ops of the backward tasks are derived from it without further
/// planning.
pub struct Forward {
    rnn: Rnn,
    layout: Option<TrainingLayout>,
}

impl Forward {
    /// # Panics
    /// If `plan` is not the plan of an [`Rnn`] for training.
    pub fn of(plan: &Plan) -> Arc<Self> {
        let op: Arc<dyn Any + Send + Sync> = plan.op.clone();
        op.downcast().expect("a run for training is planned as a forward task")
    }

    /// Returns the description of the run.
    pub fn rnn(&self) -> &Rnn {
        &self.rnn
    }

    /// Returns the dtype and the number of elements of the reserve space.
    pub fn reserve(&self) -> (DType, Geometry) {
        let dtype = if self.rnn.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let len = match &self.layout {
            Some(layout) => layout.reserve.div_ceil(dtype.size()),
            None => cpu::reserve_len(&self.rnn),
        };
        (dtype, Geometry::contiguous(&[len]))
    }

    /// Returns the plan of the task that propagates gradients from the results to the input and the
    /// initial states. `gradients` says which roles have a gradient operand, and the weights must
    /// have none.
    pub fn backward_data(self: &Arc<Self>, gradients: [bool; 7]) -> Plan {
        let scratch = self.layout.as_ref().map_or(0, |layout| layout.data_scratch);
        self.backward(BackwardPass::Data, gradients, scratch)
    }

    /// Returns the plan of the task that computes the weights' `gradient`. It follows the task of
    /// [`Forward::backward_data`], and has no other gradient operand.
    pub fn backward_weights(self: &Arc<Self>, gradient: Presence) -> Plan {
        let scratch = self.layout.as_ref().map_or(0, |layout| layout.weights_scratch(gradient));
        self.backward(BackwardPass::Weights, Role::ALL.map(|role| role == Role::Weights), scratch)
    }

    fn backward(
        self: &Arc<Self>,
        pass: BackwardPass,
        gradients: [bool; 7],
        scratch: usize,
    ) -> Plan {
        let indices = OperandIndices::of_backward(&self.rnn, gradients);
        Plan::new(
            Arc::new(Backward { forward: self.clone(), pass, indices }),
            scratch,
            self.rnn.cost(),
        )
    }

    fn task<'a>(&'a self, indices: &'a OperandIndices, operands: &'a [Operand]) -> gpu::Task<'a> {
        let layout = self.layout.as_ref().expect("a plan for a GPU has a layout");
        gpu::Task { layout, rnn: &self.rnn, indices, operands }
    }
}

impl Op for Forward {
    fn name(&self) -> &str {
        "rnn training"
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        cpu::forward(&self.rnn, &OperandIndices::of_forward(&self.rnn), &mut host);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller meets this function's contract.
        unsafe { self.task(&OperandIndices::of_forward(&self.rnn), operands).forward(lane) }?;
        Ok(Progress::Issued)
    }
}

#[derive(Clone, Copy)]
enum BackwardPass {
    Data,
    Weights,
}

struct Backward {
    forward: Arc<Forward>,
    pass: BackwardPass,
    indices: OperandIndices,
}

impl Op for Backward {
    fn name(&self) -> &str {
        match self.pass {
            BackwardPass::Data => "rnn backward data",
            BackwardPass::Weights => "rnn backward weights",
        }
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        match self.pass {
            BackwardPass::Data => cpu::backward_data(&self.forward.rnn, &self.indices, &mut host),
            BackwardPass::Weights => {
                cpu::backward_weights(&self.forward.rnn, &self.indices, &mut host)
            }
        }
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let task = self.forward.task(&self.indices, operands);
        match self.pass {
            // SAFETY: the caller meets this function's contract.
            BackwardPass::Data => unsafe { task.backward_data(lane) },
            // SAFETY: the caller meets this function's contract.
            BackwardPass::Weights => unsafe { task.backward_weights(lane) },
        }?;
        Ok(Progress::Issued)
    }
}
