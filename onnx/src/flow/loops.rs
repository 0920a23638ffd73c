//! `Loop` and `Scan`. A trip is submitted without waiting for the one before it, unless a condition must be read.

use std::future::poll_fn;
use std::task::Poll;

use super::sequences::slice_at;
use super::{Flow, Item, MAX_TRIPS};
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Error, Problem, invalid};
use crate::operators::{Direction, axis};
use crate::plan::Block;
use crate::port::Dimension;
use crate::signature::Source;

/// A loop that never has to wait lets its executor's other tasks run after this many trips.
const TRIPS_BETWEEN_YIELDS: usize = 16;

/// What each trip has given for each scanned output.
type Scanned = Vec<Vec<Source>>;

impl Flow<'_> {
    pub(super) async fn repeat(
        &mut self,
        node: usize,
        body: &Block,
        inputs: Vec<Option<Item>>,
    ) -> Result<Vec<Item>, Error> {
        let mut inputs = inputs.into_iter();
        let (count, mut condition) =
            (self.number(node, inputs.next().flatten()).await?, inputs.next().flatten());
        let mut carried = Vec::from_iter(inputs.flatten());
        let mut scanned = vec![Vec::new(); body.outputs.len() - 1 - carried.len()];
        // As in ONNX Runtime, the body's counter and condition are lists of one if it declares so, and its condition
        // counts even if the node has none.
        let ranks = &self.network.graph.nodes[node].bodies[0].input_ranks;
        let [counter, flag] = [0, 1].map(|input| &[1][..ranks[input].min(1)]);
        for trip in 0..count.unwrap_or(i64::MAX) {
            if self.number(node, condition.take()).await? == Some(0) {
                break;
            }
            let first = [Array::new([trip], counter)?, Array::new([true], flag)?]
                .map(|it| Item::Tensor(Source::Host(it)));
            carried = self
                .trip(node, body, first.into_iter().chain(carried).collect(), &mut scanned)
                .await?;
            condition = Some(carried.remove(0));
        }
        let directions = vec![Direction::default(); scanned.len()];
        self.with_scanned(node, carried, scanned, &directions).await
    }

    pub(super) async fn scan(
        &mut self,
        node: usize,
        body: &Block,
        [of_inputs, of_outputs]: &[Vec<Direction>; 2],
        inputs: Vec<Option<Item>>,
    ) -> Result<Vec<Item>, Error> {
        let network = self.network;
        let locate = |problem: Problem| problem.in_node(network.label(node));
        let (mut carried, mut sources) = (Vec::from_iter(inputs.into_iter().flatten()), Vec::new());
        for (item, direction) in
            carried.split_off(carried.len() - of_inputs.len()).into_iter().zip(of_inputs)
        {
            let tensor = self.on_device(item.into_tensor().map_err(locate)?).await?;
            sources.push((
                axis(direction.axis, tensor.shape().len()).map_err(locate)?,
                direction.is_reversed,
                tensor,
            ));
        }
        let lengths = Vec::from_iter(sources.iter().map(|(axis, _, tensor)| tensor.shape()[*axis]));
        let (count, mut scanned) = (lengths[0], vec![Vec::new(); of_outputs.len()]);
        if lengths.iter().any(|&length| length != count) {
            return Err(locate(invalid!("its scanned inputs have the lengths {lengths:?}")));
        }
        self.check_trips(node, count)?;
        for trip in 0..count {
            for (axis, is_reversed, tensor) in &sources {
                let index = if *is_reversed { count - 1 - trip } else { trip };
                carried.push(Item::Tensor(Source::Device(slice_at(tensor, *axis, index)?)));
            }
            carried = self.trip(node, body, carried, &mut scanned).await?;
        }
        self.with_scanned(node, carried, scanned, of_outputs).await
    }

    /// Fails if this many more trips would exceed the limit.
    fn check_trips(&self, node: usize, more: usize) -> Result<(), Error> {
        match more <= MAX_TRIPS - self.trips {
            true => Ok(()),
            false => Err(invalid!(
                "the run's loops take more than {MAX_TRIPS} trips, which is the limit"
            )
            .in_node(self.network.label(node))),
        }
    }

    /// Runs `body` once. Its last outputs go to `scanned`, and the others are returned.
    async fn trip(
        &mut self,
        node: usize,
        body: &Block,
        inputs: Vec<Item>,
        scanned: &mut Scanned,
    ) -> Result<Vec<Item>, Error> {
        self.check_trips(node, 1)?;
        self.trips += 1;
        let mut is_due = self.trips.is_multiple_of(TRIPS_BETWEEN_YIELDS);
        poll_fn(|context| match std::mem::take(&mut is_due) {
            true => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
            false => Poll::Ready(()),
        })
        .await;
        self.scope.check_open()?;
        let mut outputs = self.block(body, inputs).await?;
        for (item, all) in outputs.split_off(outputs.len() - scanned.len()).into_iter().zip(scanned)
        {
            all.push(
                item.into_tensor().map_err(|problem| problem.in_node(self.network.label(node)))?,
            );
        }
        Ok(outputs)
    }

    /// Stacks each scanned output, and appends it to `outputs`.
    async fn with_scanned(
        &self,
        node: usize,
        mut outputs: Vec<Item>,
        scanned: Scanned,
        directions: &[Direction],
    ) -> Result<Vec<Item>, Error> {
        let declared = &self.network.graph.nodes[node].bodies[0].declared;
        let declared = &declared[declared.len() - scanned.len()..];
        for ((mut parts, direction), port) in scanned.into_iter().zip(directions).zip(declared) {
            if direction.is_reversed {
                parts.reverse();
            }
            if !parts.is_empty() {
                outputs.push(self.concat(node, parts, direction.axis, true).await?);
                continue;
            }
            // Without a trip, only the body's declaration says what the output is like. An open extent is zero.
            let extent =
                |it: &Dimension| if let Dimension::Fixed(extent) = *it { extent } else { 0 };
            let mut shape =
                Vec::from_iter(port.iter().flat_map(|it| it.shape.iter().flatten()).map(extent));
            shape.insert(axis(direction.axis, shape.len() + 1).unwrap_or(0), 0);
            let empty = Array::checked(
                port.as_ref().map_or(ElementType::F32, |it| it.element),
                Default::default(),
                &shape,
            );
            outputs.push(Item::Tensor(Source::Host(
                empty.map_err(|it| it.in_node(self.network.label(node)))?,
            )));
        }
        Ok(outputs)
    }
}
