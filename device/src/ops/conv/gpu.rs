//! Convolution on a GPU: the cheapest route from a task's operands to a call that cuDNN can run.
//!
//! The best route is one fused call on the operands where they are. Failing that, awkward operands
//! get stand-ins in scratch memory, and then the epilogue becomes a kernel of ours.

use std::collections::HashSet;

use smallvec::SmallVec;

use super::Conv;
use super::graph::{Call, is_compiled};
use crate::cuda::cudnn::Handle;
use crate::cuda::cudnn::backend::{Engine, Plan};
use crate::cuda::cudnn::bindings::{Bindings, IDS};
use crate::cuda::{Calls, GpuDevice, GpuLane, PlanId};
use crate::error::DeviceError;
use crate::ops::MOST_CANDIDATES;
use crate::ops::elementwise::Combine;
use crate::ops::scratch::{Scratch, StandIn, present};
use crate::view::{Footing, Geometry, Operand, View};

/// What one route gives up.
#[derive(Clone, Copy)]
struct Attempt {
    /// cuDNN applies the bias, the residual and the ReLU.
    fused: bool,
    /// Channel slices of channels-last tensors are used where they are.
    slices: bool,
    /// The layout is not the input's.
    transposed: bool,
}

const ATTEMPTS: [Attempt; 5] = {
    const fn attempt(fused: bool, slices: bool, transposed: bool) -> Attempt {
        Attempt { fused, slices, transposed }
    }
    [
        attempt(true, true, false),
        attempt(true, false, false),
        attempt(false, true, false),
        attempt(false, false, false),
        attempt(false, false, true),
    ]
};

#[derive(Clone)]
pub(super) struct Route {
    id: PlanId,
    call: Call,
    /// Empty if there is nothing to multiply.
    engines: Vec<Engine>,
    /// For each input that cuDNN reads.
    stand_ins: SmallVec<[Option<StandIn>; 4]>,
    y_stand_in: Option<StandIn>,
    /// Our kernel applies the bias, the residual and the ReLU.
    own_epilogue: bool,
    /// The stand-ins. The workspace follows them.
    scratch: Scratch,
    workspace: usize,
}

