//! Times candidates inside graphs, where the host's launches do not count, on memory of their own.
#![allow(unsafe_code, reason = "launches trials on borrowed memory")]

use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use gpulanes_pool::ALIGNMENT;

use super::Objective;
use crate::cuda::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::graph::{Argument, Captured, Program, Region, Script, Step};
use crate::ops::{Candidate, Planned, Problem};
use crate::scheduler::SchedulerHandle;
use crate::tensor::{Access, DType, TensorDesc, View};

/// The branches of a trial for throughput.
const COPIES: usize = 16;
/// There are fewer of a task that fills the GPU by itself, to stay within this much estimated work.
const MAX_WORK: Duration = Duration::from_millis(50);
/// Each branch repeats its task until the graph's estimated work is this much, or this often.
const TRIAL_WORK: Duration = Duration::from_millis(1);
const MAX_REPEATS: usize = 32;
/// A time is the least of this many, unless the first is this far behind the best so far.
const RUNS: usize = 3;
const HOPELESS: f64 = 1.3;
/// An earlier candidate, which the heuristics prefer, loses only by more than noise.
const MARGIN: f64 = 0.98;
/// As a pair or a quadruple, it is a small normal number in every dtype.
const FILLER: u8 = 0x2c;

pub(super) struct Verdict<'a> {
    /// `None` if no trial could run.
    pub(super) winner: Option<&'a Candidate>,
    /// Memory kept no candidate from its full trial, so the choice is worth saving.
    pub(super) is_final: bool,
}

/// Where a trial's operands lie: the inputs, then each branch's outputs and scratch memory.
struct Floor {
    dtype: DType,
    operands: Vec<(TensorDesc, Access)>,
    branches: usize,
}

impl Floor {
    fn room(&self, desc: &TensorDesc) -> usize {
        ((desc.geometry.span() + 1) * self.dtype.size()).next_multiple_of(ALIGNMENT)
    }

    fn bytes(&self, scratch: usize) -> usize {
        let copies = |access| if access == Access::Read { 1 } else { self.branches };
        let operands = self.operands.iter().map(|(desc, access)| copies(*access) * self.room(desc));
        operands.sum::<usize>() + self.branches * scratch.next_multiple_of(ALIGNMENT)
    }

    fn program(&self, planned: &Planned, mut free: usize) -> Program {
        let mut take = |bytes: usize| {
            free += bytes;
            free - bytes
        };
        let argument =
            |view, access| Argument { region: Region { buffer: None, view }, access, fresh: false };
        let work = planned.cost * self.branches as u32;
        let repeats = (TRIAL_WORK.div_duration_f64(work) as usize).clamp(1, MAX_REPEATS);
        let mut steps = Vec::<Step>::new();
        for _ in 0..self.branches {
            let mut arguments = Vec::new();
            for (index, &(desc, access)) in self.operands.iter().enumerate() {
                arguments.push(match steps.first() {
                    Some(first) if access == Access::Read => first.arguments[index].clone(),
                    _ => {
                        let address = take(self.room(&desc))
                            + if desc.aligned { 0 } else { self.dtype.size() };
                        argument(
                            View { address, dtype: self.dtype, geometry: desc.geometry },
                            access,
                        )
                    }
                });
            }
            if planned.scratch > 0 {
                let address = take(planned.scratch.next_multiple_of(ALIGNMENT));
                arguments.push(argument(View::of_bytes(address, planned.scratch), Access::Scratch));
            }
            for repeat in 0..repeats {
                steps.push(Step {
                    op: planned.op.clone(),
                    arguments: arguments.clone(),
                    after: Vec::from_iter((repeat > 0).then(|| steps.len() - 1)),
                    cost: Some(planned.cost),
                    exclusive: planned.exclusive,
                    location: Location::caller(),
                });
            }
        }
        Program::new(Script { steps, ..Script::default() })
    }
}

