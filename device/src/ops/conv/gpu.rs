//! Convolution on a GPU: the cheapest route from a task's operands to a call that cuDNN can run.
//!
//! The best route is one fused call on the operands where they are. Failing that, awkward operands
//! get stand-ins in scratch memory, and then the epilogue becomes a kernel of ours.

use std::collections::HashSet;

use gpulanes_pool::ALIGNMENT;
use smallvec::SmallVec;

use super::graph::is_compiled;
use super::lane_plan::LanePlan;
use super::staging::{Attempt, Staging};
use super::{Conv, FilterCopy, Pass, batches};
use crate::cuda::cudnn::backend::Engine;
use crate::cuda::cudnn::bindings::IDS;
use crate::cuda::{GpuDevice, GpuLane, PlanId};
use crate::error::DeviceError;
use crate::ops::MAX_CANDIDATES;
use crate::ops::elementwise::{self, Combine};
use crate::ops::scratch::present;
use crate::tensor::{Access, Operand, View};

/// A task's scratch block holds the stand-ins, then the workspace, and then the filter's copy.
#[derive(Clone)]
pub(super) struct Route {
    id: PlanId,
    pub(super) staging: Staging,
    /// Empty if there is nothing to multiply.
    pub(super) engines: Vec<Engine>,
    pub(super) workspace: usize,
}

impl Route {
    pub(super) fn choose(
        conv: &Conv,
        gpu: &GpuDevice,
        memory_limit: usize,
    ) -> Result<Self, DeviceError> {
        let id = PlanId::unique();
        if !conv.has_product() {
            let staging = Staging::without_product(conv);
            return Ok(Self { id, staging, engines: Vec::new(), workspace: 0 });
        }
        let most_workspace = conv.workspace_limit(memory_limit);
        gpu.plan_with(|handle| {
            let try_route = |attempt: Attempt| {
                let (staging, may_compile) = (Staging::new(conv, attempt), attempt.is_plain());
                let (engines, workspace) =
                    staging.call.choose(handle, conv.numerics, most_workspace, may_compile)?;
                Ok(Self { id, staging, engines, workspace })
            };
            let mut attempts = Attempt::all_for(conv);
            let best = attempts.next().expect("the plain attempts suit every convolution");
            attempts.fold(try_route(best), |found, next| found.or_else(|_| try_route(next)))
        })
    }

    /// This route once for each of its engines that builds, or for `only` one, with that engine's name.
    pub(super) fn by_engine(
        &self,
        gpu: &GpuDevice,
        most_workspace: usize,
        only: Option<&str>,
    ) -> Result<Vec<(String, Self)>, DeviceError> {
        let mut seen = HashSet::new();
        let is_wanted = |engine: &&Engine| {
            let name = engine.to_string();
            only.is_none_or(|only| only == name)
                && is_compiled(engine) == is_compiled(&self.engines[0])
                && seen.insert(name)
        };
        let engines = self.engines.iter().filter(is_wanted);
        gpu.plan_with(|handle| {
            let route = |engine: &Engine| {
                let engines = vec![engine.clone()];
                let workspace =
                    self.staging.call.build(handle, &engines, most_workspace).ok()?.1.workspace;
                Some((
                    engine.to_string(),
                    Self { id: PlanId::unique(), engines, workspace, ..self.clone() },
                ))
            };
            Ok(engines.filter_map(route).take(MAX_CANDIDATES).collect())
        })
    }

    pub(super) fn scratch(&self) -> usize {
        let call = &self.staging.call;
        match self.filter_copy() {
            Some(copy) => copy.scratch + call.w.len() * call.dtype.size(),
            None => self.staging.bytes + self.workspace,
        }
    }

