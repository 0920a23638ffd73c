//! Moves an operand of element-wise work to the other side of a view that keeps every element.

use crate::ir::{Id, Program};
use crate::passes::editing::with_rank;
use crate::passes::strides::{permuted, reshaped};

/// Two ways to group the same factors into axes. Each axis lists the indices of its factors.
#[derive(Clone, Debug)]
pub(crate) struct Regrouping {
    extents: Vec<usize>,
    from: Vec<Vec<usize>>,
    to: Vec<Vec<usize>>,
}

/// A reshape to `split`, a permutation by `order`, and a reshape to `merged`.
#[derive(Clone, Debug)]
pub(crate) struct Stages {
    pub(crate) split: Vec<usize>,
    pub(crate) order: Vec<usize>,
    pub(crate) merged: Vec<usize>,
}

impl Regrouping {
    pub(super) fn new(extents: Vec<usize>, from: Vec<Vec<usize>>, to: Vec<Vec<usize>>) -> Self {
        Self { extents, from, to }
    }

    pub(crate) fn inverse(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    pub(crate) fn is_identity(&self) -> bool {
        self.from == self.to
    }

    /// Regroups a tensor of this `shape`, which broadcasts to the axes on the first side. Returns `None`
    /// if it would vary along only part of an axis on the second.
    pub(crate) fn stages(&self, shape: &[usize]) -> Option<Stages> {
        let mut extents = self.extents.clone();
        for (factors, extent) in self.from.iter().zip(with_rank(shape, self.from.len())) {
            factors.iter().filter(|_| extent == 1).for_each(|&factor| extents[factor] = 1);
        }
        let merge = |factors: &Vec<usize>| {
            let [own, full] = [&extents, &self.extents]
                .map(|all| permuted(all, factors).iter().product::<usize>());
            (own == 1 || own == full).then_some(own)
        };
        let (merged, from) =
            (self.to.iter().map(merge).collect::<Option<_>>()?, self.from.concat());
        let position = |factor| from.iter().position(|&other| other == factor);
        let order = self.to.concat().into_iter().map(position).collect::<Option<_>>()?;
        Some(Stages { split: permuted(&extents, &from), order, merged })
    }

    /// The strides of the regrouped tensor, unless it is no view of one with these `strides`.
    pub(crate) fn strides(&self, shape: &[usize], strides: &[usize]) -> Option<Vec<usize>> {
        let Stages { split, order, merged } = self.stages(shape)?;
        let strides = reshaped(shape, strides, &split)?;
        reshaped(&permuted(&split, &order), &permuted(&strides, &order), &merged)
    }

    /// Adds the steps that regroup `operand`, which must have [`stages`](Self::stages).
    pub(crate) fn apply(&self, program: &mut Program, mut operand: Id) -> Id {
        if self.is_identity() {
            return operand;
        }
        let stages = self.stages(&program.steps[operand].shape).expect("the caller has checked it");
        if !stages.order.iter().filter(|&&axis| stages.split[axis] != 1).is_sorted() {
            operand = program.reshaped(operand, &stages.split);
            operand = program.permuted(operand, &stages.order);
        }
        program.reshaped(operand, &stages.merged)
    }
}

#[cfg(test)]
mod tests {
    use super::Regrouping;

    #[test]
    fn an_operand_is_regrouped_unless_it_varies_along_part_of_an_axis() {
        // An image of the shape [2, 4, 3] becomes six rows of four channels.
        let to_rows = Regrouping::new(
            vec![2, 4, 3],
            vec![vec![0], vec![1], vec![2]],
            vec![vec![0, 2], vec![1]],
        );
        let merged = |shape: &[usize]| to_rows.stages(shape).map(|stages| stages.merged);
        assert_eq!(merged(&[4, 1]), Some(vec![1, 4]));
        assert_eq!(merged(&[2, 1, 3]), Some(vec![6, 1]));
        assert_eq!(merged(&[4, 3]), None);
        assert_eq!(to_rows.strides(&[2, 4, 3], &[12, 1, 4]), Some(vec![4, 1]));
        assert_eq!(to_rows.strides(&[2, 4, 3], &[12, 3, 1]), None);
    }
}
