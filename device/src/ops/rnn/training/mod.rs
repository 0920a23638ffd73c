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
mod route;
mod stage;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use self::route::Route;
use super::places::Places;
pub use super::places::retains;
use super::{Presence, Purpose, Rnn, Role, cpu};
use crate::backend::{GpuDevice, GpuLane, Op, Progress};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::plan::{Algorithm, Plan, Target};
use crate::tensor::{DType, Geometry, Operand};

pub(super) fn cpu_plan(rnn: &Rnn) -> Plan {
    Plan::new(Arc::new(Forward { rnn: rnn.clone(), route: None }), 0, rnn.cost())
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
        let route = Route::new(rnn, gpu)?;
        let scratch = route.forward_scratch;
        Ok(Plan::new(
            Arc::new(Forward { rnn: rnn.clone(), route: Some(route) }),
            scratch,
            rnn.cost(),
        ))
    }
}

/// The forward task's op. The ops of the backward tasks are derived from it without further
/// planning.
pub struct Forward {
    rnn: Rnn,
    route: Option<Route>,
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
        let len = match &self.route {
            Some(route) => route.reserve.div_ceil(dtype.size()),
            None => cpu::reserve_len(&self.rnn),
        };
        (dtype, Geometry::contiguous(&[len]))
    }

    /// Returns the plan of the task that propagates gradients from the results to the input and the
    /// initial states. `gradients` says which roles have a gradient operand, and the weights must
    /// have none.
    pub fn backward_data(self: &Arc<Self>, gradients: [bool; 7]) -> Plan {
        let scratch = self.route.as_ref().map_or(0, |route| route.data_scratch);
        self.backward(Goal::Data, gradients, scratch)
    }

    /// Returns the plan of the task that computes the weights' `gradient`. It follows the task of
    /// [`Forward::backward_data`], and has no other gradient operand.
    pub fn backward_weights(self: &Arc<Self>, gradient: Presence) -> Plan {
        let scratch = self.route.as_ref().map_or(0, |route| route.weights_scratch(gradient));
        self.backward(Goal::Weights, Role::ALL.map(|role| role == Role::Weights), scratch)
    }

    fn backward(self: &Arc<Self>, goal: Goal, gradients: [bool; 7], scratch: usize) -> Plan {
        let places = Places::of_backward(&self.rnn, gradients);
        Plan::new(
            Arc::new(Backward { forward: self.clone(), goal, places }),
            scratch,
            self.rnn.cost(),
        )
    }

    fn task<'a>(&'a self, places: &'a Places, operands: &'a [Operand]) -> gpu::Task<'a> {
        let route = self.route.as_ref().expect("a GPU's planner gives a route");
        gpu::Task { route, rnn: &self.rnn, places, operands }
    }
}

impl Op for Forward {
    fn name(&self) -> &str {
        "rnn training"
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        cpu::forward(&self.rnn, &Places::of_forward(&self.rnn), &mut host);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.task(&Places::of_forward(&self.rnn), operands).forward(lane) }?;
        Ok(Progress::Issued)
    }
}

#[derive(Clone, Copy)]
enum Goal {
    Data,
    Weights,
}

struct Backward {
    forward: Arc<Forward>,
    goal: Goal,
    places: Places,
}

impl Op for Backward {
    fn name(&self) -> &str {
        match self.goal {
            Goal::Data => "rnn backward data",
            Goal::Weights => "rnn backward weights",
        }
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        match self.goal {
            Goal::Data => cpu::backward_data(&self.forward.rnn, &self.places, &mut host),
            Goal::Weights => cpu::backward_weights(&self.forward.rnn, &self.places, &mut host),
        }
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let task = self.forward.task(&self.places, operands);
        match self.goal {
            // SAFETY: the caller's promise.
            Goal::Data => unsafe { task.backward_data(lane) },
            // SAFETY: the caller's promise.
            Goal::Weights => unsafe { task.backward_weights(lane) },
        }?;
        Ok(Progress::Issued)
    }
}
