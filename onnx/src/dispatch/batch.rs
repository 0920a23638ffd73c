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

/// One output of a batch.
enum Parts {
    /// The array has a row for each request.
    Packed(Array),
    Own(std::vec::IntoIter<Option<Source>>),
}

/// Waits for the outputs on the host. The function that it returns gives the next request's outputs in the
/// memory of that request's inputs, which it drops. That saves a call to the allocator on each side.
pub(super) async fn results(
    batch: Submitted,
    graph: &Compiled,
    form: &Form,
    size: usize,
) -> Result<impl FnMut(Vec<Source>) -> Outputs + use<>, Error> {
    let (mut found, mut is_packed) = (batch.outputs().await?.into_iter(), graph.is_packed.iter());
    let parts = |&delivery: &Delivery| match delivery {
        Delivery::Nowhere => Parts::Own(Vec::new().into_iter()),
        _ if is_packed.next() == Some(&true) => match found.next().flatten() {
            Some(Source::Host(all)) => Parts::Packed(all),
            _ => unreachable!("only an output for the host is packed"),
        },
        _ => Parts::Own(Vec::from_iter(found.by_ref().take(size)).into_iter()),
    };
    let (mut all, mut index) = (Vec::from_iter(form.deliveries.iter().map(parts)), 0);
    Ok(move |sources: Vec<Source>| {
        let mut outputs = Vec::from_iter(sources.into_iter().filter_map(|_| None));
        outputs.extend(all.iter_mut().map(|parts| match parts {
            Parts::Packed(all) => Some(Source::Host(all.row(index))),
            Parts::Own(parts) => parts.next().flatten(),
        }));
        index += 1;
        outputs
    })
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
