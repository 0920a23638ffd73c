//! The map-reduce ops, at sizes and values that the fixtures do not cover.

use gpulanes::ops::{Lrn, Output, Pooling};
use gpulanes::{DType, Layout, Runtime, Tensor};
use gpulanes_tests::values::{FLOATS, Placement, assert_close, constant, random, read, tolerance};
use gpulanes_tests::{Fixture, on_every_device};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::refusals::refused;

on_every_device!(
    large_reductions_agree_with_plain_loops,
    huge_tensors_are_right_to_the_last_element,
    empty_tensors_and_odd_values,
    integers_move_exactly,
    random_numbers_follow_the_generator_alone,
    dropout_changes_between_replays_and_its_gradient_follows_the_mask,
    batch_norms_that_share_running_statistics_equal_their_serial_run,
    invalid_layer_calls_are_explained,
    an_ignored_row_may_hold_anything,
    clipping_takes_any_gradients_that_do_not_overlap,
    a_linear_layer_takes_sequences,
    bytes_that_were_read_upload_as_the_same_tensor,
);

fn large_reductions_agree_with_plain_loops(fixture: &Fixture) {
    let (rt, rng) =
        (&fixture.runtime(Runtime::builder().poison_memory(true)), &mut StdRng::seed_from_u64(0));
    let long = fixture.scale(1_501, 300_007);
    let shapes =
        [[1, 1, 8 * long], [3, 2, long], [long, 2, 3], [long / 50, 32, 16], [5, long / 10, 37]];
    let mut placements = Placement::ALL.into_iter().cycle();
    for shape in shapes {
        let values = random(rng, &shape, 1.0);
        for (axes, dtype) in [&[2][..], &[0], &[1], &[0, 2], &[0, 1], &[0, 1, 2]]
            .into_iter()
            .zip([DType::F32, DType::F16].into_iter().cycle())
        {
            let placement =
                placements.nth(axes.len()).filter(|_| shape[1] > 3).unwrap_or(Placement::ROW_MAJOR);
            let x = placement.place(rt, dtype, &shape, &values).tensor;
            let outputs =
                (0..3).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).product();
            let (mut sums, mut best, mut seen) =
                (vec![0f64; outputs], vec![(f32::MIN, 0); outputs], vec![0; outputs]);
            for (index, &value) in values.iter().enumerate() {
                let at =
                    [index / shape[2] / shape[1], index / shape[2] % shape[1], index % shape[2]];
                let output = (0..3)
                    .filter(|axis| !axes.contains(axis))
                    .fold(0, |output, axis| output * shape[axis] + at[axis]);
                sums[output] += f64::from(value);
                best[output] =
                    if value > best[output].0 { (value, seen[output]) } else { best[output] };
                seen[output] += 1;
            }
            let case = (shape, axes, dtype, placement);
            assert_close(
                &read(&rt.sum(&x, axes).submit().unwrap()),
                &Vec::from_iter(sums.iter().map(|&sum| sum as f32)),
                1e-3,
                case,
            );
            let (maxima, places): (Vec<f32>, Vec<i64>) = best.into_iter().unzip();
            assert!(read(&rt.max(&x, axes).submit().unwrap()) == maxima, "{case:?}");
            assert!(
                rt.argmax(&x, axes).submit().unwrap().read::<i64>().wait().unwrap() == places,
                "{case:?}"
            );
        }
    }
}

