//! Norms, softmax, reductions, pooling and resampling of generated shapes.

use gpulanes::ops::Pooling;
use gpulanes_tests::values::{DTYPES, Placement, read};

use super::{Draws, SLICE, WHOLE, assert_agrees_with_the_cpu};

/// Returns a shape with one axis that may be long, and a few of its axes.
fn shape_and_axes(draws: &Draws<'_>) -> (Vec<usize>, Vec<usize>) {
    let mut shape =
        Vec::from_iter((0..draws.within(2..=4)).map(|_| draws.one_of(&[1, 2, 3, 8, 16])));
    let long = draws.within(0..=shape.len() - 1);
    shape[long] = 1;
    let limit = 1_500_000 / shape.iter().product::<usize>();
    shape[long] = draws.one_of(&[5, 96, 197, 384, 1000, 4096, 12_544, 70_000]).min(limit);
    let axes =
        Vec::from_iter((0..shape.len()).filter(|&axis| axis == long || draws.within(0..=3) == 0));
    (shape, axes)
}

#[test]
fn norms_agree_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let ((shape, axes), placement) = (shape_and_axes(draws), draws.one_of(&Placement::ALL));
        let x = draws.placed(placement, &shape);
        let mut norm = match draws.within(0..=2) {
            0 => draws.rt.layer_norm(&x.tensor, &axes),
            1 => draws.rt.rms_norm(&x.tensor, &axes),
            _ => draws.rt.group_norm(
                &x.tensor,
                1 << shape[1].trailing_zeros().min(draws.one_of(&[0, 2, 9])),
            ),
        };
        if draws.flag() {
            norm = norm.prologue(|x| x + &draws.tensor(placement, &shape));
        }
        if draws.flag() {
            let per_channel = [&shape[1..2], &[1; 2][..shape.len() - 2]].concat();
            let (weight, bias) =
                (draws.floats(&per_channel), draws.tensor(WHOLE, &shape[shape.len() - 1..]));
            norm =
                norm.epilogue(|y| y * &weight + &bias).epilogue(|y| y.clone() / (1.0 + (-y).exp()));
        }
        let y =
            if draws.flag() { x } else { draws.placed(draws.one_of(&[placement, SLICE]), &shape) };
        norm.epsilon(0.01).overwrite(&y.tensor).submit().unwrap();
        y.read()
    };
    assert_agrees_with_the_cpu(case, &DTYPES);
}

#[test]
fn softmax_and_reductions_agree_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let ((shape, axes), rt) = (shape_and_axes(draws), draws.rt);
        let x = draws.typed(draws.dtype, draws.one_of(&Placement::ALL), &shape, 8.0).tensor;
        let task = match draws.within(0..=5) {
            0 => rt.softmax(&x, axes[0]),
            1 => rt.log_softmax(&x, axes[0]),
            2 => rt.sum(&x, &axes),
            3 => rt.mean(&x, &axes),
            4 => rt.sum_of_squares(&x, &axes),
            _ => rt.max(&x, &axes),
        };
        // Small results would hide within the tolerance.
        let values = read(&task.submit().unwrap());
        let largest = values.iter().fold(1e-3f32, |max, value| max.max(value.abs()));
        values.into_iter().map(|value| value / largest.min(1.0)).collect()
    };
    assert_agrees_with_the_cpu(case, &DTYPES);
}

#[test]
fn pooling_agrees_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let window =
            Vec::from_iter((0..draws.within(1..=3)).map(|_| draws.one_of(&[1, 2, 3, 3, 7])));
        let each =
            |draw: &dyn Fn(usize) -> usize| Vec::from_iter(window.iter().map(|&taps| draw(taps)));
        let shape = [
            vec![draws.within(1..=3), draws.one_of(&[8, 24, 72, 5])],
            each(&|taps| 2 * taps + draws.within(0..=9)),
        ]
        .concat();
        let pooling = [Pooling::max, Pooling::average, Pooling::average_inside]
            [draws.within(0..=2)](window.clone());
        let pooling =
            pooling.stride(each(&|_| draws.within(1..=3))).dilation(each(&|_| draws.within(1..=2)));
        let [before, after] = [(); 2].map(|()| each(&|taps| draws.within(0..=taps / 2)));
        let pooling = pooling.uneven_padding(before, after);
        let pooling = if draws.flag() { pooling.round_up() } else { pooling };
        read(
            &draws
                .rt
                .pool(&draws.tensor(draws.one_of(&[WHOLE, SLICE]), &shape), &pooling)
                .submit()
                .unwrap(),
        )
    };
    assert_agrees_with_the_cpu(case, &DTYPES);
}

#[test]
fn resampling_agrees_with_the_cpu() {
    let case = |draws: &Draws<'_>| {
        let mut shape =
            Vec::from_iter((0..draws.within(2..=5)).map(|_| draws.one_of(&[1, 3, 8, 16])));
        let (x, first) = (
            draws.tensor(draws.one_of(&Placement::ALL), &shape),
            draws.within(0..=shape.len() - 1),
        );
        let tables = Vec::from_iter((first..shape.len().min(first + 2)).map(|axis| {
            let (taps, len) = (draws.within(1..=5), draws.within(1..=20));
            // One index is out of range.
            let index =
                |entry: usize| (entry * 7 % shape[axis]) as i64 - 100 * i64::from(entry == 30);
            let indices =
                draws.rt.upload(Vec::from_iter((0..taps * len).map(index)), [taps, len]).unwrap();
            shape[axis] = len;
            (axis, indices, draws.floats(&[taps, len]))
        }));
        let y = draws.placed(draws.one_of(&Placement::ALL), &shape);
        let task = draws
            .rt
            .resample(&x, tables.iter().map(|(axis, indices, weights)| (*axis, indices, weights)));
        if draws.flag() { task.accumulate(&y.tensor) } else { task.overwrite(&y.tensor) }
            .submit()
            .unwrap();
        y.read()
    };
    assert_agrees_with_the_cpu(case, &DTYPES);
}
