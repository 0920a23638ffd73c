//! A lane of a GPU. The scheduler drives it as a [`Stream`], and ops enqueue their work on it.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::time::Instant;

use super::{Launch, Op, Progress, Stream};
use crate::cuda::{self, register_exit_handler};
use crate::error::{DeviceError, catch_panic};
use crate::kernel::builtin::{Builtins, Sum};
use crate::kernel::{Collector, LaunchStream};
use crate::tensor::{Operand, View};

/// A stream with its library handles and the built-in kernels. Only one thread uses it at a time.
pub struct GpuLane {
    /// Dropping the lane waits for its stream, so this field is declared before the kernels.
    lane: cuda::Lane,
    builtins: Arc<Builtins>,
    allows_dependent_launch: bool,
    launches: u64,
    /// How many tasks are being issued together. If there are any, their launches go to `collector`.
    tasks_together: usize,
    collector: RefCell<Collector>,
}

impl Deref for GpuLane {
    type Target = cuda::Lane;

    fn deref(&self) -> &cuda::Lane {
        &self.lane
    }
}

impl DerefMut for GpuLane {
    fn deref_mut(&mut self) -> &mut cuda::Lane {
        &mut self.lane
    }
}

impl<'a> From<&'a GpuLane> for LaunchStream<'a> {
    fn from(lane: &'a GpuLane) -> Self {
        Self {
            raw: lane.raw_stream(),
            allows_dependent_launch: lane.allows_dependent_launch,
            collector: (lane.tasks_together > 0).then_some(&lane.collector),
        }
    }
}

impl GpuLane {
    pub(super) fn new(
        lane: cuda::Lane,
        builtins: Arc<Builtins>,
        allows_dependent_launch: bool,
    ) -> Self {
        let collector = RefCell::default();
        Self { lane, builtins, allows_dependent_launch, launches: 0, tasks_together: 0, collector }
    }

    /// Returns how many tasks are being issued together, or zero for a task that is issued alone.
    pub(crate) fn tasks_together(&self) -> usize {
        self.tasks_together
    }

    fn count_launch(&mut self) {
        self.launches += 1;
        if self.launches.is_power_of_two() {
            register_exit_handler();
        }
    }

    /// A library reports an earlier kernel's trap as a failure of its own call.
    fn cause_of(&self, error: DeviceError) -> DeviceError {
        self.stream().fatal_error().unwrap_or(error)
    }

    /// The built-in kernels, which the lane keeps until its stream is empty.
    pub(crate) fn builtins(&self) -> &Builtins {
        &self.builtins
    }

    /// Enqueues the sum of up to three `inputs`, which have the output's dtype and broadcast to it.
    ///
    /// # Safety
    /// As for [`Op::issue_on_gpu`], with these views as the operands. Each input is the output itself
    /// or apart from it.
    pub(crate) unsafe fn sum<'a>(
        &self,
        sum: Sum,
        inputs: impl IntoIterator<Item = &'a View>,
        output: &View,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract. The lane keeps the kernels until its
        // stream is empty.
        unsafe { self.builtins.sum(self.into(), sum, inputs, output) }
    }

    /// Enqueues a copy between views of one shape and dtype.
    ///
    /// # Safety
    /// As for [`Op::issue_on_gpu`], with these views as the operands.
    pub(crate) unsafe fn copy(&self, from: &View, to: &View) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract. The lane keeps the kernels until its
        // stream is empty.
        unsafe { self.builtins.copy(self.into(), from, to, None) }
    }

    /// Enqueues a copy of only the given `elements`, counted in row-major order.
    ///
    /// # Safety
    /// As for [`GpuLane::copy`], but only these elements need to exist.
    pub(crate) unsafe fn copy_range(
        &self,
        from: &View,
        to: &View,
        elements: Range<usize>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract. The lane keeps the kernels until its
        // stream is empty.
        unsafe { self.builtins.copy(self.into(), from, to, Some(elements)) }
    }
}

impl Stream for GpuLane {
    fn attach(&mut self) -> Result<(), DeviceError> {
        self.stream().context.bind()
    }

    unsafe fn launch(
        &mut self,
        op: &dyn Op,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller meets this function's contract.
        let outcome = unsafe { op.issue_on_gpu(self, operands, resume) };
        self.count_launch();
        outcome.map_err(|error| self.cause_of(error))
    }

    unsafe fn launch_together(
        &mut self,
        tasks: &[Launch<'_>],
        outcomes: &mut [Result<(), DeviceError>],
    ) -> usize {
        self.tasks_together = tasks.len();
        for (index, Launch { op, operands }) in tasks.iter().enumerate() {
            self.collector.get_mut().begin_task(index);
            // SAFETY: the caller meets this function's contract. An op with a share key enqueues only through
            // the collector, so its work keeps its order.
            outcomes[index] =
                catch_panic(|| unsafe { op.issue_on_gpu(self, operands, 0) }).map(drop);
        }
        self.tasks_together = 0;
        let (stream, collector) = (self.raw_stream(), self.collector.get_mut());
        // SAFETY: the caller meets this function's contract, and each op that of its launches.
        let shared = unsafe { collector.enqueue(stream, outcomes) };
        collector.clear();
        self.count_launch();
        for error in outcomes.iter_mut().filter_map(|outcome| outcome.as_mut().err()) {
            *error = self.cause_of(error.clone());
        }
        shared
    }

    unsafe fn poison(&mut self, view: &View) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract.
        unsafe { self.set_bytes(view.address, view.bytes(), 0xff) }
    }

    fn stamp(&mut self) -> Result<(), DeviceError> {
        self.lane.push_stamp()
    }

    fn take_stamp(&mut self) -> Result<Instant, DeviceError> {
        self.lane.pop_stamp()
    }

    fn record(&mut self, event: usize) -> Result<(), DeviceError> {
        self.lane.record_event(event)
    }

    fn wait(&mut self, lane: usize, event: usize) -> Result<(), DeviceError> {
        self.lane.wait_for_event(lane, event)
    }

    fn is_finished(&mut self, event: usize) -> Result<bool, DeviceError> {
        self.lane.poll_event(event)
    }
}
