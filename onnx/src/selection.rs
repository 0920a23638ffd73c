//! The outputs that a handle on a model returns.

use std::panic::Location;
use std::sync::Arc;

use gpulanes::{Scope, Tensor};

use crate::array::Array;
use crate::batching::Delivery;
use crate::error::Error;
use crate::port::Port;
use crate::prepared::Outputs;
use crate::signature::Source;

pub(crate) struct Selection {
    pub(crate) ports: Vec<Port>,
    /// For each of `ports`, its position among all outputs of the model.
    pub(crate) positions: Vec<usize>,
    /// The deliveries of all outputs of the model, for a run to the host and for one on the device.
    pub(crate) to_host: Arc<[Delivery]>,
    pub(crate) to_device: Arc<[Delivery]>,
}

impl Selection {
    pub(crate) fn new(all: &[Port], positions: Vec<usize>) -> Self {
        let [to_host, to_device] = [Delivery::Host, Delivery::Device].map(|delivery| {
            let mut deliveries = vec![Delivery::Nowhere; all.len()];
            positions.iter().for_each(|&position| deliveries[position] = delivery);
            deliveries.into()
        });
        let ports = positions.iter().map(|&position| all[position].clone()).collect();
        Self { ports, positions, to_host, to_device }
    }

    /// The selected outputs that were delivered to the host, in their declared types.
    pub(crate) fn arrays(&self, outputs: &Outputs) -> Vec<Array> {
        let array = |(&position, port): (&usize, &Port)| {
            Some(outputs[position].as_ref()?.array()?.cast(port.element))
        };
        self.positions.iter().zip(&self.ports).filter_map(array).collect()
    }

    /// The selected outputs that were left on the device, each in the dtype that callers expect for its type.
    pub(crate) async fn tensors(
        &self,
        scope: &Scope,
        location: &'static Location<'static>,
        outputs: &Outputs,
    ) -> Result<Vec<Tensor>, Error> {
        let mut tensors = Vec::with_capacity(self.ports.len());
        for (&position, port) in self.positions.iter().zip(&self.ports) {
            let Some(tensor) = outputs[position].as_ref().and_then(Source::tensor) else {
                continue;
            };
            tensors.push(match port.element.dtype() {
                dtype if dtype == tensor.dtype() => tensor.clone(),
                dtype => {
                    Box::pin(scope.called_from(location).cast(tensor, dtype).submit_async()).await?
                }
            });
        }
        Ok(tensors)
    }
}
