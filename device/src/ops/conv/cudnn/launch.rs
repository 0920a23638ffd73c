//! Finds the cheapest way to run a convolution with cuDNN, and enqueues it.
//!
//! The best way is one fused call on the operands where they are. Failing that, operands that cuDNN
//! cannot use are copied to temporaries in scratch memory. Failing that too, a built-in kernel
//! applies the epilogue.

use std::sync::Arc;

use gpulanes_pool::ALIGNMENT;
use smallvec::SmallVec;

use super::batches;
use super::lane_plan::{Choice, LanePlan};
use super::staging::{Staging, Strategy};
use crate::backend::{GpuDevice, GpuLane};
use crate::cuda::PlanId;
use crate::cuda::cudnn::backend::Engine;
use crate::cuda::cudnn::bindings::IDS;
use crate::error::DeviceError;
use crate::kernel::builtin::Sum;
use crate::ops::conv::planned::Launch;
use crate::ops::conv::{Conv, FilterCopy, Pass};
use crate::ops::epilogue_pass::EpiloguePass;
use crate::ops::scratch::prepare_input;
use crate::plan::Target;
use crate::tensor::{Access, Geometry, Operand, TensorDesc, View};

/// A cuDNN call with the copies and the epilogue around it. A task's scratch block holds the
/// temporaries, then the workspace, and then the filter's copy.
#[derive(Clone)]
pub(super) struct CudnnLaunch {
    pub(super) staging: Staging,
    pub(super) choice: Choice,
    /// The kernel of an epilogue that the built-in sum cannot apply.
    epilogue: Option<Arc<EpiloguePass>>,
}

impl CudnnLaunch {
    pub(super) fn choose(conv: &Conv, target: Target<'_>) -> Result<Self, DeviceError> {
        Self::choose_among(conv, Strategy::all_for(conv), target)
    }

    pub(super) fn choose_among(
        conv: &Conv,
        strategies: impl Iterator<Item = Strategy>,
        target: Target<'_>,
    ) -> Result<Self, DeviceError> {
        let (staging, engines, workspace) = match conv.has_product() {
            true => first_supported(conv, strategies, target)?,
            false => (Staging::without_product(conv), Vec::new(), 0),
        };
        let epilogue = epilogue_pass(conv, &staging, target.gpu)?.map(Arc::new);
        let choice =
            Choice { id: PlanId::unique(), call: staging.call.clone(), engines, workspace };
        Ok(Self { staging, choice, epilogue })
    }

    /// Returns this launch with just one of its engines. It fails if cuDNN cannot build that
    /// engine's plan.
    pub(super) fn with_engine(
        &self,
        conv: &Conv,
        engine: &Engine,
        Target { gpu, memory_limit }: Target<'_>,
    ) -> Result<Self, DeviceError> {
        let (call, engines) = (self.choice.call.clone(), vec![engine.clone()]);
        let workspace = gpu.handles().with_cudnn(|handle| {
            Ok(call.build(handle, &engines, conv.workspace_limit(memory_limit))?.1.workspace)
        })?;
        let choice = Choice { id: PlanId::unique(), call, engines, workspace };
        Ok(Self { staging: self.staging.clone(), choice, epilogue: self.epilogue.clone() })
    }

    /// Enqueues cuDNN's call for each part of the batch. It writes the product to `output`.
    ///
    /// # Safety
    /// As for [`Launch::issue`]. `scratch` is the task's scratch block, and `output` is the result or its
    /// temporary.
    unsafe fn multiply(
        &self,
        conv: &Conv,
        lane: &mut GpuLane,
        operands: &[Operand],
        scratch: usize,
        output: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract.
        let mut addresses = unsafe { self.prepare_inputs(conv, lane, operands, scratch) }?;
        addresses.push(output);
        let (choice, workspace, mut previous) = (&self.choice, scratch + self.staging.bytes, 0);
        for start in batches::part_starts(conv.x.geometry.dims[0]) {
            for (address, step) in addresses.iter_mut().zip(choice.call.image_steps()) {
                *address += (start - previous) * step;
            }
            previous = start;
            lane.with_plan(
                choice.id,
                |handle| LanePlan::build(choice, handle, 0),
                // SAFETY: the addresses hold the call's tensors, since the part lies within the
                // batch, and the workspace follows the temporaries in the task's scratch block. The
                // lane keeps the plan long enough.
                |plan, calls| unsafe { plan.execute(choice, calls, &addresses, workspace) },
            )?;
        }
        Ok(())
    }

    /// Makes the copies that the call needs, and returns the address of each of the call's inputs.
    ///
    /// # Safety
    /// As for [`Launch::issue`]. `scratch` is the task's scratch block.
    unsafe fn prepare_inputs(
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
        // SAFETY: the caller meets this function's contract. Each copy goes to a view of its
        // source's shape, in a part of the scratch block that is set aside for it.
        unsafe {
            addresses.push(match first {
                Some(padded) if reads_x && staging.margins.is_some() => {
                    let padded = padded.at(scratch);
                    lane.sum(Sum::PLAIN, [], &padded)?;
                    lane.copy(&operands[0], &staging.interior(conv, padded))?;
                    padded.address
                }
                _ => prepare_input(lane, &operands[0], first.as_ref(), scratch)?,
            });
            addresses.push(match (at.filter_copy(operands), self.filter_copy()) {
                (Some(supplied), _) => operands[supplied].address,
                (None, Some(FilterCopy { geometry, scratch: offset })) => {
                    let copy = View { address: scratch + offset, dtype: conv.dtype, geometry };
                    lane.copy(&operands[1], &copy)?;
                    copy.address
                }
                (None, None) => prepare_input(lane, &operands[1], second.as_ref(), scratch)?,
            });
            for (term, temporary) in [(at.bias, &staging.bias), (at.residual, &staging.residual)] {
                if let Some(term) = term.filter(|_| !staging.own_epilogue) {
                    addresses.push(prepare_input(
                        lane,
                        &operands[term],
                        temporary.as_ref(),
                        scratch,
                    )?);
                }
            }
        }
        Ok(addresses)
    }
}

