//! Submits the tasks of one run or one batch. Small transfers are part of its replay, and each of the others
//! is a task of its own.
//!
//! A run that holds tensors from one task to the next first reserves memory for all of them, so runs that
//! would not fit together wait their turn. It drops all that before it waits for results, so finished
//! runs that are polled late hold up no other.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gpulanes::ops::{HostReplay, ReplayInput};
use gpulanes::{
    Completion, DType, Element, Reading, Reservation, Scope, TaskProfile, Tensor, bf16, f16,
};

use crate::array::Array;
use crate::batching::Delivery;
use crate::element::Scalar;
use crate::error::Error;
use crate::exec::{Compiled, upload};
use crate::signature::Source;

type ArrayReading = BoxFuture<'static, Result<Array, Error>>;
/// Each output where it was to be delivered.
pub(crate) type Outputs = Vec<Option<Source>>;

/// How many more bytes a replay can itself take from the host or give to it.
#[derive(Clone, Copy)]
pub(crate) struct HostBudget(usize);

impl HostBudget {
    pub(crate) const FULL: Self = Self(HostReplay::MAX_BYTES);
    /// With this, every input becomes a tensor.
    pub(crate) const NONE: Self = Self(0);

    fn spend(&mut self, bytes: usize) -> bool {
        let left = self.0.checked_sub(bytes.max(1).next_multiple_of(HostReplay::GRANULE));
        left.map(|left| self.0 = left).is_some()
    }
}

/// A run whose graph is made, and whose inputs are on the device unless its replay will take them there.
pub(crate) struct Prepared {
    pub(crate) scope: Scope,
    pub(crate) compiled: Arc<Compiled>,
    inputs: Vec<Source>,
    budget: HostBudget,
    /// This comes after the tensors, so that whoever waits for it finds them dropped.
    reservation: Option<Reservation>,
}

/// A run whose tasks are all submitted.
pub(crate) struct Submitted(Vec<Pending>);

/// One output of a run that is submitted.
enum Pending {
    Ready(Option<Source>),
    Bytes(Reading<u8>, DType, Arc<[usize]>),
    Array(ArrayReading),
}

impl Prepared {
    /// `inputs` has one for each input of the graph.
    pub(crate) async fn new(
        scope: Scope,
        compiled: Arc<Compiled>,
        inputs: Vec<Source>,
        mut budget: HostBudget,
    ) -> Result<Self, Error> {
        let sizes = inputs.iter().enumerate().filter_map(|(at, it)| Some((at, upload_size(it)?)));
        let (uploads, sizes): (Vec<_>, Vec<_>) = sizes.filter(|it| !budget.spend(it.1)).unzip();
        let mut run = Self { scope, compiled, inputs, budget, reservation: None };
        if !uploads.is_empty() {
            run.reserve(&sizes).await?;
        }
        for index in uploads {
            let array = run.inputs[index].array().expect("only an array has a size");
            run.inputs[index] = Source::Device(upload(&run.scope, array).submit_async().await?);
        }
        Ok(run)
    }

    /// The inputs that are on the device.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().filter_map(Source::tensor)
    }

    /// `deliveries` has one for each output of the graph. The completion is that of the replay.
    pub(crate) async fn submit(
        mut self,
        deliveries: &[Delivery],
    ) -> Result<(Submitted, Completion), Error> {
        let (compiled, mut in_replay, mut has_reads) = (self.compiled.clone(), Vec::new(), false);
        for (index, (dtype, shape)) in compiled.outputs.iter().enumerate() {
            if deliveries[index] == Delivery::Host {
                let fits = self.budget.spend(shape.iter().product::<usize>() * dtype.size());
                in_replay.extend(fits.then_some(index));
                has_reads |= !fits;
            }
        }
        if has_reads && self.reservation.is_none() {
            Box::pin(self.reserve(&[])).await?;
        }
        let inputs = self.inputs.drain(..).map(|source| match source {
            Source::Host(array) => ReplayInput::from_bytes(array.into_bytes()),
            Source::Device(tensor) => tensor.into(),
        });
        let replay = self.scope.host_replay(&compiled.graph, inputs, in_replay.iter().copied());
        let replayed = replay.submit_async().await?;
        let (mut tensors, mut readings) =
            (replayed.tensors.into_iter(), replayed.readings.into_iter());
        let mut outputs = Vec::with_capacity(deliveries.len());
        for (index, (dtype, shape)) in compiled.outputs.iter().enumerate() {
            if in_replay.binary_search(&index).is_ok() {
                outputs.extend(readings.next().map(|it| Pending::Bytes(it, *dtype, shape.clone())));
                continue;
            }
            let tensor = tensors.next().expect("each other output is a tensor");
            outputs.push(match deliveries[index] {
                Delivery::Host => Pending::Array(Box::pin(start_read(&self.scope, &tensor)).await?),
                delivery => {
                    Pending::Ready((delivery == Delivery::Device).then_some(Source::Device(tensor)))
                }
            });
        }
        Ok((Submitted(outputs), replayed.completion))
    }

    pub(crate) async fn profile(mut self) -> Result<Vec<TaskProfile>, Error> {
        // A profile has scratch memory in place of an instance, which may have to give way to it.
        self.reservation = None;
        let tensors = Vec::from_iter(self.tensors());
        Ok(self.scope.profile(&self.compiled.graph, tensors).await?)
    }

    async fn reserve(&mut self, sizes: &[usize]) -> Result<(), Error> {
        let reserve = self.scope.reserve(sizes).for_replay(&self.compiled.graph);
        self.scope = Scope::clone(self.reservation.insert(reserve.submit_async().await?));
        Ok(())
    }
}

impl Submitted {
    /// Waits for the outputs on the host, but not for those on the device.
    pub(crate) async fn outputs(mut self) -> Result<Outputs, Error> {
        let mut outputs = Vec::with_capacity(self.0.len());
        for output in &mut self.0 {
            outputs.push(match output {
                Pending::Ready(source) => source.take(),
                Pending::Array(reading) => Some(Source::Host(reading.await?)),
                Pending::Bytes(reading, dtype, shape) => {
                    let bytes = reading.await?;
                    Some(Source::Host(Array::from_bytes((*dtype).into(), bytes, shape)?))
                }
            });
        }
        Ok(outputs)
    }
}

/// The bytes that `source` takes on the device, if it is an array.
pub(crate) fn upload_size(source: &Source) -> Option<usize> {
    source.array().map(|array| array.as_bytes().len())
}

/// Submits the read of `tensor`, and returns the future of its elements.
pub(crate) async fn start_read(scope: &Scope, tensor: &Tensor) -> Result<ArrayReading, Error> {
    macro_rules! read_as {
        ($($rust:ty),*) => {$(
            if tensor.dtype() == <$rust>::DTYPE {
                return start_read_as::<$rust>(scope, tensor).await;
            }
        )*};
    }
    read_as!(f32, f16, bf16, f64, i32, i16, i8, u64, u32, u16, u8, bool);
    start_read_as::<i64>(scope, tensor).await
}

async fn start_read_as<T: Element + Scalar>(
    scope: &Scope,
    tensor: &Tensor,
) -> Result<ArrayReading, Error> {
    let reading = scope.prepare_read::<T>(tensor).submit_async().await?;
    let shape = tensor.shape().to_vec();
    Ok(async move { Array::new::<T>(reading.await?, shape) }.boxed())
}
