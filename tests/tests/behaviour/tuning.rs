//! Tuning must change only the speed, and not the results. Only a GPU has candidates to time.

use gpulanes::ops::{Cell, RnnSpec, RnnWeights};
use gpulanes::{DType, Layout, Objective, Runtime, RuntimeBuilder};
use gpulanes_tests::values::{DTYPES, Placement, assert_close, random, read, tolerance};
use gpulanes_tests::{Fixture, Kind, on_every_device};
use rand::SeedableRng;
use rand::rngs::StdRng;
use tempfile::TempDir;

on_every_device!(
    tuned_ops_agree_and_their_choices_are_kept,
    deterministic_mode_does_not_tune,
    trials_fit_the_memory_and_leave_the_output_alone,
    without_memory_for_trials_the_heuristics_choose,
    a_depthwise_convolution_is_tuned,
);

fn tuned(objective: Objective, folder: &TempDir) -> RuntimeBuilder {
    Runtime::builder().lanes(2).tune(objective).tuning_cache(folder.path().join("cache.json"))
}

/// Runs one op of each family. Some of the operands are strided or misaligned.
fn results(rt: &Runtime, dtype: DType) -> Vec<Vec<f32>> {
    let rng = &mut StdRng::seed_from_u64(0);
    let mut new = |placement: Placement, shape: &[usize], scale: f32| {
        // Dividing by three gives the values bits that TF32 would lose.
        let values = Vec::from_iter(random(rng, shape, scale).iter().map(|value| value / 3.0));
        placement.place(rt, dtype, shape, &values).tensor
    };
    let (channels_last, plain) = (Placement::Whole(Layout::ChannelsLast), Placement::ROW_MAJOR);
    let (x, w) =
        (new(channels_last, &[2, 32, 9, 9], 4.0), new(channels_last, &[32, 32, 3, 3], 0.5));
    let sum = new(Placement::Channels(Layout::ChannelsLast), &[2, 32, 7, 7], 1.0);
    let (a, b) = (new(plain, &[24, 512], 4.0), new(plain, &[512, 40], 0.5));
    let spec = RnnSpec::new(Cell::Lstm, 32, 64);
    let weights = RnnWeights::new(spec, &new(plain, &[spec.weight_count().unwrap()], 0.5)).unwrap();
    let outputs = [
        rt.conv(&x, &w).bias(&new(plain, &[32], 1.0)).relu().submit(),
        rt.conv(&x, &w).accumulate(&sum).submit(),
        rt.gemm(&a, &b).submit(),
        rt.gemm(&new(Placement::Misaligned, &[24, 512], 4.0), &b)
            .beta(0.5)
            .accumulate(&new(plain, &[24, 40], 1.0))
            .submit(),
        rt.rnn(&new(plain, &[80, 2, 32], 4.0), &weights).submit().map(|run| run.output),
    ];
    outputs.map(|output| read(&output.unwrap())).into()
}

fn tuned_ops_agree_and_their_choices_are_kept(fixture: &Fixture) {
    let (folder, plain) = (tempfile::tempdir().unwrap(), fixture.with_lanes(2));
    for objective in [Objective::Latency, Objective::Throughput] {
        let cold = fixture.runtime(tuned(objective, &folder));
        let found = DTYPES.map(|dtype| results(&cold, dtype));
        for (dtype, found) in DTYPES.into_iter().zip(&found) {
            for (index, (found, expected)) in found.iter().zip(results(&plain, dtype)).enumerate() {
                assert_close(found, &expected, tolerance(dtype), (objective, dtype, index));
            }
        }
        assert_eq!(cold.stats().tuning_trials > 0, fixture.kind == Kind::Cuda);
        let warm = fixture.runtime(tuned(objective, &folder));
        for (dtype, found) in DTYPES.into_iter().zip(&found) {
            assert_close(
                &results(&warm, dtype).concat(),
                &found.concat(),
                tolerance(dtype),
                (objective, dtype),
            );
        }
        assert_eq!(warm.stats().tuning_trials, 0);
    }
    assert_eq!(plain.stats().tuning_trials, 0);
}

fn deterministic_mode_does_not_tune(fixture: &Fixture) {
    let folder = tempfile::tempdir().unwrap();
    let [plain, asked] = [Runtime::builder(), tuned(Objective::Throughput, &folder)]
        .map(|builder| fixture.runtime(builder.deterministic(true)));
    assert!(results(&plain, DType::F16) == results(&asked, DType::F16));
    assert_eq!(asked.stats().tuning_trials, 0);
}

