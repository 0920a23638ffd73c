//! Tasks whose body is the caller's own code.

mod cpu;
mod cuda;
mod op;

use std::time::Duration;

pub use cpu::CpuTask;
pub use cuda::CudaTask;
use gpulanes_device::{Access, LaneKind};
pub use op::{BodyError, CustomOp, OperandInfo};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::submit::{AttemptError, Body, Caller, Name, TaskSpec, Work, submit_methods};
use crate::{Completion, Error, Scope, Tensor};

/// One task of a [`CustomOp`]. See [`Scope::custom`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Custom {
    scope: Scope,
    op: CustomOp,
    operands: SmallVec<[(Tensor, Access); 4]>,
    scratch: usize,
    cost: Option<Duration>,
}

impl Scope {
    /// Runs `op` on the operands that are declared next. The body finds each by its index in the
    /// order of declaration. An operand that is written must not overlap any other.
    ///
    /// ```
    /// use gpulanes::ops::CustomOp;
    /// use gpulanes::{DType, DeviceKind, Runtime};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let square = CustomOp::new("square").on_cpu(|mut task| {
    ///     let (input, output) = (task.read::<f32>(0)?, task.write::<f32>(1)?);
    ///     output.iter_mut().zip(input).for_each(|(y, x)| *y = x * x);
    ///     Ok(())
    /// });
    /// let rt = Runtime::builder().device(DeviceKind::Cpu).build()?;
    /// let x = rt.upload([1f32, 2.0, 3.0], [3])?;
    /// let y = rt.empty(DType::F32, [3]).submit()?;
    /// rt.custom(&square).reads(&x).overwrites(&y).submit()?;
    /// assert_eq!(y.read::<f32>().wait()?, [1.0, 4.0, 9.0]);
    /// # Ok(()) }
    /// ```
    pub fn custom(&self, op: &CustomOp) -> Custom {
        Custom {
            scope: self.clone(),
            op: op.clone(),
            operands: SmallVec::new(),
            scratch: 0,
            cost: None,
        }
    }

    /// Runs `body` once on a thread of the [host device](Self::on_host), after the tasks that it
    /// depends on have finished. The body may take long or block on I/O without blocking a lane of
    /// another device.
    ///
    /// Declare the task's operands next, as for [`custom`](Self::custom). The task reads tensors of
    /// any device, and writes those of the host device, which tasks on any device can read in turn.
    /// This call fails only in a recording, or if the host device cannot start.
    ///
    /// ```
    /// use gpulanes::ops::CpuTask;
    /// use gpulanes::{DType, Runtime};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let (rt, text) = (Runtime::builder().build()?, String::from("1.5"));
    /// let parsed = rt.on_host()?.empty(DType::F32, [1]).submit()?;
    /// let parse = move |mut task: CpuTask| Ok(task.write::<f32>(0)?.fill(text.parse()?));
    /// rt.host_task("parse", parse)?.overwrites(&parsed).submit()?;
    /// assert_eq!(rt.add(&parsed, &parsed).submit()?.read::<f32>().wait()?, [3.0]);
    /// # Ok(()) }
    /// ```
    pub fn host_task(
        &self,
        name: impl Into<String>,
        body: impl FnOnce(CpuTask<'_>) -> Result<(), BodyError> + Send + 'static,
    ) -> Result<Custom, Error> {
        let body = Mutex::new(Some(body));
        let op = CustomOp::new(name).on_cpu(move |task| {
            let body = body.lock().take();
            body.ok_or("a host task runs once, and a clone of this one has run")?(task)
        });
        Ok(self.on_host()?.custom(&op))
    }
}

impl Custom {
    /// Declares an operand that the body only reads.
    pub fn reads(self, tensor: &Tensor) -> Self {
        self.declare(tensor, Access::Read)
    }

    /// Declares an operand that the body writes all of, without reading what it held.
    pub fn overwrites(self, tensor: &Tensor) -> Self {
        self.declare(tensor, Access::Overwrite)
    }

    /// Declares an operand that the body reads and writes.
    pub fn updates(self, tensor: &Tensor) -> Self {
        self.declare(tensor, Access::Update)
    }

    /// Gives the body this much memory of its own from the pool, aligned to 256 bytes.
    pub fn scratch(mut self, bytes: usize) -> Self {
        self.scratch = bytes;
        self
    }

    /// Sets roughly how long the task takes on the device. No unrelated work is queued behind a
    /// long task.
    ///
    /// Without a cost, the op's tasks count as long until one has been timed, and afterwards as
    /// taking the measured time.
    pub fn cost(mut self, cost: Duration) -> Self {
        self.cost = Some(cost);
        self
    }

    submit_methods!(Completion);

    fn declare(mut self, tensor: &Tensor, access: Access) -> Self {
        self.operands.push((tensor.clone(), access));
        self
    }

    fn check(&self) -> Result<(), Error> {
        let (name, is_gpu) = (self.op.name(), self.scope.device().is_gpu());
        self.op.check_has_body(is_gpu)?;
        let has_gaps = |(tensor, _): &(Tensor, _)| !is_gpu && !tensor.geometry().is_dense();
        match self.operands.iter().position(has_gaps) {
            Some(index) => {
                let tensor = &self.operands[index].0;
                let problem = format_args!(
                    "operand {index}, {tensor:?}, has gaps and cannot be a slice; copy it first"
                );
                Err(Error::shape(name, problem))
            }
            None => Ok(()),
        }
    }
}

impl Work for Custom {
    type Output = Completion;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Completion, AttemptError> {
        self.check()?;
        let mut spec = TaskSpec::new(&self.scope, self.op.name());
        for (index, (tensor, access)) in self.operands.iter().enumerate() {
            spec.uses(Name::Index(index), tensor, *access);
        }
        let body = Body {
            scratch: self.scratch,
            unrecordable: (!self.op.is_recordable())
                .then_some("make its op with `CustomOp::recordable`"),
            ..Body::new(self.op.as_op(), LaneKind::Compute, self.cost)
        };
        Ok(spec.admit(body, caller)?.completion(&spec))
    }
}
