//! Empty and huge shapes, limits, and refusals.

use gpulanes::{DType, Error, Layout, Runtime};
use gpulanes_tests::values::{FLOATS, read, write};
use gpulanes_tests::{Fixture, Gate, Kind, on_every_device};

use super::{Failures, ones};
use crate::refusals::refused;

on_every_device!(
    extents_of_zero_give_empty_outputs_or_zeros,
    a_batch_beyond_16_bits_is_right_or_refused,
    dtypes_and_passes_reuse_the_same_addresses,
    the_workspace_stays_within_its_limit,
    gradients_are_independent_and_a_linear_layer_is_one_task,
    mistakes_are_refused_with_their_values,
);

fn extents_of_zero_give_empty_outputs_or_zeros(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().poison_memory(true));
    let data = |dy: &[usize], w: &[usize], x| rt.conv_backward_data(&ones(rt, dy), &ones(rt, w), x);
    let filter =
        |x: &[usize], dy: &[usize], w| rt.conv_backward_filter(&ones(rt, x), &ones(rt, dy), w);
    let transposed = |x: &[usize], w: &[usize]| rt.conv_transpose(&ones(rt, x), &ones(rt, w));
    let linear = |x: &[usize], w: &[usize]| rt.linear(&ones(rt, x), &ones(rt, w));
    let no_batch = || filter(&[0, 2, 5], &[0, 3, 4], [3, 2, 2]);
    let mut failures = Failures::default();
    let cases = [
        (no_batch().submit(), &[3, 2, 2][..], 0.0),
        (no_batch().accumulate(&ones(rt, &[3, 2, 2])).submit(), &[3, 2, 2], 1.0),
        (
            filter(&[1, 2, 0], &[1, 3, 2], [3, 2, 2]).uneven_padding([1], [2]).submit(),
            &[3, 2, 2],
            0.0,
        ),
        (filter(&[1, 0, 5], &[1, 3, 4], [3, 0, 2]).submit(), &[3, 0, 2], 0.0),
        (data(&[0, 3, 4], &[3, 2, 2], [0, 2, 5]).submit(), &[0, 2, 5], 0.0),
        (data(&[1, 0, 4], &[0, 2, 2], [1, 2, 5]).submit(), &[1, 2, 5], 0.0),
        (transposed(&[1, 2, 0], &[2, 3, 2]).submit(), &[1, 3, 0], 0.0),
        (transposed(&[2, 0, 4], &[0, 3, 2]).bias(&ones(rt, &[3])).submit(), &[2, 3, 5], 1.0),
        (linear(&[0, 2], &[3, 2]).bias(&ones(rt, &[3])).submit(), &[0, 3], 0.0),
        (linear(&[2, 0], &[3, 0]).bias(&ones(rt, &[3])).submit(), &[2, 3], 1.0),
        (linear(&[0], &[3, 0]).submit(), &[3], 0.0),
    ];
    for (index, (found, shape, value)) in cases.into_iter().enumerate() {
        failures.compare(found, shape, &vec![value; shape.iter().product()], index);
    }
    failures.assert_none();
}

fn a_batch_beyond_16_bits_is_right_or_refused(fixture: &Fixture) {
    const BATCH: usize = 65_537;
    let (rt, mut failures) = (&fixture.with_lanes(1), Failures::default());
    let cases = [
        (DType::F32, Layout::RowMajor, 2, 1),
        (DType::F32, Layout::RowMajor, 2, 2),
        (DType::F64, Layout::ChannelsLast, 2, 1),
        (DType::F16, Layout::RowMajor, 8, 8),
        (DType::F16, Layout::ChannelsLast, 8, 8),
        (DType::BF16, Layout::ChannelsLast, 8, 1),
    ];
    for case in &cases[..fixture.scale(1, cases.len())] {
        let &(dtype, layout, channels, groups) = case;
        let full = |shape: [usize; 4], value| {
            rt.full(dtype, shape, value).layout(layout).submit().unwrap()
        };
        let image = |index: usize| (index % 7) as f32;
        let values = |len: usize, of: &dyn Fn(f32) -> f32| {
            Vec::from_iter((0..BATCH * len).map(|index| of(image(index / len))))
        };
        let numbered = |side| {
            let batch = full([BATCH, channels, side, side], 0.0);
            write(rt, &batch, &values(channels * side * side, &|value| value));
            batch
        };
        let (x, dy, terms) = (numbered(2), numbered(1), (channels / groups) as f32);
        let (w, bias) = (
            full([channels, channels / groups, 2, 2], 1.0),
            rt.full(dtype, [channels], 1.0).submit().unwrap(),
        );

        let y = rt.conv(&x, &w).groups(groups).bias(&bias).residual(&dy).submit();
        let expected = values(channels, &|value| (4.0 * terms + 1.0) * value + 1.0);
        failures.compare(y, dy.shape(), &expected, ("y", case));
        let dx = rt.conv_backward_data(&dy, &w, x.shape()).groups(groups).submit();
        let expected = values(4 * channels, &|value| terms * value);
        failures.compare(dx, x.shape(), &expected, ("dx", case));

        let dw = |x, dy| rt.conv_backward_filter(x, dy, w.shape()).groups(groups).submit();
        refused(dw(&x, &dy), "the batch is 65537, and the limit is 65535");
        // Only the last images contribute, so a pass that stops before them gives a wrong result.
        let [x_part, dy_part] = [&x, &dy].map(|batch| batch.narrow(0, 0, 65_535).unwrap());
        rt.fill(&dy_part, 0.0).submit().unwrap();
        rt.fill(&dy.narrow(0, 65_533, 2).unwrap(), 1.0).submit().unwrap();
        let expected = vec![image(65_533) + image(65_534); w.len()];
        failures.compare(dw(&x_part, &dy_part), w.shape(), &expected, ("dw", case));
    }
    failures.assert_none();
}