impl Route {
    pub(super) fn choose(
        conv: &Conv,
        gpu: &GpuDevice,
        memory_limit: usize,
    ) -> Result<Self, DeviceError> {
        if [&conv.x, &conv.w, &conv.y].iter().any(|operand| operand.geometry.is_empty()) {
            return Ok(Self::without_product(conv));
        }
        let most_workspace = conv.workspace_limit(memory_limit);
        gpu.plan_with(|handle| {
            let try_route = |attempt: Attempt| {
                let mut route = Self::lay_out(conv, attempt);
                let may_compile = !attempt.fused && !attempt.slices;
                (route.engines, route.workspace) =
                    route.call.choose(handle, conv.numerics, most_workspace, may_compile)?;
                Ok(route)
            };
            let [best, rest @ ..] = ATTEMPTS;
            (rest.into_iter())
                .fold(try_route(best), |found, next| found.or_else(|_| try_route(next)))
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
                let workspace = self.call.build(handle, &engines, most_workspace).ok()?.1.workspace;
                Some((
                    engine.to_string(),
                    Self { id: PlanId::unique(), engines, workspace, ..self.clone() },
                ))
            };
            Ok(engines.filter_map(route).take(MOST_CANDIDATES).collect())
        })
    }

    pub(super) fn scratch(&self) -> usize {
        self.scratch.bytes + self.workspace
    }

    fn without_product(conv: &Conv) -> Self {
        Self {
            stand_ins: SmallVec::new(),
            y_stand_in: None,
            own_epilogue: true,
            scratch: Scratch::default(),
            ..Self::lay_out(conv, ATTEMPTS[0])
        }
    }

    fn lay_out(conv: &Conv, attempt: Attempt) -> Self {
        let channels_last = conv.x.geometry.leans_channels_last() != attempt.transposed;
        let mut scratch = Scratch::default();
        let mut place = |operand: &Footing, may_be_slice: bool, must_move: bool| {
            let packed = Geometry::packed_as(&operand.geometry.dims, channels_last);
            let is_slice = || may_be_slice && channels_last && is_slice(&operand.geometry, conv);
            let usable = operand.aligned && (operand.geometry.same_order(&packed) || is_slice());
            (must_move || !usable).then(|| scratch.stand_in(conv.dtype, packed))
        };
        let (bias, residual) = match attempt.fused {
            true => (conv.bias.as_ref(), conv.residual.as_ref()),
            false => (None, None),
        };
        let mut stand_ins = SmallVec::new();
        stand_ins.push(place(&conv.x, attempt.slices, false));
        stand_ins.push(place(&conv.w, false, false));
        stand_ins.extend(bias.map(|bias| place(bias, false, false)));
        // cuDNN reads the residual by the output's strides, whatever its own are.
        let y_may_be_slice = attempt.slices && residual.is_none();
        stand_ins.extend(residual.map(|residual| place(residual, false, false)));
        let y_stand_in = place(&conv.y, y_may_be_slice, conv.accumulate || conv.in_place);

        let seen = |stand_in: &Option<StandIn>, operand: &Footing| {
            *stand_in.as_ref().map_or(&operand.geometry, StandIn::geometry)
        };
        let has_epilogue = conv.bias.is_some() || conv.residual.is_some() || conv.relu;
        Self {
            id: PlanId::unique(),
            call: Call {
                dtype: conv.dtype,
                channels_last,
                x: seen(&stand_ins[0], &conv.x),
                w: seen(&stand_ins[1], &conv.w),
                bias: bias.is_some(),
                residual: residual.map(|z| seen(&stand_ins[stand_ins.len() - 1], z)),
                relu: conv.relu && attempt.fused,
                y: seen(&y_stand_in, &conv.y),
                window: conv.window,
            },
            engines: Vec::new(),
            stand_ins,
            y_stand_in,
            own_epilogue: has_epilogue && !attempt.fused,
            scratch,
            workspace: 0,
        }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), for the `conv` that this was chosen for.
    pub(super) unsafe fn issue(
        &self,
        conv: &Conv,
        lane: &mut GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let at = conv.positions();
        let y = &operands[at.y].view;
        let scratch = operands.get(at.y + 1).map_or(0, |scratch| scratch.address);
        let stand_in = self.y_stand_in.as_ref().map(|stand_in| stand_in.at(scratch));
        let product = (!self.engines.is_empty()).then(|| stand_in.as_ref().unwrap_or(y));
        if let Some(product) = product {
            let mut addresses = SmallVec::<[usize; IDS.len()]>::new();
            for (input, stand_in) in operands.iter().zip(&self.stand_ins) {
                // SAFETY: the caller's promise.
                addresses.push(unsafe { present(lane, input, stand_in.as_ref(), scratch) }?);
            }
            addresses.push(product.address);
            let workspace = scratch + self.scratch.bytes;
            lane.with_plan(
                self.id,
                |handle| LanePlan::build(self, handle, 0),
                // SAFETY: the addresses hold the call's tensors, and the workspace follows the
                // stand-ins in the task's scratch block. The lane keeps the plan long enough.
                |plan, calls| unsafe { plan.execute(self, calls, &addresses, workspace) },
            )?;
        }
        if !self.own_epilogue && stand_in.is_none() {
            return Ok(());
        }
        let own = |position: Option<usize>| {
            position.filter(|_| self.own_epilogue).map(|i| &operands[i].view)
        };
        let bias = own(at.bias).map(|bias| along_channels(bias, y));
        let epilogue = Combine {
            relu: conv.relu && self.own_epilogue,
            accumulate: conv.accumulate,
            ..Combine::default()
        };
        // SAFETY: the caller's promise. Each input is `y` itself or apart from it.
        unsafe {
            epilogue.issue(
                lane,
                [product, own(at.residual), bias.as_ref()].into_iter().flatten(),
                y,
            )
        }
    }
}

