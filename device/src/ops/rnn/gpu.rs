//! Recurrent networks on a GPU: the choice of algorithm, and the work around cuDNN's one call.

use cudarc::cudnn::sys::cudnnRNNAlgo_t::{
    self as Algorithm, CUDNN_RNN_ALGO_PERSIST_STATIC as RESIDENT,
    CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H as SMALL, CUDNN_RNN_ALGO_STANDARD as STANDARD,
};

use super::setup::{Setup, Spaces};
use super::{Cell, Network, Presence, Purpose, Rnn, Role};
use crate::cuda::cudnn::Handle;
use crate::cuda::{Calls, GpuDevice, GpuLane, PlanId};
use crate::error::DeviceError;
use crate::ops::elementwise::{self, Combine};
use crate::ops::scratch::{Scratch, StandIn, present};
use crate::tensor::{DType, Geometry, Operand, View};

/// With fewer steps, loading the weights onto the chip does not pay.
const MIN_PERSISTENT_STEPS: usize = 4;
/// With more sequences, the standard algorithm's large products win.
const MAX_RESIDENT_SEQUENCES: usize = 16;
/// Only the 16-bit LSTM's resident kernel uses tensor cores. The others take each sequence in turn,
/// and lose beyond this hidden size or this many multiplications a step.
const MAX_SCALAR_HIDDEN: usize = 1024;
const MAX_SCALAR_PRODUCTS: usize = 12 << 20;

pub(super) struct Route {
    id: PlanId,
    /// In order of preference. Empty if no sequence has a step.
    algorithms: Vec<Algorithm>,
    /// By role.
    stand_ins: [Option<StandIn>; 7],
    /// The stand-ins. The workspace follows them.
    scratch: Scratch,
    workspace: usize,
}

/// The algorithms that may run `rnn`, with their names.
fn permitted(rnn: &Rnn) -> impl Iterator<Item = (Algorithm, &'static str)> {
    let Network { cell, projection, clip, .. } = rnn.network;
    let may_persist = rnn.persistent
        && rnn.lengths.is_none()
        && rnn.dtype != DType::F64
        && projection.is_none()
        && clip.is_none();
    let infers = rnn.purpose == Purpose::Inference;
    let most_small = match (cell, infers) {
        (Cell::Lstm | Cell::Gru, true) => 192,
        (Cell::Lstm | Cell::Gru, false) => 128,
        (Cell::Tanh | Cell::Relu, true) => 384,
        (Cell::Tanh | Cell::Relu, false) => 256,
    };
    let choices = [
        // No limit is documented within which the resident kernel's backward pass is sure to fit.
        (may_persist && infers).then_some((RESIDENT, "persistent static")),
        (may_persist && rnn.network.hidden <= most_small).then_some((SMALL, "persistent small")),
        Some((STANDARD, "standard")),
    ];
    choices.into_iter().flatten()
}

/// Whether `algorithm` can be expected to beat those after it.
fn is_promising(rnn: &Rnn, algorithm: Algorithm) -> bool {
    let Network { cell, hidden, .. } = rnn.network;
    let keeps_up = || {
        (cell == Cell::Lstm && rnn.dtype != DType::F32)
            || (hidden <= MAX_SCALAR_HIDDEN
                && rnn.batch * cell.gates() * hidden * hidden <= MAX_SCALAR_PRODUCTS)
    };
    match algorithm {
        STANDARD => true,
        _ if rnn.steps < MIN_PERSISTENT_STEPS => false,
        RESIDENT => rnn.batch <= MAX_RESIDENT_SEQUENCES && keeps_up(),
        _ => true,
    }
}

/// The algorithms to try, in order of preference.
pub(super) fn promising(rnn: &Rnn) -> impl Iterator<Item = Algorithm> {
    permitted(rnn).map(|(algorithm, _)| algorithm).filter(|&algorithm| is_promising(rnn, algorithm))
}

