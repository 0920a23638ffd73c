//! Checks the GPU's kernels against the CPU device on generated shapes, at each capability cap.
//!
//! A case is a function of a seed. `GPULANES_CASES` sets how many seeds each test runs.

mod attention;
mod boxes;
mod layers;
mod padded_products;
mod rnns;
mod rows;
mod tilings;

use std::cell::RefCell;
use std::fmt::Debug;
use std::ops::RangeInclusive;

use gpulanes::{DType, DeviceKind, Layout, Runtime, Tensor};
use gpulanes_tests::values::{Placed, Placement, random, tolerance};
use gpulanes_tests::{Fixture, Kind};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const WHOLE: Placement = Placement::Whole(Layout::ChannelsLast);
const SLICE: Placement = Placement::Channels(Layout::ChannelsLast);
/// Most of a case's time goes to compiling its kernels, so several run at once.
const THREADS: usize = 8;

/// The random choices of one case, which are the same on each device.
struct Draws<'a> {
    rt: &'a Runtime,
    dtype: DType,
    rng: RefCell<StdRng>,
    log: RefCell<String>,
}

impl<'a> Draws<'a> {
    fn new(rt: &'a Runtime, dtype: DType, seed: u64) -> Self {
        let log = format!("seed {seed} {dtype}").into();
        Self { rt, dtype, rng: StdRng::seed_from_u64(seed).into(), log }
    }

    fn noted<T: Debug>(&self, value: T) -> T {
        *self.log.borrow_mut() += &format!(" {value:?}");
        value
    }

    fn within(&self, range: RangeInclusive<usize>) -> usize {
        self.noted(self.rng.borrow_mut().random_range(range))
    }

    fn one_of<T: Copy + Debug>(&self, choices: &[T]) -> T {
        self.noted(choices[self.rng.borrow_mut().random_range(0..choices.len())])
    }

    fn flag(&self) -> bool {
        self.one_of(&[false, true])
    }

    fn typed(&self, dtype: DType, placement: Placement, shape: &[usize], scale: f32) -> Placed {
        let values = random(&mut self.rng.borrow_mut(), self.noted(shape), scale);
        placement.place(self.rt, dtype, shape, &values)
    }

    fn placed(&self, placement: Placement, shape: &[usize]) -> Placed {
        self.typed(self.dtype, placement, shape, 1.0)
    }

    fn tensor(&self, placement: Placement, shape: &[usize]) -> Tensor {
        self.placed(placement, shape).tensor
    }

    /// Returns weights that keep a sum of `terms` products near one.
    fn weights(&self, placement: Placement, shape: &[usize], terms: usize) -> Tensor {
        self.typed(self.dtype, placement, shape, 2.0 / terms.isqrt().next_power_of_two() as f32)
            .tensor
    }

    fn floats(&self, shape: &[usize]) -> Tensor {
        self.typed(DType::F32, Placement::ROW_MAJOR, shape, 1.0).tensor
    }
}

type Case = fn(&Draws<'_>) -> Vec<f32>;

fn cpu() -> Runtime {
    Runtime::builder().device(DeviceKind::Cpu).build().unwrap()
}

/// Runs `case` on both runtimes, and describes the first element in which they disagree.
fn disagreement(case: Case, [gpu, cpu]: [&Runtime; 2], dtype: DType, seed: u64) -> Option<String> {
    let draws = Draws::new(gpu, dtype, seed);
    let (found, expected) = (case(&draws), case(&Draws::new(cpu, dtype, seed)));
    assert_eq!(found.len(), expected.len());
    let finite = expected.iter().filter(|value| value.is_finite());
    let allowed = 2.0 * tolerance(dtype) * finite.fold(1f32, |max, value| max.max(value.abs()));
    let agree = |a: f32, b: f32| a == b || (a - b).abs() <= allowed || (a.is_nan() && b.is_nan());
    let index = (0..found.len()).find(|&index| !agree(found[index], expected[index]))?;
    Some(format!(
        "element {index} is {}, not {}: {}",
        found[index],
        expected[index],
        draws.log.borrow()
    ))
}

/// Runs `check` on each item, on several threads, and fails with all that it reports.
fn assert_none<T: Sync>(items: &[T], check: impl Fn(&T) -> Vec<String> + Sync) {
    let share =
        |first| items.iter().skip(first).step_by(THREADS).flat_map(&check).collect::<Vec<_>>();
    let failures = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|first| scope.spawn(move || share(first))));
        Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    assert!(failures.is_empty(), "{} cases fail:\n{}", failures.len(), failures.join("\n"));
}

/// Half of the cases use all that the GPU has, and the others are capped at Ampere or at Turing.
fn assert_agrees_with_the_cpu(case: Case, dtypes: &[DType]) {
    Fixture::run(Kind::Cuda, |fixture| {
        let capped = |major, minor| {
            fixture.runtime(Runtime::builder().lanes(2).max_compute_capability(major, minor))
        };
        let (cpu, gpus) = (cpu(), [fixture.with_lanes(2), capped(8, 0), capped(7, 5)]);
        let count = std::env::var("GPULANES_CASES").map_or(96, |count| count.parse().unwrap());
        assert_none(&Vec::from_iter(0..count), |&seed: &usize| {
            let (gpu, dtype) = (&gpus[[0, 1, 0, 2][seed % 4]], dtypes[seed / 4 % dtypes.len()]);
            Vec::from_iter(disagreement(case, [gpu, &cpu], dtype, seed as u64))
        });
    });
}
