//! Prologues, norms, attention and resampling against the plain ops that they replace.

use gpulanes::ops::{Expr, Pooling};
use gpulanes::{DType, Error, Layout, Runtime, Tensor};
use gpulanes_tests::values::{DTYPES, FLOATS, Placement, assert_close, random, read, tolerance};
use gpulanes_tests::{Fixture, on_every_device};
use rand::SeedableRng;
use rand::rngs::StdRng;

on_every_device!(
    a_prologue_comes_before_the_padding,
    nan_survives_a_fused_relu,
    norms_equal_their_definitions,
    a_norm_keeps_large_values_in_f32,
    attention_equals_products_and_a_softmax,
    empty_operands_give_empty_results,
    mistakes_are_refused,
    causal_attention_ignores_the_values_past_its_last_query,
    an_epilogue_divides_by_a_subnormal_number,
    a_window_far_beyond_its_input_is_quick,
    resampling_needs_no_more_memory_than_its_operands,
);

fn tensors<const N: usize>(rt: &Runtime, dtype: DType, shapes: [&[usize]; N]) -> [Tensor; N] {
    let (rng, placement) = (&mut StdRng::seed_from_u64(0), Placement::Whole(Layout::ChannelsLast));
    shapes.map(|shape| placement.place(rt, dtype, shape, &random(rng, shape, 1.0)).tensor)
}

fn a_prologue_comes_before_the_padding(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    for dtype in FLOATS {
        let [x, w, shift, rows, matrix] =
            tensors(rt, dtype, [&[2, 8, 5, 6], &[4, 8, 3, 3], &[8, 1, 1], &[3, 8], &[5, 8]]);
        let function = |x: Expr| (x + &shift).max(0.0) + 1.0;
        let plain = rt.evaluate(function((&x).into()), dtype, x.shape()).submit().unwrap();
        let [found, expected] = [rt.conv(&x, &w).prologue(function), rt.conv(&plain, &w)]
            .map(|conv| read(&conv.padding([1, 1]).submit().unwrap()));
        assert_close(&found, &expected, tolerance(dtype), dtype);

        let found = rt.linear(&rows, &matrix).prologue(|x| x * &rows).submit().unwrap();
        let expected =
            rt.linear(&rt.mul(&rows, &rows).submit().unwrap(), &matrix).submit().unwrap();
        assert_close(&read(&found), &read(&expected), tolerance(dtype), dtype);
    }
}

fn nan_survives_a_fused_relu(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    for (dtype, layout) in
        DTYPES.into_iter().flat_map(|it| [(it, Layout::RowMajor), (it, Layout::ChannelsLast)])
    {
        for (groups, rank) in [(1, 2), (1, 3), (16, 2)] {
            let full = |first, second, value: f32| {
                let shape = [vec![first, second], vec![3; rank]].concat();
                rt.full(dtype, shape, value).layout(layout).submit().unwrap()
            };
            let conv = rt.conv(&full(2, 16, f32::NAN), &full(16, 16 / groups, 1.0)).groups(groups);
            let y =
                conv.bias(&rt.full(dtype, [16], 1.0).submit().unwrap()).relu().submit().unwrap();
            assert!(
                read(&y).iter().all(|value| value.is_nan()),
                "{dtype} {layout:?} {groups} {rank}"
            );
        }
    }
}

