//! Submits the tasks of one run or one batch: its uploads, its replay and its reads.
//!
//! A run that holds tensors from one task to the next first reserves memory for all of them, so runs that
//! would not fit together wait their turn. It drops all that before it waits for results, so finished
//! runs that are polled late hold up no other.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gpulanes::{Completion, DType, Element, Reservation, Scope, TaskProfile, Tensor, bf16, f16};

use crate::array::Array;
use crate::batching::Delivery;
use crate::element::Scalar;
use crate::error::Error;
use crate::exec::{Compiled, upload};
use crate::signature::Source;

type ArrayReading = BoxFuture<'static, Result<Array, Error>>;
/// Each output where it was to be delivered.
pub(crate) type Outputs = Vec<Option<Source>>;

/// A run whose graph is made and whose inputs are on the device.
pub(crate) struct Prepared {
    pub(crate) scope: Scope,
    pub(crate) compiled: Arc<Compiled>,
    pub(crate) inputs: Vec<Tensor>,
    /// This comes after the tensors, so that whoever waits for it finds them dropped.
    reservation: Option<Reservation>,
}

/// A run whose tasks are all submitted.
pub(crate) struct Submitted {
    /// This resolves when the replay has finished. There is none if no output has elements.
    pub(crate) replay: Option<Completion>,
    outputs: Outputs,
    /// The reads that will fill in `outputs`, with their positions.
    reads: Vec<(usize, ArrayReading)>,
}

impl Prepared {
    /// `sources` has one for each input of the graph.
    pub(crate) async fn new(
        scope: Scope,
        compiled: Arc<Compiled>,
        sources: &[&Source],
    ) -> Result<Self, Error> {
        let sizes = upload_sizes(sources);
        let mut run = Self { scope, compiled, inputs: vec![], reservation: None };
        if !sizes.is_empty() {
            run.reserve(&sizes).await?;
        }
        for source in sources {
            run.inputs.push(match source {
                Source::Host(array) => upload(&run.scope, array).submit_async().await?,
                Source::Device(tensor) => tensor.clone(),
            });
        }
        Ok(run)
    }

    /// `deliveries` has one for each output of the graph.
    pub(crate) async fn submit(mut self, deliveries: &[Delivery]) -> Result<Submitted, Error> {
        if self.reservation.is_none() && deliveries.contains(&Delivery::Host) {
            self.reserve(&[]).await?;
        }
        let tensors = self.scope.replay(&self.compiled.graph, &self.inputs).submit_async().await?;
        let replay = tensors.iter().find(|tensor| !tensor.is_empty()).map(Tensor::ready);
        let (mut outputs, mut reads) = (Vec::new(), Vec::new());
        for (tensor, &delivery) in tensors.into_iter().zip(deliveries) {
            if delivery == Delivery::Host {
                reads.push((outputs.len(), start_read(&self.scope, &tensor).await?));
            }
            outputs.push((delivery == Delivery::Device).then_some(Source::Device(tensor)));
        }
        Ok(Submitted { replay, outputs, reads })
    }

    pub(crate) async fn profile(mut self) -> Result<Vec<TaskProfile>, Error> {
        // A profile has scratch memory in place of an instance, which may have to give way to it.
        self.reservation = None;
        Ok(self.scope.profile(&self.compiled.graph, &self.inputs).await?)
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
        for (position, read) in self.reads {
            self.outputs[position] = Some(Source::Host(read.await?));
        }
        Ok(self.outputs)
    }
}

/// The bytes that each array among `sources` takes on the device.
pub(crate) fn upload_sizes(sources: &[&Source]) -> Vec<usize> {
    let arrays = sources.iter().filter_map(|source| source.array());
    arrays.map(|array| array.len() * array.element_type().dtype().size()).collect()
}

/// Submits the read of `tensor`, and returns the future of its elements.
pub(crate) async fn start_read(scope: &Scope, tensor: &Tensor) -> Result<ArrayReading, Error> {
    match tensor.dtype() {
        DType::F32 => start_read_as::<f32>(scope, tensor).await,
        DType::F16 => start_read_as::<f16>(scope, tensor).await,
        DType::BF16 => start_read_as::<bf16>(scope, tensor).await,
        DType::F64 => start_read_as::<f64>(scope, tensor).await,
        _ => start_read_as::<i64>(scope, tensor).await,
    }
}

async fn start_read_as<T: Element + Scalar>(
    scope: &Scope,
    tensor: &Tensor,
) -> Result<ArrayReading, Error> {
    let reading = scope.prepare_read::<T>(tensor).submit_async().await?;
    let shape = tensor.shape().to_vec();
    Ok(async move { Array::new::<T>(reading.await?, shape) }.boxed())
}
