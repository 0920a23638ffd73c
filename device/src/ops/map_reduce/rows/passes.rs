//! A row function as one pass for each statistic, and one for the result.

use super::super::loop_nest::LoopNest;
use super::super::{Formula, MapReduce, Place, Source, formulas as f};
use super::{RowFunction, Rows};
use crate::expr::Expr;
use crate::tensor::{DType, Geometry, dims_of};

impl Rows {
    pub(in super::super) fn add_passes(&self, to: &mut MapReduce) {
        let (dims, axes, x, output) = (self.dims(), &self.axes, self.x.into(), [Some(self.output)]);
        match self.function {
            RowFunction::Sum => to.reduce(&f::SUM, dims, axes, &[x, 1.0.into()], &output),
            RowFunction::SumOfSquares => {
                let (formula, _) = Formula::of_sum(1, &(Expr::variable(0) * Expr::variable(0)));
                to.reduce(&formula, dims, axes, &[x], &output);
            }
            RowFunction::Mean => {
                to.reduce(&f::SUM, dims, axes, &[x, (self.row_len() as f64).into()], &output);
            }
            RowFunction::Max => to.reduce(&f::MAX, dims, axes, &[x], &output),
            RowFunction::LayerNorm | RowFunction::RmsNorm => self.add_norm(to),
            RowFunction::Softmax | RowFunction::LogSoftmax => {
                let [max, sum] = [(); 2].map(|()| self.statistic(to));
                to.reduce(&f::MAX, dims, axes, &[x], &[Some(max.sink())]);
                to.reduce(&f::SUM_OF_EXP, dims, axes, &[x, max.into()], &[Some(sum.sink())]);
                let is_log = self.function == RowFunction::LogSoftmax;
                let formula = if is_log { &f::LOG_SOFTMAX } else { &f::SOFTMAX };
                to.map(formula, dims, &[x, max.into(), sum.into()], &output);
            }
        }
    }

    /// Each pass computes the prologue again, and reads the statistics before it as further inputs.
    fn add_norm(&self, to: &mut MapReduce) {
        let places = [&self.x].into_iter().chain(self.tensors());
        let mut inputs = Vec::from_iter(places.map(|&place| Source::from(place)));
        let (prologue, epilogue) = (self.prologue.0.expression(), self.epilogue.0.expression());
        // This adds the pass that sums `term`, and returns the row's mean of it.
        let mut mean_of = |term: Expr<usize>| {
            let (formula, numbers) = Formula::of_sum(inputs.len(), &term);
            let (sum, dims) = (self.statistic(to), self.dims());
            let outputs = [Some(sum.sink())];
            to.push_loop_nest(
                LoopNest::new(&formula, &numbers, dims, &self.axes, &inputs, &outputs),
                dims,
            );
            inputs.push(sum.into());
            Expr::variable(inputs.len() - 1) / self.row_len() as f64
        };
        // Only a substitution may exceed the limit on an expression's size, so the parts are joined so.
        let [first, second] = [0, 1].map(Expr::<usize>::variable);
        let join =
            |form: Expr<usize>, parts: &[&Expr<usize>]| form.substitute(|&at| parts[at].clone());
        let centred = match self.function {
            RowFunction::LayerNorm => {
                join(&first - &second, &[prologue, &mean_of(prologue.clone())])
            }
            _ => prologue.clone(),
        };
        let variance = mean_of(join(&first * &first, &[&centred]));
        let normalised = join(first / (second + self.epsilon).sqrt(), &[&centred, &variance]);
        let result = epilogue.substitute(|&variable| match variable {
            0 => normalised.clone(),
            _ => Expr::variable(self.prologue.1.len() + variable),
        });
        let formula = Formula::of_expression(inputs.len(), &result);
        to.map_expression(&formula, self.dims(), &inputs, self.output);
    }

    /// Reserves a number for each row.
    fn statistic(&self, to: &mut MapReduce) -> Place {
        let mut dims = dims_of(self.dims());
        self.axes.iter().for_each(|&axis| dims[axis] = 1);
        let dtype = if self.x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        to.temporary(dtype, Geometry::packed_as(&dims, self.x.geometry().has_innermost_channels()))
    }
}
