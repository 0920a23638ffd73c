//! `--check`: compares outputs with their definition, computed in `f64` by plain loops.
//!
//! Nothing here shares code with a device. A large output is sampled, but all of it must be finite.

use rand::SeedableRng;
use rand::rngs::StdRng;
use serde::Serialize;

use super::Precision;
use super::case::Case;
use super::data::RandomTensor;
use super::workload::{Conv, Gemm, Task};

/// About this many products are computed for each row.
pub const PRODUCTS_PER_ROW: usize = 4_000_000;
const MIN_SAMPLES: usize = 16;

#[derive(Clone, Copy, Serialize)]
pub struct CheckResult {
    pub passed: bool,
    /// The largest difference, relative to the expected value where that exceeds one.
    pub error: f64,
    pub tolerance: f64,
    pub compared: usize,
}

pub fn compare(
    case: &Case<'_>,
    precision: Precision,
    shape: &[usize],
    output: &[f32],
) -> CheckResult {
    let (terms, expected) = match &case.row.task {
        Task::Conv(conv) => {
            let terms = conv.filter[1..].iter().product();
            (terms, sample(shape, terms, |index| convolve(conv, &case.inputs, index)))
        }
        Task::Gemm(gemm) => {
            (gemm.k, sample(shape, gemm.k, |index| multiply(gemm, &case.inputs, index)))
        }
        Task::Rnn(rnn) => {
            (rnn.input() + rnn.hidden, super::check_rnn::expect(rnn, &case.inputs, output))
        }
    };
    let difference =
        |&(at, value): &(usize, f64)| (f64::from(output[at]) - value).abs() / value.abs().max(1.0);
    let error = match output.iter().all(|value| value.is_finite()) {
        true => expected.iter().map(difference).fold(0.0, f64::max),
        false => f64::INFINITY,
    };
    // The rounding errors of a long sum in `f32` grow with the root of its length.
    let tolerance = precision.tolerance().max(3e-7 * (terms as f64).sqrt());
    CheckResult { passed: error <= tolerance, error, tolerance, compared: expected.len() }
}

/// Samples `count` indices below `len`, or takes all if there are fewer. The first and the last are
/// always included.
pub fn choose(len: usize, count: usize) -> Vec<usize> {
    if len <= count {
        return (0..len).collect();
    }
    let others = rand::seq::index::sample(&mut StdRng::seed_from_u64(0), len - 2, count - 2);
    others.into_iter().map(|index| index + 1).chain([0, len - 1]).collect()
}

/// The expected values at some row-major offsets of an output.
fn sample(shape: &[usize], terms: usize, expect: impl Fn(&[usize]) -> f64) -> Vec<(usize, f64)> {
    let count = (PRODUCTS_PER_ROW / terms.max(MIN_SAMPLES)).max(MIN_SAMPLES);
    let mut index = vec![0; shape.len()];
    let expect_at = |offset| {
        unravel(offset, shape, &mut index);
        (offset, expect(&index))
    };
    choose(shape.iter().product(), count).into_iter().map(expect_at).collect()
}

fn unravel(mut offset: usize, shape: &[usize], index: &mut [usize]) {
    for (position, extent) in index.iter_mut().zip(shape).rev() {
        *position = offset % extent;
        offset /= extent;
    }
}

fn multiply(gemm: &Gemm, factors: &[RandomTensor], index: &[usize]) -> f64 {
    let get = |factor: &RandomTensor, [row, column]: [usize; 2], transposed| match transposed {
        true => factor.get(&[column, row]),
        false => factor.get(&[row, column]),
    };
    let a = |step| get(&factors[0], [index[0], step], gemm.transpose_a);
    let b = |step| get(&factors[1], [step, index[1]], gemm.transpose_b);
    (0..gemm.k).map(|step| a(step) * b(step)).sum()
}

fn convolve(conv: &Conv, inputs: &[RandomTensor], index: &[usize]) -> f64 {
    let [padding, stride, dilation] = conv.window();
    let group = index[1] / (conv.filter[0] / conv.groups);
    let (mut source, mut tap) = (index.to_vec(), index.to_vec());
    tap[0] = index[1];
    let mut sum = inputs.get(2).map_or(0.0, |bias| bias.get(&index[1..2]));
    for offset in 0..conv.filter[1..].iter().product() {
        unravel(offset, &conv.filter[1..], &mut tap[1..]);
        source[1] = group * conv.filter[1] + tap[1];
        for axis in 2..index.len() {
            let padded = index[axis] * stride[axis - 2] + tap[axis] * dilation[axis - 2];
            source[axis] = padded.wrapping_sub(padding[axis - 2]);
        }
        if source.iter().zip(&conv.input).all(|(position, extent)| position < extent) {
            sum += inputs[0].get(&source) * inputs[1].get(&tap);
        }
    }
    if conv.relu { sum.max(0.0) } else { sum }
}

#[cfg(test)]
mod tests {
    use gpulanes::{DeviceKind, Runtime};

    use super::*;
    use crate::bench::workload::Workload;

    #[test]
    fn one_wrong_element_fails_every_kind_of_row() {
        let runtime = Runtime::builder().device(DeviceKind::Cpu).build().unwrap();
        for row in &Workload::load(None).unwrap().rows {
            let case = Case::new(&runtime, row, Precision::F32).unwrap();
            let output = case.submit(&runtime, None).unwrap();
            let right: Vec<f32> = output.read().wait().unwrap();
            let passes =
                |values: &[f32]| compare(&case, Precision::F32, output.shape(), values).passed;
            assert!(passes(&right), "{row:?}");
            for (at, change) in [(0, 1e-3), (right.len() - 1, -1e-3), (right.len() / 3, f32::NAN)] {
                let mut wrong = right.clone();
                wrong[at] += change;
                assert!(!passes(&wrong), "{row:?} at {at}");
            }
        }
    }
}