fn norms_equal_their_definitions(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let defined = |x: &Tensor, axes: &[usize], is_centred: bool| {
        let store =
            |expression: Expr| rt.evaluate(expression, DType::F64, x.shape()).submit().unwrap();
        let mean =
            |expression: Expr| Expr::from(&rt.mean(&store(expression), axes).submit().unwrap());
        let centred = if is_centred { Expr::from(x) - mean(x.into()) } else { x.into() };
        store(centred.clone() / (mean(centred.clone() * centred) + 1e-5).sqrt())
    };
    for dtype in FLOATS {
        let [x, residual, weight] =
            tensors(rt, dtype, [&[2, 12, 5, 3], &[2, 12, 5, 3], &[12, 1, 1]]);
        let check = |found: Tensor, expected: Tensor, case| {
            assert_close(&read(&found), &read(&expected), tolerance(dtype), (dtype, case))
        };
        check(rt.layer_norm(&x, [1]).submit().unwrap(), defined(&x, &[1], true), "layer");
        check(rt.layer_norm(&x, [2, 3]).submit().unwrap(), defined(&x, &[2, 3], true), "instance");
        check(rt.rms_norm(&x, [3]).submit().unwrap(), defined(&x, &[3], false), "rms");

        let sum = rt.add(&x, &residual).layout(Layout::RowMajor).submit().unwrap();
        let groups =
            defined(&sum.reshape([2, 3, 60]).unwrap(), &[2], true).reshape(x.shape()).unwrap();
        let expected = rt.evaluate((Expr::from(&groups) * &weight).max(0.0), DType::F64, x.shape());
        let norm =
            rt.group_norm(&x, 3).prologue(|x| x + &residual).epilogue(|y| (y * &weight).max(0.0));
        check(norm.overwrite(&x).submit().unwrap(), expected.submit().unwrap(), "group");
    }
}

fn a_norm_keeps_large_values_in_f32(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let x =
        Placement::ROW_MAJOR.place(rt, DType::F16, &[1, 4], &[60_000.0, 0.0, 60_000.0, 0.0]).tensor;
    let y = rt.layer_norm(&x, [1]).prologue(|x| x * 100.0).submit().unwrap();
    assert_eq!(read(&y), [1.0, -1.0, 1.0, -1.0]);
}

fn attention_equals_products_and_a_softmax(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    for dtype in FLOATS {
        let inputs = tensors(rt, dtype, [&[3, 70, 16], &[3, 41, 16], &[1, 41, 24], &[70, 41]]);
        let [q, k, v, mask] = inputs
            .each_ref()
            .map(|it| rt.cast(it, DType::F64).layout(Layout::RowMajor).submit().unwrap());
        let is_future = Vec::from_iter((0..70 * 41).map(|at| f64::from(at % 41 > at / 41)));
        let is_future = rt.upload(is_future, [70, 41]).unwrap();
        let masked = |y: Expr| Expr::from(&is_future).select(f64::NEG_INFINITY, y + &mask);
        let scores = rt.gemm(&q, &k).transpose_b().alpha(0.25).epilogue(masked).submit().unwrap();
        let expected = rt.gemm(&rt.softmax(&scores, 2).submit().unwrap(), &v).submit().unwrap();
        let [q, k, v, mask] = &inputs;
        let found = rt.attention(q, k, v).mask(mask).causal().submit().unwrap();
        assert_close(&read(&found), &read(&expected), tolerance(dtype), dtype);
    }
}

fn empty_operands_give_empty_results(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let [none, some, no_images, w] =
        tensors(rt, DType::F16, [&[0, 8], &[3, 8], &[0, 8, 3], &[8, 8, 1]]);
    let shape = |tensor: Result<Tensor, Error>| {
        tensor.map(|it| (it.shape().to_vec(), read(&it).len())).unwrap()
    };
    assert_eq!(shape(rt.attention(&none, &some, &some).submit()), (vec![0, 8], 0));
    assert_eq!(shape(rt.layer_norm(&none, [0]).submit()), (vec![0, 8], 0));
    assert_eq!(shape(rt.group_norm(&no_images, 2).submit()), (vec![0, 8, 3], 0));
    assert_eq!(shape(rt.conv(&no_images, &w).prologue(Expr::exp).submit()), (vec![0, 8, 3], 0));
    assert_eq!(shape(rt.linear(&none, &some).prologue(Expr::exp).submit()), (vec![0, 3], 0));
}

