//! On random shapes, gradients agree with finite differences, and every device with the CPU.

use gpulanes::{DType, DeviceKind, Error, Layout, Objective, Runtime, Tensor};
use gpulanes_tests::values::{FLOATS, Placement, random, read};
use gpulanes_tests::{Fixture, Kind, on_every_device};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Failures, Window, windowed};

on_every_device!(
    gradients_agree_with_finite_differences,
    random_shapes_agree_with_the_cpu,
    deterministic_gradients_repeat_on_any_number_of_lanes,
    tuned_gradients_agree_and_their_choices_are_kept,
);

#[derive(Debug)]
struct Case {
    /// The shapes of `x`, `w` and `y`.
    shapes: [Vec<usize>; 3],
    window: Window,
}

impl Case {
    fn random(rng: &mut StdRng) -> Self {
        let mut pick = |choices: &[usize]| choices[rng.random_range(0..choices.len())];
        let (rank, groups, batch) = (pick(&[1, 2, 2, 2, 3]), pick(&[1, 1, 1, 2, 8]), pick(&[1, 3]));
        let [inputs, outputs] = [(); 2].map(|()| pick(&[1, 3, 8, 8, 16]));
        let (mut x, mut w) = (vec![batch, inputs * groups], vec![outputs * groups, inputs]);
        let mut y = vec![batch, outputs * groups];
        let mut window = Window { groups, flipped: pick(&[0, 0, 1]) == 1, ..Window::default() };
        for _ in 0..rank {
            let (taps, before, spare) = (pick(&[1, 2, 3]), pick(&[0, 0, 1, 2]), pick(&[0, 1, 4]));
            let after = pick(&[before, before, before, 0, 3]);
            let (stride, dilation) = (pick(&[1, 1, 2, 3]), pick(&[1, 1, 1, 2]));
            x.push((taps - 1) * dilation + 1 + spare);
            w.push(taps);
            y.push((before + spare + after) / stride + 1);
            window.before.push(before);
            window.after.push(after);
            window.stride.push(stride);
            window.dilation.push(dilation);
        }
        Self { shapes: [x, w, y], window }
    }

    /// A case that is large enough for cuDNN to split its sums, and for the CPU to need several
    /// tiles.
    fn large(batch: usize) -> Self {
        let (ones, image) = (vec![1, 1], vec![batch, 32, 23, 25]);
        let window = Window {
            before: ones.clone(),
            after: ones.clone(),
            stride: ones.clone(),
            dilation: ones,
            groups: 1,
            flipped: false,
        };
        Self { shapes: [image.clone(), vec![32, 32, 3, 3], image], window }
    }

    fn operands(&self, rt: &Runtime, dtype: DType, placements: [Placement; 3]) -> [Tensor; 3] {
        let rng = &mut StdRng::seed_from_u64(0);
        [0, 1, 2].map(|index| {
            let shape = &self.shapes[index];
            placements[index].place(rt, dtype, shape, &random(rng, shape, 0.5)).tensor
        })
    }

    /// Computes the gradient of `x`, the gradient of `w`, and `y`.
    fn passes(&self, rt: &Runtime, [x, w, dy]: &[Tensor; 3]) -> [Result<Tensor, Error>; 3] {
        [
            windowed!(rt.conv_backward_data(dy, w, x.shape()), &self.window).submit(),
            windowed!(rt.conv_backward_filter(x, dy, w.shape()), &self.window).submit(),
            windowed!(rt.conv(x, w), &self.window).submit(),
        ]
    }

    fn compare_with_cpu(
        &self,
        rt: &Runtime,
        cpu: &Runtime,
        dtype: DType,
        placements: [Placement; 3],
        failures: &mut Failures,
    ) {
        let found = self.passes(rt, &self.operands(rt, dtype, placements));
        let expected = self.passes(cpu, &self.operands(cpu, DType::F64, [Placement::ROW_MAJOR; 3]));
        for (index, (found, expected)) in found.into_iter().zip(expected).enumerate() {
            let case = (["dx", "dw", "y"][index], dtype, placements, self);
            failures.compare(found, &self.shapes[index], &read(&expected.unwrap()), case);
        }
    }
}

fn cpu() -> Runtime {
    Runtime::builder().device(DeviceKind::Cpu).lanes(1).build().unwrap()
}