impl Launch for CudnnLaunch {
    fn algorithm(&self) -> String {
        self.choice.engines.first().map_or_else(|| "no product".into(), |it| format!("cuDNN {it}"))
    }

    fn scratch(&self) -> usize {
        let call = &self.choice.call;
        match self.filter_copy() {
            Some(copy) => copy.scratch + call.w.len() * call.dtype.size(),
            None => self.staging.bytes + self.choice.workspace,
        }
    }

    fn filter_copy(&self) -> Option<FilterCopy> {
        self.staging.copies_filter.then(|| FilterCopy {
            geometry: self.choice.call.w,
            scratch: self.staging.bytes + self.choice.workspace.next_multiple_of(ALIGNMENT),
        })
    }

    unsafe fn issue(
        &self,
        conv: &Conv,
        lane: &mut GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let (at, staging) = (conv.positions(), &self.staging);
        let (result, has_product) = (&operands[at.result].view, !self.choice.engines.is_empty());
        let scratch = operands.last().filter(|last| last.access == Access::Scratch);
        let scratch = scratch.map_or(0, |scratch| scratch.address);
        let temporary = staging.staged_output(conv, scratch).map(|temporary| temporary.address);
        if has_product {
            // SAFETY: the caller meets this function's contract.
            unsafe {
                self.multiply(conv, lane, operands, scratch, temporary.unwrap_or(result.address))
            }?;
        }
        if !staging.own_epilogue && temporary.is_none() && self.epilogue.is_none() {
            return Ok(());
        }

        let product = has_product.then(|| staging.staged_product(conv, scratch).unwrap_or(*result));
        let own =
            |at: Option<usize>| at.filter(|_| staging.own_epilogue).map(|at| operands[at].view);
        let bias = own(at.bias)
            .map(|bias| View { geometry: along_channels(bias.geometry, &result.geometry), ..bias });
        let terms = [product, own(at.residual), bias];
        let terms = terms.iter().flatten();
        if let Some(pass) = &self.epilogue {
            // SAFETY: the caller meets this function's contract, and the pass was made for these
            // terms in this order. Each input is the result itself or disjoint from it.
            return unsafe {
                pass.issue(lane, terms.map(|term| term.address), operands, at.result)
            };
        }
        let floor = conv.epilogue.as_floor().filter(|_| staging.own_epilogue);
        let floor = floor.unwrap_or(Sum::PLAIN.floor);
        // SAFETY: the caller meets this function's contract. Each input is the result itself or
        // disjoint from it.
        unsafe { lane.sum(Sum { floor, accumulate: conv.accumulate, ..Sum::PLAIN }, terms, result) }
    }
}

/// Returns the first strategy for which cuDNN has an engine, its acceptable engines, and the
/// workspace.
fn first_supported(
    conv: &Conv,
    mut strategies: impl Iterator<Item = Strategy>,
    Target { gpu, memory_limit }: Target<'_>,
) -> Result<(Staging, Vec<Engine>, usize), DeviceError> {
    let max_workspace = conv.workspace_limit(memory_limit);
    gpu.handles().with_cudnn(|handle| {
        let try_strategy = |strategy: Strategy| {
            let (staging, may_compile) = (Staging::new(conv, strategy), strategy.is_plain());
            let (engines, workspace) =
                staging.call.choose(handle, conv.numerics, max_workspace, may_compile)?;
            Ok((staging, engines, workspace))
        };
        let best = strategies.next().expect("the plain strategies suit every convolution");
        strategies.fold(try_strategy(best), |found, next| found.or_else(|_| try_strategy(next)))
    })
}

/// Compiles the epilogue, unless cuDNN or the built-in sum can apply it.
fn epilogue_pass(
    conv: &Conv,
    staging: &Staging,
    gpu: &GpuDevice,
) -> Result<Option<EpiloguePass>, DeviceError> {
    if conv.epilogue.as_floor().is_some() {
        return Ok(None);
    }
    let result = conv.in_task_order()[2].geometry;
    let product = staging.staged_product(conv, 0).map_or(result, |product| product.geometry);
    let own = |term: Option<TensorDesc>| term.filter(|_| staging.own_epilogue);
    let terms = [
        conv.has_product().then_some(product),
        own(conv.residual).map(|residual| residual.geometry),
        own(conv.bias).map(|bias| along_channels(bias.geometry, &result)),
    ];
    let terms = Vec::from_iter(terms.into_iter().flatten());
    EpiloguePass::new(gpu, &conv.epilogue, conv.dtype, &terms, result, conv.accumulate).map(Some)
}

/// Returns the bias with an axis of extent one for each spatial axis of `y`, so that it broadcasts.
fn along_channels(mut bias: Geometry, y: &Geometry) -> Geometry {
    bias.dims.resize(y.dims.len() - 1, 1);
    bias.strides.resize(y.dims.len() - 1, 0);
    bias
}
