//! What a chain of reshapes, transposes and slices does, whatever steps spell it.

use super::regrouping::Regrouping;
use crate::ir::{Id, Op, Program, Step};
use crate::passes::editing::MAX_AXES;
use crate::passes::strides::permuted;

/// A longer chain of views is followed only this far, which keeps the passes linear.
const MAX_CHAIN: usize = 32;

/// An axis of the base, or one of the axes that it is split into. Its `extent` is more than one.
#[derive(Clone, Copy, Debug)]
struct Factor {
    axis: usize,
    extent: usize,
    /// The start, the length and the step of the indices that the view keeps.
    slice: [usize; 3],
}

impl Factor {
    fn whole(axis: usize, extent: usize) -> Self {
        Self { axis, extent, slice: [0, extent, 1] }
    }

    fn len(&self) -> usize {
        self.slice[1]
    }

    fn is_whole(&self) -> bool {
        self.len() == self.extent
    }
}

/// A view of the step `base`. The base's axes are split into factors, and each axis of the view merges
/// some of them.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) base: Id,
    base_rank: usize,
    /// The factors in the base's order.
    factors: Vec<Factor>,
    /// For each axis, the indices of its factors from the outermost on. A factor that is sliced to one
    /// index is in none.
    axes: Vec<Vec<usize>>,
}

impl View {
    /// The step `id` as a view of the earliest possible step, which may be `id` itself.
    pub(crate) fn of(program: &Program, id: Id) -> Self {
        let (mut chain, mut base) = (Vec::new(), id);
        while program.steps[base].is_view() && chain.len() < MAX_CHAIN {
            chain.push(base);
            base = program.steps[base].inputs[0];
        }
        chain.into_iter().rev().fold(Self::whole(program, base), |view, id| {
            let step = &program.steps[id];
            view.then(step)
                .or_else(|| Self::whole(program, step.inputs[0]).then(step))
                .unwrap_or_else(|| Self::whole(program, id))
        })
    }

    /// The view that shows the step `base` as it is.
    pub(crate) fn whole(program: &Program, base: Id) -> Self {
        let (shape, mut factors) = (&program.steps[base].shape, Vec::new());
        let add_axis = |(axis, &extent): (usize, &usize)| {
            let first = factors.len();
            factors.extend((extent != 1).then(|| Factor::whole(axis, extent)));
            Vec::from_iter(first..factors.len())
        };
        let axes = shape.iter().enumerate().map(add_axis).collect();
        Self { base, base_rank: shape.len(), factors, axes }
    }

    /// The same view of another step, which has the base's shape.
    pub(crate) fn of_other(self, base: Id) -> Self {
        Self { base, ..self }
    }

    fn then(self, step: &Step) -> Option<Self> {
        match step.op {
            _ if step.len() == 0 => None,
            Op::Permute(ref order) => Some(self.permute(order)),
            Op::Slice { axis, start, step: stride } => {
                self.slice(axis, [start, step.shape[axis], stride])
            }
            _ => self.reshape(&step.shape),
        }
    }

