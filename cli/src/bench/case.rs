//! One row of a workload with its inputs on a device.

use gpulanes::ops::{self, RnnSpec, RnnWeights};
use gpulanes::{Error, Layout, Scope, Tensor};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::Precision;
use super::data::RandomTensor;
use super::workload::{Row, Task};

/// The operands of a row's op.
enum Operands {
    Conv {
        x: Tensor,
        w: Tensor,
        bias: Option<Tensor>,
        window: [Vec<usize>; 3],
        groups: usize,
        relu: bool,
    },
    Rnn(Tensor, RnnWeights),
    Gemm(Tensor, Tensor),
}

pub struct Case<'a> {
    pub row: &'a Row,
    /// The data, then the weights, then a convolution's bias.
    pub inputs: Vec<RandomTensor>,
    operands: Operands,
}

impl<'a> Case<'a> {
    /// Makes the row's random inputs. Weights are scaled so that every sum has a magnitude near one.
    pub fn new(scope: &Scope, row: &'a Row, precision: Precision) -> Result<Self, Error> {
        let (mut rng, mut inputs) = (StdRng::seed_from_u64(row.line as u64), Vec::new());
        let mut random = |shape: &[usize], layout, terms: &[usize]| {
            let scale = terms.iter().map(|&n| n.max(1) as f32).product::<f32>().sqrt().recip();
            let input =
                RandomTensor::new(scope, &mut rng, precision.dtype(), (shape, layout), scale)?;
            let tensor = input.tensor.clone();
            inputs.push(input);
            Ok::<_, Error>(tensor)
        };
        let rows = Layout::RowMajor;
        let operands = match &row.task {
            Task::Conv(conv) => {
                let x = random(&conv.input, precision.layout(), &[])?;
                let w =
                    random(&conv.filter, precision.layout(), conv.filter.get(1..).unwrap_or(&[]))?;
                let bias = conv
                    .bias
                    .then(|| random(conv.filter.get(..1).unwrap_or(&[]), rows, &[]))
                    .transpose()?;
                Operands::Conv {
                    x,
                    w,
                    bias,
                    window: conv.window(),
                    groups: conv.groups,
                    relu: conv.relu,
                }
            }
            Task::Rnn(rnn) => {
                let spec = RnnSpec::new(rnn.cell.into(), rnn.input(), rnn.hidden);
                let spec = spec.layers(rnn.layers).bidirectional(rnn.bidirectional);
                let x = random(&[rnn.steps, rnn.batch, rnn.input()], rows, &[])?;
                let flat = random(&[spec.weight_count()?], rows, &[rnn.hidden.max(rnn.input())])?;
                Operands::Rnn(x, RnnWeights::new(spec, &flat)?)
            }
            Task::Gemm(gemm) => {
                let mut factor = |[height, width]: [usize; 2], transposed, terms| match transposed {
                    true => random(&[width, height], rows, terms)?.permute([1, 0]),
                    false => random(&[height, width], rows, terms),
                };
                let a = factor([gemm.m, gemm.k], gemm.transpose_a, &[])?;
                let b = factor([gemm.k, gemm.n], gemm.transpose_b, std::slice::from_ref(&gemm.k))?;
                Operands::Gemm(a, b)
            }
        };
        Ok(Self { row, inputs, operands })
    }

    /// Runs the row once more, into `output` or a new tensor.
    pub fn submit(&self, scope: &Scope, output: Option<&Tensor>) -> Result<Tensor, Error> {
        match &self.operands {
            Operands::Conv { x, w, bias, window: [padding, stride, dilation], groups, relu } => {
                let conv = scope
                    .conv(x, w)
                    .groups(*groups)
                    .padding(padding)
                    .stride(stride)
                    .dilation(dilation);
                let conv =
                    bias.iter().fold(if *relu { conv.relu() } else { conv }, ops::Conv::bias);
                output.into_iter().fold(conv, ops::Conv::overwrite).submit()
            }
            Operands::Rnn(x, weights) => Ok(output
                .into_iter()
                .fold(scope.rnn(x, weights), ops::Rnn::overwrite)
                .submit()?
                .output),
            Operands::Gemm(a, b) => {
                output.into_iter().fold(scope.gemm(a, b), ops::Gemm::overwrite).submit()
            }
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
