//! Kernels that the caller writes in CUDA C.
#![allow(unsafe_code, reason = "declares the contract of a launch")]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpulanes_device::kernel::{KernelSlot, LaunchConfig, Source};
use gpulanes_device::ops::user::{self, Argument, UserKernel};
use gpulanes_device::{Access, LaneKind};
use smallvec::SmallVec;

use crate::devices::Core;
use crate::error::check_at_most;
use crate::submit::{AttemptError, Body, Caller, Name, TaskSpec, Work, submit_methods};
use crate::{Completion, Error, Scope, Tensor};

/// A kernel that has been compiled for one runtime's GPU. See [`Scope::compile`].
#[derive(Clone)]
pub struct Kernel {
    core: Arc<Core>,
    compiled: Arc<UserKernel>,
}

/// A number that a kernel can take: `i32`, `u32`, `i64`, `u64`, `f32` or `f64`. No other type can
/// implement it.
pub trait KernelNumber: sealed::Sealed {}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! numbers {
    ($($rust:ty),*) => {$(
        impl sealed::Sealed for $rust {}
        impl KernelNumber for $rust {}
    )*};
}
numbers!(i32, u32, i64, u64, f32, f64);

impl Scope {
    /// Compiles CUDA C that includes no header, and finds the `extern "C" __global__` function `name`.
    /// A failure has the compiler's message. The CPU device refuses it.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// # let rt = gpulanes::Runtime::builder().build()?;
    /// let source = r#"extern "C" __global__ void scale(float *x, float by) { x[threadIdx.x] *= by; }"#;
    /// let scale = rt.compile(source, "scale").submit()?;
    /// let x = rt.upload([1f32, 2.0, 3.0], [3])?;
    /// // SAFETY: each of three threads updates one element of `x`.
    /// unsafe { rt.launch(&scale, [1, 1, 1], [3, 1, 1]) }.updates(&x).number(2f32).submit()?;
    /// assert_eq!(x.read::<f32>().wait()?, [2.0, 4.0, 6.0]);
    /// # Ok(()) }
    /// ```
    pub fn compile(&self, source: &str, name: &str) -> Compile {
        Compile {
            scope: self.clone(),
            source: Arc::new(Source::verbatim(name.into(), source.into())),
            slot: KernelSlot::default(),
        }
    }

    /// Runs `kernel` as a task, in a `grid` of blocks that have `block` threads. Its arguments are
    /// declared next, in order: a tensor is the address of its first element. It can be recorded.
    ///
    /// # Safety
    /// With the arguments that are declared, the kernel reads only the tensors' elements, writes only
    /// those declared written, and writes every element of one that is declared overwritten.
    pub unsafe fn launch(&self, kernel: &Kernel, grid: [u32; 3], block: [u32; 3]) -> Launch {
        let op = user::Launch {
            kernel: kernel.compiled.clone(),
            config: LaunchConfig::new(grid, block),
            arguments: Vec::new(),
        };
        Launch {
            scope: self.clone(),
            kernel: kernel.clone(),
            op,
            operands: SmallVec::new(),
            cost: None,
        }
    }
}

/// A kernel that is yet to be compiled. See [`Scope::compile`].
#[derive(Clone)]
#[must_use = "it does nothing until it is submitted"]
pub struct Compile {
    scope: Scope,
    source: Arc<Source>,
    slot: KernelSlot,
}

impl Compile {
    submit_methods!(Kernel);
}

impl Work for Compile {
    type Output = Kernel;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, _: Caller) -> Result<Kernel, AttemptError> {
        let compiled = Arc::new(self.scope.device().compile(&self.source, &mut self.slot)?.into());
        Ok(Kernel { core: self.scope.core.clone(), compiled })
    }
}

/// One run of a [`Kernel`]. See [`Scope::launch`].
#[derive(Clone)]
#[must_use = "it does nothing until it is submitted"]
pub struct Launch {
    scope: Scope,
    kernel: Kernel,
    op: user::Launch,
    operands: SmallVec<[(Tensor, Access); 4]>,
    cost: Option<Duration>,
}

impl Launch {
    /// Passes a tensor that the kernel only reads.
    pub fn reads(self, tensor: &Tensor) -> Self {
        self.pass(tensor, Access::Read)
    }

    /// Passes a tensor that the kernel writes all of, without reading what it held.
    pub fn overwrites(self, tensor: &Tensor) -> Self {
        self.pass(tensor, Access::Overwrite)
    }

    /// Passes a tensor that the kernel reads and writes.
    pub fn updates(self, tensor: &Tensor) -> Self {
        self.pass(tensor, Access::Update)
    }

    /// Passes a number.
    pub fn number<T: KernelNumber>(mut self, number: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&number));
        self.op.arguments.push(Argument::Number(bytes, size_of::<T>()));
        self
    }

    /// Sets the bytes of dynamic shared memory for each block, up to 48 KiB.
    pub fn shared_memory(mut self, bytes: u32) -> Self {
        self.op.config.shared_memory = bytes;
        self
    }

    /// See [`Custom::cost`](super::Custom::cost).
    pub fn cost(self, cost: Duration) -> Self {
        Self { cost: Some(cost), ..self }
    }

    submit_methods!(Completion);

    fn pass(mut self, tensor: &Tensor, access: Access) -> Self {
        self.op.arguments.push(Argument::Pointer(self.operands.len()));
        self.operands.push((tensor.clone(), access));
        self
    }

    fn check(&self) -> Result<(), Error> {
        let (code, LaunchConfig { grid, block, .. }) = (&self.op.kernel.code, self.op.config);
        let name = code.name();
        self.scope.check_owns(name, "the kernel", &self.kernel.core)?;
        let threads: u128 = block.iter().map(|&extent| u128::from(extent)).product();
        if !(1..=1024).contains(&threads)
            || block[2] > 64
            || grid[0] > i32::MAX as u32
            || grid[1].max(grid[2]) > 65_535
        {
            return Err(Error::setting(
                name,
                format_args!("no GPU takes a grid of {grid:?} blocks that have {block:?} threads"),
            ));
        }
        check_at_most(name, "the shared memory", self.op.config.shared_memory.into(), 48 << 10)?;
        let sizes = self.op.arguments.iter().map(Argument::size);
        code.check_arguments(sizes).map_err(|problem| Error::setting(name, problem))
    }
}

impl Work for Launch {
    type Output = Completion;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Completion, AttemptError> {
        self.check()?;
        let mut spec = TaskSpec::new(&self.scope, self.op.kernel.code.name());
        for (index, (tensor, access)) in self.operands.iter().enumerate() {
            spec.uses(Name::Index(index), tensor, *access);
        }
        let body = Body::new(Arc::new(self.op.clone()), LaneKind::Compute, self.cost);
        Ok(spec.admit(body, caller)?.completion(&spec))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.compiled.code.name()).finish()
    }
}

impl fmt::Debug for Compile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Compile").field(&self.source.name()).finish()
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Launch").field(&self.kernel).finish()
    }
}
