//! Recurrent networks on a GPU: the choice of algorithm, and the work around cuDNN's one call.

use cudarc::cudnn::sys::cudnnRNNAlgo_t::{
    self as Algorithm, CUDNN_RNN_ALGO_PERSIST_STATIC as RESIDENT,
    CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H as SMALL, CUDNN_RNN_ALGO_STANDARD as STANDARD,
};

use super::setup::Setup;
use super::{Cell, Network, Presence, Rnn, Role};
use crate::cuda::cudnn::Handle;
use crate::cuda::{Calls, GpuDevice, GpuLane, PlanId};
use crate::error::DeviceError;
use crate::ops::elementwise::{self, Combine};
use crate::ops::scratch::{Scratch, StandIn, present};
use crate::view::{DType, Geometry, Operand, View};

/// With fewer steps, loading the weights onto the chip does not pay.
const FEWEST_PERSISTENT_STEPS: usize = 4;
/// With more sequences, the standard algorithm's large products win.
const MOST_RESIDENT_SEQUENCES: usize = 16;
/// Only the 16-bit LSTM's resident kernel uses tensor cores. The others take each sequence in turn,
/// and lose beyond this hidden size or this many multiplications a step.
const MOST_SCALAR_HIDDEN: usize = 1024;
const MOST_SCALAR_PRODUCTS: usize = 12 << 20;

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
    let may_persist = rnn.persistent && rnn.lengths.is_none();
    let most_small = match rnn.network.cell {
        Cell::Lstm | Cell::Gru => 192,
        Cell::Tanh | Cell::Relu => 384,
    };
    let choices = [
        may_persist.then_some((RESIDENT, "persistent static")),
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
            || (hidden <= MOST_SCALAR_HIDDEN
                && rnn.batch * cell.gates() * hidden * hidden <= MOST_SCALAR_PRODUCTS)
    };
    match algorithm {
        STANDARD => true,
        _ if rnn.steps < FEWEST_PERSISTENT_STEPS => false,
        RESIDENT => rnn.batch <= MOST_RESIDENT_SEQUENCES && keeps_up(),
        _ => true,
    }
}

impl Route {
    pub(super) fn choose(rnn: &Rnn, gpu: &GpuDevice) -> Result<Self, DeviceError> {
        let algorithms = permitted(rnn).map(|(algorithm, _)| algorithm);
        Self::new(rnn, gpu, algorithms.filter(|&algorithm| is_promising(rnn, algorithm)))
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
        if (0..rnn.batch).all(|sequence| rnn.length(sequence) == 0) {
            return Ok(route);
        }
        route.stand_ins = Role::ALL.map(|role| {
            let presence = rnn.operands[role as usize];
            let is_summed = role == Role::Output && rnn.accumulate;
            let geometry = Geometry::contiguous(&rnn.dims(role));
            (presence == Presence::Awkward || is_summed)
                .then(|| route.scratch.stand_in(rnn.dtype, geometry))
        });
        gpu.plan_with(|handle| {
            for algorithm in algorithms {
                let setup = Setup::new(handle, rnn, algorithm);
                match setup.and_then(|setup| setup.check_weights(handle, rnn).map(|()| setup)) {
                    Ok(setup) => route.workspace = route.workspace.max(setup.workspace),
                    Err(error) if algorithm == STANDARD => return Err(error),
                    Err(_) => continue,
                }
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
        let given = Role::ALL.map(|role| rnn.position(role).map(|index| &operands[index].view));
        let stand_ins = self.stand_ins.each_ref().map(|s| s.as_ref().map(|s| s.at(scratch)));
        let seen = std::array::from_fn(|role| stand_ins[role].as_ref().or(given[role]));
        if self.algorithms.is_empty() {
            // SAFETY: the caller's promise.
            return unsafe { skip_sequences(lane, seen, 0, rnn.batch, !rnn.accumulate) };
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
        for sequence in (0..rnn.batch).filter(|&sequence| rnn.length(sequence) == 0) {
            // SAFETY: the caller's promise.
            unsafe { skip_sequences(lane, seen, sequence, 1, true) }?;
        }
        for role in [Role::Output, Role::FinalHidden, Role::FinalCell] {
            if let (Some(result), Some(output)) = (&stand_ins[role as usize], given[role as usize])
            {
                let accumulate = role == Role::Output && rnn.accumulate;
                let deliver = Combine { accumulate, ..Combine::default() };
                // SAFETY: the caller's promise.
                unsafe { deliver.issue(lane, [result], output) }?;
            }
        }
        Ok(())
    }
}

/// Writes what `count` empty sequences from the `first` on yield: zeros, and their initial state.
///
/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with these views by role.
unsafe fn skip_sequences(
    lane: &GpuLane,
    views: [Option<&View>; 7],
    first: usize,
    count: usize,
    clear_output: bool,
) -> Result<(), DeviceError> {
    let part = |role: Role| views[role as usize].map(|view| view.narrow(1, first, count));
    let states = Role::STATES.map(|(initial, last)| (part(initial), part(last)));
    let output = (None, part(Role::Output).filter(|_| clear_output));
    for pair in states.into_iter().chain([output]) {
        match pair {
            // SAFETY: the caller's promise.
            (Some(from), Some(to)) => unsafe { elementwise::copy(lane, &from, &to) }?,
            // SAFETY: the caller's promise.
            (None, Some(to)) => unsafe { Combine::default().issue(lane, [], &to) }?,
            (_, None) => {}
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
        loop {
            // SAFETY: the caller's promise.
            let enqueue = || unsafe { self.setup.forward(calls.cudnn, addresses, workspace) };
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
