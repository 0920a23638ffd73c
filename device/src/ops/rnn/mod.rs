//! Recurrent networks: inference here, and the three tasks of [`training`].

mod cpu;
mod gpu;
mod masks;
mod network;
mod setup;
pub mod training;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use masks::MaskKernels;
pub use network::{Cell, Exact, Network, Part};

use super::key::listed;
use super::{Candidate, Numerics, Planned, Problem};
use crate::backend::{Op, Progress};
use crate::cpu::Host;
use crate::cuda::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::tensor::{Access, DType, Dims, Geometry, Operand, TensorDesc, View, dims_of};

/// The longest sequence that cuDNN takes.
pub const MAX_STEPS: usize = u16::MAX as usize;
/// Steps cannot overlap, and each takes a GPU at least this long.
const STEP: Duration = Duration::from_micros(2);
/// The host's time for a call, and for each step of the standard algorithm besides. The first is
/// generous, since a cost's estimate is.
const CALL_LAUNCH: Duration = Duration::from_micros(80);
const STEP_LAUNCH: Duration = Duration::from_micros(14);
/// A graph has a few nodes for each step of each pass. Beyond this many it takes too much memory.
const MAX_GRAPHED_STEPS: u32 = 512;
const TRIAL_STEPS: usize = 64;

/// What an operand is to a recurrent network. A task's operands come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// `[steps, batch, input]`, or `[positions, input]` if packed.
    Input,
    /// Flat, as [`Network`] lays them out.
    Weights,
    /// `[layers × directions, batch, emitted]`. Zero if absent.
    InitialHidden,
    /// `[layers × directions, batch, hidden]`, and only for an LSTM.
    InitialCell,
    /// Like the input with `directions × emitted` features, and zero past each sequence's end. It may
    /// be absent only in training.
    Output,
    /// The state after each sequence's last step.
    FinalHidden,
    /// Only for an LSTM.
    FinalCell,
}

impl Role {
    /// All, in order.
    pub const ALL: [Self; 7] = [
        Self::Input,
        Self::Weights,
        Self::InitialHidden,
        Self::InitialCell,
        Self::Output,
        Self::FinalHidden,
        Self::FinalCell,
    ];
    /// Those that a run writes.
    pub const RESULTS: [Self; 3] = [Self::Output, Self::FinalHidden, Self::FinalCell];
    /// The initial and final role of each state.
    const STATES: [(Self, Self); 2] =
        [(Self::InitialHidden, Self::FinalHidden), (Self::InitialCell, Self::FinalCell)];
}

/// Whether a role has an operand, and whether a library can use it where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Presence {
    /// It has none.
    Absent,
    /// Contiguous and aligned.
    Plain,
    /// Anything else.
    Awkward,
}

impl Presence {
    /// That of an operand.
    pub fn of(view: &View) -> Self {
        if view.geometry.is_contiguous() && view.is_aligned() { Self::Plain } else { Self::Awkward }
    }
}

/// What a run is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Its results alone.
    Inference,
    /// Backward passes follow, and it has further operands. See [`training`].
    Training {
        /// The chance, above zero, that a value is dropped between two layers, of which there are
        /// several.
        dropout: Option<Exact>,
    },
}

/// One run of a network. The operands are those of the roles that are present, and scratch memory if
/// the plan asks for it. No output overlaps another operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rnn {
    /// The network.
    pub network: Network,
    /// The type of all operands.
    pub dtype: DType,
    /// At most [`MAX_STEPS`].
    pub steps: usize,
    /// The number of sequences.
    pub batch: usize,
    /// The length of each sequence, unless all have every step.
    pub lengths: Option<Arc<[usize]>>,
    /// The sequences are longest first, none is empty, and a step holds only those that reach it.
    pub packed: bool,
    /// By [`Role`].
    pub operands: [Presence; 7],
    /// Whether each of [`Role::RESULTS`] is added to its operand.
    pub accumulate: [bool; 3],
    /// What it is for.
    pub purpose: Purpose,
    /// Kernels that keep the weights on the chip may be used.
    pub persistent: bool,
    /// What arithmetic is acceptable.
    pub numerics: Numerics,
}