    pub(crate) fn permute(self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis].clone()).collect(), ..self }
    }

    /// Fails unless the slice keeps or drops each index of the axis's outermost factor as a whole.
    fn slice(mut self, axis: usize, [start, len, step]: [usize; 3]) -> Option<Self> {
        let (&outermost, inner) = self.axes[axis].split_first()?;
        let block: usize = inner.iter().map(|&factor| self.factors[factor].len()).product();
        if !start.is_multiple_of(block) || !len.is_multiple_of(block) || (block > 1 && step > 1) {
            return None;
        }
        let [first, _, spacing] = self.factors[outermost].slice;
        self.factors[outermost].slice =
            [first + start / block * spacing, len / block, spacing * step];
        if len == block {
            self.axes[axis].remove(0);
        }
        Some(self)
    }

    /// Fails if a new axis would end inside a factor that it does not divide, or that is sliced.
    pub(crate) fn reshape(mut self, shape: &[usize]) -> Option<Self> {
        let mut flat = self.axes.concat();
        // Neighbours that an earlier reshape split are joined, so that they can be split elsewhere.
        for position in (1..flat.len()).rev() {
            let (outer, inner) = (flat[position - 1], flat[position]);
            let [a, b] = [outer, inner].map(|factor| self.factors[factor]);
            if inner == outer + 1 && a.axis == b.axis && a.is_whole() && b.is_whole() {
                self.factors.splice(outer..=inner, [Factor::whole(a.axis, a.extent * b.extent)]);
                flat.remove(position);
                flat.iter_mut().for_each(|factor| *factor -= usize::from(*factor > inner));
            }
        }
        let mut ends = vec![0];
        for &extent in shape {
            let (mut left, mut position) = (extent, ends[ends.len() - 1]);
            while left != 1 {
                let index = *flat.get(position)?;
                let factor @ Factor { axis, extent, .. } = self.factors[index];
                if !left.is_multiple_of(factor.len()) {
                    if !factor.is_whole() || !extent.is_multiple_of(left) {
                        return None;
                    }
                    let halves = [left, extent / left].map(|extent| Factor::whole(axis, extent));
                    self.factors.splice(index..=index, halves);
                    flat.iter_mut().for_each(|factor| *factor += usize::from(*factor > index));
                    flat.insert(position + 1, index + 1);
                }
                (left, position) = (left / self.factors[index].len(), position + 1);
            }
            ends.push(position);
        }
        self.axes = ends.windows(2).map(|range| flat[range[0]..range[1]].into()).collect();
        (self.factors.len() <= MAX_AXES).then_some(self)
    }

    /// For each axis, the lengths of the factors that it merges.
    pub(crate) fn lengths(&self) -> Vec<Vec<usize>> {
        let lengths = |axis: &Vec<usize>| axis.iter().map(|&it| self.factors[it].len()).collect();
        self.axes.iter().map(lengths).collect()
    }

    /// For each axis of the base, the extents of the factors that it is split into.
    pub(crate) fn base_lengths(&self) -> Vec<Vec<usize>> {
        let mut lengths = vec![Vec::new(); self.base_rank];
        self.factors.iter().for_each(|factor| lengths[factor.axis].push(factor.extent));
        lengths
    }

    /// The order that puts the factors of `axis` back as the base has them. Returns `None` if one of
    /// them is only part of an axis of the base.
    pub(crate) fn original_order(&self, axis: usize) -> Option<Vec<usize>> {
        let own = &self.axes[axis];
        let is_split = |&index: &usize| {
            self.factors.iter().filter(|it| it.axis == self.factors[index].axis).count() > 1
        };
        let mut order = Vec::from_iter(0..own.len());
        order.sort_by_key(|&position| own[position]);
        (!own.iter().any(is_split)).then_some(order)
    }

    /// The way from the base to the view, unless the view leaves out elements.
    pub(crate) fn regrouping(&self) -> Option<Regrouping> {
        let mut from = vec![Vec::new(); self.base_rank];
        self.factors.iter().enumerate().for_each(|(index, factor)| from[factor.axis].push(index));
        let extents = self.factors.iter().map(|factor| factor.extent).collect();
        let is_whole = self.factors.iter().all(Factor::is_whole);
        is_whole.then(|| Regrouping::new(extents, from, self.axes.clone()))
    }

    /// Adds the fewest steps that make the view, each of which reads the one before.
    pub(crate) fn build(&self, program: &mut Program) -> Id {
        let shape = Vec::from_iter(self.lengths().iter().map(|it| it.iter().product::<usize>()));
        let flat = self.axes.concat();
        if flat.is_sorted() && self.factors.iter().all(Factor::is_whole) {
            return program.reshaped(self.base, &shape);
        }
        let is_split = self.factors.windows(2).any(|pair| pair[0].axis == pair[1].axis);
        let (mut id, mut positions) =
            (self.base, Vec::from_iter(self.factors.iter().map(|it| it.axis)));
        if is_split {
            id = program.reshaped(id, &Vec::from_iter(self.factors.iter().map(|it| it.extent)));
            positions = Vec::from_iter(0..self.factors.len());
        }
        for (factor, &axis) in self.factors.iter().zip(&positions) {
            id = program.sliced(id, axis, factor.slice);
        }
        if !flat.is_sorted() {
            // Axes of extent one go where the view has such axes, which may save the last reshape.
            let used = permuted(&positions, &flat);
            let mut spare = (0..program.steps[id].shape.len()).filter(|axis| !used.contains(axis));
            let mut order = Vec::new();
            for factors in &self.axes {
                order.extend(factors.is_empty().then(|| spare.next()).flatten());
                order.extend(permuted(&positions, factors));
            }
            order.splice(0..0, spare);
            id = program.permuted(id, &order);
        }
        program.reshaped(id, &shape)
    }
}