#[test]
fn operands_of_2_to_the_31_elements_are_refused_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let rt = fixture.with_lanes(1);
        let empty = |shape: [usize; 3]| rt.empty(DType::F16, shape).submit().unwrap();
        let (x, w, y) = (empty([2, 1, 1 << 30]), empty([1, 1, 1]), empty([2, 1, 1]));
        for outcome in [
            rt.conv(&x, &w).stride([1 << 30]).submit(),
            rt.conv_backward_filter(&x, &y, w.shape()).stride([1 << 30]).submit(),
            rt.conv_backward_data(&x, &w, x.shape()).submit(),
            rt.conv_transpose(&x, &w).submit(),
        ] {
            assert!(matches!(outcome, Err(Error::TooLarge { value, .. }) if value == 1 << 31));
        }
    });
}

/// Each round's tensors reuse the blocks of the previous round's.
fn dtypes_and_passes_reuse_the_same_addresses(fixture: &Fixture) {
    let (rt, mut failures) = (&fixture.with_lanes(1), Failures::default());
    for (round, dtype) in FLOATS.into_iter().cycle().take(12).enumerate() {
        for pass in ["y", "dx", "dw"] {
            let [a, b] = [2.0, 3.0].map(|value| rt.full(dtype, [2; 3], value).submit().unwrap());
            let (found, shape, sum) = match pass {
                "y" => (rt.conv(&a, &b).submit(), [2, 2, 1], 24.0),
                "dx" => {
                    (rt.conv_backward_data(&a, &b, [2, 2, 4]).stride([2]).submit(), [2, 2, 4], 12.0)
                }
                _ => (rt.conv_backward_filter(&a, &b, [2, 2, 1]).submit(), [2, 2, 1], 24.0),
            };
            failures.compare(
                found,
                &shape,
                &vec![sum; shape.iter().product()],
                (round, dtype, pass),
            );
            rt.flush().wait().unwrap();
        }
    }
    failures.assert_none();
}

/// A task's scratch memory is retired for as long as a gate keeps it from running.
fn the_workspace_stays_within_its_limit(fixture: &Fixture) {
    const LIMIT: usize = 64 << 10;
    let rt = &fixture.with_lanes(1);
    let full = |shape: [usize; 4], value| {
        rt.full(DType::F32, shape, value).layout(Layout::ChannelsLast).submit().unwrap()
    };
    let (batch, shape) = (fixture.scale(1, 32), [64, 64, 3, 3]);
    let (x, dy, dw) =
        (full([batch, 64, 10, 10], 0.5), full([batch, 64, 8, 8], 0.25), full(shape, 0.0));
    let gradient = || rt.conv_backward_filter(&x, &dy, shape).workspace_limit(LIMIT).overwrite(&dw);
    gradient().submit().unwrap();
    rt.flush().wait().unwrap();
    let gate = Gate::new(fixture);
    gate.hold(rt, &x);
    gradient().submit().unwrap();
    let retired = rt.stats().retired_bytes;
    drop(gate);
    assert!(retired <= LIMIT, "{retired} bytes");
    assert_eq!(read(&dw), vec![8.0 * batch as f32; dw.len()]);
}

