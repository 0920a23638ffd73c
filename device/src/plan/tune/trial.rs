//! Times a problem's candidates, on memory that is borrowed from the pool.
//!
//! Each candidate first runs once by itself. That is cheap, and enough to drop one that is far
//! slower than the best, such as an engine that launches a kernel for each group. The others then
//! get a full trial.
#![allow(unsafe_code, reason = "launches trials on borrowed memory")]

use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use gpulanes_pool::ALIGNMENT;

use crate::backend::GpuLane;
use crate::error::DeviceError;
use crate::graph::{BoundTask, CapturedGraph, SingleRun, time_graph};
use crate::plan::algorithm::{Objective, Plan, TrialOperand};
use crate::plan::choice::unless_fatal;
use crate::scheduler::SchedulerHandle;
use crate::tensor::{Access, Operand, View};

/// The number of copies of a task that run at once in a trial for throughput.
const MAX_BRANCHES: usize = 16;
/// A task that fills the GPU by itself gets fewer branches, to stay within this much estimated work.
const MAX_WORK: Duration = Duration::from_millis(50);
/// Once a problem's trials have taken this long, no further candidate is tried.
const TIME_BUDGET: Duration = Duration::from_millis(500);
/// A full trial takes the shortest of this many runs.
const RUNS: usize = 3;
/// A candidate must take less than this fraction of the best time so far. An earlier candidate,
/// which the estimates prefer, therefore does not lose to noise.
const WIN_RATIO: f64 = 0.98;
/// Operands are filled with this byte. Repeated over an element, it makes a small normal number in
/// every dtype.
const FILL_BYTE: u8 = 0x2c;

pub(super) struct TuningResult<'a> {
    /// The name of the fastest candidate, or `None` if no trial could run.
    pub(super) winner: Option<&'a str>,
    /// There was enough memory for every candidate's full trial, so the choice is worth saving.
    pub(super) is_final: bool,
    /// How long the trials took.
    pub(super) time: Duration,
}

/// The trials of one problem.
pub(super) struct Benchmark<'a> {
    pub(super) operands: Vec<TrialOperand>,
    pub(super) objective: Objective,
    pub(super) scheduler: &'a SchedulerHandle,
    /// This counts the candidates that have been timed.
    pub(super) trials: &'a AtomicUsize,
}

impl Benchmark<'_> {
    /// Times the named `plans`, of which there is at least one. It fails only if the device does.
    pub(super) fn run<'p>(
        &self,
        plans: &[(&'p str, Plan)],
        lane: &mut GpuLane,
    ) -> Result<TuningResult<'p>, DeviceError> {
        let start = Instant::now();
        let wanted = match self.objective {
            Objective::Latency => 1,
            Objective::Throughput => {
                (MAX_WORK.div_duration_f64(plans[0].1.cost) as usize).clamp(1, MAX_BRANCHES)
            }
        };
        let mut layout = TrialLayout { operands: &self.operands, branches: wanted };
        // Pages are partly used, so not every byte that is free can be allocated in one block.
        let pool = self.scheduler.pool_stats();
        let spare = (pool.limit - pool.live - pool.retired) / 8 * 7;
        while layout.branches > 1 && plans.iter().all(|(_, plan)| layout.bytes(plan) > spare) {
            layout.branches /= 2;
        }
        let fitting = Vec::from_iter(plans.iter().filter(|(_, plan)| layout.bytes(plan) <= spare));
        let bytes = fitting.iter().map(|(_, plan)| layout.bytes(plan)).max();
        let Some((bytes, block)) = bytes.zip(bytes.and_then(|it| self.scheduler.borrow_block(it)))
        else {
            return Ok(TuningResult { winner: None, is_final: false, time: start.elapsed() });
        };
        // SAFETY: the block is borrowed for the trials alone, and outlives the wait for the stream.
        unsafe { lane.set_bytes(block.address(), bytes, FILL_BYTE) }.and(lane.synchronize())?;

        let (mut best, mut best_single) = (None::<(&str, Duration)>, Duration::MAX);
        // The first trial also loads kernels, and so does not count against the budget.
        let mut deadline = None;
        for (name, plan) in &fitting {
            if self.scheduler.is_closing() {
                return Err(DeviceError::Closed);
            }
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                break;
            }
            let tasks = layout.bind(plan, block.address());
            // SAFETY: the layout gives the op its operands, inside the block.
            let outcome = unsafe { time(&tasks, &mut best_single, lane) };
            let Ok(time) = unless_fatal(name, outcome)? else { continue };
            self.trials.fetch_add(1, Ordering::Relaxed);
            tracing::trace!(name, ?time, elapsed = ?start.elapsed(), "timed");
            deadline.get_or_insert_with(|| Instant::now() + TIME_BUDGET);
            let wins =
                |time: &Duration| best.is_none_or(|(_, best)| *time < best.mul_f64(WIN_RATIO));
            best = time.filter(wins).map(|time| (*name, time)).or(best);
        }
        Ok(TuningResult {
            winner: best.map(|(name, _)| name),
            is_final: layout.branches == wanted && fitting.len() == plans.len(),
            time: start.elapsed(),
        })
    }
}

