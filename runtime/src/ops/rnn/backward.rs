//! The two backward passes.

use std::sync::Arc;

use gpulanes_device::ops::rnn::Role;

use super::results::Results;
use super::{RnnTape, RnnWeightTape, check_cell_state, presence};
use crate::ops::Output;
use crate::ops::target::{Target, target_methods};
use crate::submit::{AttemptError, Body, Caller, Work, submit_methods};
use crate::{Layout, Scope, Tensor};

/// The names of the gradients in error messages, indexed by role.
const NAMES: [&str; 7] = [
    "the input's gradient",
    "the weights' gradient",
    "the initial hidden state's gradient",
    "the initial cell state's gradient",
    "the output's gradient",
    "the final hidden state's gradient",
    "the final cell state's gradient",
];

impl Scope {
    /// Propagates gradients from the results of a [training run](super::Rnn::training) back to its
    /// input and initial states. Each gradient has the shape and dtype of the value that it belongs
    /// to.
    ///
    /// This pass is needed even if only the weights' gradient is wanted. If the submit fails, the
    /// tape is dropped.
    pub fn rnn_backward_data(&self, tape: RnnTape) -> RnnBackwardData {
        RnnBackwardData {
            scope: self.clone(),
            tape,
            given: [None, None, None],
            results: Results::new([Role::Input, Role::InitialHidden, Role::InitialCell], &NAMES),
        }
    }

    /// Computes the gradient of a recurrent network's weights, which is flat and ordered as they are.
    pub fn rnn_backward_weights(&self, tape: RnnWeightTape) -> RnnBackwardWeights {
        RnnBackwardWeights { scope: self.clone(), tape, target: Target::default() }
    }
}

/// The first backward pass of a recurrent network. See [`Scope::rnn_backward_data`].
#[derive(Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct RnnBackwardData {
    scope: Scope,
    tape: RnnTape,
    /// The gradients of the output and of the final states.
    given: [Option<Tensor>; 3],
    results: Results,
}

/// The outputs of the first backward pass of a recurrent network. A gradient that is skipped is
/// `None`.
#[derive(Debug)]
#[non_exhaustive]
pub struct RnnGradients {
    /// The gradient of the input, which is zero past each sequence's end.
    pub input: Option<Tensor>,
    /// The gradient of the initial hidden state.
    pub hidden: Option<Tensor>,
    /// The gradient of the initial cell state.
    pub cell: Option<Tensor>,
    /// The tape to pass to [`Scope::rnn_backward_weights`].
    pub tape: RnnWeightTape,
}

impl RnnBackwardData {
    /// The gradient of the output, which is ignored past each sequence's end. The default is zero.
    pub fn output_gradient(mut self, gradient: &Tensor) -> Self {
        self.given[0] = Some(gradient.clone());
        self
    }

    /// The gradient of the final hidden state. The default is zero.
    pub fn final_hidden_gradient(mut self, gradient: &Tensor) -> Self {
        self.given[1] = Some(gradient.clone());
        self
    }

    /// The gradient of an LSTM's final cell state. The default is zero.
    pub fn final_cell_gradient(mut self, gradient: &Tensor) -> Self {
        self.given[2] = Some(gradient.clone());
        self
    }

    /// Sets where the input's gradient is written. The default is [`Output::New`].
    pub fn input_gradient_to(mut self, output: Output) -> Self {
        self.results.targets[0] = output.target();
        self
    }

    /// Sets where the initial hidden state's gradient is written. The default is [`Output::Skip`].
    pub fn initial_hidden_gradient_to(mut self, output: Output) -> Self {
        self.results.targets[1] = output.target();
        self
    }

    /// Sets where the gradient of an LSTM's initial cell state is written. The default is
    /// [`Output::Skip`].
    pub fn initial_cell_gradient_to(mut self, output: Output) -> Self {
        self.results.targets[2] = output.target();
        self
    }

    submit_methods!(RnnGradients);
}

impl Work for RnnBackwardData {
    type Output = RnnGradients;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<RnnGradients, AttemptError> {
        const OP: &str = "rnn backward data";
        let (record, rnn) = (&self.tape.0, self.tape.0.forward.rnn());
        let [dx, dh0, dc0] = self.results.targets.each_ref().map(Option::is_some);
        let [dy, dhn, dcn] = self.given.each_ref().map(Option::is_some);
        check_cell_state(OP, rnn.network.cell, dc0 || dcn)?;
        let shapes = self.results.resolve(OP, rnn)?;
        let mut spec = record.spec(&self.scope, OP)?;
        self.results.declare(&mut spec, &shapes);
        for (gradient, role) in self.given.iter().zip(Role::RESULTS) {
            if let Some(gradient) = gradient {
                gradient.expect(OP, NAMES[role as usize], rnn.dtype, &rnn.dims(role))?;
                spec.reads(NAMES[role as usize], gradient);
            }
        }
        let planned = record.forward.backward_data([dx, false, dh0, dc0, dy, dhn, dcn]);
        let tape = RnnWeightTape(Arc::new(record.after(&spec)));
        let mut new = spec.admit(Body::planned(planned), caller)?.new_tensors.into_iter();
        let [input, hidden, cell] = self.results.collect(&mut new);
        Ok(RnnGradients { input, hidden, cell, tape })
    }
}

/// The second backward pass of a recurrent network. See [`Scope::rnn_backward_weights`].
#[derive(Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct RnnBackwardWeights {
    scope: Scope,
    tape: RnnWeightTape,
    target: Target,
}

impl RnnBackwardWeights {
    target_methods!(overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for RnnBackwardWeights {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        const OP: &str = "rnn backward weights";
        let (record, rnn) = (&self.tape.0, self.tape.0.forward.rnn());
        let output =
            self.target.resolve(OP, rnn.dtype, &rnn.dims(Role::Weights), Layout::RowMajor)?;
        let body = Body::planned(record.forward.backward_weights(presence(&self.target)));
        self.target.admit(&mut record.spec(&self.scope, OP)?, rnn.dtype, &output, body, caller)
    }
}
