//! Runs several requests as one replay, and splits the results.

use std::iter::repeat_n;
use std::sync::Arc;

use gpulanes::{Completion, Reservation, Reserve, Scope, TrySubmitError};

use super::request::Requests;
use crate::array::Array;
use crate::batching::{Delivery, Form, joined_shape};
use crate::error::Error;
use crate::exec::Compiled;
use crate::prepared::{HostBudget, Outputs, Prepared, Submitted, upload_size};
use crate::signature::Source;

pub(super) async fn submit(
    scope: Scope,
    graph: Arc<Compiled>,
    form: &Form,
    requests: &Requests,
) -> Result<(Submitted, Completion), Error> {
    if !requests.iter().all(|request| request.is_ready()) {
        return Err(Error::argument("an input was written while its run waited"));
    }
    let mut sources = Vec::new();
    for &position in &graph.inputs {
        let own = requests.iter().map(|request| &request.sources[position]);
        if form.is_packed[position] {
            sources.push(Source::Host(joined(own.filter_map(Source::array))?));
        } else {
            own.map(with_an_axis).try_for_each(|source| source.map(|it| sources.push(it)))?;
        }
    }
    let parts =
        |(delivery, &is_packed)| repeat_n(delivery, if is_packed { 1 } else { requests.len() });
    let deliveries = Vec::from_iter(form.delivered().zip(&graph.is_packed).flat_map(parts));
    let sizes = Vec::from_iter(sources.iter().filter_map(upload_size));
    // Within this reservation, that of `Prepared` does not wait.
    let reservation = reserve_now(scope.reserve(sizes).for_replay(&graph.graph))?;
    let batch = Prepared::new(reservation.clone(), graph, sources, HostBudget::FULL).await?;
    batch.submit(&deliveries).await
}

/// Batching never waits for memory that others have reserved, because smaller batches may fit beside it.
pub(super) fn reserve_now(reserve: Reserve) -> Result<Reservation, Error> {
    reserve.try_submit().map_err(|refusal| match refusal {
        TrySubmitError::Refused(error) => error.into(),
        _ => Error::argument("others have reserved the memory, or wait for it"),
    })
}

/// Waits for the outputs on the host, and returns each request's outputs.
pub(super) async fn results(
    batch: Submitted,
    graph: &Compiled,
    form: &Form,
    size: usize,
) -> Result<Vec<Outputs>, Error> {
    let (mut found, mut is_packed) = (batch.outputs().await?.into_iter(), graph.is_packed.iter());
    let mut results = Vec::from_iter((0..size).map(|_| Vec::with_capacity(form.deliveries.len())));
    for &delivery in &*form.deliveries {
        let is_delivered = delivery != Delivery::Nowhere;
        let is_packed = is_delivered && is_packed.next() == Some(&true);
        let all = is_packed.then(|| found.next()).flatten().flatten();
        for (index, outputs) in results.iter_mut().enumerate() {
            outputs.push(match all.as_ref().and_then(Source::array) {
                Some(all) => Some(Source::Host(all.row(index))),
                None => is_delivered.then(|| found.next()).flatten().flatten(),
            });
        }
    }
    Ok(results)
}

/// Gives a run's own scope a task that ends after its batch, so that a flush of the scope waits for that.
pub(super) async fn follow(scope: &Scope, outputs: &Outputs) -> Result<(), Error> {
    let mut tensors = outputs.iter().flatten().filter_map(Source::tensor);
    if let Some(tensor) = tensors.find(|tensor| !tensor.is_empty()) {
        let mut axes = 0..tensor.shape().len();
        let element = axes.try_fold(tensor.clone(), |view, axis| view.narrow(axis, 0, 1))?;
        scope.copy(&element).submit_async().await?;
    }
    Ok(())
}

/// Joins arrays of one type and shape, of which there is at least one.
fn joined<'a>(arrays: impl Iterator<Item = &'a Array>) -> Result<Array, Error> {
    let arrays = Vec::from_iter(arrays);
    let bytes = Vec::from_iter(arrays.iter().map(|array| array.as_bytes())).concat();
    Array::from_bytes(
        arrays[0].element_type(),
        bytes,
        joined_shape(arrays[0].shape(), arrays.len()),
    )
}

/// A batch joins its inputs along their first axis, so a scalar is given one.
fn with_an_axis(source: &Source) -> Result<Source, Error> {
    Ok(match source {
        Source::Device(tensor) if tensor.shape().is_empty() => Source::Device(tensor.reshape([1])?),
        _ => source.clone(),
    })
}