fn huge_tensors_are_right_to_the_last_element(fixture: &Fixture) {
    let (rt, len) = (fixture.with_lanes(2), fixture.scale(1 << 16, 1 << 31) + 7);
    let x = rt.full(DType::F16, [len], -1.0).submit().unwrap();
    let tail = x.narrow(0, len - 3, 3).unwrap();
    assert_eq!(read(&tail), [-1.0; 3]);
    rt.fill(&tail.narrow(0, 2, 1).unwrap(), 5.0).submit().unwrap();
    rt.relu(&x).overwrite(&x).submit().unwrap();
    assert_eq!(read(&tail), [0.0, 0.0, 5.0]);
    assert_eq!(read(&rt.sum(&x, [0]).submit().unwrap()), [5.0]);
    assert_eq!(
        rt.argmax(&x, [0]).submit().unwrap().read::<i64>().wait().unwrap(),
        [len as i64 - 1]
    );

    let (line, pairs) = (x.reshape([1, 1, len]).unwrap(), Pooling::max([2]).round_up());
    let pooled = rt.pool(&line, &pairs).submit().unwrap();
    assert_eq!(read(&pooled.narrow(2, len / 2 - 1, 2).unwrap()), [0.0, 5.0]);
    assert_eq!(
        read(
            &rt.pool_backward(&line, &pooled, &pairs)
                .submit()
                .unwrap()
                .narrow(2, len - 2, 2)
                .unwrap()
        ),
        [0.0, 5.0]
    );

    const BATCH: usize = 65_537;
    let batch = rt.full(DType::F32, [BATCH, 2, 2], 3.0).submit().unwrap();
    assert!(read(&rt.gemm(&batch, &batch).submit().unwrap()) == [18.0; 4 * BATCH]);
    assert!(read(&rt.softmax(&batch, 2).submit().unwrap()) == [0.5; 4 * BATCH]);
    let (plane, global) = (batch.reshape([1, 1, 4 * BATCH]).unwrap(), Pooling::max([4 * BATCH]));
    let routed =
        read(&rt.pool_backward(&plane, &plane.narrow(2, 0, 1).unwrap(), &global).submit().unwrap());
    assert!(routed[0] == 3.0 && routed[1..].iter().all(|&gradient| gradient == 0.0));
    assert!(read(&rt.pool(&batch, &Pooling::average([2])).submit().unwrap()) == [3.0; 2 * BATCH]);
}

fn empty_tensors_and_odd_values(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let nothing = rt.full(DType::F32, [0, 2, 4], 1.0).submit().unwrap();
    for op in [
        rt.exp(&nothing),
        rt.softmax(&nothing, 0),
        rt.softmax(&nothing, 1),
        rt.max(&nothing, [1]),
        rt.lrn(&nothing, Lrn::new(3)),
        rt.pool(&nothing, &Pooling::max([2])),
    ] {
        assert_eq!(read(&op.submit().unwrap()), [0.0; 0]);
    }
    assert_eq!(read(&rt.sum(&nothing, [0, 2]).submit().unwrap()), [0.0; 2]);
    assert_eq!(read(&rt.conv_backward_bias(&nothing).submit().unwrap()), [0.0; 2]);
    assert!(read(&rt.mean(&nothing, [0]).submit().unwrap()).iter().all(|mean| mean.is_nan()));
    assert_eq!(read(&rt.pad(&nothing, [[0, 1], [0, 0], [0, 0]], 2.0).submit().unwrap()), [2.0; 8]);
    let (vast, no_indices) = (
        rt.full(DType::F32, [0, 1 << 50], 1.0).submit().unwrap(),
        rt.full(DType::I64, [0], 0).submit().unwrap(),
    );
    for op in [rt.gather(&vast, 0, &no_indices), rt.softmax(&vast, 0)] {
        assert_eq!(read(&op.submit().unwrap()), [0.0; 0]);
    }
    let two = constant(&rt, 2, 1.0);
    let of = rt
        .batch_norm_backward(&nothing, &nothing, &two, &two, &two)
        .gradients(Output::Skip, Output::New, Output::Accumulate(constant(&rt, 2, 3.0)))
        .submit()
        .unwrap();
    assert!(
        of.input.is_none()
            && read(&of.scale.unwrap()) == [0.0; 2]
            && read(&of.bias.unwrap()) == [3.0; 2]
    );

    let x = rt.upload([f32::NEG_INFINITY, 1.0, f32::NAN, f32::NAN], [1, 1, 4]).unwrap();
    let text = |op: gpulanes::ops::Compute| format!("{:?}", read(&op.submit().unwrap()));
    assert_eq!(text(rt.relu(&x)), "[0.0, 1.0, NaN, NaN]");
    assert_eq!(text(rt.minimum(0.0, &x)), "[-inf, 0.0, NaN, NaN]");
    assert_eq!(text(rt.sigmoid(&x.narrow(2, 0, 1).unwrap())), "[0.0]");
    assert_eq!([text(rt.max(&x, [2])), text(rt.argmax(&x, [2]))], ["[NaN]", "[2.0]"]);
    assert_eq!(text(rt.argmax(&x.narrow(2, 0, 1).unwrap(), [2])), "[0.0]");
    assert_eq!(text(rt.pool(&x, &Pooling::max([2]).stride([1]))), "[1.0, NaN, NaN]");
    let (logits, indices) = (
        x.narrow(2, 0, 2).unwrap().reshape([1, 2]).unwrap(),
        rt.upload([1i64, 2, -3, i64::MIN], [4]).unwrap(),
    );
    assert_eq!(text(rt.softmax(&logits, 1)), "[0.0, 1.0]");
    assert_eq!(text(rt.gather(&logits, 1, &indices)), "[1.0, NaN, NaN, NaN]");
    let losses = indices
        .split(0, [1; 4])
        .unwrap()
        .into_iter()
        .map(|label| text(rt.cross_entropy(&logits, &label)));
    assert_eq!(Vec::from_iter(losses), ["[0.0]", "[NaN]", "[NaN]", "[NaN]"]);

    // A mean that is far from zero must not make the variance lose precision.
    let offset = rt.upload([4096f32, 4097.0, 4096.0, 4097.0], [4, 1]).unwrap();
    let one = constant(&rt, 1, 1.0);
    let run = rt
        .batch_norm(&offset, &one, &one)
        .epsilon(0.0)
        .statistics(Output::Skip, Output::New)
        .submit()
        .unwrap();
    assert!(
        run.mean.is_none()
            && read(&run.inverse_deviation.unwrap()) == [2.0]
            && read(&run.output) == [0.0, 2.0, 0.0, 2.0]
    );
    // An outlier must not make it lose precision either, wherever the outlier is.
    const LEN: usize = 1 << 18;
    for at in [0, LEN / 4, LEN / 2, LEN - 1] {
        let values = Vec::from_iter(
            (0..LEN).map(|index| if index == at { 3000.0 } else { (index % 3) as f32 / 3.0 }),
        );
        let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / LEN as f64;
        let variance =
            values.iter().map(|&value| (f64::from(value) - mean).powi(2)).sum::<f64>() / LEN as f64;
        let run = rt
            .batch_norm(&rt.upload(values, [1, 1, LEN]).unwrap(), &one, &one)
            .epsilon(0.0)
            .submit()
            .unwrap();
        assert_close(
            &[read(&run.inverse_deviation.unwrap())[0].recip()],
            &[variance.sqrt() as f32],
            1e-5,
            at,
        );
    }
}

