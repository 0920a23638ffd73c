//! Runs a model that is cut into pieces, by following its plan in the run's own future.
//!
//! Each piece is a replay like a whole model's. Its results stay on the device, apart from those that decide what
//! comes next. The run awaits those, so no thread and no lane waits for them. All tasks go to the run's scope.

mod loops;
mod sequences;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::{BoxFuture, try_join_all};
use gpulanes::{Scope, Tensor};

use crate::array::Array;
use crate::batching::{Delivery, MAX_PACKED_BYTES};
use crate::dispatch::{Caller, Dispatcher, Entry};
use crate::element::ElementType;
use crate::error::{Error, Problem, Result, invalid};
use crate::exec::upload;
use crate::file::ValueId;
use crate::operators::{Control, Network, Piece};
use crate::plan::{Action, Block};
use crate::prepared::{Outputs, start_read};
use crate::signature::Source;

/// The limit on the trips of all loops of one run together, and on the length of a sequence.
const MAX_TRIPS: usize = 1 << 18;

/// A graph, and the inputs that it was run on.
pub(crate) type Launch = (Entry, Vec<Source>);

#[derive(Clone)]
enum Item {
    Tensor(Source),
    Sequence(Arc<Vec<Source>>),
}

/// One run.
pub(crate) struct Flow<'a> {
    dispatcher: &'a Arc<Dispatcher>,
    network: &'a Network,
    /// The model's counter for random numbers.
    draws: &'a AtomicU64,
    caller: Caller<'a>,
    scope: Scope,
    values: HashMap<ValueId, Item>,
    /// The trips of all loops so far.
    trips: usize,
    /// If the run is only meant to find its graphs, the first launch of each piece.
    pub(crate) launches: Option<Vec<Launch>>,
}

impl Item {
    fn into_tensor(self) -> Result<Source> {
        match self {
            Self::Tensor(source) => Ok(source),
            Self::Sequence(_) => Err(invalid!("it is given a sequence in place of a tensor")),
        }
    }
}

impl<'a> Flow<'a> {
    pub(crate) fn new(
        dispatcher: &'a Arc<Dispatcher>,
        network: &'a Network,
        draws: &'a AtomicU64,
        caller: Caller<'a>,
    ) -> Self {
        let (scope, values) = (caller.scope.called_from(caller.location), HashMap::new());
        Self { dispatcher, network, draws, caller, scope, values, trips: 0, launches: None }
    }

    /// Runs the model's `body`. Each input comes with the type that the model declares for it.
    pub(crate) async fn run(
        &mut self,
        (body, constants): (&Block, &[ValueId]),
        inputs: Vec<(Source, ElementType)>,
        deliveries: &[Delivery],
    ) -> Result<Outputs, Error> {
        let constant = |it: &ValueId| {
            (*it, Item::Tensor(Source::Host(self.network.graph.constants[it].clone())))
        };
        self.values = constants.iter().map(constant).collect();
        let mut typed = Vec::new();
        for (source, element) in inputs {
            typed.push(Item::Tensor(match source {
                Source::Host(array) => Source::Host(array.cast(element)),
                Source::Device(tensor) if tensor.dtype() == element.stored() => {
                    Source::Device(tensor)
                }
                Source::Device(tensor) => {
                    Source::Device(self.scope.cast(&tensor, element.stored()).submit_async().await?)
                }
            }));
        }
        let results = self.block(body, typed).await?.into_iter().zip(&self.network.graph.outputs);
        let this = &*self;
        let delivered = results.zip(deliveries).map(async |((item, port), delivery)| {
            let source =
                item.into_tensor().map_err(|it| it.in_node(&format!("output {:?}", port.name)))?;
            Ok(match (delivery, source) {
                (Delivery::Nowhere, _) => None,
                (Delivery::Host, Source::Device(tensor)) => {
                    Some(Source::Host(start_read(&this.scope, &tensor).await?.await?))
                }
                (Delivery::Host, source) => Some(source),
                // The tensor may be one that the caller has passed in, or another output too.
                (Delivery::Device, Source::Device(tensor)) => Some(Source::Device(
                    this.scope.cast(&tensor, port.element.stored()).submit_async().await?,
                )),
                (Delivery::Device, Source::Host(array)) => Some(Source::Device(
                    this.on_device(Source::Host(array.cast(port.element))).await?,
                )),
            })
        });
        try_join_all(Vec::from_iter(delivered)).await
    }

