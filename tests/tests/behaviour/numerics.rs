//! `f32` is computed at full precision, and special values such as NaN are preserved.

use gpulanes::ops::{Cell, RnnSpec, RnnWeights};
use gpulanes::{DType, Layout, Runtime, Tensor, bf16, f16};
use gpulanes_tests::values::{Placement, assert_close, read};
use gpulanes_tests::{Fixture, Kind, on_every_device};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

on_every_device!(f32_is_strict, a_fused_relu_keeps_nan, rounding_and_special_values_match_the_host);

/// The tolerance of strict `f32`. TF32 is off by ten times this or more in each case below.
const STRICT: f32 = 1e-5;

/// Random values that use the whole mantissa, as a tensor and in `f64`.
fn random(rt: &Runtime, shape: &[usize], layout: Layout, scale: f32) -> (Tensor, Vec<f64>) {
    let len = shape.iter().product::<usize>();
    let mut rng = StdRng::seed_from_u64(len as u64 + scale.to_bits() as u64);
    let values: Vec<f32> = (0..len).map(|_| rng.random_range(-scale..scale)).collect();
    let tensor = Placement::Whole(layout).place(rt, DType::F32, shape, &values).tensor;
    (tensor, values.into_iter().map(f64::from).collect())
}

fn dot<'a>(a: &[f64], b: impl IntoIterator<Item = &'a f64>) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Some rows of the product of two square matrices: the computed values and the expected ones.
fn product(rt: &Runtime, n: usize) -> (Vec<f32>, Vec<f32>) {
    let [(a, a_host), (b, b_host)] =
        [1.0, 0.1].map(|scale| random(rt, &[n, n], Layout::RowMajor, scale));
    let found = read(&rt.gemm(&a, &b).transpose_b().submit().unwrap().narrow(0, 0, 32).unwrap());
    let rows = a_host.chunks(n).take(32);
    (found, rows.flat_map(|row| b_host.chunks(n).map(|column| dot(row, column) as f32)).collect())
}

fn f32_is_strict(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let (found, expected) = product(rt, fixture.scale(256, 1024));
    assert_close(&found, &expected, STRICT, "gemm");

    for layout in [Layout::RowMajor, Layout::ChannelsLast] {
        let (x, x_host) = random(rt, &[2, 64, 18, 18], layout, 1.0);
        let (w, w_host) = random(rt, &[64, 64, 3, 3], layout, 0.1);
        let expect = |index: usize| {
            let (image, filter, row, column) =
                (index / 16_384, index / 256 % 64, index / 16 % 16, index % 16);
            let at = |tap: usize| {
                ((image * 64 + tap / 9) * 18 + row + tap / 3 % 3) * 18 + column + tap % 3
            };
            dot(&w_host[filter * 576..][..576], (0..576).map(|tap| &x_host[at(tap)])).max(0.0)
                as f32
        };
        let found = read(&rt.conv(&x, &w).relu().submit().unwrap());
        assert_close(&found, &Vec::from_iter((0..found.len()).map(expect)), STRICT, layout);
    }

    // The small batch is for the persistent kernels, and the large for the standard ones.
    for batch in [2, 64] {
        const N: usize = 256;
        let spec = RnnSpec::new(Cell::Lstm, N, N);
        let (flat, w) = random(rt, &[spec.weight_count().unwrap()], Layout::RowMajor, 0.1);
        let (x, x_host) = random(rt, &[8, batch, N], Layout::RowMajor, 1.0);
        let y = rt.rnn(&x, &RnnWeights::new(spec, &flat).unwrap()).submit().unwrap().output;
        let (mut hidden, mut cell, mut expected) = ([0.0; N], [0.0; N], Vec::new());
        for input in x_host.chunks(N).step_by(batch) {
            let sum = |row: usize| {
                let products =
                    dot(&w[row * N..][..N], input) + dot(&w[(4 * N + row) * N..][..N], &hidden);
                products + w[8 * N * N + row] + w[8 * N * N + 4 * N + row]
            };
            let sums = Vec::from_iter((0..4 * N).map(sum));
            let sigmoid = |row: usize| 1.0 / (1.0 + (-sums[row]).exp());
            for unit in 0..N {
                cell[unit] =
                    sigmoid(N + unit) * cell[unit] + sigmoid(unit) * sums[2 * N + unit].tanh();
                hidden[unit] = sigmoid(3 * N + unit) * cell[unit].tanh();
            }
            expected.extend(hidden.map(|value| value as f32));
        }
        assert_close(&read(&y.narrow(1, 0, 1).unwrap()), &expected, STRICT, ("lstm", batch));
    }
}

#[test]
fn tf32_is_used_when_asked_for_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let (found, expected) = product(&fixture.runtime(Runtime::builder().tf32(true)), 1024);
        assert_close(&found, &expected, 1e-3, "gemm");
        let largest = expected.iter().fold(0f32, |max, value| max.max(value.abs()));
        assert!(found.iter().zip(&expected).any(|(a, b)| (a - b).abs() > 10.0 * STRICT * largest));
    });
}

fn rounding_and_special_values_match_the_host(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for value in [-0.0, 0.1, 1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 1e-7, 7e4, f32::MAX, f32::NAN] {
        let rounded = [value, f16::from_f32(value).to_f32(), bf16::from_f32(value).to_f32()];
        for (dtype, expected) in [DType::F32, DType::F16, DType::BF16].into_iter().zip(rounded) {
            let filled = rt.full(dtype, [1], value).submit().unwrap();
            let zero = rt.full(dtype, [1], -0.0).submit().unwrap();
            for tensor in [rt.add(&filled, &zero).relu().submit().unwrap(), filled] {
                assert!(same(read(&tensor)[0], expected), "{value} as {dtype}");
            }
        }
    }
    let every_pattern: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    let tensor = rt
        .prepare_upload(every_pattern, [4, 128, 128])
        .layout(Layout::ChannelsLast)
        .submit()
        .unwrap();
    let copy = rt.copy(&tensor).layout(Layout::RowMajor).submit().unwrap();
    assert!(
        copy.read::<f16>().wait().unwrap().iter().map(|value| value.to_bits()).eq(0..=u16::MAX)
    );
}

fn a_fused_relu_keeps_nan(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let mut kept = Vec::new();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for layout in [Layout::RowMajor, Layout::ChannelsLast] {
            let full = |shape: &[usize], value| {
                rt.full(dtype, shape, value).layout(layout).submit().unwrap()
            };
            let conv = rt.conv(&full(&[1, 64, 14, 14], f32::NAN), &full(&[64, 64, 3, 3], 1.0));
            let y = conv.bias(&full(&[64], 1.0)).relu().submit().unwrap();
            kept.push(read(&y).iter().all(|value| value.is_nan()));
        }
    }
    assert_eq!(kept, [true; 6]);
}
