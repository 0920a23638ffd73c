//! `top_k`, `scatter`, `cumsum` and the ops on boxes, against plain loops.

use gpulanes::ops::{Combine, RoiPooling};
use gpulanes::{DType, Element, Scope, Tensor};
use gpulanes_tests::{Fixture, on_every_device};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

on_every_device!(
    top_k_is_a_stable_sort,
    top_k_orders_nan_zeros_and_large_integers,
    cumsum_adds_along_any_axis,
    scatter_applies_updates_in_order,
    scatter_writes_rows_in_place_and_in_a_graph,
    overlapping_boxes_are_suppressed,
    regions_are_pooled_whatever_their_size,
    wrong_operands_are_refused,
);

/// Lines of every kind of length, as the extents before, along and after the axis.
const SHAPES: [[usize; 3]; 11] = [
    [1, 1, 1],
    [2, 0, 3],
    [0, 5, 2],
    [3, 7, 2],
    [70, 33, 70],
    [2, 1024, 1],
    [1, 2048, 3],
    [2, 2049, 1],
    [1, 4097, 2],
    [3, 10_000, 1],
    [1, 70_001, 1],
];

/// Small whole numbers with many ties, which every dtype holds and sums exactly.
struct Lines {
    shape: [usize; 3],
    values: Vec<i64>,
}

impl Lines {
    fn random(rng: &mut StdRng, shape: [usize; 3], range: std::ops::Range<i64>) -> Self {
        Self {
            shape,
            values: (0..shape.iter().product()).map(|_| rng.random_range(range.clone())).collect(),
        }
    }

    /// The tensor is a view with gaps, which starts one element in.
    fn upload(&self, rt: &Scope, dtype: DType) -> Tensor {
        let [outer, len, inner] = self.shape;
        let view =
            rt.empty(dtype, [outer, len + 1, inner]).submit().unwrap().narrow(1, 1, len).unwrap();
        rt.cast(&rt.upload(self.values.clone(), self.shape).unwrap(), dtype)
            .overwrite(&view)
            .submit()
            .unwrap()
    }

    fn of(rt: &Scope, tensor: &Tensor) -> Self {
        Self {
            shape: tensor.shape().try_into().unwrap(),
            values: read(&rt.cast(tensor, DType::I64).submit().unwrap()),
        }
    }

    fn lines(&self) -> Vec<Vec<i64>> {
        let [outer, len, inner] = self.shape;
        let line = |at: usize| {
            (0..len)
                .map(|step| self.values[(at / inner * len + step) * inner + at % inner])
                .collect()
        };
        (0..outer * inner).map(line).collect()
    }
}

fn read<T: Element>(tensor: &Tensor) -> Vec<T> {
    tensor.read().wait().unwrap()
}

fn top_k_is_a_stable_sort(fixture: &Fixture) {
    let (rt, rng) = (&fixture.with_lanes(2), &mut StdRng::seed_from_u64(0));
    for (shape, dtype) in
        SHAPES.into_iter().zip([DType::F32, DType::I8, DType::F16].into_iter().cycle())
    {
        let given = Lines::random(rng, shape, -100..100);
        for (k, sign) in [(shape[1], -1), (shape[1].min(5), -1), (shape[1] / 2, 1)] {
            let task = rt.top_k(&given.upload(rt, dtype), 1, k);
            let top = if sign < 0 { task } else { task.smallest() }.submit().unwrap();
            let found = Lines::of(rt, &top.values)
                .lines()
                .into_iter()
                .zip(Lines::of(rt, &top.indices).lines());
            assert_eq!(top.indices.shape(), [shape[0], k, shape[2]]);
            for (line, found) in given.lines().into_iter().zip(found) {
                let mut sorted = Vec::from_iter(line.into_iter().zip(0i64..));
                sorted.sort_by_key(|&(value, _)| sign * value);
                assert!(found == sorted.into_iter().take(k).unzip(), "{k} of {shape:?} in {dtype}");
            }
        }
    }
}