/// The loss is `y · dy`. Its slope along a random direction tests all of a gradient at once.
fn gradients_agree_with_finite_differences(fixture: &Fixture) {
    const STEP: f64 = 1e-3;
    let (rt, rng) = (&fixture.with_lanes(2), &mut StdRng::seed_from_u64(1));
    let dot = |tensor: Result<Tensor, Error>, other: &[f64]| -> f64 {
        let values = tensor.unwrap().read::<f64>().wait().unwrap();
        values.iter().zip(other).map(|(a, b)| a * b).sum()
    };
    let cases = Vec::from_iter((0..fixture.scale(60, 12)).map(|_| Case::random(rng)));
    for case in cases.into_iter().chain([Case::large(1)]) {
        let mut draw = |shape: &Vec<usize>| {
            Vec::from_iter((0..shape.iter().product()).map(|_| rng.random_range(-1f64..1.0)))
        };
        let values = case.shapes.each_ref().map(&mut draw);
        let upload = |values: &[Vec<f64>; 3]| {
            [0, 1, 2].map(|index| rt.upload(values[index].clone(), &case.shapes[index]).unwrap())
        };
        let [dx, dw, _] = case.passes(rt, &upload(&values));
        for (index, gradient) in [dx, dw].into_iter().enumerate() {
            let direction = draw(&case.shapes[index]);
            let [ahead, behind] = [STEP, -STEP].map(|step| {
                let mut moved = values.clone();
                moved[index].iter_mut().zip(&direction).for_each(|(value, d)| *value += step * d);
                let [x, w, _] = upload(&moved);
                dot(windowed!(rt.conv(&x, &w), &case.window).submit(), &values[2])
            });
            let (found, expected) = (dot(gradient, &direction), (ahead - behind) / (2.0 * STEP));
            assert!(
                (found - expected).abs() <= 1e-8 * expected.abs().max(1.0),
                "the slope for operand {index} is {found}, not {expected}: {case:?}"
            );
        }
    }
}

fn random_shapes_agree_with_the_cpu(fixture: &Fixture) {
    let (cpu, mut failures) = (cpu(), Failures::default());
    let runtimes = [false, true].map(|deterministic| {
        fixture
            .runtime(Runtime::builder().lanes(1).poison_memory(true).deterministic(deterministic))
    });
    for seed in 0..fixture.scale(48, 480) {
        let rng = &mut StdRng::seed_from_u64(seed as u64);
        let placements = [(); 3].map(|()| match rng.random_ratio(1, 4) {
            true => Placement::ALL[rng.random_range(0..6)],
            false => Placement::ALL[seed / 4 % 2],
        });
        let (rt, dtype) = (&runtimes[seed / 8 % 2], FLOATS[seed % 4]);
        Case::random(rng).compare_with_cpu(rt, &cpu, dtype, placements, &mut failures);
    }
    failures.assert_none();
}

fn deterministic_gradients_repeat_on_any_number_of_lanes(fixture: &Fixture) {
    let (case, mut first) = (Case::large(fixture.scale(1, 16)), None);
    let shuffled =
        [Placement::ROW_MAJOR, Placement::Whole(Layout::ChannelsLast), Placement::ROW_MAJOR];
    for lanes in [1, 8] {
        let rt = &fixture.runtime(Runtime::builder().lanes(lanes).deterministic(true));
        // Sums of these values are rounded, so a change in their order changes the result.
        let operands = case.operands(rt, DType::F32, shuffled).map(|operand| {
            rt.full(DType::F32, operand.shape(), 0.1).accumulate(&operand).submit().unwrap()
        });
        for _ in 0..4 {
            let results = case.passes(rt, &operands).map(|result| read(&result.unwrap()));
            assert!(*first.get_or_insert_with(|| results.clone()) == results, "{lanes} lanes");
        }
    }
}

fn tuned_gradients_agree_and_their_choices_are_kept(fixture: &Fixture) {
    let (folder, cpu, mut failures) = (tempfile::tempdir().unwrap(), cpu(), Failures::default());
    let channels_last = Placement::Whole(Layout::ChannelsLast);
    let placements = [channels_last, Placement::ROW_MAJOR, channels_last];
    let trials = [(); 2].map(|()| {
        let tuned = Runtime::builder().lanes(1).tune(Objective::Latency);
        let rt = fixture.runtime(tuned.tuning_cache(folder.path().join("cache.json")));
        Case::large(1).compare_with_cpu(&rt, &cpu, DType::F16, placements, &mut failures);
        rt.stats().tuning_trials
    });
    failures.assert_none();
    assert_eq!(trials.map(|trials| trials > 0), [fixture.kind == Kind::Cuda, false]);
    if fixture.kind == Kind::Cuda {
        let cache = std::fs::read_to_string(folder.path().join("cache.json")).unwrap();
        assert!(cache.contains("conv_backward_data") && cache.contains("conv_backward_filter"));
    }
}