/// Those of `algorithms` that cuDNN does not refuse outright.
pub(super) fn accepted(
    handle: &Handle,
    rnn: &Rnn,
    algorithms: impl IntoIterator<Item = Algorithm>,
) -> Result<Vec<(Algorithm, Setup)>, DeviceError> {
    let mut accepted = Vec::new();
    for algorithm in algorithms {
        let setup = Setup::new(handle, rnn, algorithm);
        match setup.and_then(|setup| setup.check_weights(handle, rnn).map(|()| setup)) {
            Ok(setup) => accepted.push((algorithm, setup)),
            Err(error) if algorithm == STANDARD => return Err(error),
            Err(error) => tracing::debug!(?rnn, ?algorithm, %error, "an algorithm was refused"),
        }
    }
    Ok(accepted)
}

impl Route {
    pub(super) fn choose(rnn: &Rnn, gpu: &GpuDevice) -> Result<Self, DeviceError> {
        Self::new(rnn, gpu, promising(rnn))
    }

    /// A route for each algorithm that cuDNN accepts, or for `only` one, with that algorithm's name.
    pub(super) fn by_algorithm(
        rnn: &Rnn,
        gpu: &GpuDevice,
        only: Option<&str>,
    ) -> Vec<(&'static str, Self)> {
        let mut algorithms: Vec<_> =
            permitted(rnn).filter(|(_, name)| only.is_none_or(|only| only == *name)).collect();
        algorithms.sort_by_key(|&(algorithm, _)| !is_promising(rnn, algorithm));
        let route = |(algorithm, name)| Some((name, Self::new(rnn, gpu, [algorithm]).ok()?));
        algorithms
            .into_iter()
            .filter_map(route)
            .filter(|(_, route)| !route.algorithms.is_empty())
            .collect()
    }

    fn new(
        rnn: &Rnn,
        gpu: &GpuDevice,
        algorithms: impl IntoIterator<Item = Algorithm>,
    ) -> Result<Self, DeviceError> {
        let mut route = Self {
            id: PlanId::unique(),
            algorithms: Vec::new(),
            stand_ins: Default::default(),
            scratch: Scratch::default(),
            workspace: 0,
        };
        if rnn.is_idle() {
            return Ok(route);
        }
        route.stand_ins = Role::ALL.map(|role| {
            let presence = rnn.operands[role as usize];
            let geometry = Geometry::contiguous(&rnn.dims(role));
            (presence == Presence::Awkward || rnn.accumulates(role))
                .then(|| route.scratch.stand_in(rnn.dtype, geometry))
        });
        gpu.plan_with(|handle| {
            for (algorithm, setup) in accepted(handle, rnn, algorithms)? {
                route.workspace = route.workspace.max(setup.workspace);
                route.algorithms.push(algorithm);
            }
            tracing::debug!(?rnn, ?route.algorithms, route.workspace, "planned");
            Ok(route)
        })
    }

    pub(super) fn scratch(&self) -> usize {
        self.scratch.bytes + self.workspace
    }

    pub(super) fn is_persistent(&self) -> bool {
        self.algorithms.first().is_some_and(|&algorithm| algorithm != STANDARD)
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.algorithms.contains(&RESIDENT)
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), for the `rnn` that this was chosen for.
    pub(super) unsafe fn issue(
        &self,
        rnn: &Rnn,
        lane: &mut GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let scratch = operands[operands.len() - 1].address;
        let given = Role::ALL.map(|role| rnn.position(role).map(|index| operands[index].view));
        let stand_ins = self.stand_ins.each_ref().map(|s| s.as_ref().map(|s| s.at(scratch)));
        let seen = std::array::from_fn(|role| stand_ins[role].or(given[role]));
        if self.algorithms.is_empty() {
            // SAFETY: the caller's promise.
            return unsafe { run_no_step(lane, rnn, given) };
        }

        for (input, stand_in) in given.iter().zip(&self.stand_ins).take(Role::Output as usize) {
            if let Some(input) = input {
                // SAFETY: the caller's promise.
                unsafe { present(lane, input, stand_in.as_ref(), scratch) }?;
            }
        }
        let addresses = seen.map(|view| view.map_or(0, |view| view.address));
        let workspace = scratch + self.scratch.bytes;
        lane.with_plan(
            self.id,
            |handle| LanePlan::build(self, rnn, handle, 0),
            // SAFETY: each address is a plain operand or a stand-in, and the workspace follows the
            // stand-ins in the task's scratch block.
            |plan, calls| unsafe { plan.forward(self, rnn, calls, addresses, workspace) },
        )?;
        // SAFETY: the caller's promise.
        unsafe { bypass_empty_sequences(lane, rnn, bypasses(seen)) }?;
        for role in Role::RESULTS {
            if let (Some(result), Some(output)) = (stand_ins[role as usize], given[role as usize]) {
                // SAFETY: the caller's promise.
                unsafe { deliver(lane, Some(&result), &output, rnn.accumulates(role)) }?;
            }
        }
        Ok(())
    }
}