fn integers_move_exactly(fixture: &Fixture) {
    const LARGE: i64 = i64::MAX - 1;
    let rt = fixture.with_lanes(2);
    let integers = |tensor: Tensor| tensor.read::<i64>().wait().unwrap();
    let x = rt.upload([LARGE, -3], [2]).unwrap();
    let joined = rt.concat([&x, &rt.pad(&x, [[1, 0]], 7).submit().unwrap()], 0).submit().unwrap();
    assert_eq!(
        integers(
            rt.gather(&joined, 0, &rt.upload([3i64, 2, -1, 9], [4]).unwrap()).submit().unwrap()
        ),
        [LARGE, 7, -3, 0]
    );
    let floats = rt.upload([-1.9f32, f32::NAN, f32::INFINITY], [3]).unwrap();
    assert_eq!(integers(rt.cast(&floats, DType::I64).submit().unwrap()), [-1, 0, i64::MAX]);
    let mut value = x.narrow(0, 1, 1).unwrap();
    for dtype in FLOATS {
        value = rt.cast(&value, dtype).submit().unwrap();
        assert!(value.dtype() == dtype && read(&value) == [-3.0]);
    }
}

fn random_numbers_follow_the_generator_alone(fixture: &Fixture) {
    let (rt, shape) = (fixture.with_lanes(4), [4, 50, 201]);
    let draw = |seed: i64, layout| {
        let generator = rt.upload([seed, 0], [2]).unwrap();
        let normal = || rt.normal(DType::F32, shape, 3.0, 2.0, &generator);
        [normal(), normal(), rt.bernoulli(DType::F16, shape, 0.25, &generator)]
            .map(|op| read(&op.layout(layout).submit().unwrap()))
    };
    let drawn @ [first, second, coins] = &draw(i64::MAX, Layout::RowMajor);
    assert!(
        draw(i64::MAX, Layout::ChannelsLast) == *drawn
            && draw(i64::MAX - 1, Layout::RowMajor)[0] != *first
    );
    let mean = |values: &mut dyn Iterator<Item = f32>| values.sum::<f32>() / first.len() as f32;
    let standard = |values: &[f32]| Vec::from_iter(values.iter().map(|value| (value - 3.0) / 2.0));
    let (a, b) = (standard(first), standard(second));
    let moments = [1, 2, 3, 4].map(|power| mean(&mut a.iter().map(|value| value.powi(power))));
    assert_close(&moments, &[0.0, 1.0, 0.0, 3.0], 0.05, "moments");
    let correlations =
        [&b[..], &a[1..]].map(|other| mean(&mut a.iter().zip(other).map(|(a, b)| a * b)));
    assert_close(&correlations, &[0.0; 2], 0.02, "correlations");
    assert!(
        coins.iter().all(|coin| [0.0, 1.0].contains(coin))
            && (mean(&mut coins.iter().copied()) - 0.25).abs() < 0.01
    );

    let late = rt.upload([1, i64::MAX - 1], [2]).unwrap();
    let [a, b] =
        [(); 2].map(|()| read(&rt.normal(DType::F32, [4], 0.0, 1.0, &late).submit().unwrap()));
    assert!(a != b && late.read::<i64>().wait().unwrap() == [1, i64::MIN]);

    let cpu = Runtime::builder().device(gpulanes::DeviceKind::Cpu).build().unwrap();
    let on_cpu = cpu
        .normal(DType::F32, shape, 3.0, 2.0, &cpu.upload([i64::MAX, 0], [2]).unwrap())
        .submit()
        .unwrap();
    assert_close(first, &read(&on_cpu), 1e-5, "the CPU's numbers");
}

