//! One model that is loaded and warm, and its requests.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpulanes::{Priority, Scope};
use gpulanes_onnx::{Array, Dimension, Error, Model, ModelBuilder, Port};
use tokio::time::timeout_at;

use crate::limits::Limits;
use crate::metrics::Counters;
use crate::refusal::{Refusal, Result};
use crate::sequences::{Position, Sequences};

/// Zeros for a state or for a warm-up may take this many bytes.
const MAX_ZERO_BYTES: usize = 1 << 30;

/// An input that takes what an output held in the sequence's last request.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    pub(crate) input: String,
    pub(crate) output: String,
}

/// How all models are loaded and run.
pub(crate) struct Settings {
    pub(crate) scope: Scope,
    pub(crate) builder: ModelBuilder,
    pub(crate) max_batch: usize,
    pub(crate) limits: Limits,
}

pub(crate) struct Served {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) model: Model,
    /// The inputs and outputs that clients see, which are those that are not state.
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) sequences: Option<Sequences>,
    pub(crate) counters: Counters,
    pub(crate) settings: Arc<Settings>,
}

/// A request for inference, from either transport.
#[derive(Default)]
pub(crate) struct Request {
    pub(crate) inputs: Vec<(String, Array)>,
    /// If there are none, all outputs are meant.
    pub(crate) outputs: Vec<String>,
    /// 1 is the highest, and 0 the default.
    pub(crate) priority: u64,
    /// 0 stands for none.
    pub(crate) timeout_us: u64,
    pub(crate) position: Position,
}

/// Cancels the work of a request that ends early, as it does when its client leaves.
pub(crate) struct CancelOnDrop(pub(crate) Option<Scope>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(Scope::cancel);
    }
}

/// Zeros for `port`, with an extent of one wherever it leaves that open.
fn zeros(port: &Port) -> Option<Array> {
    let extent = |it: &Dimension| if let Dimension::Fixed(extent) = it { *extent } else { 1 };
    let shape = Vec::from_iter(port.shape()?.iter().map(extent));
    let bytes =
        shape.iter().try_fold(port.element_type().size(), |bytes, &it| bytes.checked_mul(it))?;
    (bytes <= MAX_ZERO_BYTES)
        .then(|| Array::from_bytes(port.element_type(), vec![0; bytes], shape).ok())?
}

/// Runs `model` on zeros. Those may not suit a model that leaves shapes open, which is no fault of the model.
pub(crate) fn warm_up(model: &Model) -> Result<(), Error> {
    let inputs = model.inputs().iter().map(|port| Some((port.name(), zeros(port)?)));
    let Some(inputs) = inputs.collect::<Option<Vec<_>>>() else { return Ok(()) };
    match model.warm_up(inputs).wait() {
        Err(error @ (Error::Node { .. } | Error::Input { .. })) => {
            tracing::info!(%error, "the model cannot be warmed up on zeros");
            Ok(())
        }
        outcome => outcome,
    }
}

impl Served {
    /// Blocks until the model is warm.
    pub(crate) fn load(
        settings: Arc<Settings>,
        name: &str,
        version: &str,
        file: &Path,
        links: &[Link],
    ) -> Result<Self, String> {
        let Settings { scope, builder, max_batch, limits } = &*settings;
        let model =
            builder.clone().max_batch(*max_batch).load(scope, file).map_err(|it| it.to_string())?;
        let mut state = Vec::new();
        for Link { input, output } in links {
            let port = model.inputs().iter().find(|it| it.name() == input);
            let port =
                port.ok_or_else(|| format!("it has no input {input:?} to keep a state in"))?;
            let initial = zeros(port).ok_or_else(|| {
                format!("the state {input:?} is {port}, so it cannot start as zeros")
            })?;
            state.push((output, input, initial));
        }
        let streams = (!links.is_empty()).then(|| model.streams(limits.sequences, state));
        let streams = streams.transpose().map_err(|it| it.to_string())?;
        warm_up(&model).map_err(|it| it.to_string())?;
        let without = |ports: &[Port], end: fn(&Link) -> &str| {
            Vec::from_iter(
                ports.iter().filter(|port| links.iter().all(|it| end(it) != port.name())).cloned(),
            )
        };
        Ok(Self {
            name: name.into(),
            version: version.into(),
            inputs: without(model.inputs(), |it| &it.input),
            outputs: without(model.outputs(), |it| &it.output),
            sequences: streams.map(|it| Sequences::new(it, limits.sequence_time)),
            counters: Counters::new(name, version),
            model,
            settings,
        })
    }

    /// Starts a request, and gives it its place in its sequence at once. The future returns the outputs with their names.
    pub(crate) fn start(
        self: &Arc<Self>,
        request: Request,
    ) -> Result<impl Future<Output = Result<Vec<(String, Array)>>> + Send + use<>> {
        let Request { inputs, outputs, priority, timeout_us, position } = request;
        let picks = self.positions_of(&outputs)?;
        let Settings { scope, limits, .. } = &*self.settings;
        let asked =
            Some(timeout_us).filter(|&it| it > 0).map_or(Duration::MAX, Duration::from_micros);
        let deadline = Instant::now() + asked.min(limits.run_time);
        let scope = scope.with_deadline(deadline);
        let scope = if priority == 1 { scope.with_priority(Priority::Urgent) } else { scope };
        let ends_earlier_work = position.is_end && !position.is_start;
        let sequence = self.sequences.as_ref().map(|it| it.find(position)).transpose()?;
        // A stream returns all its outputs, where a model can leave the others on the device.
        let (run, is_picked) = match &sequence {
            Some(sequence) => (sequence.stream.within(&scope).run(inputs), false),
            None if picks.iter().copied().eq(0..self.outputs.len()) => {
                (self.model.within(&scope).run(inputs), true)
            }
            None => (self.model.within(&scope).with_outputs(&outputs)?.run(inputs), true),
        };
        let (served, mut work) = (self.clone(), CancelOnDrop(Some(scope)));
        Ok(async move {
            let outcome = timeout_at(deadline.into(), run).await;
            sequence.iter().for_each(|it| it.touch());
            if ends_earlier_work
                && !matches!(outcome, Ok(Ok(_)))
                && let Some((sequences, sequence)) =
                    served.sequences.as_ref().zip(sequence.as_ref())
            {
                sequences.reopen(sequence);
            }
            let arrays = outcome.map_err(|_| Refusal::late())??;
            work.0.take();
            drop(work);
            let output = |(place, &pick): (usize, &usize)| {
                (
                    served.outputs[pick].name().to_owned(),
                    arrays[if is_picked { place } else { pick }].clone(),
                )
            };
            Ok(picks.iter().enumerate().map(output).collect())
        })
    }

    /// The position of each of `names` among the outputs.
    fn positions_of(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for name in names {
            match self.outputs.iter().position(|port| port.name() == name) {
                Some(position) if !positions.contains(&position) => positions.push(position),
                Some(_) => {
                    return Err(Refusal::invalid(format_args!(
                        "output {name:?} is asked for twice"
                    )));
                }
                None => {
                    let known = Vec::from_iter(self.outputs.iter().map(Port::name));
                    return Err(Refusal::invalid(format_args!(
                        "output {name:?} is unknown; the model has {known:?}"
                    )));
                }
            }
        }
        Ok(if names.is_empty() { (0..self.outputs.len()).collect() } else { positions })
    }
}
