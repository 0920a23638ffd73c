//! Ops that are a few passes over their operands, run as one task.
//!
//! Most passes apply a [`Formula`], which is written once: the CPU interprets it, and a GPU gets it
//! pasted into the one kernel template. A pass may read what an earlier one wrote. Within a pass, an
//! output may be the very same view as an input, and overlaps nothing else.

mod cpu;
pub mod formulas;
mod gpu;
mod loop_nest;
mod map;
mod place;
mod pooling;
mod pooling_packets;
mod resample;
mod routines;
mod rows;
mod source;
mod stored;

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use gpulanes_pool::ALIGNMENT;
use smallvec::SmallVec;

use self::loop_nest::LoopNest;
pub(crate) use self::map::Map;
pub use self::place::{Place, Sink, Source};
use self::pooling::Pool;
pub use self::pooling::{Pooling, Statistic};
use self::pooling_packets::PacketPool;
use self::resample::Resample;
pub use self::resample::Resampling;
pub use self::routines::{Combine, RoiAlign, Suppression};
use self::routines::{Launcher, Routine};
use self::rows::RowsLaunch;
pub use self::rows::{Pointwise, RowFunction, Rows};
use self::source::Spec;
pub use super::formula::Formula;
use crate::backend::{GpuLane, Op, Progress, estimate_cost, share_key_of};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::kernel::{Kernel, KernelCache};
use crate::plan::{KernelChoice, Plan};
use crate::tensor::{Access, DType, Geometry, Operand, View};

#[allow(clippy::large_enum_variant, reason = "a task has a few, in a vector")]
enum Pass {
    LoopNest(LoopNest),
    Copy(Place, Place),
    Pool(Pool),
    PacketPool(PacketPool),
    Routine(Box<dyn Routine>),
    Resample(Resample),
    Rows(RowsLaunch),
}

/// The passes of one task. The caller that adds a pass must have checked the pass's shapes, and the
/// shape of each place against its operand.
pub struct MapReduce {
    name: &'static str,
    /// The passes, each with its kernel if it runs on a GPU.
    passes: Vec<(Pass, Option<Kernel>)>,
    /// The compute capability that the passes may rely on, or `None` on the CPU.
    capability: Option<(u32, u32)>,
    scratch: usize,
    cost: Duration,
}

impl MapReduce {
    /// Creates an op without passes. Error messages call it `name`. `capability` is that of the
    /// [`Device`](crate::Device) which will run it.
    pub fn new(name: &'static str, capability: Option<(u32, u32)>) -> Self {
        Self { name, passes: Vec::new(), capability, scratch: 0, cost: Duration::ZERO }
    }

    /// Reserves a dense tensor in the task's scratch memory. Sizes saturate instead of overflowing,
    /// and the pool then refuses the task.
    pub fn temporary(&mut self, dtype: DType, geometry: Geometry) -> Place {
        let address = self.scratch.min(isize::MAX as usize);
        self.scratch = self
            .scratch
            .saturating_add((geometry.len() * dtype.size()).max(1).next_multiple_of(ALIGNMENT));
        Place { operand: None, view: View { address, dtype, geometry }, is_aligned: true }
    }

    /// Applies `formula` at every index of `dims`. The outputs have that shape.
    pub fn map(
        &mut self,
        formula: &Formula,
        dims: &[usize],
        inputs: &[Source],
        outputs: &[Option<Sink>],
    ) {
        self.reduce(formula, dims, &[], inputs, outputs);
    }

    /// Works like [`MapReduce::map`], for the formula and numbers that [`Formula::of_expression`]
    /// returned.
    pub fn map_expression(
        &mut self,
        (formula, numbers): &(Formula, Vec<f64>),
        dims: &[usize],
        inputs: &[Source],
        output: Sink,
    ) {
        self.push_loop_nest(
            LoopNest::new(formula, numbers, dims, &[], inputs, &[Some(output)]),
            dims,
        );
    }

    /// Folds `formula`'s terms over `axes` of `dims`. Its outputs, and the inputs that they use,
    /// have an extent of one along those axes.
    pub fn reduce(
        &mut self,
        formula: &Formula,
        dims: &[usize],
        axes: &[usize],
        inputs: &[Source],
        outputs: &[Option<Sink>],
    ) {
        self.push_loop_nest(LoopNest::new(formula, &[], dims, axes, inputs, outputs), dims);
    }