fn dropout_changes_between_replays_and_its_gradient_follows_the_mask(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (generator, x, recording) =
        (rt.upload([1i64, 0], [2]).unwrap(), constant(&rt, 1001, 3.0), rt.record());
    let run = recording.dropout(&x, 0.75, &generator).submit().unwrap();
    let dx = recording.dropout_backward(&run.mask.unwrap(), &x, 0.75).submit().unwrap();
    let graph = recording.finish([&run.output, &dx]).submit().unwrap();
    let [first, second] =
        [(); 2].map(|()| Vec::from_iter(rt.replay(&graph, []).submit().unwrap().iter().map(read)));
    assert!(first[0] == first[1] && second[0] == second[1] && first != second);
    let kept = first[0].iter().filter(|&&value| value == 12.0).count();
    assert!(
        (200..300).contains(&kept)
            && first[0].iter().filter(|&&value| value == 0.0).count() == 1001 - kept
    );

    rt.prepare_upload([1i64, 0], [2]).overwrite(&generator).submit().unwrap();
    let eager = |probability| {
        read(&rt.dropout(&x, probability, &generator).mask(Output::Skip).submit().unwrap().output)
    };
    assert!(eager(0.75) == first[0] && eager(0.0) == [3.0; 1001] && eager(1.0) == [0.0; 1001]);
}

fn batch_norms_that_share_running_statistics_equal_their_serial_run(fixture: &Fixture) {
    let run = |builder| {
        let (rt, rng) = (fixture.runtime(builder), &mut StdRng::seed_from_u64(0));
        let [scale, mean, variance] = [(); 3].map(|()| constant(&rt, 5, 1.0));
        let inputs = Vec::from_iter(
            (0..100).map(|_| rt.upload(random(rng, &[8, 5, 33], 4.0), [8, 5, 33]).unwrap()),
        );
        for x in &inputs {
            rt.batch_norm(x, &scale, &scale).running(&mean, &variance, 0.1).submit().unwrap();
        }
        [read(&mean), read(&variance)]
    };
    let expected = run(Runtime::builder().serial(true));
    assert!(
        run(Runtime::builder().lanes(8)) == expected
            && expected[1].iter().all(|variance| (5.0..6.0).contains(variance))
    );
}