impl Problem for Rnn {
    fn plan(&self, gpu: Option<&GpuDevice>, _: usize) -> Result<Planned, DeviceError> {
        if self.purpose != Purpose::Inference {
            return training::plan(self, gpu);
        }
        Ok(self.planned(gpu.map(|gpu| gpu::Route::choose(self, gpu)).transpose()?))
    }

    fn candidates(
        &self,
        gpu: &GpuDevice,
        _: usize,
        only: Option<&str>,
    ) -> Result<Vec<Candidate>, DeviceError> {
        // The forward pass's time alone would not say which algorithm trains fastest.
        if self.purpose != Purpose::Inference {
            return Ok(Vec::new());
        }
        let candidate = |(name, route): (&str, gpu::Route)| Candidate {
            name: name.into(),
            needs_graph: !route.is_persistent(),
            planned: self.planned(Some(route)),
        };
        Ok(gpu::Route::by_algorithm(self, gpu, only).into_iter().map(candidate).collect())
    }

    fn operands(&self) -> (DType, Vec<(TensorDesc, Access)>) {
        let operand = |role: Role| {
            let desc =
                TensorDesc { geometry: Geometry::contiguous(&self.dims(role)), aligned: true };
            (desc, if role < Role::Output { Access::Read } else { Access::Update })
        };
        let present = Role::ALL.into_iter().filter(|&role| self.position(role).is_some());
        (self.dtype, present.map(operand).collect())
    }

    fn numerics(&self) -> Numerics {
        self.numerics
    }

    fn settings(&self, _: usize) -> String {
        let cell = match self.network.cell {
            Cell::Lstm => "lstm",
            Cell::Gru => "gru",
            Cell::Tanh => "tanh",
            Cell::Relu => "relu",
        };
        let (layers, directions) = (self.network.layers, self.network.directions());
        let roles = listed(&self.operands.map(|presence| presence as usize));
        let flags = super::flags([
            (self.lengths.is_some(), "ragged"),
            (self.accumulate[0], "accumulate"),
            (self.persistent, "persistent"),
            (self.accumulate[1], "accumulate-hidden"),
            (self.accumulate[2], "accumulate-cell"),
            (self.network.projection.is_some(), "projected"),
            (self.network.clip.is_some(), "clipped"),
            (self.packed, "packed"),
            (self.purpose != Purpose::Inference, "training"),
        ]);
        format!("rnn {cell} layers {layers} directions {directions} roles {roles}{flags}")
    }
}

impl Rnn {
    fn serial_steps(&self) -> u32 {
        u32::try_from(self.steps * self.network.layers).unwrap_or(u32::MAX)
    }

    fn cost(&self) -> Duration {
        let weights = self.network.weights();
        let flops = 2.0 * weights as f64 * self.positions() as f64;
        let bytes = (weights * self.dtype.size()).saturating_mul(self.steps) / 8;
        super::estimate(flops, bytes, self.dtype) + STEP * self.serial_steps()
    }

    fn planned(&self, route: Option<gpu::Route>) -> Planned {
        let cost = self.cost();
        let launches = self.serial_steps().saturating_mul(self.network.directions() as u32);
        let exclusive = route.as_ref().is_some_and(gpu::Route::is_exclusive);
        // Exclusive calls cannot overlap on the GPU, and have no launch for each step.
        let launching = match exclusive {
            true => CALL_LAUNCH * self.network.passes() as u32,
            false => CALL_LAUNCH + STEP_LAUNCH * launches,
        };
        Planned {
            scratch: route.as_ref().map_or(0, gpu::Route::scratch),
            cost,
            exclusive,
            launch_bound: launches > 0
                && launches <= MAX_GRAPHED_STEPS
                && self.batch > 0
                && cost < launching,
            for_graphs: None,
            op: Arc::new(PlannedRnn { rnn: self.clone(), route }),
        }
    }