fn gradients_are_independent_and_a_linear_layer_is_one_task(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let (x, w, dy) = (ones(rt, &[1, 2, 5]), ones(rt, &[3, 2, 2]), ones(rt, &[1, 3, 4]));
    let (row, weight, bias) = (ones(rt, &[2]), ones(rt, &[3, 2]), ones(rt, &[3]));
    let recording = rt.record();
    let outputs = [
        recording.conv_backward_data(&dy, &w, x.shape()).submit().unwrap(),
        recording.conv_backward_filter(&x, &dy, w.shape()).submit().unwrap(),
        recording.linear(&row, &weight).bias(&bias).submit().unwrap(),
    ];
    let graph = recording.finish(&outputs).submit().unwrap();
    let dot = graph.to_dot();
    assert!(graph.tasks() == 3 && !dot.contains("->"), "{dot}");
    assert!(
        ["conv_backward_data", "conv_backward_filter", "linear"].iter().all(|op| dot.contains(op))
    );
}

fn mistakes_are_refused_with_their_values(fixture: &Fixture) {
    const HUGE: usize = usize::MAX;
    let rt = &fixture.with_lanes(1);
    let (x, w, dy) = (ones(rt, &[1, 4, 5]), ones(rt, &[6, 4, 3]), ones(rt, &[1, 6, 3]));
    let typed = |dtype, shape: &[usize]| rt.full(dtype, shape, 1.0).submit().unwrap();
    let (integers, point) = (typed(DType::I64, &[1, 1, 1]), ones(rt, &[1, 1, 1]));

    refused(rt.conv(&integers, &integers).submit(), "conv: the input is i64");
    refused(rt.conv_transpose(&integers, &integers).submit(), "conv_transpose: the input is i64");
    refused(rt.conv_backward_data(&integers, &integers, [1; 3]).submit(), "gradient is i64");
    refused(rt.conv_backward_filter(&point, &integers, [1; 3]).submit(), "gradient is i64");
    refused(rt.conv(&x, &w).uneven_padding([1], [1, 2]).submit(), "after the input is [1, 2]");
    refused(
        rt.conv(&x, &w).uneven_padding([0], [1 << 30]).stride([1 << 30]).submit(),
        "the size of [1, 4, 5] with its uneven padding is 4294967316",
    );

    let data = |shape: &[usize]| rt.conv_backward_data(&dy, &w, shape);
    refused(
        data(&[1, 4, 6]).submit(),
        "is [1, 6, 3], but input [1, 4, 6] and filter [6, 4, 3] give [1, 6, 4]",
    );
    refused(data(&[]).submit(), "input [], filter [6, 4, 3]");
    refused(data(&[1; 9]).submit(), "is 9, and the limit is 8");
    refused(data(&[1, 4, HUGE]).padding([1]).submit(), "the size of [1, 4, ");
    refused(data(&[1, 4, 1 << 29]).stride([(1 << 28) - 2]).submit(), "spans is 2147483648");
    refused(data(x.shape()).overwrite(&dy).submit(), "the output is [1, 6, 3], but [1, 4, 5]");

    let filter = |shape: &[usize]| rt.conv_backward_filter(&x, &dy, shape);
    refused(filter(&[6, 4, 3]).groups(2).submit(), "filter [6, 4, 3] and 2 group(s)");
    refused(filter(&[6, 4, 0]).submit(), "the filter has no taps");
    refused(filter(&[6, 4, 7]).submit(), "spans 7 elements");
    refused(filter(&[HUGE, HUGE, 1]).submit(), "the size of [");
    refused(
        rt.conv_backward_filter(&point, &point, [1; 3]).accumulate(&point).submit(),
        "the output overlaps the input",
    );

    let transposed = || rt.conv_transpose(&dy, &w);
    refused(rt.conv_transpose(&x, &w).submit(), "must be the filter's first extent");
    refused(transposed().groups(4).submit(), "the groups must divide");
    refused(
        transposed().stride([2]).output_padding([2]).submit(),
        "is [2], but must be less than the stride [2]",
    );
    refused(transposed().output_padding([0, 0]).submit(), "the output padding is [0, 0]");
    refused(transposed().padding([3]).submit(), "give 5 elements, but the padding takes 6 away");
    refused(transposed().stride([1 << 30]).submit(), "along axis 2 is 2147483651");
    refused(transposed().groups(2).bias(&ones(rt, &[4])).submit(), "the bias is [4], but [8]");

    let (row, weight) = (ones(rt, &[2]), ones(rt, &[3, 2]));
    refused(rt.linear(&x, &weight).submit(), "the input is [1, 4, 5] and the weight [3, 2]");
    refused(rt.linear(&ones(rt, &[3]), &weight).submit(), "the input is [3] and the weight [3, 2]");
    refused(rt.linear(&row, &weight).bias(&row).submit(), "the bias is [2], but [3] is needed");
    refused(rt.linear(&typed(DType::F16, &[2]), &weight).submit(), "the weight is f32, but f16");
    refused(rt.linear(&typed(DType::I64, &[2]), &weight).submit(), "linear: the input is i64");
    refused(rt.linear(&row, &ones(rt, &[2, 2])).overwrite(&row).submit(), "overlaps the input");
}