/// Writes or adds `from`, or zeros, to `to`.
///
/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with these views of one shape as operands.
pub(super) unsafe fn deliver(
    lane: &GpuLane,
    from: Option<&View>,
    to: &View,
    accumulate: bool,
) -> Result<(), DeviceError> {
    match (from, accumulate) {
        (None, true) => Ok(()),
        // SAFETY: the caller's promise.
        (Some(from), false) => unsafe { elementwise::copy(lane, from, to) },
        // SAFETY: the caller's promise.
        _ => unsafe { Combine { accumulate, ..Combine::default() }.issue(lane, from, to) },
    }
}

/// What an empty sequence yields, or `None` for zeros, and where to if anywhere.
pub(super) type Bypass = (Option<View>, Option<View>);

/// The bypass to each of [`Role::RESULTS`], given the views by role.
pub(super) fn bypasses([_, _, h0, c0, y, hn, cn]: [Option<View>; 7]) -> [Bypass; 3] {
    [(None, y), (h0, hn), (c0, cn)]
}

/// Writes the results where no sequence has a step.
///
/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with these views by role.
pub(super) unsafe fn run_no_step(
    lane: &GpuLane,
    rnn: &Rnn,
    views: [Option<View>; 7],
) -> Result<(), DeviceError> {
    for ((from, to), accumulate) in bypasses(views).into_iter().zip(rnn.accumulate) {
        if let Some(to) = to {
            // SAFETY: the caller's promise.
            unsafe { deliver(lane, from.as_ref(), &to, accumulate) }?;
        }
    }
    Ok(())
}

/// Undoes the step that cuDNN runs for each empty sequence.
///
/// # Safety
/// As for [`deliver`], with each pair. The second axis of every view is the batch.
pub(super) unsafe fn bypass_empty_sequences<const N: usize>(
    lane: &GpuLane,
    rnn: &Rnn,
    bypasses: [Bypass; N],
) -> Result<(), DeviceError> {
    for sequence in rnn.empty_sequences() {
        let part = |view: View| view.narrow(1, sequence, 1);
        for (from, to) in bypasses {
            if let Some(to) = to {
                // SAFETY: the caller's promise.
                unsafe { deliver(lane, from.map(part).as_ref(), &part(to), false) }?;
            }
        }
    }
    Ok(())
}

/// One lane's descriptors for a route.
struct LanePlan {
    setup: Setup,
    /// Its place among the route's algorithms.
    choice: usize,
}

impl LanePlan {
    fn build(
        route: &Route,
        rnn: &Rnn,
        handle: &Handle,
        choice: usize,
    ) -> Result<Self, DeviceError> {
        let setup = Setup::new(handle, rnn, route.algorithms[choice])?;
        assert!(setup.workspace <= route.workspace, "handles disagree on a workspace");
        Ok(Self { setup, choice })
    }

    /// # Safety
    /// As for [`Setup::forward`].
    unsafe fn forward(
        &mut self,
        route: &Route,
        rnn: &Rnn,
        calls: Calls<'_>,
        addresses: [usize; 7],
        workspace: usize,
    ) -> Result<(), DeviceError> {
        let spaces = Spaces { work: workspace, reserve: 0 };
        loop {
            // SAFETY: the caller's promise.
            let enqueue = || unsafe { self.setup.forward(calls.cudnn, addresses, spaces) };
            let outcome = match route.algorithms[self.choice] {
                RESIDENT => calls.exclusively(enqueue),
                _ => enqueue(),
            };
            match outcome {
                // Only now does cuDNN say whether the weights fit on the chip.
                Err(DeviceError::Unsupported(why)) if self.choice + 1 < route.algorithms.len() => {
                    tracing::debug!(?rnn, why, "a persistent algorithm was refused");
                    *self = Self::build(route, rnn, calls.cudnn, self.choice + 1)?;
                }
                outcome => return outcome,
            }
        }
    }
}
