//! Non-maximum suppression and the pooling of regions.

use gpulanes::DType;
use gpulanes::ops::{Expr, RoiPooling};
use gpulanes_tests::values::{Placement, read};

use super::{Draws, SLICE, WHOLE, assert_agrees_with_the_cpu};

#[test]
fn suppression() {
    let case = |draws: &Draws<'_>| {
        let (rt, images, classes) = (draws.rt, draws.within(1..=2), draws.within(1..=3));
        let (count, limit) = (draws.one_of(&[1, 40, 256, 700, 2500]), draws.one_of(&[1, 30, 3000]));
        let boxes = draws.tensor(WHOLE, &[images, count, 4]);
        let scores = draws.floats(&[images, classes, count]);
        let (max_overlap, min_score) = (draws.one_of(&[0.0, 0.3, 0.7]), draws.one_of(&[-1.0, 0.5]));
        let kept = rt
            .non_max_suppression(&boxes, &scores, max_overlap, min_score, limit)
            .submit()
            .unwrap();
        // With this remainder, no wrong index is within the tolerance.
        read(&rt.evaluate(Expr::from(&kept) % 7.0, DType::F32, kept.shape()).submit().unwrap())
    };
    assert_agrees_with_the_cpu(case, &[DType::F32, DType::F16]);
}

#[test]
fn roi_align() {
    let case = |draws: &Draws<'_>| {
        let (rt, count) = (draws.rt, draws.within(1..=9));
        let shape = [2, draws.within(1..=9), draws.within(1..=20), draws.within(1..=20)];
        let x = draws.tensor(draws.one_of(&[WHOLE, SLICE, Placement::ROW_MAJOR]), &shape);
        let scale = draws.one_of(&[3.0, 20.0, 300.0]);
        let regions = draws.typed(DType::F32, Placement::ROW_MAJOR, &[count, 4], scale).tensor;
        let images =
            rt.upload(Vec::from_iter((0..count as i64).map(|at| at % 2)), [count]).unwrap();
        let pooling = RoiPooling::new([draws.within(1..=7), draws.within(1..=7)])
            .samples(draws.within(0..=2));
        let pooling = if draws.flag() { pooling.max() } else { pooling };
        read(&rt.roi_align(&x, &regions, &images, pooling).submit().unwrap())
    };
    assert_agrees_with_the_cpu(case, &[DType::F32, DType::F16]);
}