fn invalid_layer_calls_are_explained(fixture: &Fixture) {
    const HUGE: usize = usize::MAX;
    let rt = fixture.with_lanes(2);
    let ones = |dtype, shape: &[usize]| rt.full(dtype, shape, 1.0).submit().unwrap();
    let (x, row, half, labels) = (
        ones(DType::F32, &[2, 3, 4]),
        ones(DType::F32, &[3]),
        ones(DType::F16, &[4]),
        ones(DType::I64, &[2]),
    );
    for (op, words) in [
        (rt.mul(&x, &row), "mul: [2, 3, 4] and [3] do not broadcast"),
        (rt.mul(&x, &half), "the second operand is f16, but f32 is needed"),
        (rt.mul(2.0, 3.0), "one operand at least must be a tensor"),
        (rt.exp(&labels), "exp: the input is i64, but f32 is needed"),
        (rt.exp(&x).overwrite(&row), "the output is [3], but [2, 3, 4] is needed"),
        (
            rt.exp(&row.narrow(0, 0, 2).unwrap()).overwrite(&row.narrow(0, 1, 2).unwrap()),
            "overlaps the input",
        ),
        (rt.sum(&x, [1, 1]), "[1, 1] are not distinct axes of [2, 3, 4]"),
        (rt.softmax(&x, 3), "[3] are not distinct axes"),
        (rt.max(&x.narrow(1, 0, 0).unwrap(), [1]), "[2, 0, 4] has no elements along [1]"),
        (
            rt.argmax(&row, [0]).accumulate(&labels.narrow(0, 0, 1).unwrap()),
            "an output that accumulates is i64",
        ),
        (rt.conv_backward_bias(&row), "[3] has no channels"),
        (rt.relu_backward(&x, &row), "the gradient is [3], but [2, 3, 4] is needed"),
        (rt.cross_entropy(&x, &labels), "[rows, classes] is needed"),
        (
            rt.cross_entropy(&x.reshape([6, 4]).unwrap(), &labels),
            "labels is [2], but [6] is needed",
        ),
        (
            rt.cross_entropy_backward(&x.reshape([2, 12]).unwrap(), &labels, &row),
            "the gradient is [3], but one element",
        ),
        (
            rt.pool(&x, &Pooling::max([2, 2])),
            "window [2, 2], stride [2, 2], dilation [1, 1] and padding [0, 0] and [0, 0]: each needs the same",
        ),
        (rt.pool(&x, &Pooling::max([5])), "the input is too small"),
        (rt.pool(&x, &Pooling::max([2]).padding([2])), "must exceed the padding"),
        (rt.pool(&x, &Pooling::max([HUGE]).stride([0])), "between 1 and"),
        (rt.pool_backward(&x, &x, &Pooling::max([2])), "but [2, 3, 2] is needed"),
        (rt.lrn(&x, Lrn::new(0)), "the size is 0"),
        (rt.lrn(&ones(DType::F32, &[1; 8]), Lrn::new(1)), "rank is 8, and the limit is 7"),
        (rt.concat([], 0), "nothing to join"),
        (rt.concat([&x, &row], 1), "input 1 is [3], but [2, 3, 4] is needed"),
        (rt.concat([&x], 3), "[2, 3, 4] has no axis 3"),
        (rt.pad(&x, [[1, 1]], 0.0), "are not the widths for each axis"),
        (rt.pad(&row, [[HUGE, HUGE]], 0.0), "pad: the size of"),
        (rt.gather(&x, 0, &row), "indices is f32, but i64 is needed"),
        (rt.gather(&x, 0, &ones(DType::I64, &[1; 8])), "the rank of"),
        (rt.normal(DType::F32, [2], 0.0, 1.0, &row), "the generator is f32, but i64 is needed"),
        (
            rt.bernoulli(DType::F32, [2], f64::NAN, &labels),
            "the probability is NaN, which is not in 0.0..=1.0",
        ),
    ] {
        refused(op.submit(), words);
    }
    refused(rt.batch_norm(&x, &row, &half).submit(), "the bias is [4], but [3] is needed");
    refused(
        rt.batch_norm(&row.reshape([1, 3]).unwrap(), &row, &row).submit(),
        "has 1 value(s) for each channel",
    );
    refused(
        rt.batch_norm(&x, &row, &row).running(&row, &row, 0.1).submit(),
        "the running mean overlaps the scale",
    );
    refused(rt.sgd(&row, &row, 0.1).submit(), "the weight overlaps the gradient");
    refused(rt.adam(&row, &row, 0.1, &row, &row, &labels).betas(0.9, 1.0).submit(), "a beta is 1");
    refused(
        rt.add(&labels, &row.narrow(0, 0, 2).unwrap()).submit(),
        "the second term is f32, but i64 is needed",
    );
    refused(x.slice(2, 0..5, 1), "has no indices 0..5");
    refused(x.slice(2, 0..4, 0), "in steps of 0");
    refused(x.split(1, [HUGE, 4]), "do not make up axis 1");
    refused(x.transpose(0, 3), "has no axis 3");
    assert_eq!(x.slice(2, 1..4, HUGE).unwrap().shape(), [2, 3, 1]);
    rt.flush().wait().unwrap();
}

