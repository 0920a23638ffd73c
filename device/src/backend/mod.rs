//! What the scheduler needs from a device and from an op, and the two devices that provide it.
#![allow(unsafe_code, reason = "declares the contracts of issuing work")]

mod cpu;
mod gpu;
mod gpu_lane;

use std::any::Any;
use std::hash::{BuildHasher, Hash};
use std::time::{Duration, Instant};

pub use self::cpu::CpuDevice;
pub use self::gpu::{GpuDevice, GpuSettings};
pub use self::gpu_lane::GpuLane;
use crate::cpu::Host;
pub use crate::cuda::EVENTS_PER_LANE;
use crate::error::DeviceError;
pub use crate::memory::Memory;
use crate::sync::{AtomicU64, Ordering};
use crate::tensor::{DType, Geometry, Operand, View};

/// With this many bytes of workspace, no cuBLAS routine fails for lack of workspace.
pub const MIN_BLAS_WORKSPACE: usize = 16 << 10;

/// How many lanes a device has. They are numbered in the order of [`Role`].
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    /// The lanes that run kernels of any priority.
    pub compute: usize,
    /// The lanes that run only urgent kernels.
    pub reserved: usize,
}

/// The kind of work that a lane runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The lane runs kernels of any priority.
    Compute,
    /// The lane runs only urgent kernels, on a stream of the highest priority.
    Reserved,
    /// The lane runs transfers to and from the host.
    Copy,
}

impl Lanes {
    /// The number of lanes for transfers to and from the host. With two, one huge transfer does not
    /// block the others.
    pub const COPY: usize = 2;
    /// The maximum number of lanes that run kernels: the scheduler keeps a bit for each lane in one
    /// word.
    pub const MAX_COMPUTE: usize = u64::BITS as usize - Self::COPY;

    /// Returns the number of lanes that run kernels.
    pub fn for_kernels(self) -> usize {
        self.compute + self.reserved
    }

    /// Returns the number of lanes of all roles together.
    pub fn total(self) -> usize {
        self.for_kernels() + Self::COPY
    }

    /// Returns the number of lanes that have `role`.
    pub fn of(self, role: Role) -> usize {
        match role {
            Role::Compute => self.compute,
            Role::Reserved => self.reserved,
            Role::Copy => Self::COPY,
        }
    }

    /// Returns the role of the lane with this number.
    pub fn role(self, lane: usize) -> Role {
        match lane {
            _ if lane < self.compute => Role::Compute,
            _ if lane < self.for_kernels() => Role::Reserved,
            _ => Role::Copy,
        }
    }
}

/// A device as the scheduler sees it. It is dropped after its streams and its memory.
pub trait Backend: Send + Sync + 'static {
    /// Returns the device's name as it is shown to users.
    fn name(&self) -> String;

    /// Returns the pool's memory limit for when the user sets none.
    fn default_memory_limit(&self) -> usize;

    /// The unit in which memory is mapped.
    fn page_size(&self) -> usize;

    /// Reserves `bytes` of address space, without mapping any memory.
    fn reserve(&self, bytes: usize) -> Result<Box<dyn Memory>, DeviceError>;

    /// Makes a stream for each lane.
    fn open_streams(&self, lanes: Lanes) -> Result<Vec<Box<dyn Stream>>, DeviceError>;

    /// Whether a task has already run by the time that its launch returns.
    fn is_synchronous(&self) -> bool {
        false
    }

    /// Whether [`Stream::launch_together`] is faster than a launch for each task.
    fn can_share_launches(&self) -> bool {
        false
    }

    /// Runs `body`, during which the calling thread may drive a stream without being attached to it. The
    /// thread is left as it was found.
    fn on_this_thread(&self, body: &mut dyn FnMut()) -> Result<(), DeviceError> {
        body();
        Ok(())
    }

    /// Calibrates the device's clock against the host's. It must be called before
    /// [`Stream::stamp`], and may block.
    fn set_clock(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Returns this device as a GPU, if it is one.
    fn as_gpu(&self) -> Option<&GpuDevice> {
        None
    }
}

/// How far a launch got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The whole task is on the stream.
    Issued,
    /// The task is on the stream up to this point. Record an event, then resume from there.
    Until(usize),
    /// The lane has no room for more of the task until one of its events has been seen to finish.
    Blocked,
}

/// One of several tasks that are launched together.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// The task's op, which has an [`Op::share_key`].
    pub op: &'a dyn Op,
    /// The task's operands.
    pub operands: &'a [Operand],
}

