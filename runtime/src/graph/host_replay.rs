//! A replay that takes inputs from the host and returns outputs there.

use std::fmt;
use std::sync::Arc;

use gpulanes_device::graph::{Binding, MAX_HOST_BYTES, Replayer, staged_bytes};
use gpulanes_device::ops::transfer::{self, Received};

use super::Graph;
use super::replay::{OP, check_call};
use crate::error::check_at_most;
use crate::submit::{AttemptError, Body, Caller, Name, TaskSpec, Work, submit_methods};
use crate::{Completion, Error, Reading, Scope, Tensor};

/// One input of [`Scope::host_replay`]: a tensor, by `into`, or data on the host.
#[derive(Clone)]
pub struct ReplayInput(Input);

#[derive(Clone)]
enum Input {
    Tensor(Tensor),
    Host(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

impl ReplayInput {
    /// Elements of the input's dtype, as [`Scope::prepare_upload_bytes`] takes them.
    pub fn from_bytes(data: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Input::Host(Arc::new(data)))
    }
}

impl From<Tensor> for ReplayInput {
    fn from(tensor: Tensor) -> Self {
        Self(Input::Tensor(tensor))
    }
}

impl fmt::Debug for ReplayInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Input::Tensor(tensor) => tensor.fmt(f),
            Input::Host(data) => write!(f, "{} bytes", (**data).as_ref().len()),
        }
    }
}

/// One run of a [`Graph`] with its transfers. See [`Scope::host_replay`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct HostReplay {
    scope: Scope,
    graph: Graph,
    inputs: Vec<ReplayInput>,
    reads: Vec<usize>,
}

/// What a [`HostReplay`] returns. Both lists are in the order of the graph's outputs.
#[derive(Debug)]
#[non_exhaustive]
pub struct HostReplayed {
    /// The outputs that stay on the device.
    pub tensors: Vec<Tensor>,
    /// The bytes of the other outputs, as [`Scope::read_bytes`] gives them.
    pub readings: Vec<Reading<u8>>,
    /// Resolves when the replay has finished.
    pub completion: Completion,
}

impl Scope {
    /// Like [`Scope::replay`], but inputs may be on the host, and the outputs whose indices are among `reads` are
    /// copied there. That is all one task and one launch, which is much faster than a task for each transfer.
    /// What the graph writes to an input from the host is discarded.
    ///
    /// ```
    /// use gpulanes::ops::ReplayInput;
    /// use gpulanes::{DType, Layout, Runtime};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let recording = rt.record();
    /// let x = recording.input(DType::F32, [1], Layout::RowMajor)?;
    /// let y = recording.add(&x, &x).submit()?;
    /// let graph = recording.finish([&y]).submit()?;
    ///
    /// let input = ReplayInput::from_bytes(1.5f32.to_ne_bytes());
    /// let mut replayed = rt.host_replay(&graph, [input], [0]).submit()?;
    /// assert_eq!(replayed.readings.remove(0).wait()?, 3f32.to_ne_bytes());
    /// # Ok(()) }
    /// ```
    pub fn host_replay(
        &self,
        graph: &Graph,
        inputs: impl IntoIterator<Item = ReplayInput>,
        reads: impl IntoIterator<Item = usize>,
    ) -> HostReplay {
        let (inputs, mut reads) = (Vec::from_iter(inputs), Vec::from_iter(reads));
        reads.sort_unstable();
        HostReplay { scope: self.clone(), graph: graph.clone(), inputs, reads }
    }
}

impl HostReplay {
    /// The limit on the bytes that go to and from the host together. Each input and each output counts as a
    /// multiple of [`HostReplay::GRANULE`].
    pub const MAX_BYTES: usize = MAX_HOST_BYTES;
    /// See [`HostReplay::MAX_BYTES`].
    pub const GRANULE: usize = staged_bytes(1);

    submit_methods!(HostReplayed);
}

impl Work for HostReplay {
    type Output = HostReplayed;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn replayer(&self) -> Option<&Replayer> {
        Some(&self.graph.0.replayer)
    }

    fn attempt(&mut self, caller: Caller) -> Result<Self::Output, AttemptError> {
        check_call(OP, &self.scope, &self.graph, self.inputs.len())?;
        let (graph, mut spec) = (&self.graph.0, TaskSpec::new(&self.scope, OP));
        if let Some(index) = self.reads.last().filter(|&&index| index >= graph.outputs.len()) {
            let count = graph.outputs.len();
            let problem =
                format_args!("the graph has {count} output(s), so none has index {index}");
            return Err(Error::setting(OP, problem).into());
        }
        let copied = graph.inputs.len() + graph.outputs.len();
        spec.reserve(copied + graph.bound.len());
        let (mut bindings, mut operands) = (Vec::with_capacity(copied), 0..);
        let mut next_operand = || Binding::Operand(operands.next().expect("it has no end"));
        let (mut received, mut host_bytes) = (Vec::new(), 0usize);
        for (index, (input, (dtype, geometry, access))) in
            self.inputs.iter().zip(&graph.inputs).enumerate()
        {
            bindings.push(match &input.0 {
                Input::Tensor(tensor) => {
                    tensor.expect(OP, Name::Input(index), *dtype, &geometry.dims)?;
                    spec.uses(Name::Input(index), tensor, *access);
                    next_operand()
                }
                Input::Host(data) => {
                    let (found, needed) = ((**data).as_ref().len(), geometry.len() * dtype.size());
                    if found != needed {
                        let shape = &geometry.dims[..];
                        let problem = format_args!(
                            "input {index} has {found} bytes, but {dtype} {shape:?} takes {needed}"
                        );
                        return Err(Error::shape(OP, problem).into());
                    }
                    host_bytes = host_bytes.saturating_add(staged_bytes(needed));
                    Binding::Source(data.clone())
                }
            });
        }
        for (index, (dtype, geometry)) in graph.outputs.iter().enumerate() {
            bindings.push(if self.reads.binary_search(&index).is_ok() {
                let sink = Arc::new(Received::<u8>::default());
                host_bytes = host_bytes.saturating_add(staged_bytes(geometry.len() * dtype.size()));
                received.push(sink.clone());
                Binding::Sink(sink)
            } else {
                spec.creates(*dtype, geometry);
                next_operand()
            });
        }
        check_at_most(OP, "the bytes to and from the host", host_bytes as u128, Self::MAX_BYTES)?;
        graph.bound.iter().for_each(|(tensor, access)| spec.binds(tensor, *access));

        let requester = caller.requester(&self.scope);
        let mut body = Body::replay(graph.replayer.replay_body(requester, Some(bindings.into()))?);
        if host_bytes > 0 {
            body.cost = body.cost.map(|cost| cost.saturating_add(transfer::cost(host_bytes)));
        }
        let admitted = spec.admit(body, caller)?;
        for input in &self.inputs {
            if let Input::Host(data) = &input.0 {
                self.scope.device().expect_upload((**data).as_ref());
            }
        }
        let reading = |received| Reading::new(admitted.completion(&spec), received);
        Ok(HostReplayed {
            readings: received.into_iter().map(reading).collect(),
            completion: admitted.completion(&spec),
            tensors: admitted.new_tensors.into_vec(),
        })
    }
}