fn top_k_orders_nan_zeros_and_large_integers(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let order = |x: Tensor| read::<i64>(&rt.top_k(&x, 0, x.len()).submit().unwrap().indices);
    let floats = [-0.0, f32::NEG_INFINITY, -f32::NAN, 0.0, f32::INFINITY, f32::NAN, -1e-40];
    assert_eq!(order(rt.upload(floats, [7]).unwrap()), [2, 5, 4, 0, 3, 6, 1]);
    assert_eq!(order(rt.upload([u64::MAX - 1, 0, u64::MAX], [3]).unwrap()), [2, 0, 1]);
    assert_eq!(order(rt.upload([i64::MIN, i64::MIN + 1, -1], [3]).unwrap()), [2, 1, 0]);
    assert_eq!(order(rt.upload([false, true, false, true], [4]).unwrap()), [1, 3, 0, 2]);
}

fn cumsum_adds_along_any_axis(fixture: &Fixture) {
    let (rt, rng) = (&fixture.with_lanes(2), &mut StdRng::seed_from_u64(0));
    let shapes = SHAPES.into_iter().chain([[1, fixture.scale(9, 5_000_001), 1]]);
    for (shape, dtype) in shapes.zip([DType::F32, DType::I32].into_iter().cycle()) {
        let given = Lines::random(rng, shape, -100..101);
        let running = |line: Vec<i64>| {
            Vec::from_iter(line.into_iter().scan(0, |sum, it| {
                *sum += it;
                Some(*sum)
            }))
        };
        let (x, expected) =
            (given.upload(rt, dtype), Vec::from_iter(given.lines().into_iter().map(running)));
        for task in [rt.cumsum(&x, 1), rt.cumsum(&x, 1).overwrite(&x)] {
            assert!(
                Lines::of(rt, &task.submit().unwrap()).lines() == expected,
                "{shape:?} in {dtype}"
            );
        }
    }
    let large = rt.upload([1 << 60, 1, i64::MAX], [3]).unwrap();
    assert_eq!(
        read::<i64>(&rt.cumsum(&large, 0).submit().unwrap()),
        [1 << 60, (1 << 60) + 1, i64::MIN + (1 << 60)]
    );
}

fn scatter_applies_updates_in_order(fixture: &Fixture) {
    let (rt, rng) = (&fixture.with_lanes(2), &mut StdRng::seed_from_u64(0));
    let combines = [Combine::Replace, Combine::Add, Combine::Multiply, Combine::Min, Combine::Max];
    for (shape, dtype) in SHAPES.into_iter().zip([DType::F32, DType::I32].into_iter().cycle()) {
        let (base, indices) = (
            Lines::random(rng, [shape[0], 9, shape[2]], -9..9),
            Lines::random(rng, shape, -11..11),
        );
        for combine in combines {
            let mut updates = Lines::random(rng, shape, -50..50);
            if combine == Combine::Multiply {
                updates.values.iter_mut().for_each(|it| *it = if *it < 0 { -1 } else { 1 });
            }
            let mut expected = base.lines();
            for ((line, indices), updates) in
                expected.iter_mut().zip(indices.lines()).zip(updates.lines())
            {
                for (index, new) in
                    indices.into_iter().zip(updates).filter(|it| (-9..9).contains(&it.0))
                {
                    let old = &mut line[index.rem_euclid(9) as usize];
                    *old = [new, *old + new, *old * new, new.min(*old), new.max(*old)]
                        [combine as usize];
                }
            }
            let (x, at, new) =
                (base.upload(rt, dtype), indices.upload(rt, DType::I32), updates.upload(rt, dtype));
            let found = rt.scatter(&x, 1, &at, &new, combine).submit().unwrap();
            assert!(
                Lines::of(rt, &found).lines() == expected,
                "{combine:?} of {shape:?} in {dtype}"
            );
        }
    }
}

