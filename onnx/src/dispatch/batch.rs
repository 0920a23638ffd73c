//! Runs several requests as one replay, and splits the results.

use std::borrow::Cow;
use std::iter::repeat_n;
use std::sync::Arc;

use gpulanes::Scope;

use super::queue::Request;
use crate::array::Array;
use crate::batching::{Delivery, Form, joined_shape};
use crate::error::Error;
use crate::exec::Compiled;
use crate::prepared::{Outputs, Prepared, Submitted};
use crate::signature::Source;

pub(super) async fn submit(
    scope: Scope,
    graph: Arc<Compiled>,
    form: &Form,
    requests: &[Request],
) -> Result<Submitted, Error> {
    let mut sources = Vec::new();
    for &position in &graph.inputs {
        let own = requests.iter().map(|request| &request.sources[position]);
        if form.is_packed[position] {
            sources.push(Cow::Owned(Source::Host(joined(own.filter_map(Source::array))?)));
        } else {
            own.map(with_an_axis).try_for_each(|source| source.map(|it| sources.push(it)))?;
        }
    }
    let tensors = |delivery| if delivery == Delivery::Device { requests.len() } else { 1 };
    let deliveries = Vec::from_iter(form.delivered().flat_map(|it| repeat_n(it, tensors(it))));
    let sources = Vec::from_iter(sources.iter().map(|source| &**source));
    Prepared::new(scope, graph, &sources).await?.submit(&deliveries).await
}

/// Waits until the batch has succeeded, and returns each request's outputs.
pub(super) async fn results(
    mut batch: Submitted,
    form: &Form,
    size: usize,
) -> Result<Vec<Outputs>, Error> {
    if let Some(replay) = batch.replay.take() {
        replay.await?;
    }
    let mut found = batch.outputs().await?.into_iter();
    let mut results = vec![Vec::new(); size];
    for delivery in &*form.deliveries {
        let all = (*delivery == Delivery::Host).then(|| found.next()).flatten().flatten();
        for (index, outputs) in results.iter_mut().enumerate() {
            outputs.push(match delivery {
                Delivery::Device => found.next().flatten(),
                _ => all.as_ref().and_then(Source::array).map(|it| Source::Host(it.row(index))),
            });
        }
    }
    Ok(results)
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
fn with_an_axis(source: &Source) -> Result<Cow<'_, Source>, Error> {
    Ok(match source {
        Source::Device(tensor) if tensor.shape().is_empty() => {
            Cow::Owned(Source::Device(tensor.reshape([1])?))
        }
        _ => Cow::Borrowed(source),
    })
}