fn trials_fit_the_memory_and_leave_the_output_alone(fixture: &Fixture) {
    let (folder, limit) = (tempfile::tempdir().unwrap(), fixture.mebibytes(1024));
    let rt = fixture.runtime(tuned(Objective::Throughput, &folder).memory_limit(limit));
    let full = |shape: &[usize], value| {
        rt.full(DType::F16, shape, value).layout(Layout::ChannelsLast).submit().unwrap()
    };
    let side = fixture.scale(8, 96);
    let (x, w) = (full(&[2, 64, side, side], 0.5), full(&[64, 64, 3, 3], 0.25));
    let (a, y, c) = (
        full(&[side, 4096], 0.25),
        full(&[2, 64, side - 2, side - 2], 3.0),
        full(&[side, side], 5.0),
    );
    rt.flush().wait().unwrap();
    let _filler = rt
        .empty(DType::F16, [(limit - fixture.mebibytes(32) - rt.stats().live_bytes) / 2])
        .submit()
        .unwrap();

    assert!(
        read(&rt.conv(&x, &w).accumulate(&y).submit().unwrap()).iter().all(|&value| value == 75.0)
    );
    assert_eq!(rt.stats().tuning_trials > 0, fixture.kind == Kind::Cuda);
    assert!(
        !folder.path().join("cache.json").exists(),
        "a choice that was made with too little memory is not saved"
    );
    assert!(
        read(&rt.gemm(&a, &a).transpose_b().accumulate(&c).submit().unwrap())
            .iter()
            .all(|&value| value == 261.0)
    );
    assert!(rt.stats().peak_reserved_bytes <= limit);
}

/// The first candidate is a persistent kernel that cuDNN refuses only when it is launched.
fn without_memory_for_trials_the_heuristics_choose(fixture: &Fixture) {
    let (folder, hidden) = (tempfile::tempdir().unwrap(), fixture.scale(16, 4096));
    let rt =
        fixture.runtime(tuned(Objective::Latency, &folder).memory_limit(fixture.mebibytes(560)));
    let zeros = |shape: &[usize]| rt.full(DType::F16, shape, 0.0).submit().unwrap();
    let spec = RnnSpec::new(Cell::Lstm, hidden, hidden);
    let weights = RnnWeights::new(spec, &zeros(&[spec.weight_count().unwrap()])).unwrap();
    assert_eq!(
        read(&rt.rnn(&zeros(&[8, 1, hidden]), &weights).submit().unwrap().output),
        vec![0.0; 8 * hidden]
    );
    assert_eq!(rt.stats().tuning_trials, 0);
}

/// Some of cuDNN's engines launch a kernel for each group, and must be dropped before a full trial.
fn a_depthwise_convolution_is_tuned(fixture: &Fixture) {
    let (folder, side) = (tempfile::tempdir().unwrap(), fixture.scale(8, 112));
    for objective in [Objective::Latency, Objective::Throughput] {
        let rt = fixture.runtime(tuned(objective, &folder));
        let full = |shape: &[usize], value| {
            rt.full(DType::F16, shape, value).layout(Layout::ChannelsLast).submit().unwrap()
        };
        let bias = rt.full(DType::F16, [64], -1.0).submit().unwrap();
        let conv = rt.conv(&full(&[1, 64, side, side], 1.0), &full(&[64, 1, 3, 3], 0.5));
        let y = read(
            &conv.padding([1, 1]).stride([2, 2]).groups(64).bias(&bias).relu().submit().unwrap(),
        );
        assert_eq!([y[0], y[1], y[y.len() - 1]], [1.0, 2.0, 3.5]);
    }
}

#[test]
fn a_saved_choice_is_valid_only_for_the_same_candidates() {
    Fixture::run(Kind::Cuda, |fixture| {
        if gpulanes_device::cuda::gpus().unwrap()[0].capability < (8, 0) {
            return gpulanes_tests::skip("the tensor-core kernel needs compute capability 8.0");
        }
        let folder = tempfile::tempdir().unwrap();
        let is_timed = |major| {
            let rt = fixture
                .runtime(tuned(Objective::Latency, &folder).max_compute_capability(major, 5));
            let ones = rt.full(DType::F16, [32, 32, 3, 3], 1.0).layout(Layout::ChannelsLast);
            let ones = ones.submit().unwrap();
            assert_eq!(read(&rt.conv(&ones, &ones).submit().unwrap()), [288.0; 32 * 32]);
            rt.stats().tuning_trials > 0
        };
        // Raising the cap adds our own kernel to the candidates, as a new release would.
        assert_eq!([7, 7, 8, 8, 7].map(is_timed), [true, false, true, false, false]);
    });
}