/// Returns the time per task when the `branches` run at once, or `None` if a single task is far
/// slower than `best_single`. It updates `best_single`, and leaves the stream empty.
///
/// # Safety
/// `lane` is the trial lane, and the tasks may use their operands until this returns.
unsafe fn time(
    branches: &[BoundTask<'_>],
    best_single: &mut Duration,
    lane: &mut GpuLane,
) -> Result<Option<Duration>, DeviceError> {
    // SAFETY: the caller meets this function's contract.
    let single = unsafe { SingleRun::of(CapturedGraph::new(&branches[..1], false, lane)?, lane) }?;
    *best_single = single.time.min(*best_single);
    if is_too_slow(single.time, *best_single, branches.len()) {
        return Ok(None);
    }
    let tasks = single.repeated(branches);
    if tasks.len() == 1 {
        return Ok(Some(single.time));
    }
    // SAFETY: the caller meets this function's contract.
    let time = unsafe { time_graph(CapturedGraph::new(&tasks, false, lane)?, RUNS, lane) }?;
    Ok(Some(time / tasks.len() as u32))
}

/// Returns whether a candidate is too slow to get a full trial. A kernel that is slow alone may use
/// little of the GPU, and then win when many run at once. So the tolerance grows with the branches,
/// from 1.5 times the best for one to 6 times for sixteen.
fn is_too_slow(single: Duration, best_single: Duration, branches: usize) -> bool {
    single > best_single.mul_f64(1.5 * (branches as f64).sqrt())
}

/// The memory layout of a trial. All branches share the inputs, and each has its own outputs and
/// scratch memory.
struct TrialLayout<'a> {
    operands: &'a [TrialOperand],
    branches: usize,
}

impl TrialLayout<'_> {
    /// Returns the bytes to reserve for `operand`. One extra element leaves room to start an
    /// unaligned operand at an odd address.
    fn operand_bytes(operand: &TrialOperand) -> usize {
        ((operand.desc.geometry.span() + 1) * operand.dtype.size()).next_multiple_of(ALIGNMENT)
    }

    fn bytes(&self, plan: &Plan) -> usize {
        let copies = |access| if access == Access::Read { 1 } else { self.branches };
        let operands = self.operands.iter().map(|it| copies(it.access) * Self::operand_bytes(it));
        operands.sum::<usize>() + self.branches * plan.scratch.next_multiple_of(ALIGNMENT)
    }

    /// Returns a task for each branch, with its operands in the memory that starts at `free`.
    fn bind<'p>(&self, plan: &'p Plan, mut free: usize) -> Vec<BoundTask<'p>> {
        let mut take = |bytes: usize| {
            free += bytes;
            free - bytes
        };
        let mut tasks = Vec::<BoundTask<'_>>::new();
        for _ in 0..self.branches {
            let mut operands = Vec::new();
            for (index, it @ &TrialOperand { dtype, desc, access }) in
                self.operands.iter().enumerate()
            {
                let address = match tasks.first() {
                    Some(first) if access == Access::Read => first.operands[index].address,
                    _ => {
                        take(Self::operand_bytes(it)) + if desc.aligned { 0 } else { dtype.size() }
                    }
                };
                let view = View { address, dtype, geometry: desc.geometry };
                operands.push(Operand { view, access, fresh: false });
            }
            if plan.scratch > 0 {
                let address = take(plan.scratch.next_multiple_of(ALIGNMENT));
                let view = View::of_bytes(address, plan.scratch);
                operands.push(Operand { view, access: Access::Scratch, fresh: false });
            }
            tasks.push(BoundTask {
                op: &*plan.op,
                operands,
                blas_workspace: None,
                after: Vec::new(),
                exclusive: plan.exclusive,
                location: Location::caller(),
            });
        }
        tasks
    }
}
