//! Recurrent networks, forward.

mod weights;

use std::sync::Arc;

use gpulanes_device::Geometry;
use gpulanes_device::ops::rnn::{self, MAX_STEPS, Presence, Role};
use gpulanes_device::ops::{PlanKey, PlanSlot};

use super::target::{Target, target_methods};
use crate::error::{check_at_most, check_dtype};
use crate::graph::RnnCall;
use crate::submit::{Body, Caller, Draft, Stall, Work, submit_methods};
use crate::{Error, Layout, Scope, Tensor};
pub use gpulanes_device::ops::rnn::{Cell, Part};
use weights::MOST_ELEMENTS;
pub use weights::{Direction, RnnSpec, RnnWeights};

const OP: &str = "rnn";
const INITIAL_NAMES: [&str; 2] = ["the initial hidden state", "the initial cell state"];

/// One run of a recurrent network. See [`Scope::rnn`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Rnn {
    scope: Scope,
    input: Tensor,
    weights: RnnWeights,
    /// Hidden, then cell.
    initial: [Option<Tensor>; 2],
    wants_final: [bool; 2],
    lengths: Option<Arc<[usize]>>,
    target: Target,
    plan: PlanSlot,
    /// An earlier attempt has told the graph cache of this call.
    is_counted: bool,
}

/// What a run of a recurrent network writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RnnOutput {
    /// The last layer at every step: `[steps, batch, directions × hidden]`.
    pub output: Tensor,
    /// If [`Rnn::final_hidden`] asked for it.
    pub hidden: Option<Tensor>,
    /// If [`Rnn::final_cell`] asked for it.
    pub cell: Option<Tensor>,
}

impl Scope {
    /// Runs a recurrent network over `input`, which is `[steps, batch, features]` with at most 65,535
    /// steps. Every state is `[layers × directions, batch, hidden]`.
    pub fn rnn(&self, input: &Tensor, weights: &RnnWeights) -> Rnn {
        Rnn {
            scope: self.clone(),
            input: input.clone(),
            weights: weights.clone(),
            initial: [None, None],
            wants_final: [false; 2],
            lengths: None,
            target: Target::default(),
            plan: PlanSlot::default(),
            is_counted: false,
        }
    }
}

impl Rnn {
    /// The hidden state before the first step. The default is zero.
    pub fn initial_hidden(mut self, state: &Tensor) -> Self {
        self.initial[0] = Some(state.clone());
        self
    }

    /// An LSTM's cell state before the first step. The default is zero.
    pub fn initial_cell(mut self, state: &Tensor) -> Self {
        self.initial[1] = Some(state.clone());
        self
    }

    /// Also returns the hidden state after each sequence's last step.
    pub fn final_hidden(mut self) -> Self {
        self.wants_final[0] = true;
        self
    }

    /// Also returns an LSTM's cell state after each sequence's last step.
    pub fn final_cell(mut self) -> Self {
        self.wants_final[1] = true;
        self
    }

    /// The steps of each sequence, in any order. Past its end a sequence's input is ignored and its
    /// output is zero. One of length zero keeps its initial state.
    pub fn lengths(mut self, lengths: impl AsRef<[usize]>) -> Self {
        self.lengths = Some(lengths.as_ref().into());
        self
    }

    target_methods!(overwrite, accumulate);
    submit_methods!(RnnOutput);

    /// The lengths, unless all are `steps`.
    fn ragged_lengths(&self, steps: usize, batch: usize) -> Result<Option<Arc<[usize]>>, Error> {
        let Some(lengths) = &self.lengths else {
            return Ok(None);
        };
        if lengths.len() != batch {
            let problem = format_args!("there are {} lengths for {batch} sequences", lengths.len());
            return Err(Error::shape(OP, problem));
        }
        if let Some((index, length)) =
            lengths.iter().enumerate().find(|(_, length)| **length > steps)
        {
            let problem = format_args!(
                "sequence {index} has length {length}, but the input has {steps} steps"
            );
            return Err(Error::shape(OP, problem));
        }
        Ok(lengths.iter().any(|&length| length < steps).then(|| lengths.clone()))
    }