fn scatter_writes_rows_in_place_and_in_a_graph(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let (table, rows) =
        (rt.upload([1u8; 9], [3, 3]).unwrap(), rt.upload([2i64, 0, 2], [3, 1]).unwrap());
    let (updates, recording) = (rt.upload([1u8, 2, 3, 4, 5, 6], [3, 2]).unwrap(), rt.record());
    recording.scatter(&table, 0, &rows, &updates, Combine::Add).overwrite(&table).submit().unwrap();
    let graph = recording.finish([]).submit().unwrap();
    (0..2).for_each(|_| drop(rt.replay(&graph, []).submit().unwrap()));
    assert_eq!(read::<u8>(&table), [7, 9, 1, 1, 1, 1, 13, 17, 1]);
}

fn overlapping_boxes_are_suppressed(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    // Each of the first three overlaps the next by 0.6, and the second has its corners swapped.
    let boxes = rt
        .upload([0f32, 0., 4., 1., 5., 1., 1., 0., 2., 0., 6., 1., 9., 9., 9., 9.], [1, 4, 4])
        .unwrap();
    let scores = rt.upload([0.9f32, 0.8, 0.7, 0.1, 0.5, 0.6, f32::NAN, 0.5], [1, 2, 4]).unwrap();
    let kept = |max_overlap, min_score, limit| {
        read::<i64>(
            &rt.non_max_suppression(&boxes, &scores, max_overlap, min_score, limit)
                .submit()
                .unwrap(),
        )
    };
    assert_eq!(kept(0.5, 0.0, 4), [0, 2, 3, -1, 1, 3, -1, -1]);
    assert_eq!(kept(0.6, 0.5, 5), [0, 1, 2, -1, -1, 1, 0, 3, -1, -1]);
    assert_eq!(kept(0.0, 0.0, 1), [0, 1]);
    let (none, no_scores) = (boxes.narrow(1, 0, 0).unwrap(), scores.narrow(2, 0, 0).unwrap());
    assert_eq!(
        read::<i64>(&rt.non_max_suppression(&none, &no_scores, 0.5, 0.0, 1).submit().unwrap()),
        [-1, -1]
    );
}

fn regions_are_pooled_whatever_their_size(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let ramp = rt.upload(Vec::from_iter((0..16u8).map(f32::from)), [1, 1, 4, 4]).unwrap();
    let regions =
        [[0., 0., 3., 2.], [-1e30, 0., 2e30, 1e30], [0., 0., f32::NAN, 1.], [0., 0., 1., 1.]];
    let (regions, images) =
        (rt.upload(regions.concat(), [4, 4]).unwrap(), rt.upload([0i64, 0, 0, 1], [4]).unwrap());
    let found = read::<f32>(
        &rt.roi_align(&ramp, &regions, &images, RoiPooling::new([1, 2])).submit().unwrap(),
    );
    assert_eq!(found[..2], [4.75, 6.25]);
    assert!(
        found[2..4].iter().all(|it| it.abs() < 1e-20) && found[4..].iter().all(|it| it.is_nan()),
        "{found:?}"
    );
}

fn wrong_operands_are_refused(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let (x, indices) =
        (rt.upload([0f32; 6], [2, 3]).unwrap(), rt.upload([0i64; 6], [2, 3]).unwrap());
    let tall = rt.upload([0f32; 6], [3, 2]).unwrap();
    let errors = [
        (rt.top_k(&x, 1, 4).submit().map(drop), "fewer than 4 elements along axis 1"),
        (rt.cumsum(&x, 2).submit().map(drop), "axis 2"),
        (rt.cumsum(&x, 0).accumulate(&x).submit().map(drop), "cannot accumulate"),
        (rt.scatter(&x, 0, &x, &x, Combine::Add).submit().map(drop), "indices"),
        (
            rt.scatter(&x, 1, &indices, &tall, Combine::Add).submit().map(drop),
            "[3, 2] do not fit [2, 3]",
        ),
        (rt.scatter(&x, 0, &indices, &x, Combine::Add).overwrite(&x).submit().map(drop), "overlap"),
        (
            rt.non_max_suppression(&x, &x, 0.5, 0.0, 1).submit().map(drop),
            "[images, classes, count]",
        ),
        (
            rt.roi_align(&x, &x, &indices, RoiPooling::new([1, 1])).submit().map(drop),
            "[N, C, H, W]",
        ),
    ];
    for (outcome, words) in errors {
        let message = outcome.expect_err(words).to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
}
