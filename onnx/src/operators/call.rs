//! One node with the values of its inputs, and checked access to those.

use std::ops::Deref;

use super::attributes::{Attributes, MAX_LIST_LEN};
use crate::array::Array;
use crate::error::{Result, invalid, require};
use crate::ir::{Builder, Program, Value};

/// Computes the one output of a program that has no inputs.
pub(crate) type RunConstant<'a> = &'a dyn Fn(Program) -> Result<Array>;

pub(super) struct Call<'a> {
    pub(super) builder: &'a Builder,
    pub(super) attributes: Attributes<'a>,
    pub(super) run_constant: RunConstant<'a>,
    /// The indices of the inputs whose elements the operator needs on the host.
    pub(super) on_host: &'static [usize],
    pub(super) inputs: Vec<Option<Value<'a>>>,
}

impl<'a> Deref for Call<'a> {
    type Target = Attributes<'a>;

    fn deref(&self) -> &Attributes<'a> {
        &self.attributes
    }
}

impl<'a> Call<'a> {
    /// The same node with other inputs, for an operator that is defined by another.
    pub(super) fn with_inputs(&self, inputs: impl IntoIterator<Item = Option<Value<'a>>>) -> Self {
        Self { inputs: inputs.into_iter().collect(), ..*self }
    }

    pub(super) fn optional(&self, index: usize) -> Option<Value<'a>> {
        *self.inputs.get(index)?
    }

    pub(super) fn input(&self, index: usize) -> Result<Value<'a>> {
        self.optional(index).ok_or_else(|| invalid!("its input {index} is missing"))
    }

    /// The first input.
    pub(super) fn x(&self) -> Result<Value<'a>> {
        self.input(0)
    }

    /// The first input, which is `[N, C, …]` with at least this many spatial axes.
    pub(super) fn image(&self, spatial_axes: usize) -> Result<Value<'a>> {
        let (x, min_rank) = (self.x()?, 2 + spatial_axes);
        require!(
            x.rank() >= min_rank,
            "its input is {:?}, but needs {min_rank} axes or more",
            x.shape()
        );
        Ok(x)
    }

    /// All inputs, of which there must be at least one.
    pub(super) fn all_inputs(&self) -> Result<Vec<Value<'a>>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// Whether anything reads the output with this index.
    pub(super) fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(Option::is_some)
    }

    /// The elements of an input that is among the operator's `on_host`.
    pub(super) fn numbers(&self, index: usize) -> Result<Option<Vec<f64>>> {
        Ok(self.array(index)?.map(|array| array.numbers()))
    }

    /// The plan makes each such input a constant. What the host has not computed, the device computes now.
    pub(super) fn array(&self, index: usize) -> Result<Option<Array>> {
        debug_assert!(self.on_host.contains(&index));
        let on_host = |value: Value<'a>| {
            require!(
                value.len() <= MAX_LIST_LEN,
                "its input {index} has {} elements, and the limit is {MAX_LIST_LEN}",
                value.len()
            );
            self.builder.count_host_work(value.len())?;
            debug_assert!(value.is_constant());
            value.known().map_or_else(|| value.make_known(self.run_constant), Ok)
        };
        self.optional(index).map(on_host).transpose()
    }

    /// The single element of an input that is among the operator's `on_host`.
    pub(super) fn scalar(&self, index: usize) -> Result<f64> {
        match self.numbers(index)?.as_deref() {
            Some(&[number]) => Ok(number),
            _ => Err(invalid!("its input {index} must have one element")),
        }
    }

    /// Like [`Self::scalar`], for an input that may be missing.
    pub(super) fn scalar_or(&self, index: usize, default: f64) -> Result<f64> {
        self.optional(index).map_or(Ok(default), |_| self.scalar(index))
    }

    /// Like [`Self::scalar`], for a number of elements, which the message calls `name`.
    pub(super) fn extent(&self, name: &str, index: usize) -> Result<usize> {
        Ok(extents(name, &[self.scalar(index)? as i64])?[0])
    }

    /// A list that is the attribute `name` in old opsets, and an input in new ones.
    pub(super) fn list(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(match self.ints(name)? {
            Some(list) => Some(list.into()),
            None => self.numbers(index)?.map(|all| all.into_iter().map(|it| it as i64).collect()),
        })
    }

    pub(super) fn required_list(&self, name: &str, index: usize) -> Result<Vec<i64>> {
        self.list(name, index)?.ok_or_else(|| invalid!("it has no {name}"))
    }

    /// The attribute `axis`, for the first input.
    pub(super) fn axis(&self, default: i64) -> Result<usize> {
        axis(self.int("axis", default)?, self.x()?.rank())
    }
}

/// Checks an axis. A negative axis counts from the end.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    require!((-rank..rank).contains(&axis), "there is no axis {axis} in a tensor of rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Checks a list of axes, which must be distinct.
pub(super) fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &given in list {
        let axis = axis(given, rank)?;
        require!(!axes.contains(&axis), "it names axis {axis} twice");
        axes.push(axis);
    }
    Ok(axes)
}

/// The axes in `list`, or all axes if there is no list.
pub(super) fn axes_or_all(list: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    list.map_or(Ok((0..rank).collect()), |list| axes(list, rank))
}

/// Checks a list of numbers that may not be negative.
pub(super) fn extents(name: &str, list: &[i64]) -> Result<Vec<usize>> {
    let extent =
        |&it: &i64| it.try_into().map_err(|_| invalid!("its {name} has the negative value {it}"));
    list.iter().map(extent).collect()
}
