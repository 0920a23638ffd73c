//! How the sequences of a batch are arranged in the input.

use std::sync::Arc;

use gpulanes_device::ops::rnn::MAX_STEPS;

use super::weights::MAX_ELEMENTS;
use crate::Error;
use crate::error::check_at_most;

#[derive(Clone, Debug)]
pub(super) enum Sequences {
    /// Every sequence has every step.
    Full,
    /// The sequences are padded, and have these lengths.
    Padded(Arc<[usize]>),
    /// The sequences are packed, and the steps have these batch sizes.
    Packed(Arc<[usize]>),
}

pub(super) struct Batch {
    pub(super) steps: usize,
    pub(super) batch: usize,
    /// The length of each sequence, or `None` if all are `steps` long.
    pub(super) lengths: Option<Arc<[usize]>>,
}

impl Sequences {
    /// Checks the sequences against an input of this `shape`, which must have this many `features`.
    pub(super) fn measure(
        &self,
        op: &str,
        shape: &[usize],
        features: usize,
    ) -> Result<Batch, Error> {
        let (steps, batch) = match (self, shape) {
            (Self::Packed(sizes), _) => return measure_packed(op, sizes, shape, features),
            (_, &[steps, batch, found]) if found == features => (steps, batch),
            _ => {
                let problem = format_args!(
                    "the input is {shape:?}, but [steps, batch, {features}] is needed"
                );
                return Err(Error::shape(op, problem));
            }
        };
        check_at_most(op, "the number of steps", steps as u128, MAX_STEPS)?;
        let Self::Padded(lengths) = self else {
            return Ok(Batch { steps, batch, lengths: None });
        };
        if lengths.len() != batch {
            let problem = format_args!("there are {} lengths for {batch} sequences", lengths.len());
            return Err(Error::shape(op, problem));
        }
        if let Some((index, length)) =
            lengths.iter().enumerate().find(|(_, length)| **length > steps)
        {
            let problem = format_args!(
                "sequence {index} has length {length}, but the input has {steps} steps"
            );
            return Err(Error::shape(op, problem));
        }
        let lengths = lengths.iter().any(|&length| length < steps).then(|| lengths.clone());
        Ok(Batch { steps, batch, lengths })
    }
}

fn measure_packed(
    op: &str,
    sizes: &[usize],
    shape: &[usize],
    features: usize,
) -> Result<Batch, Error> {
    check_at_most(op, "the number of steps", sizes.len() as u128, MAX_STEPS)?;
    if let Some(step) = sizes.iter().position(|&size| size == 0) {
        return Err(Error::shape(op, format_args!("step {step} has a batch size of 0")));
    }
    if let Some(step) = (1..sizes.len()).find(|&step| sizes[step] > sizes[step - 1]) {
        let (from, to) = (sizes[step - 1], sizes[step]);
        let problem = format_args!("the batch size grows from {from} to {to} at step {step}");
        return Err(Error::shape(op, problem));
    }
    let positions: u128 = sizes.iter().map(|&size| size as u128).sum();
    check_at_most(op, "the sum of the batch sizes", positions, MAX_ELEMENTS)?;
    if shape != [positions as usize, features] {
        let problem = format_args!(
            "the input is {shape:?}, but the batch sizes need [{positions}, {features}]"
        );
        return Err(Error::shape(op, problem));
    }
    let batch = sizes.first().copied().unwrap_or(0);
    let length = |sequence| sizes.partition_point(|&size| size > sequence);
    let lengths = (sizes.first() != sizes.last()).then(|| (0..batch).map(length).collect());
    Ok(Batch { steps: sizes.len(), batch, lengths })
}