/// An in-order queue of work, driven by one thread at a time. No method waits for the device.
pub trait Stream: Send {
    /// Prepares the calling thread to drive this stream.
    fn attach(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Puts `op` on the stream. `resume` is zero, or what [`Progress::Until`] last said.
    ///
    /// # Safety
    /// The operands are those that the op's documentation asks for. They lie in mapped memory until
    /// the work has finished, and stream order or events separate it from every other access to
    /// them, except that reads may overlap reads.
    unsafe fn launch(
        &mut self,
        op: &dyn Op,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError>;

    /// Puts up to [`MAX_SHARED_TASKS`](crate::kernel::MAX_SHARED_TASKS) tasks on the stream, in as few
    /// launches as it can. It stores the error of a task that fails in its entry of `outcomes`, and returns
    /// how many tasks shared a launch.
    ///
    /// # Safety
    /// As for [`Stream::launch`], for each task. They may run in any order, and at the same time.
    unsafe fn launch_together(
        &mut self,
        tasks: &[Launch<'_>],
        outcomes: &mut [Result<(), DeviceError>],
    ) -> usize {
        for (task, outcome) in tasks.iter().zip(outcomes) {
            // SAFETY: the caller meets this function's contract.
            *outcome = unsafe { self.launch(task.op, task.operands, 0) }.map(drop);
        }
        0
    }

    /// Fills a dense view with one-bits, which are NaN in every dtype.
    ///
    /// # Safety
    /// As for [`Stream::launch`], with `view` written.
    unsafe fn poison(&mut self, view: &View) -> Result<(), DeviceError>;

    /// Enqueues a timestamp: the device records the time at which it reaches this point of the
    /// stream.
    fn stamp(&mut self) -> Result<(), DeviceError>;

    /// Removes and returns the oldest timestamp. An event after it must have been seen to finish.
    fn take_stamp(&mut self) -> Result<Instant, DeviceError>;

    /// Records this lane's `event` after all the work that is on the stream now.
    fn record(&mut self, event: usize) -> Result<(), DeviceError>;

    /// Makes later work on this stream wait for the latest record of another lane's `event`.
    fn wait(&mut self, lane: usize, event: usize) -> Result<(), DeviceError>;

    /// Returns whether the work before this lane's `event` has finished. Events are polled in the
    /// order in which they were recorded, each until this first returns `true`.
    fn is_finished(&mut self, event: usize) -> Result<bool, DeviceError>;
}

/// The body of a task. Built-in and custom ops both implement it.
pub trait Op: Any + Send + Sync {
    /// Returns the op's name for error messages.
    fn name(&self) -> &str;

    /// Returns the name of the algorithm that the op runs on a GPU, if it has several. Profiles
    /// show it.
    fn algorithm(&self) -> Option<String> {
        None
    }

    /// Does the work, on the calling thread.
    fn run_on_cpu(&self, host: Host<'_>) -> Result<(), DeviceError>;

    /// Enqueues the work on the lane's stream and nowhere else, touching only `operands`.
    ///
    /// # Safety
    /// As for [`Stream::launch`], on the thread attached to `lane`.
    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError>;

    /// The bytes of workspace that the lane's cuBLAS handle needs while this op is recorded.
    fn recorded_blas_workspace(&self) -> usize {
        0
    }

    /// Returns whether the op's GPU work uses only the lane's stream, so that it can share a stream
    /// capture with the ops that follow. A wrong `true` adds needless edges to a graph, and a wrong
    /// `false` makes the capture slower.
    fn is_single_stream(&self) -> bool {
        false
    }

    /// Returns whether the op may be dropped late, and even under the admission lock. A submitting
    /// thread then drops it, so the reference count of an op that many tasks share stays in one
    /// core's cache.
    fn allows_deferred_drop(&self) -> bool {
        false
    }

    /// Returns a number that is equal for tasks which are likely to launch the same kernels on the same
    /// grids. Unequal tasks with equal numbers cost only time.
    ///
    /// An op that has such a number enqueues nothing but built-in kernels, through its lane's
    /// [`LaunchStream`](crate::kernel::LaunchStream), and all of them in one call.
    fn share_key(&self, _operands: &[Operand]) -> Option<u64> {
        None
    }

    /// Returns whether only a lane's worker may issue the op, and not a thread that waits for its task.
    fn needs_worker(&self) -> bool {
        false
    }

    /// Returns where the scheduler keeps the measured cost of an op that is submitted without a
    /// cost.
    fn timing(&self) -> Option<&Timing> {
        None
    }
}

/// Returns an [`Op::share_key`] that stands for `parts`.
pub(crate) fn share_key_of(parts: impl Hash) -> u64 {
    fnv::FnvBuildHasher::default().hash_one(parts)
}

/// Estimates a task's time on a current GPU. The scheduler only needs to tell short tasks from long
/// ones.
pub(crate) fn estimate_cost(flops: f64, bytes: usize, dtype: DType) -> Duration {
    const LAUNCH: f64 = 3e-6;
    const BYTES_PER_SECOND: f64 = 1e12;
    let flops_per_second = match dtype {
        DType::F16 | DType::BF16 => 100e12,
        _ => 15e12,
    };
    let seconds = LAUNCH + flops / flops_per_second + bytes as f64 / BYTES_PER_SECOND;
    Duration::from_secs_f64(seconds.min(3600.0))
}

/// Estimates the time of a copy or a sum that writes `output`.
pub fn elementwise_cost(dtype: DType, output: &Geometry) -> Duration {
    estimate_cost(0.0, 3 * output.len() * dtype.size(), dtype)
}

/// The measured cost of an op that declares none. The op keeps it and the scheduler updates it.
#[derive(Debug, Default)]
pub struct Timing {
    /// Zero means that the op has not been measured.
    nanos: AtomicU64,
}

impl Timing {
    pub(crate) fn get(&self) -> Option<Duration> {
        let nanos = self.nanos.load(Ordering::Relaxed);
        (nanos > 0).then(|| Duration::from_nanos(nanos))
    }

    pub(crate) fn set(&self, cost: Duration) {
        self.nanos.store((cost.as_nanos() as u64).max(1), Ordering::Relaxed);
    }

    pub(crate) fn clear(&self) {
        self.nanos.store(0, Ordering::Relaxed);
    }
}