    /// The same with no more steps than it takes to tell algorithms apart.
    pub(super) fn shortened(&self) -> Self {
        let steps = if self.lengths.is_some() { self.steps } else { self.steps.min(TRIAL_STEPS) };
        Self { steps, ..self.clone() }
    }

    /// The shape of the operand in `role`.
    pub fn dims(&self, role: Role) -> Dims {
        let Self { network, steps, batch, .. } = *self;
        let sequences = |features| match self.packed {
            true => dims_of(&[self.positions(), features]),
            false => dims_of(&[steps, batch, features]),
        };
        let state = |features| dims_of(&[network.passes(), batch, features]);
        match role {
            Role::Input => sequences(network.input),
            Role::Weights => dims_of(&[network.weights()]),
            Role::Output => sequences(network.output()),
            Role::InitialHidden | Role::FinalHidden => state(network.emitted()),
            Role::InitialCell | Role::FinalCell => state(network.hidden),
        }
    }

    /// Whether the result in `role` is added to its operand.
    pub fn accumulates(&self, role: Role) -> bool {
        role >= Role::Output && self.accumulate[role as usize - Role::Output as usize]
    }

    /// The vectors in the input, padding included.
    fn positions(&self) -> usize {
        match &self.lengths {
            Some(lengths) if self.packed => lengths.iter().sum(),
            _ => self.steps * self.batch,
        }
    }

    fn is_padded(&self) -> bool {
        self.lengths.is_some() && !self.packed
    }

    /// Whether no sequence has a step.
    fn is_idle(&self) -> bool {
        (0..self.batch).all(|sequence| self.length(sequence) == 0)
    }

    fn empty_sequences(&self) -> impl Iterator<Item = usize> {
        (0..self.batch).filter(|&sequence| self.length(sequence) == 0)
    }

    fn dropout(&self) -> Option<f64> {
        match self.purpose {
            Purpose::Training { dropout } => dropout.map(Exact::get),
            Purpose::Inference => None,
        }
    }

    /// Where the operand in `role` is among a task's.
    fn position(&self, role: Role) -> Option<usize> {
        let is_present = |presence: &&Presence| **presence != Presence::Absent;
        let earlier = self.operands[..role as usize].iter().filter(is_present);
        is_present(&&self.operands[role as usize]).then(|| earlier.count())
    }

    fn length(&self, sequence: usize) -> usize {
        self.lengths.as_ref().map_or(self.steps, |lengths| lengths[sequence])
    }
}

struct PlannedRnn {
    rnn: Rnn,
    route: Option<gpu::Route>,
}

impl Op for PlannedRnn {
    fn name(&self) -> &str {
        "rnn"
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        cpu::forward(&self.rnn, &training::Places::of_forward(&self.rnn), &mut host);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let route = self.route.as_ref().expect("a GPU's planner gives a route");
        // SAFETY: the caller's promise.
        unsafe { route.issue(&self.rnn, lane, operands) }?;
        Ok(Progress::Issued)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::PlanKey;

    #[test]
    fn its_description_keeps_the_words_that_tuning_caches_have_stored() {
        let numerics = Numerics { tf32: true, deterministic: false };
        let [plain, absent] = [Presence::Plain, Presence::Absent];
        let rnn = Rnn {
            network: Network {
                cell: Cell::Gru,
                input: 1,
                hidden: 2,
                layers: 1,
                bidirectional: false,
                projection: None,
                clip: None,
            },
            dtype: DType::BF16,
            steps: 500,
            batch: 3,
            lengths: None,
            operands: [plain, plain, absent, absent, plain, absent, absent],
            packed: false,
            accumulate: [false; 3],
            purpose: Purpose::Inference,
            persistent: true,
            numerics,
        };
        assert_eq!(
            PlanKey::Rnn(rnn).for_trials().describe(1 << 20),
            "rnn gru layers 1 directions 1 roles 1,1,0,0,1,0,0 persistent; bf16; \
             64,3,1 by 3,1,1; 30 by 1; 64,3,2 by 6,2,1"
        );
    }
}
