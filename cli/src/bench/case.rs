//! One row of a workload with its inputs on a device.

use gpulanes::ops::{self, RnnSpec, RnnWeights};
use gpulanes::{Error, Layout, Scope, Tensor};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::Precision;
use super::data::Random;
use super::workload::{Row, Task};

/// Submitting a clone runs the row once more, into a new tensor.
enum Work {
    Conv(Box<ops::Conv>),
    Rnn(ops::Rnn),
    Gemm(ops::Gemm),
}

pub struct Case<'a> {
    pub row: &'a Row,
    /// The data, then the weights, then a convolution's bias.
    pub inputs: Vec<Random>,
    work: Work,
}

impl<'a> Case<'a> {
    /// Weights are scaled so that every sum is of the order of one.
    pub fn new(scope: &Scope, row: &'a Row, precision: Precision) -> Result<Self, Error> {
        let (mut rng, mut inputs) = (StdRng::seed_from_u64(row.line as u64), Vec::new());
        let mut random = |shape: &[usize], layout, terms: &[usize]| {
            let scale = terms.iter().map(|&n| n.max(1) as f32).product::<f32>().sqrt().recip();
            let input = Random::new(scope, &mut rng, precision.dtype(), (shape, layout), scale)?;
            let tensor = input.tensor.clone();
            inputs.push(input);
            Ok::<_, Error>(tensor)
        };
        let rows = Layout::RowMajor;
        let work = match &row.task {
            Task::Conv(conv) => {
                let x = random(&conv.input, precision.layout(), &[])?;
                let w =
                    random(&conv.filter, precision.layout(), conv.filter.get(1..).unwrap_or(&[]))?;
                let [padding, stride, dilation] = conv.window();
                let mut op = scope.conv(&x, &w).groups(conv.groups);
                op = op.padding(padding).stride(stride).dilation(dilation);
                if conv.bias {
                    op = op.bias(&random(conv.filter.get(..1).unwrap_or(&[]), rows, &[])?);
                }
                Work::Conv(Box::new(if conv.relu { op.relu() } else { op }))
            }
            Task::Rnn(rnn) => {
                let spec = RnnSpec::new(rnn.cell.into(), rnn.input(), rnn.hidden);
                let spec = spec.layers(rnn.layers).bidirectional(rnn.bidirectional);
                let x = random(&[rnn.steps, rnn.batch, rnn.input()], rows, &[])?;
                let flat = random(&[spec.weight_count()?], rows, &[rnn.hidden.max(rnn.input())])?;
                Work::Rnn(scope.rnn(&x, &RnnWeights::new(spec, &flat)?))
            }
            Task::Gemm(gemm) => {
                let mut factor = |[height, width]: [usize; 2], transposed, terms| match transposed {
                    true => random(&[width, height], rows, terms)?.permute([1, 0]),
                    false => random(&[height, width], rows, terms),
                };
                let a = factor([gemm.m, gemm.k], gemm.transpose_a, &[])?;
                let b = factor([gemm.k, gemm.n], gemm.transpose_b, std::slice::from_ref(&gemm.k))?;
                Work::Gemm(scope.gemm(&a, &b))
            }
        };
        Ok(Self { row, inputs, work })
    }

    pub fn submit(&self) -> Result<Tensor, Error> {
        match &self.work {
            Work::Conv(conv) => ops::Conv::clone(conv).submit(),
            Work::Rnn(rnn) => rnn.clone().submit().map(|result| result.output),
            Work::Gemm(gemm) => gemm.clone().submit(),
        }
    }

    /// The multiplications and additions of one run that gives `output`.
    pub fn flops(&self, output: &Tensor) -> f64 {
        let weights = &self.inputs[1].tensor;
        let (sums, terms) = match &self.row.task {
            Task::Conv(conv) => (output.len(), conv.filter[1..].iter().product()),
            Task::Rnn(rnn) => (rnn.steps * rnn.batch, weights.len()),
            Task::Gemm(gemm) => (output.len(), gemm.k),
        };
        2.0 * sums as f64 * terms as f64
    }
}