    fn push_loop_nest(&mut self, nest: Option<LoopNest>, dims: &[usize]) {
        let Some(mut nest) = nest else { return };
        let partials = gpu::Grid::of(&nest).partial_bytes;
        nest.partials = (partials > 0)
            .then(|| self.temporary(DType::F16, View::of_bytes(0, partials).geometry));
        self.push(Pass::LoopNest(nest), dims.iter().product());
    }

    /// Copies between places of one shape and dtype, bit for bit unless it accumulates.
    pub fn copy(&mut self, from: Place, to: Sink) {
        match to.accumulate {
            true => self.map(&formulas::CONVERT, from.view.dims(), &[from.into()], &[Some(to)]),
            false => self.push(Pass::Copy(from, to.place), from.geometry().len()),
        }
    }

    /// Adds one to a single integer, and wraps.
    pub fn increment(&mut self, counter: Place) {
        let inputs = [counter.into(), Source::Constant(1.0)];
        self.map(&formulas::ADD, counter.view.dims(), &inputs, &[Some(counter.sink())]);
    }

    /// Pools `x` into `output`. Given the gradient of the pooled result, it writes the gradient of
    /// `x` instead.
    pub fn pool(&mut self, pooling: Pooling, x: Place, gradient: Option<Place>, output: Sink) {
        let work = output.place.geometry().len().saturating_mul(pooling.taps());
        let argmaxes = gradient
            .filter(|_| pooling.needs_argmaxes())
            .map(|gradient| self.temporary(DType::I64, Geometry::contiguous(gradient.view.dims())));
        let pool = Pool { pooling, x, gradient, argmaxes, output };
        match self.capability.is_some() && pool.has_packets() {
            true => self.push(Pass::PacketPool(PacketPool(pool)), work),
            false => self.push(Pass::Pool(pool), work),
        }
    }

    /// Resamples `x` by one or two `tables`. No place may span more than `i32::MAX` elements.
    pub fn resample(&mut self, x: Place, tables: Vec<Resampling>, output: Sink) {
        self.push(Pass::Resample(Resample { x, tables, output }), output.place.geometry().len());
    }

    /// Computes a function of rows, in a single kernel where that is possible.
    pub fn rows(&mut self, rows: &Rows) {
        match self.capability.and_then(|capability| RowsLaunch::new(rows, capability >= (9, 0))) {
            Some(launch) => self.push(Pass::Rows(launch), rows.x.geometry().len()),
            None => rows.add_passes(self),
        }
    }

    /// Gets the kernel of each pass from `kernels`. All missing kernels start to compile.
    pub(crate) fn poll_kernels(
        &mut self,
        kernels: &KernelCache,
        choice: KernelChoice,
        waker: &Waker,
    ) -> Poll<Result<(), DeviceError>> {
        let mut outcome = Poll::Ready(Ok(()));
        for (pass, kernel) in &mut self.passes {
            let found = match pass {
                Pass::LoopNest(nest) => kernels.poll(&Spec::of(nest), waker),
                Pass::Pool(pool) => kernels.poll(&pool.spec(), waker),
                Pass::PacketPool(pool) => kernels.poll(&pool.spec(), waker),
                Pass::Routine(routine) => kernels.poll(&routine.spec(), waker),
                Pass::Resample(resample) => kernels.poll(&resample.spec(), waker),
                Pass::Rows(rows) => {
                    if choice == KernelChoice::Loaded {
                        rows.prefer_loaded(kernels);
                    }
                    kernels.poll(&rows.spec, waker)
                }
                Pass::Copy(..) => continue,
            };
            match found? {
                Poll::Ready(found) => *kernel = Some(found),
                Poll::Pending => outcome = Poll::Pending,
            }
        }
        outcome
    }

    /// Returns the op's plan. It can run on a GPU only if [`Device`](crate::Device) has supplied
    /// its kernels.
    pub fn into_plan(self) -> Plan {
        let Self { scratch, cost, .. } = self;
        Plan::new(Arc::new(self), scratch, cost)
    }

    fn push_routine(&mut self, routine: impl Routine + 'static, work: usize) {
        self.push(Pass::Routine(Box::new(routine)), work);
    }

