//! Sequences, which are lists of tensors on the host. Only joining them takes tasks.

use std::sync::Arc;

use gpulanes::Tensor;

use super::{Flow, Item, MAX_TRIPS};
use crate::array::Array;
use crate::error::{Error, Problem, Result, invalid, require};
use crate::exec::is_about_operands;
use crate::operators::{SequenceOp, axis};
use crate::signature::Source;

/// Longer lists are joined in rounds, because the runtime compares each operand of a task with every other.
const MAX_PARTS: usize = 64;

/// The view at `index` along `axis`, without that axis.
pub(super) fn slice_at(tensor: &Tensor, axis: usize, index: usize) -> Result<Tensor, Error> {
    let mut shape = tensor.shape().to_vec();
    shape.remove(axis);
    Ok(tensor.narrow(axis, index, 1)?.reshape(shape)?)
}

/// Checks a position among `len`, where a negative one counts from the end. `room` is one if the end itself is allowed.
fn position(given: i64, len: usize, room: usize) -> Result<usize> {
    let index = if given < 0 { given + len as i64 } else { given };
    require!(
        (0..(len + room) as i64).contains(&index),
        "a sequence of {len} has no position {given}"
    );
    Ok(index as usize)
}

/// The lengths into which `SplitToSequence` divides an `extent`.
fn lengths(given: Option<Array>, extent: usize) -> Result<Vec<usize>> {
    let numbers = given.as_ref().map_or(vec![1], Array::integers);
    if given.is_none_or(|it| it.shape().is_empty()) {
        let each = numbers[0].max(0) as usize;
        require!(each > 0, "its split is {}, but must be positive", numbers[0]);
        require!(
            extent.div_ceil(each) <= MAX_TRIPS,
            "it makes more than {MAX_TRIPS} parts, which is the limit"
        );
        return Ok((0..extent).step_by(each).map(|start| each.min(extent - start)).collect());
    }
    let fits = numbers.iter().all(|&it| it >= 0) && numbers.iter().sum::<i128>() == extent as i128;
    require!(fits, "{numbers:?} are not parts of an extent of {extent}");
    Ok(numbers.into_iter().map(|it| it as usize).collect())
}

impl Flow<'_> {
    pub(super) async fn sequence(
        &self,
        node: usize,
        op: SequenceOp,
        inputs: Vec<Option<Item>>,
    ) -> Result<Item, Error> {
        let locate = |problem: Problem| problem.in_node(self.network.label(node));
        let tensor =
            |item: Option<Item>| item.ok_or_else(|| invalid!("an input is missing"))?.into_tensor();
        let mut inputs = inputs.into_iter();
        if op == SequenceOp::Construct {
            return Ok(Item::Sequence(Arc::new(
                inputs.map(tensor).collect::<Result<_>>().map_err(locate)?,
            )));
        }
        let [first, second, third] = [(); 3].map(|()| inputs.next().flatten());
        if let SequenceOp::Split { axis, keeps_axis } = op {
            return self
                .split(node, tensor(first).map_err(locate)?, second, axis, keeps_axis)
                .await;
        }
        let Some(Item::Sequence(mut list)) = first else {
            return Err(locate(invalid!("its first input is no sequence")));
        };
        let len = list.len();
        match op {
            SequenceOp::Length => {
                return Ok(Item::Tensor(Source::Host(Array::new([len as i64], [])?)));
            }
            SequenceOp::Concat { axis, is_new_axis } => {
                return self.concat(node, Arc::unwrap_or_clone(list), axis, is_new_axis).await;
            }
            SequenceOp::At | SequenceOp::Erase => {
                let at = position(self.number(node, second).await?.unwrap_or(-1), len, 0)
                    .map_err(locate)?;
                if op == SequenceOp::At {
                    return Ok(Item::Tensor(list[at].clone()));
                }
                Arc::make_mut(&mut list).remove(at);
            }
            SequenceOp::Insert if len >= MAX_TRIPS => {
                return Err(locate(invalid!("its sequence has {len} tensors, which is the limit")));
            }
            SequenceOp::Insert => {
                let at = position(self.number(node, third).await?.unwrap_or(len as i64), len, 1)
                    .map_err(locate)?;
                Arc::make_mut(&mut list).insert(at, tensor(second).map_err(locate)?);
            }
            SequenceOp::Identity | SequenceOp::Construct | SequenceOp::Split { .. } => {}
        }
        Ok(Item::Sequence(list))
    }

    async fn split(
        &self,
        node: usize,
        x: Source,
        split: Option<Item>,
        along: i64,
        keeps_axis: bool,
    ) -> Result<Item, Error> {
        let locate = |problem: Problem| problem.in_node(self.network.label(node));
        let x = self.on_device(x).await?;
        let axis = axis(along, x.shape().len()).map_err(locate)?;
        let given = match split {
            Some(item) => Some(self.integers(node, item).await?),
            None => None,
        };
        // The specification ignores `keepdims` beside any split, but PyTorch's `unbind` relies on it beside a split of one.
        let keeps_axis = keeps_axis
            || given.as_ref().is_some_and(|it| !it.shape().is_empty() || it.integers() != [1]);
        let (mut parts, mut start) = (Vec::new(), 0);
        for len in lengths(given, x.shape()[axis]).map_err(locate)? {
            parts.push(Source::Device(if keeps_axis {
                x.narrow(axis, start, len)?
            } else {
                slice_at(&x, axis, start)?
            }));
            start += len;
        }
        Ok(Item::Sequence(Arc::new(parts)))
    }

    pub(super) async fn concat(
        &self,
        node: usize,
        parts: Vec<Source>,
        along: i64,
        is_new_axis: bool,
    ) -> Result<Item, Error> {
        let locate = |problem: Problem| problem.in_node(self.network.label(node));
        let blame = |error: gpulanes::Error| match is_about_operands(&error) {
            true => locate(invalid!("its tensors cannot be joined: {error}")),
            false => error.into(),
        };
        let rank =
            parts.first().ok_or_else(|| locate(invalid!("its sequence is empty")))?.shape().len();
        let (axis, mut tensors) =
            (axis(along, rank + usize::from(is_new_axis)).map_err(locate)?, Vec::new());
        for part in parts {
            let (mut shape, tensor) = (part.shape().to_vec(), self.on_device(part).await?);
            shape.splice(axis.min(shape.len())..axis.min(shape.len()), is_new_axis.then_some(1));
            tensors.push(tensor.reshape(shape).map_err(blame)?);
        }
        while tensors.len() > 1 {
            let mut joined = Vec::new();
            for some in tensors.chunks(MAX_PARTS) {
                joined.push(self.scope.concat(some, axis).submit_async().await.map_err(blame)?);
            }
            tensors = joined;
        }
        Ok(Item::Tensor(Source::Device(tensors.remove(0))))
    }
}
