//! Convolutions and matrix products of generated shapes.

use gpulanes::ops::Expr;
use gpulanes::{DType, Tensor};
use gpulanes_tests::values::{DTYPES, Placement};

use super::{Draws, SLICE, WHOLE, assert_agrees_with_the_cpu};

const NARROW: [DType; 2] = [DType::F16, DType::BF16];

/// Returns an expression over a tensor of this `shape`, whose channels are along `axis`.
fn function(
    draws: &Draws<'_>,
    shape: &[usize],
    axis: usize,
    placement: Placement,
) -> impl FnOnce(Expr) -> Expr + use<> {
    let along = |axes: &[usize]| {
        Vec::from_iter((0..shape.len()).map(|it| if axes.contains(&it) { shape[it] } else { 1 }))
    };
    let kind = draws.within(0..=6);
    let tensor = match kind {
        3 => draws.floats(&along(&[axis])),
        4 => draws.tensor(placement, &along(&[0, axis])),
        5 => draws.tensor(placement, shape),
        _ => draws
            .floats(&along(&[shape.len() - 1 - usize::from(axis == shape.len() - 1 && axis > 0)])),
    };
    move |x| match kind {
        0 => x,
        1 => x.clone() / (1.0 + (-x).exp()),
        2 => 0.5 * x.clone() * (1.0 + (x * 0.7).erf()),
        3 => (x * &tensor + 0.25).max(0.0),
        4 => x * &tensor,
        5 => x.tanh() * &tensor,
        _ => (x + &tensor).min(0.5),
    }
}

fn conv(
    draws: &Draws<'_>,
    [groups, channels, filters]: [usize; 3],
    taps: &[usize],
    placements: &[Placement],
) -> Vec<f32> {
    let (rank, batch) = (draws.within(1..=2), draws.one_of(&[1, 1, 2, 5]));
    let each = |draw: &dyn Fn(usize) -> usize| Vec::from_iter((0..rank).map(draw));
    let is_pointwise = draws.within(0..=3) == 0 && channels > 1;
    let window = each(&|_| if is_pointwise { 1 } else { draws.one_of(taps) });
    let [stride, dilation] = [(); 2].map(|()| each(&|_| draws.one_of(&[1, 1, 1, 1, 2, 2, 3])));
    let [before, after] = [(); 2].map(|()| each(&|axis| draws.within(0..=window[axis] / 2)));
    let span = |axis: usize| (window[axis] - 1) * dilation[axis] + 1;
    let input = each(&|axis| span(axis) + draws.within(0..=if rank == 1 { 200 } else { 20 }));
    let output =
        each(&|axis| (input[axis] + before[axis] + after[axis] - span(axis)) / stride[axis] + 1);
    let shape = |first: usize, second: usize, rest: &[usize]| [&[first, second], rest].concat();
    let (x_shape, y_shape) =
        (shape(batch, groups * channels, &input), shape(batch, groups * filters, &output));
    let placement = || draws.one_of(placements);
    let (x, y) = (draws.tensor(placement(), &x_shape), draws.placed(placement(), &y_shape));
    let terms = channels * window.iter().product::<usize>();
    let w = draws.weights(placement(), &shape(groups * filters, channels, &window), terms);

    let mut task = draws
        .rt
        .conv(&x, &w)
        .groups(groups)
        .stride(stride)
        .dilation(dilation)
        .uneven_padding(before, after);
    if draws.flag() {
        task = task.bias(&draws.tensor(Placement::ROW_MAJOR, &y_shape[1..2]));
    }
    task = match draws.within(0..=3) {
        0 => task.residual(&y.tensor),
        1 => task.residual(&draws.tensor(placement(), &y_shape)),
        _ => task,
    };
    if draws.within(0..=2) == 0 {
        task = task.prologue(function(draws, &x_shape, 1, placement()));
    }
    task.epilogue(function(draws, &y_shape, 1, placement())).overwrite(&y.tensor).submit().unwrap();
    y.read()
}

