//! Large products with unaligned rows, which cuBLAS runs on padded copies.

use gpulanes::{DType, Layout, Runtime, block_on};
use gpulanes_tests::values::Placement;
use gpulanes_tests::{Fixture, Kind};

use super::{Draws, SLICE, assert_none, cpu, disagreement};

/// From this size on, the copies cost less than they gain.
const EXTENT: usize = 1536;

/// The cap leaves out the built-in kernels. Poison shows padding that should have been zero.
fn runtime(fixture: &Fixture, memory_limit: usize) -> Runtime {
    let builder = Runtime::builder().lanes(2).max_compute_capability(7, 5).poison_memory(true);
    fixture.runtime(builder.memory_limit(memory_limit))
}

fn product(draws: &Draws<'_>) -> Vec<f32> {
    let [rows, columns, depth] = [(); 3].map(|()| EXTENT + draws.one_of(&[0, 1, 4, 7]));
    let placement = || {
        use Placement::{Misaligned, Reversed};
        draws.one_of(&[Placement::ROW_MAJOR, Placement::ROW_MAJOR, Reversed, SLICE, Misaligned])
    };
    if draws.within(0..=2) == 0 {
        let a = draws.tensor(Placement::ROW_MAJOR, &[2, depth, rows]).transpose(1, 2).unwrap();
        let b = draws.weights(Placement::ROW_MAJOR, &[draws.within(1..=2), depth, columns], depth);
        let y = draws.placed(Placement::ROW_MAJOR, &[2, rows, columns]);
        draws.rt.gemm(&a, &b).alpha(-0.5).beta(0.25).accumulate(&y.tensor).submit().unwrap();
        return y.read();
    }
    let (x, y) =
        (draws.tensor(placement(), &[rows, depth]), draws.placed(placement(), &[rows, columns]));
    let mut task = draws.rt.linear(&x, &draws.weights(placement(), &[columns, depth], depth));
    if draws.flag() {
        task = task.bias(&draws.tensor(Placement::ROW_MAJOR, &[columns]));
    }
    if draws.flag() {
        task = task.epilogue(|y| y.tanh());
    }
    if draws.flag() { task.accumulate(&y.tensor) } else { task.overwrite(&y.tensor) }
        .submit()
        .unwrap();
    y.read()
}

#[test]
fn padded_products_agree_with_the_cpu() {
    Fixture::run(Kind::Cuda, |fixture| {
        let (gpu, cpu) = (runtime(fixture, 4 << 30), cpu());
        assert_none(&Vec::from_iter(0..32), |&seed: &usize| {
            let dtype = [DType::F16, DType::BF16][seed % 2];
            Vec::from_iter(disagreement(product, [&gpu, &cpu], dtype, seed as u64))
        });
    });
}

#[test]
fn only_large_unaligned_products_are_padded_and_only_if_memory_is_ample() {
    Fixture::run(Kind::Cuda, |fixture| {
        let is_padded = |extent: usize, memory_limit| {
            let (rt, shape) = (runtime(fixture, memory_limit), [extent; 2]);
            let recording = rt.record();
            let x = recording.input(DType::F16, shape, Layout::RowMajor).unwrap();
            let y = recording.gemm(&x, &x).submit().unwrap();
            let graph = recording.finish([&y]).submit().unwrap();
            let given = rt.full(DType::F16, shape, 0.125).submit().unwrap();
            let tasks = block_on(rt.profile(&graph, [&given])).unwrap().unwrap();
            tasks[0].algorithm.as_ref().unwrap().starts_with("cuBLAS padded")
        };
        assert!(is_padded(EXTENT + 1, 1 << 30));
        assert!(!is_padded(EXTENT + 1, 100 << 20));
        assert!(!is_padded(EXTENT, 1 << 30));
        assert!(!is_padded(65, 1 << 30));
    });
}