    /// Adds `pass`. A pass with no `elements` has nothing to write and is dropped, unless it is a
    /// loop nest, whose reduction over nothing still has outputs.
    fn push(&mut self, pass: Pass, elements: usize) {
        if elements == 0 && !matches!(pass, Pass::LoopNest(_)) {
            return;
        }
        self.cost =
            self.cost.saturating_add(estimate_cost(0.0, elements.saturating_mul(8), DType::F32));
        self.passes.push((pass, None));
    }
}

/// Runs `body` with access to `views` on the host, of which the first `inputs` are only read.
///
/// # Safety
/// The views lie within what `_host` may read, and those after the inputs within what it may write.
unsafe fn on_host<T>(
    _host: &mut Host<'_>,
    views: impl IntoIterator<Item = View>,
    inputs: usize,
    body: impl FnOnce(Host<'_>) -> T,
) -> T {
    let operand = |(index, view)| Operand {
        view,
        access: if index < inputs { Access::Read } else { Access::Update },
        fresh: false,
    };
    let operands: Vec<_> = views.into_iter().enumerate().map(operand).collect();
    // SAFETY: the caller meets this function's contract, and `_host` is borrowed meanwhile.
    body(unsafe { Host::new(&operands) })
}

impl Op for MapReduce {
    fn is_single_stream(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        self.name
    }

    /// The cost stands for the number of elements, and so for the grids.
    fn share_key(&self, _: &[Operand]) -> Option<u64> {
        let mut kernels = self.passes.iter().filter_map(|(_, kernel)| kernel.as_ref());
        let first = self.cost.as_nanos() as u64;
        kernels.try_fold(first, |key, it| it.is_shareable().then(|| share_key_of((key, it.id()))))
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        for (pass, _) in &self.passes {
            let operands = host.operands();
            let locate = |place: &Place| place.locate(operands);
            // SAFETY: each place lies within its operand, and that of an output is declared written.
            unsafe {
                match pass {
                    Pass::LoopNest(nest) => {
                        let (views, inputs) = cpu::views(nest, operands);
                        on_host(&mut host, views, inputs, |host| cpu::run(nest, host));
                    }
                    Pass::Copy(from, to) => {
                        on_host(&mut host, [from, to].map(locate), 1, |mut host| host.copy(0, 1))
                    }
                    Pass::Pool(pool) => {
                        on_host(&mut host, pool.places().iter().map(locate), 2, |host| {
                            pool.run(host)
                        })
                    }
                    Pass::Routine(routine) => {
                        let (places, inputs) = routine.places();
                        on_host(&mut host, places.iter().map(locate), inputs, |host| {
                            routine.run(host)
                        })
                    }
                    Pass::Resample(resample) => {
                        let inputs = resample.places().count() - 1;
                        on_host(&mut host, resample.places().map(locate), inputs, |host| {
                            resample.run(host)
                        })
                    }
                    Pass::PacketPool(_) | Pass::Rows(_) => {
                        unreachable!("only a GPU's op has these passes")
                    }
                }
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
        for (pass, kernel) in &self.passes {
            let kernel = || kernel.as_ref().expect("a GPU's plan has its kernels");
            // SAFETY: the caller meets this function's contract, and each place lies within its
            // operand.
            unsafe {
                match pass {
                    Pass::LoopNest(nest) => {
                        gpu::issue(nest, kernel(), lane, |place| place.locate(operands).address)
                    }
                    Pass::Copy(from, to) => lane.copy(&from.locate(operands), &to.locate(operands)),
                    Pass::Pool(pool) => pool.issue(kernel(), lane, operands),
                    Pass::PacketPool(pool) => pool.issue(kernel(), lane, operands),
                    Pass::Routine(routine) => {
                        let views = routine.places().0.into_iter().map(|it| it.locate(operands));
                        routine
                            .issue(Launcher(kernel(), lane), &SmallVec::<[_; 5]>::from_iter(views))
                    }
                    Pass::Resample(resample) => resample.issue(kernel(), lane, operands),
                    Pass::Rows(rows) => rows.issue(kernel(), lane, operands),
                }
            }?;
        }
        Ok(Progress::Issued)
    }
}
