//! `Einsum`, as one matrix product for each operand after the first.

use std::collections::BTreeMap;

use super::call::Call;
use super::operator::{Operator, one};
use super::products::matmul;
use crate::error::{Result, invalid, require};
use crate::ir::{Reduction, Value};

pub(super) const OPERATORS: &[Operator] = &[one("Einsum", einsum)];

/// The labels of the axes under an ellipsis count down to this one, so that they align from the right and
/// sort before any letter.
const LAST_BROADCAST_LABEL: u8 = b'9';
const MAX_OPERANDS: usize = 64;

/// A value with a label for each axis.
#[derive(Clone)]
struct Term<'a> {
    value: Value<'a>,
    labels: Vec<u8>,
}

fn einsum<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let [equation] = call.strings("equation")?.unwrap_or_default() else {
        return Err(invalid!("it has no equation"));
    };
    let (equation, operands) = (equation.replace(' ', ""), call.all_inputs()?);
    require!(
        operands.len() <= MAX_OPERANDS,
        "it has {} operands, and the limit is {MAX_OPERANDS}",
        operands.len()
    );
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let mismatch = || {
        let shapes = Vec::from_iter(operands.iter().map(|it| it.shape()));
        invalid!("its equation {equation:?} does not fit {shapes:?}")
    };
    let term = |(text, &value): (&str, &Value<'a>)| {
        let broadcast = value.rank().saturating_sub(text.replace("...", "").len());
        Some(Term { value, labels: labels(text, broadcast).filter(|it| it.len() == value.rank())? })
    };
    let terms = left.split(',').zip(&operands).map(term).collect::<Option<Vec<_>>>();
    let terms = terms.filter(|_| left.split(',').count() == operands.len()).ok_or_else(mismatch)?;
    let mut uses = BTreeMap::<u8, usize>::new();
    terms.iter().flat_map(|it| &it.labels).for_each(|&label| *uses.entry(label).or_default() += 1);
    let output = match right {
        Some(text) => {
            labels(text, uses.range(..=LAST_BROADCAST_LABEL).count()).ok_or_else(mismatch)?
        }
        None => uses
            .iter()
            .filter(|it| *it.0 <= LAST_BROADCAST_LABEL || *it.1 == 1)
            .map(|it| *it.0)
            .collect(),
    };
    if !output.iter().all(|label| uses.contains_key(label)) {
        return Err(mismatch());
    }
    let mut result = terms[0].clone().diagonals()?;
    for (index, next) in terms.iter().enumerate().skip(1) {
        let later = terms[index + 1..].iter().flat_map(|it| &it.labels).chain(&output);
        result = result.contract(next.clone().diagonals()?, &Vec::from_iter(later.copied()))?;
    }
    result.summed(&output)?.arranged(&output)
}

/// The labels in `text`, with this many for an ellipsis.
fn labels(text: &str, broadcast: usize) -> Option<Vec<u8>> {
    let (before, after, broadcast) =
        text.split_once("...").map_or((text, "", 0), |it| (it.0, it.1, broadcast));
    let unnamed = (0..broadcast as u8).rev().map(|from_end| LAST_BROADCAST_LABEL - from_end);
    let are_letters = before.bytes().chain(after.bytes()).all(|it| it.is_ascii_alphabetic());
    are_letters.then(|| before.bytes().chain(unnamed).chain(after.bytes()).collect())
}

impl<'a> Term<'a> {
    fn axis(&self, label: u8) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn extents(&self, labels: &[u8]) -> Vec<usize> {
        labels
            .iter()
            .flat_map(|&label| self.axis(label))
            .map(|axis| self.value.shape()[axis])
            .collect()
    }

    /// The value with its axes in the order of `labels`.
    fn arranged(&self, labels: &[u8]) -> Result<Value<'a>> {
        self.value.permute(&Vec::from_iter(labels.iter().flat_map(|&label| self.axis(label))))
    }

    /// Takes the diagonal of any two axes that have one label.
    fn diagonals(self) -> Result<Self> {
        let repeats = |second: usize| {
            Some((self.axis(self.labels[second]).filter(|&it| it < second)?, second))
        };
        let Some((first, second)) = (0..self.labels.len()).find_map(repeats) else {
            return Ok(self);
        };
        let (mut shape, mut labels) = (self.value.shape(), self.labels);
        let extent = shape.remove(second);
        require!(
            shape[first] == extent,
            "{:?} has no diagonal along {first} and {second}",
            self.value.shape()
        );
        shape[first] *= extent;
        labels.remove(second);
        let value = self.value.moved(second, first)?.reshape(&shape)?.slice(
            first,
            0,
            extent,
            extent + 1,
        )?;
        Self { value, labels }.diagonals()
    }

    /// Sums over the axes whose labels are not `kept`.
    fn summed(self, kept: &[u8]) -> Result<Self> {
        let axes = Vec::from_iter(
            (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis])),
        );
        let labels =
            Vec::from_iter(self.labels.iter().copied().filter(|label| kept.contains(label)));
        let value = self.value.reduce(Reduction::Sum, &axes)?.reshape(&self.extents(&labels))?;
        Ok(Self { value, labels })
    }

    /// Multiplies two terms, and sums over the labels that are not needed `later`.
    fn contract(self, other: Self, later: &[u8]) -> Result<Self> {
        // An axis that one side broadcasts is summed on the other side alone.
        let shared =
            self.labels.iter().copied().filter(|&it| self.extents(&[it]) == other.extents(&[it]));
        let kept = Vec::from_iter(shared.chain(later.iter().copied()));
        for &label in self.labels.iter().filter(|label| !kept.contains(label)) {
            let extents = [self.extents(&[label]), other.extents(&[label])].concat();
            require!(
                extents.len() == 1 || extents.contains(&1),
                "its axes of extents {extents:?} do not broadcast"
            );
        }
        let (a, b) = (self.summed(&kept)?, other.summed(&kept)?);
        let (both, rows): (Vec<_>, Vec<_>) =
            a.labels.iter().partition(|&&label| b.axis(label).is_some());
        let (batch, inner): (Vec<_>, Vec<_>) =
            both.into_iter().partition(|label| later.contains(label));
        let columns =
            Vec::from_iter(b.labels.iter().copied().filter(|&label| a.axis(label).is_none()));
        let matrices = |term: &Self, sides: [&[u8]; 2]| {
            let merged = sides.map(|labels| term.extents(labels).iter().product());
            let arranged = term.arranged(&[&batch, sides[0], sides[1]].concat())?;
            arranged.reshape(&[&term.extents(&batch)[..], &merged].concat())
        };
        let (left, right) = (matrices(&a, [&rows, &inner])?, matrices(&b, [&inner, &columns])?);
        let product = if inner.is_empty() { left * right } else { matmul(left, right)? };
        product.builder.check()?;
        let shape =
            [&product.shape()[..batch.len()], &a.extents(&rows), &b.extents(&columns)].concat();
        Ok(Self { value: product.reshape(&shape)?, labels: [batch, rows, columns].concat() })
    }
}
