//! Kernels that a user has written in CUDA C.

use std::ffi::CString;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::backend::{Op, Progress, Timing};
use crate::cpu::Host;
use crate::cuda::{Function, GpuLane, argument};
use crate::error::DeviceError;
use crate::planner::{Answer, Planner};
use crate::tensor::Operand;

/// A compiled kernel.
pub struct Kernel {
    /// As the source spells it.
    pub name: String,
    /// The bytes of each parameter, if the driver can tell.
    pub parameters: Option<Vec<usize>>,
    /// Only dropping takes it.
    function: Option<Function>,
    timing: Timing,
    planner: Planner,
}

impl Kernel {
    /// Has the planner compile `source`, and find the kernel `name` in it.
    pub(crate) fn compile(planner: &Planner, source: Arc<str>, name: String) -> Answer<Arc<Self>> {
        let for_drop = planner.clone();
        planner.ask_gpu(move |gpu| {
            let module = gpu.compile(&source)?;
            let missing = || {
                DeviceError::Unsupported(format!(
                    "the source has no `extern \"C\" __global__` function {name:?}"
                ))
            };
            let function = module.function(&CString::new(&*name).map_err(|_| missing())?).map_err(
                |error| match error {
                    DeviceError::Call { .. } => missing(),
                    _ => error,
                },
            )?;
            Ok(Arc::new(Self {
                parameters: function.parameters()?,
                name,
                function: Some(function),
                timing: Timing::default(),
                planner: for_drop,
            }))
        })
    }
}

impl Drop for Kernel {
    /// Unloading a module may wait for the device.
    fn drop(&mut self) {
        let function = self.function.take();
        self.planner.delegate(move |_| drop(function));
    }
}

/// One argument of a launch.
#[derive(Clone, Copy, Debug)]
pub enum Argument {
    /// The address of the operand with this index.
    Pointer(usize),
    /// A number, in as many of the first bytes as the second field says.
    Number([u8; 8], usize),
}

/// One launch of a kernel, whose safety its author has vouched for.
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub kernel: Arc<Kernel>,
    /// The blocks along each axis, and the threads of each.
    pub shape: [[u32; 3]; 2],
    /// The bytes of dynamic shared memory.
    pub shared_memory: u32,
    /// One for each parameter.
    pub arguments: Vec<Argument>,
}

impl Op for Launch {
    fn keeps_to_its_stream(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        &self.kernel.name
    }

    fn run_on_cpu(&self, _: Host<'_>) -> Result<(), DeviceError> {
        Err(DeviceError::Unsupported("a CUDA kernel cannot run on the CPU".into()))
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        if self.shape[0].contains(&0) {
            return Ok(Progress::Issued);
        }
        let word = |argument: &Argument| match *argument {
            Argument::Pointer(index) => operands[index].address as u64,
            Argument::Number(bytes, _) => u64::from_ne_bytes(bytes),
        };
        let words: SmallVec<[_; 8]> = self.arguments.iter().map(word).collect();
        let mut arguments: SmallVec<[_; 8]> = words.iter().map(argument).collect();
        let function = self.kernel.function.as_ref().expect("only dropping takes it");
        // SAFETY: the caller's promise and the author's. The task keeps this op until it has finished.
        unsafe {
            function.launch_grid(lane.raw_stream(), self.shape, self.shared_memory, &mut arguments)
        }?;
        Ok(Progress::Issued)
    }

    fn timing(&self) -> Option<&Timing> {
        Some(&self.kernel.timing)
    }
}