/// There is a candidate at least. It fails only if the device does.
pub(super) fn contest<'a>(
    problem: &dyn Problem,
    candidates: &'a [Candidate],
    objective: Objective,
    scheduler: &SchedulerHandle,
    trials: &AtomicUsize,
    gpu: &GpuDevice,
) -> Result<Verdict<'a>, DeviceError> {
    let (dtype, operands) = problem.operands();
    let wanted = match objective {
        Objective::Latency => 1,
        Objective::Throughput => {
            (MAX_WORK.div_duration_f64(candidates[0].planned.cost) as usize).clamp(1, COPIES)
        }
    };
    let mut floor = Floor { dtype, operands, branches: wanted };
    // Pages are partly used, so not every byte that is free can be had in one block.
    let pool = scheduler.pool_stats();
    let spare = (pool.limit - pool.live - pool.retired) / 8 * 7;
    let scratches = candidates.iter().map(|candidate| candidate.planned.scratch);
    while floor.branches > 1 && scratches.clone().all(|scratch| floor.bytes(scratch) > spare) {
        floor.branches /= 2;
    }
    let fitting: Vec<_> = candidates
        .iter()
        .filter(|candidate| floor.bytes(candidate.planned.scratch) <= spare)
        .collect();
    let bytes = fitting.iter().map(|candidate| floor.bytes(candidate.planned.scratch)).max();
    let Some((bytes, block)) =
        bytes.and_then(|bytes| Some((bytes, scheduler.borrow_block(bytes)?)))
    else {
        return Ok(Verdict { winner: None, is_final: false });
    };

    let mut best: Option<(&Candidate, f64)> = None;
    gpu.with_planning_lane(|lane| {
        // SAFETY: the block is ours, and outlives the wait for the stream.
        unsafe { lane.set_bytes(block.address(), bytes, FILLER) }?;
        lane.synchronize()?;
        for &candidate in &fitting {
            if scheduler.is_closing() {
                best = None;
                break;
            }
            let to_beat = best.map_or(f64::INFINITY, |(_, seconds)| seconds);
            // SAFETY: the floor gives the op its operands, inside the block.
            match unsafe {
                time(&floor.program(&candidate.planned, block.address()), lane, to_beat)
            } {
                Ok(seconds) => {
                    trials.fetch_add(1, Ordering::Relaxed);
                    tracing::trace!(candidate.name, microseconds = seconds * 1e6, "timed");
                    best =
                        if seconds < MARGIN * to_beat { Some((candidate, seconds)) } else { best };
                }
                Err(error @ DeviceError::Fatal { .. }) => return Err(error),
                Err(error) => tracing::debug!(candidate.name, %error, "a candidate cannot run"),
            }
        }
        Ok(())
    })?;
    let is_final = best.is_some() && floor.branches == wanted && fitting.len() == candidates.len();
    Ok(Verdict { winner: best.map(|(candidate, _)| candidate), is_final })
}

/// The seconds for each step. The stream is empty afterwards.
///
/// # Safety
/// As for [`Captured::new`], and the program's memory is the caller's to use.
unsafe fn time(program: &Program, lane: &mut GpuLane, to_beat: f64) -> Result<f64, DeviceError> {
    // SAFETY: the caller's promise. A candidate needs no arena.
    let graph = unsafe { Captured::new(program, 0, false, lane) }?;
    let run = || {
        let start = Instant::now();
        // SAFETY: the caller's promise, and the work finishes before this returns.
        let launched = unsafe { graph.launch(lane) };
        lane.synchronize()
            .and(launched)
            .map(|()| start.elapsed().as_secs_f64() / program.steps() as f64)
    };
    // The first launch also uploads the graph.
    run()?;
    let first = run()?;
    let more = if first > HOPELESS * to_beat { 0 } else { RUNS - 1 };
    (0..more).try_fold(first, |least, _| Ok(run()?.min(least)))
}