#[test]
fn dense_convolutions_agree_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let [channels, filters] =
            [(); 2].map(|()| draws.one_of(&[1, 3, 8, 12, 16, 24, 58, 64, 72, 136, 200]));
        conv(draws, [1, channels, filters], &[1, 2, 3, 3, 5], &[WHOLE, WHOLE, SLICE])
    };
    assert_agrees_with_the_cpu(case, &NARROW);
}

#[test]
fn depthwise_convolutions_agree_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let extents = [draws.one_of(&[2, 3, 8, 20, 58, 72]), 1, draws.one_of(&[1, 1, 1, 2, 3])];
        let placements = [&[WHOLE, WHOLE, SLICE], &Placement::ALL[..]][draws.within(0..=1)];
        conv(draws, extents, &[1, 2, 3, 3, 5, 7, 31], placements)
    };
    assert_agrees_with_the_cpu(case, &DTYPES);
}

#[test]
fn grouped_convolutions_agree_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let [channels, filters] = [(); 2].map(|()| draws.one_of(&[2, 3, 4, 8, 16, 24, 40]));
        let placements = [&[WHOLE, SLICE], &Placement::ALL[..]][draws.within(0..=1)];
        conv(draws, [draws.within(2..=9), channels, filters], &[1, 3, 3, 4], placements)
    };
    assert_agrees_with_the_cpu(case, &DTYPES);
}

fn extents(draws: &Draws<'_>) -> [usize; 3] {
    [&[1, 7, 64, 197, 1500][..], &[1, 10, 32, 100, 192, 520], &[1, 6, 8, 64, 100, 384, 2056]]
        .map(|it| draws.one_of(it))
}

#[test]
fn linear_layers_agree_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let [rows, columns, depth] = extents(draws);
        let placement = || {
            draws.one_of(&[
                Placement::ROW_MAJOR,
                Placement::ROW_MAJOR,
                SLICE,
                Placement::Misaligned,
            ])
        };
        let (x, y) = (
            draws.tensor(placement(), &[rows, depth]),
            draws.placed(placement(), &[rows, columns]),
        );
        let mut task = draws.rt.linear(&x, &draws.weights(placement(), &[columns, depth], depth));
        if draws.flag() {
            task = task.bias(&draws.tensor(placement(), &[columns]));
        }
        if draws.flag() {
            task = task.prologue(function(draws, x.shape(), 1, placement()));
        }
        if draws.flag() {
            task = task.epilogue(function(draws, y.tensor.shape(), 1, placement()));
        }
        if draws.flag() { task.accumulate(&y.tensor) } else { task.overwrite(&y.tensor) }
            .submit()
            .unwrap();
        y.read()
    };
    assert_agrees_with_the_cpu(case, &NARROW);
}

#[test]
fn batched_products_agree_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let ([rows, columns, depth], batch) =
            (extents(draws).map(|extent| extent.min(200)), draws.within(1..=5));
        let matrices = |batch, rows, columns, terms| -> Tensor {
            match draws.flag() {
                true => draws.weights(Placement::ROW_MAJOR, &[batch, rows, columns], terms),
                false => draws
                    .weights(Placement::ROW_MAJOR, &[batch, columns, rows], terms)
                    .transpose(1, 2)
                    .unwrap(),
            }
        };
        let (a, b) = (
            matrices(batch, rows, depth, 4),
            matrices(draws.one_of(&[1, batch]), depth, columns, depth),
        );
        let y = draws.placed(Placement::ROW_MAJOR, &[batch, rows, columns]);
        let mut task = draws.rt.gemm(&a, &b).alpha(draws.one_of(&[1.0, -0.5]));
        if draws.flag() {
            task = task.epilogue(function(draws, y.tensor.shape(), 2, Placement::ROW_MAJOR));
        }
        if draws.flag() {
            task.beta(0.25).accumulate(&y.tensor)
        } else {
            task.overwrite(&y.tensor)
        }
        .submit()
        .unwrap();
        y.read()
    };
    assert_agrees_with_the_cpu(case, &NARROW);
}