    fn describe(&self) -> Result<rnn::Rnn, Error> {
        let (network, dtype) = (self.weights.spec().0, self.weights.flat().dtype());
        check_dtype(OP, "the input", self.input.dtype(), dtype)?;
        let (steps, batch) = match *self.input.shape() {
            [steps, batch, features] if features == network.input => (steps, batch),
            ref shape => {
                let problem = format_args!(
                    "the input is {shape:?}, but [steps, batch, {}] is needed",
                    network.input
                );
                return Err(Error::shape(OP, problem));
            }
        };
        check_at_most(OP, "the number of steps", steps as u128, MAX_STEPS)?;
        if network.cell != Cell::Lstm && (self.initial[1].is_some() || self.wants_final[1]) {
            return Err(Error::setting(OP, format_args!("{:?} has no cell state", network.cell)));
        }
        let new = |wanted| if wanted { Presence::Plain } else { Presence::Absent };
        let rnn = rnn::Rnn {
            network,
            dtype,
            steps,
            batch,
            lengths: self.ragged_lengths(steps, batch)?,
            operands: [
                presence(Some(&self.input)),
                presence(Some(self.weights.flat())),
                presence(self.initial[0].as_ref()),
                presence(self.initial[1].as_ref()),
                self.target.given.as_ref().map_or(Presence::Plain, |output| presence(Some(output))),
                new(self.wants_final[0]),
                new(self.wants_final[1]),
            ],
            accumulate: self.target.accumulate,
            persistent: self.scope.core.persistent_rnns,
            numerics: self.scope.core.numerics,
        };
        for (name, role) in
            [("input", Role::Input), ("output", Role::Output), ("state", Role::FinalHidden)]
        {
            let size = rnn.dims(role).iter().map(|&dim| dim as u128).product();
            check_at_most(OP, format_args!("the size of the {name}"), size, MOST_ELEMENTS)?;
        }
        for (state, name) in self.initial.iter().zip(INITIAL_NAMES) {
            if let Some(state) = state {
                state.expect(OP, name, dtype, &rnn.dims(Role::InitialHidden))?;
            }
        }
        Ok(rnn)
    }
}

fn presence(tensor: Option<&Tensor>) -> Presence {
    match tensor {
        None => Presence::Absent,
        Some(tensor) if tensor.geometry().is_contiguous() && tensor.0.view.is_aligned() => {
            Presence::Plain
        }
        Some(_) => Presence::Awkward,
    }
}

impl Work for Rnn {
    type Output = RnnOutput;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<RnnOutput, Stall> {
        let rnn = self.describe()?;
        let (dtype, state) = (rnn.dtype, Geometry::contiguous(&rnn.dims(Role::FinalHidden)));
        let output = self.target.resolve(OP, dtype, &rnn.dims(Role::Output), Layout::RowMajor)?;
        let planned = self.scope.device().plan(&PlanKey::Rnn(rnn.clone()), &mut self.plan)?;
        let graphs = Some(&self.scope.core.rnn_graphs)
            .filter(|_| planned.launch_bound && self.scope.tape.is_none());
        let fleet = graphs.and_then(|graphs| {
            let call = RnnCall::new(
                rnn,
                self.weights.flat(),
                !std::mem::replace(&mut self.is_counted, true),
            );
            graphs.fleet(self.scope.device(), call, planned.recorded(), caller)
        });

        let body = match fleet {
            Some(fleet) => Body::replay(fleet),
            None if self.scope.tape.is_some() => Body::planned(planned.recorded().clone()),
            None => Body::planned(planned),
        };
        let mut draft = Draft::new(&self.scope, OP);
        draft.reads("the input", &self.input);
        draft.reads("the weights", self.weights.flat());
        for (state, name) in self.initial.iter().zip(INITIAL_NAMES) {
            if let Some(state) = state {
                draft.reads(name, state);
            }
        }
        self.target.declare(&mut draft, dtype, &output);
        for _ in self.wants_final.iter().filter(|&&wanted| wanted) {
            draft.creates(dtype, &state);
        }
        let mut new = draft.place(body, caller)?.new_tensors;
        let output = self.target.given.clone().unwrap_or_else(|| new.remove(0));
        let [hidden, cell] = self.wants_final.map(|wanted| wanted.then(|| new.remove(0)));
        Ok(RnnOutput { output, hidden, cell })
    }
}