    fn block<'b>(
        &'b mut self,
        block: &'b Block,
        inputs: Vec<Item>,
    ) -> BoxFuture<'b, Result<Vec<Item>, Error>> {
        Box::pin(async move {
            self.values.extend(block.inputs.iter().copied().zip(inputs));
            for instruction in &block.instructions {
                self.scope.check_open()?;
                let last_reads = &instruction.last_reads;
                match &instruction.action {
                    Action::Piece(piece) => self.piece(piece).await?,
                    Action::Control(node, control, bodies) => {
                        self.control(*node, control, bodies, last_reads).await?
                    }
                }
                self.forget(last_reads);
                // Later pieces have shapes of their own, for which they should not wait in a queue.
                self.caller.may_wait = false;
            }
            let outputs = block.outputs.iter().map(|value| self.values[value].clone()).collect();
            self.forget(&block.left_over);
            Ok(outputs)
        })
    }

    fn forget(&mut self, values: &[ValueId]) {
        values.iter().for_each(|value| drop(self.values.remove(value)));
    }

    async fn piece(&mut self, piece: &Arc<Piece>) -> Result<(), Error> {
        let mut sources = Vec::with_capacity(piece.inputs.len());
        for input in &piece.inputs {
            let mut source = match input.value == self.network.counter {
                true => Source::Host(Array::new(
                    [self.draws.fetch_add(1, Ordering::Relaxed) as i64],
                    [1],
                )?),
                false => self.values[&input.value]
                    .clone()
                    .into_tensor()
                    .map_err(|it| self.in_reader(it, piece, input.value))?,
            };
            // A large array is uploaded once, and not in every trip.
            if piece.is_in_a_loop
                && source.array().is_some_and(|it| it.as_bytes().len() > MAX_PACKED_BYTES)
            {
                source = Source::Device(self.on_device(source).await?);
                self.values.insert(input.value, Item::Tensor(source.clone()));
            }
            sources.push(source);
        }
        let (entry, sources) = self
            .dispatcher
            .graph(self.caller, piece, sources, None, self.launches.is_none())
            .await?;
        let compiled = entry.single().clone();
        let mut computed = Vec::new().into_iter();
        if !compiled.deliveries.is_empty() {
            if let Some(launches) = &mut self.launches
                && !launches.iter().any(|launch| launch.0.key.piece.index == piece.index)
            {
                launches.push((entry.clone(), sources.clone()));
            }
            self.dispatcher.count_host_reads(compiled.deliveries.contains(&Delivery::Host).into());
            computed = self
                .dispatcher
                .run(self.caller, entry, sources, &compiled.deliveries)
                .await?
                .into_iter();
        }
        for (&(value, _), known) in piece.outputs.iter().zip(&compiled.known_outputs) {
            let source = known.clone().map(Source::Host).or_else(|| computed.next().flatten());
            self.values
                .insert(value, Item::Tensor(source.expect("each output is known or delivered")));
        }
        Ok(())
    }

    /// Locates `problem` at a node of `piece` that reads `value`.
    fn in_reader(&self, problem: Problem, piece: &Piece, value: ValueId) -> Error {
        let reads = |&&node: &&usize| self.network.graph.nodes[node].inputs.contains(&Some(value));
        problem
            .in_node(self.network.label(*piece.nodes.iter().find(reads).unwrap_or(&piece.nodes[0])))
    }

    async fn control(
        &mut self,
        index: usize,
        control: &Control,
        bodies: &[Block],
        last_reads: &[ValueId],
    ) -> Result<(), Error> {
        let node = &self.network.graph.nodes[index];
        let inputs = Vec::from_iter(
            node.inputs.iter().map(|input| input.map(|it| self.values[&it].clone())),
        );
        self.caller.may_wait = false;
        let outputs = match control {
            Control::If => {
                let holds =
                    self.number(index, inputs.into_iter().flatten().next()).await? != Some(0);
                self.block(&bodies[usize::from(!holds)], Vec::new()).await?
            }
            Control::Loop => self.repeat(index, &bodies[0], inputs).await?,
            Control::Scan(directions) => self.scan(index, &bodies[0], directions, inputs).await?,
            Control::Sequence(op) => {
                // A sequence that nothing else holds grows in place.
                self.forget(last_reads);
                vec![self.sequence(index, *op, inputs).await?]
            }
        };
        let mut outputs = outputs.into_iter();
        for output in &node.outputs {
            let item = outputs
                .next()
                .ok_or_else(|| invalid!("it has too many outputs").in_node(&node.label))?;
            self.values.extend(output.map(|value| (value, item)));
        }
        Ok(())
    }

    async fn on_device(&self, source: Source) -> Result<Tensor, Error> {
        match source {
            Source::Host(array) => Ok(upload(&self.scope, &array).submit_async().await?),
            Source::Device(tensor) => Ok(tensor),
        }
    }

    /// Reads an argument of a node, as integers.
    async fn integers(&self, node: usize, item: Item) -> Result<Array, Error> {
        let source =
            item.into_tensor().map_err(|problem| problem.in_node(self.network.label(node)))?;
        Ok(self.dispatcher.read(&self.scope, source, node).await?.cast(ElementType::I64))
    }

    /// Reads an argument of a node that has one element, unless it is missing.
    async fn number(&self, node: usize, item: Option<Item>) -> Result<Option<i64>, Error> {
        let Some(item) = item else { return Ok(None) };
        let array = self.integers(node, item).await?;
        match array.to_vec()?[..] {
            [number] => Ok(Some(number)),
            _ => Err(invalid!("it needs one element, but is given {:?}", array.shape())
                .in_node(self.network.label(node))),
        }
    }
}