fn an_ignored_row_may_hold_anything(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let logits = rt.upload([0.0, 0.0, f32::NAN, f32::INFINITY], [2, 2]).unwrap();
    let both_ways = |labels: [i64; 2]| {
        let labels = rt.upload(labels, [2]).unwrap();
        let ops = [
            rt.cross_entropy_ignoring(&logits, &labels, -1),
            rt.cross_entropy_ignoring_backward(&logits, &labels, -1, 1.0),
        ];
        ops.map(|op| read(&op.submit().unwrap()))
    };
    let [loss, gradient] = both_ways([1, -1]);
    assert_close(&loss, &[2f32.ln()], 1e-6, "the loss");
    assert_eq!(gradient, [0.5, -0.5, 0.0, 0.0]);
    let [loss, gradient] = both_ways([-1, -1]);
    assert!(loss[0].is_nan() && gradient == [0.0; 4]);
    let labels = rt.upload([0i64; 2], [2]).unwrap();
    refused(rt.cross_entropy_ignoring(&logits, &labels, i64::MIN).submit(), "the ignored label");
}

fn clipping_takes_any_gradients_that_do_not_overlap(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let full = |dtype, shape: &[usize], value| rt.full(dtype, shape, value).submit().unwrap();
    // The squares would overflow the gradient's own dtype.
    let gradients = [
        full(DType::F16, &[9], 1024.0),
        full(DType::F32, &[0, 2], 1.0),
        full(DType::F32, &[], 4096.0),
    ];
    let norm = rt.clip_by_global_norm(&gradients, &full(DType::F32, &[1], 5.0)).submit().unwrap();
    assert_eq!(norm.read::<f32>().wait().unwrap(), [5120.0]);
    let clipped = gradients.each_ref().map(read).concat();
    assert_close(&clipped, &[&[1.0; 9][..], &[4.0]].concat(), 1e-6, "the gradients");
    assert_eq!(read(&rt.clip_by_global_norm([], 1.0).submit().unwrap()), [0.0]);
    refused(rt.clip_by_global_norm([&gradients[0]; 2], 1.0).submit(), "overlap");
    refused(rt.clip_by_global_norm(&gradients, -1.0).submit(), "the limit is -1");
}

fn a_linear_layer_takes_sequences(fixture: &Fixture) {
    let (rt, rng) = (&fixture.with_lanes(1), &mut StdRng::seed_from_u64(0));
    for dtype in FLOATS {
        let [x, weight, bias, gate] = [&[3, 2, 16][..], &[8, 16], &[8], &[3, 2, 1]].map(|shape| {
            Placement::ROW_MAJOR.place(rt, dtype, shape, &random(rng, shape, 1.0)).tensor
        });
        let run = |x: &Tensor, gate: &Tensor| {
            rt.linear(x, &weight).bias(&bias).epilogue(|y| y * gate).submit()
        };
        let flat = run(&x.reshape([6, 16]).unwrap(), &gate.reshape([6, 1]).unwrap()).unwrap();
        let [x_across, gate_across] = [&x, &gate].map(|it| it.transpose(0, 1).unwrap());
        let across = run(&x_across, &gate_across).unwrap().transpose(0, 1).unwrap();
        for found in [run(&x, &gate).unwrap(), across] {
            assert_eq!(found.shape(), [3, 2, 8]);
            assert_close(&read(&found), &read(&flat), tolerance(dtype), dtype);
        }
        refused(run(&x.reshape([1, 3, 2, 16]).unwrap(), &gate), "[steps, batch, in]");
    }
}

fn bytes_that_were_read_upload_as_the_same_tensor(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    for dtype in FLOATS.into_iter().chain([DType::I64]) {
        let x = Placement::ROW_MAJOR.place(rt, dtype, &[2, 2], &[1.0, 2.0, 3.0, -4.0]).tensor;
        let bytes = rt.read_bytes(&x.transpose(0, 1).unwrap()).wait().unwrap();
        let back = rt.prepare_upload_bytes(bytes, dtype, [4]).submit().unwrap();
        assert_eq!(read(&back), [1.0, 3.0, 2.0, -4.0]);
    }
}