fn mistakes_are_refused(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let [x, wide, none, square] = tensors(rt, DType::F32, [&[3, 8], &[3, 129], &[0, 8], &[8, 8]]);
    let (indices, weights) =
        (rt.upload([0i64, 1], [1, 2]).unwrap(), rt.upload([1f32; 2], [1, 2]).unwrap());
    let table = |axis| (axis, &indices, &weights);
    for (outcome, expected) in [
        (rt.attention(&x, &wide, &x).submit(), "the keys [3, 129]"),
        (rt.attention(&x, &none, &none).submit(), "at least one key"),
        (rt.attention(&x, &x, &wide).submit(), "129"),
        (rt.attention(&x, &x, &x).mask(&x).submit(), "[3, 3]"),
        (rt.attention(&x, &x, &x).overwrite(&x).submit(), "overlap"),
        (rt.layer_norm(&x, [2]).submit(), "[2] are not distinct axes"),
        (rt.rms_norm(&x, [1]).epsilon(-1.0).submit(), "epsilon is -1"),
        (rt.group_norm(&x, 3).submit(), "3 groups do not divide"),
        (rt.group_norm(&x, 0).submit(), "0 groups do not divide"),
        (rt.layer_norm(&x, [1]).epilogue(|y| y * &wide).submit(), "[3, 129]"),
        (rt.linear(&x, &x).prologue(|x| x * &wide).submit(), "[3, 129]"),
        (
            rt.linear(&square, &square.clone())
                .prologue(|x| x * &square)
                .overwrite(&square)
                .submit(),
            "overlap",
        ),
        (rt.resample(&x, []).submit(), "one or two axes"),
        (rt.resample(&x, [table(1), table(1)]).submit(), "distinct axes"),
        (rt.resample(&x, [(0, &weights, &weights)]).submit(), "i64"),
        (rt.resample(&x, [(0, &indices, &x)]).submit(), "[1, 2]"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }
}

fn causal_attention_ignores_the_values_past_its_last_query(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    for dtype in FLOATS {
        let [q, k, v] = tensors(rt, dtype, [&[4, 16], &[32, 16], &[32, 16]]);
        let run = || read(&rt.attention(&q, &k, &v).causal().submit().unwrap());
        let expected = run();
        rt.fill(&v.narrow(0, 4, 28).unwrap(), f64::NAN).submit().unwrap();
        assert_eq!(run(), expected);
    }
}

fn an_epilogue_divides_by_a_subnormal_number(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let [x, w] = [-11.875, 1.0].map(|it| rt.full(DType::F16, [8, 8], it).submit().unwrap());
    let tiny = rt.full(DType::F32, [1], 2.0 * (-95f64).exp()).submit().unwrap();
    let half = rt.linear(&x, &w).epilogue(|y| y.exp() / &tiny).submit().unwrap();
    assert_close(&read(&half), &[0.5; 64], 1e-2, DType::F16);
}

fn a_window_far_beyond_its_input_is_quick(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let [x] = tensors(rt, DType::F16, [&[1, 8, 4, 4, 4]]);
    let pooled = rt.pool(&x, &Pooling::max([1000, 40_000, 40_000]).round_up()).submit().unwrap();
    assert_eq!(read(&pooled), read(&rt.max(&x, [2, 3, 4]).submit().unwrap()));
}

fn resampling_needs_no_more_memory_than_its_operands(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let resampled = |from: [usize; 2], to: [usize; 2]| {
        let full = |dtype, shape, value| rt.full(dtype, shape, value).submit().unwrap();
        let tables =
            to.map(|len| (full(DType::I64, [1, len], 0.0), full(DType::F32, [1, len], 2.0)));
        let tables = tables.iter().enumerate().map(|(axis, it)| (axis, &it.0, &it.1));
        read(&rt.resample(&full(DType::F32, from, 1.0), tables).submit().unwrap())
    };
    assert_eq!(resampled([1, 1 << 18], [1 << 18, 1]), [4.0; 1 << 18]);
    assert_eq!(resampled([4, 0], [2, 3]).iter().filter(|it| it.is_nan()).count(), 6);
}