/// Whether these are some of the channels of a channels-last tensor, with every pixel aligned.
fn is_slice(geometry: &Geometry, conv: &Conv) -> bool {
    let mut whole = geometry.dims;
    whole[1] = geometry.strides[whole.len() - 1];
    let pixel_bytes = [whole[1], geometry.dims[1]].map(|channels| channels * conv.dtype.size());
    let sliced =
        || Geometry { dims: geometry.dims, strides: Geometry::channels_last(&whole).strides };
    conv.groups == 1
        && whole[1] >= geometry.dims[1]
        && pixel_bytes.iter().all(|bytes| bytes.is_multiple_of(16))
        && geometry.same_order(&sliced())
}

/// The bias with an axis of extent one for each spatial axis of `y`, so that it broadcasts.
fn along_channels(bias: &View, y: &View) -> View {
    let mut bias = *bias;
    bias.geometry.dims.resize(y.dims().len() - 1, 1);
    bias.geometry.strides.resize(y.dims().len() - 1, 0);
    bias
}

/// One lane's plan for a route.
struct LanePlan {
    plan: Plan,
    /// Its place among the route's engines.
    engine: usize,
    has_run: bool,
}

impl LanePlan {
    fn build(route: &Route, handle: &Handle, skip: usize) -> Result<Self, DeviceError> {
        let (index, plan) = route.call.build(handle, &route.engines[skip..], route.workspace)?;
        Ok(Self { plan, engine: skip + index, has_run: false })
    }

    /// # Safety
    /// As for [`Plan::execute`].
    unsafe fn execute(
        &mut self,
        route: &Route,
        calls: Calls<'_>,
        addresses: &[usize],
        workspace: usize,
    ) -> Result<(), DeviceError> {
        let handle = calls.cudnn;
        let bindings = calls.bindings.get(handle.api, addresses, workspace)?;
        loop {
            // SAFETY: the caller's promise.
            match unsafe { self.plan.execute(handle, bindings) } {
                // Some engines only find out now that they cannot run the call.
                Err(error @ DeviceError::Unsupported(_)) if !self.has_run => {
                    *self = Self::build(route, handle, self.engine + 1).or(Err(error))?;
                }
                outcome => {
                    self.has_run = true;
                    return outcome;
                }
            }
        }
    }
}

/// The plan that a lane would run, bound to fixed addresses: the baseline of the benchmarks.
pub struct BareConv {
    bindings: Vec<Bindings>,
    plan: LanePlan,
}

impl BareConv {
    /// The plan, with no addresses yet.
    pub fn new(conv: &Conv, gpu: &GpuDevice, lane: &GpuLane) -> Result<Self, DeviceError> {
        let route = Route::choose(conv, gpu, usize::MAX)?;
        if route.own_epilogue || route.scratch.bytes > 0 {
            let problem = format!("this is more than one cuDNN call: {conv:?}");
            return Err(DeviceError::Unsupported(problem));
        }
        let plan = LanePlan::build(&route, lane.cudnn()?, 0)?;
        Ok(Self { bindings: Vec::new(), plan })
    }

    /// Adds a binding. `addresses` are those of the operands, and `workspace` has
    /// [`Planned::scratch`](crate::ops::Planned::scratch) bytes.
    pub fn bind(
        &mut self,
        lane: &GpuLane,
        addresses: &[usize],
        workspace: usize,
    ) -> Result<(), DeviceError> {
        self.bindings.push(Bindings::new(lane.cudnn()?.api, addresses, workspace)?);
        Ok(())
    }

    /// Makes the one cuDNN call, with the binding that has this index.
    ///
    /// # Safety
    /// `lane` is the one that this was made for, and is attached to this thread. The addresses stay
    /// mapped, and `self` lives, until the work has finished.
    pub unsafe fn launch(&self, lane: &GpuLane, binding: usize) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.plan.plan.execute(lane.cudnn()?, &self.bindings[binding]) }
    }
}