    pub(super) fn filter_copy(&self) -> Option<FilterCopy> {
        self.staging.copies_filter.then(|| FilterCopy {
            geometry: self.staging.call.w,
            scratch: self.staging.bytes + self.workspace.next_multiple_of(ALIGNMENT),
        })
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), for the `conv` that this was chosen for.
    pub(super) unsafe fn issue(
        &self,
        conv: &Conv,
        lane: &mut GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let (at, staging) = (conv.positions(), &self.staging);
        let result = &operands[at.result].view;
        let scratch = operands.last().filter(|last| last.access == Access::Scratch);
        let scratch = scratch.map_or(0, |scratch| scratch.address);
        let [.., stand_in] = conv.pass.task_order([&staging.x, &staging.w, &staging.y]);
        let stand_in = stand_in.as_ref().map(|stand_in| stand_in.at(scratch));
        let product = (!self.engines.is_empty()).then(|| stand_in.as_ref().unwrap_or(result));
        if let Some(product) = product {
            // SAFETY: the caller's promise.
            let mut addresses = unsafe { self.present_inputs(conv, lane, operands, scratch) }?;
            addresses.push(product.address);
            let workspace = scratch + staging.bytes;
            let mut previous = 0;
            for start in batches::part_starts(conv.x.geometry.dims[0]) {
                for (address, step) in addresses.iter_mut().zip(staging.call.image_steps()) {
                    *address += (start - previous) * step;
                }
                previous = start;
                lane.with_plan(
                    self.id,
                    |handle| LanePlan::build(self, handle, 0),
                    // SAFETY: the addresses hold the call's tensors, since the part lies within the
                    // batch, and the workspace follows the stand-ins in the task's scratch block.
                    // The lane keeps the plan long enough.
                    |plan, calls| unsafe { plan.execute(self, calls, &addresses, workspace) },
                )?;
            }
        }
        if !staging.own_epilogue && stand_in.is_none() {
            return Ok(());
        }
        let product = product.map(|&product| match conv.pass {
            Pass::BackwardData | Pass::Transposed => staging.interior(conv, product),
            Pass::Forward | Pass::BackwardFilter => product,
        });
        let own = |position: Option<usize>| {
            position.filter(|_| staging.own_epilogue).map(|i| &operands[i].view)
        };
        let bias = own(at.bias).map(|bias| along_channels(bias, result));
        let epilogue = Combine {
            relu: conv.relu && staging.own_epilogue,
            accumulate: conv.accumulate,
            ..Combine::default()
        };
        let terms = [product.as_ref(), own(at.residual), bias.as_ref()];
        // SAFETY: the caller's promise. Each input is the result itself or apart from it.
        unsafe { epilogue.issue(lane, terms.into_iter().flatten(), result) }
    }

    /// Makes the copies that the call needs, and returns where it finds each of its inputs.
    ///
    /// # Safety
    /// As for [`Route::issue`]. `scratch` is the task's scratch block.
    unsafe fn present_inputs(
        &self,
        conv: &Conv,
        lane: &GpuLane,
        operands: &[Operand],
        scratch: usize,
    ) -> Result<SmallVec<[usize; IDS.len()]>, DeviceError> {
        let (at, staging) = (conv.positions(), &self.staging);
        let [first, second, _] = conv.pass.task_order([&staging.x, &staging.w, &staging.y]);
        let reads_x = matches!(conv.pass, Pass::Forward | Pass::BackwardFilter);
        let mut addresses = SmallVec::new();
        // SAFETY: the caller's promise. Each copy goes to a view of its source's shape, in a part of
        // the scratch block that is set aside for it.
        unsafe {
            addresses.push(match first {
                Some(padded) if reads_x && staging.margins.is_some() => {
                    let padded = padded.at(scratch);
                    Combine::default().issue(lane, [], &padded)?;
                    elementwise::copy(lane, &operands[0], &staging.interior(conv, padded))?;
                    padded.address
                }
                _ => present(lane, &operands[0], first.as_ref(), scratch)?,
            });
            addresses.push(match (at.filter_copy(operands), self.filter_copy()) {
                (Some(brought), _) => operands[brought].address,
                (None, Some(FilterCopy { geometry, scratch: offset })) => {
                    let copy = View { address: scratch + offset, dtype: conv.dtype, geometry };
                    elementwise::copy(lane, &operands[1], &copy)?;
                    copy.address
                }
                (None, None) => present(lane, &operands[1], second.as_ref(), scratch)?,
            });
            for (term, stand_in) in [(at.bias, &staging.bias), (at.residual, &staging.residual)] {
                if let Some(term) = term.filter(|_| !staging.own_epilogue) {
                    addresses.push(present(lane, &operands[term], stand_in.as_ref(), scratch)?);
                }
            }
        }
        Ok(addresses)
    }
}

/// The bias with an axis of extent one for each spatial axis of `y`, so that it broadcasts.
fn along_channels(bias: &View, y: &View) -> View {
    let mut bias = *bias;
    bias.geometry.dims.resize(y.dims().len() - 1, 1);
    bias.geometry.strides.resize(y.dims().len() - 1, 0);
    bias
}
