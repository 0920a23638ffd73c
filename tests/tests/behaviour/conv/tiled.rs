//! Checks each tiling of the built-in GPU kernel for small convolutions against the CPU.

use std::fs;

use gpulanes::ops::Expr;
use gpulanes::{DType, DeviceKind, Layout, Objective, Runtime, Scope, Tensor};
use gpulanes_device::ops::conv::Tiling;
use gpulanes_tests::values::{Placement, assert_close, random, read, tolerance};
use gpulanes_tests::{Fixture, Kind, on_every_device};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

on_every_device!(dependent_kernels_in_a_graph_see_whole_results);

const WHOLE: Placement = Placement::Whole(Layout::ChannelsLast);
const SLICE: Placement = Placement::Channels(Layout::ChannelsLast);

/// Runs convolutions in which no extent is a multiple of a tile, and whose depth is enough for
/// every tiling.
fn irregular_results(rt: &Runtime, dtype: DType) -> Vec<f32> {
    let rng = &mut StdRng::seed_from_u64(0);
    let mut new = |placement: Placement, shape: &[usize], scale| {
        placement.place(rt, dtype, shape, &random(rng, shape, scale))
    };
    let (x, w) =
        (new(SLICE, &[3, 88, 9, 7], 1.0).tensor, new(WHOLE, &[72, 88, 3, 2], 0.125).tensor);
    let (bias, y) = (new(Placement::ROW_MAJOR, &[72], 1.0).tensor, new(SLICE, &[3, 72, 5, 8], 1.0));
    let conv = || rt.conv(&x, &w).uneven_padding([2, 0], [0, 3]).stride([2, 1]).dilation([1, 2]);
    let plain = conv().submit().unwrap();
    conv().bias(&bias).residual(&y.tensor).relu().overwrite(&y.tensor).submit().unwrap();
    let other = new(SLICE, &[3, 72, 5, 8], 1.0);
    conv().residual(&plain).overwrite(&other.tensor).submit().unwrap();

    // The epilogue reads one tensor of each kind: loaded in chunks, repeated along the channels, in
    // `f32`, and the output itself.
    let (gate, rows) =
        (new(SLICE, &[3, 72, 5, 8], 1.0), new(Placement::ROW_MAJOR, &[5, 1], 1.0).tensor);
    let gain =
        rt.cast(&new(Placement::ROW_MAJOR, &[72, 1, 1], 1.0).tensor, DType::F32).submit().unwrap();
    let gated =
        conv().bias(&bias).epilogue(|y| y.tanh() * &gain + Expr::from(&gate.tensor) * &rows);
    gated.overwrite(&gate.tensor).submit().unwrap();
    let clamped = conv().epilogue(|y| y.max(-0.25).min(0.5) + &plain).submit().unwrap();

    let (line, taps) = (new(WHOLE, &[1, 8, 67], 1.0).tensor, new(WHOLE, &[8, 8, 67], 0.125).tensor);
    let single = rt.conv(&line, &taps).submit().unwrap();
    [read(&plain), y.read(), other.read(), gate.read(), read(&clamped), read(&single)].concat()
}

#[test]
fn every_tiling_agrees_with_the_cpu() {
    Fixture::run(Kind::Cuda, |fixture| {
        let (folder, dtypes) = (tempfile::tempdir().unwrap(), [DType::F16, DType::BF16]);
        let cache = folder.path().join("cache.json");
        let tuned = || {
            fixture
                .runtime(Runtime::builder().lanes(1).tune(Objective::Latency).tuning_cache(&cache))
        };
        let cpu = Runtime::builder().device(DeviceKind::Cpu).build().unwrap();
        let expected = dtypes.map(|dtype| irregular_results(&cpu, dtype));
        let check = |rt: &Runtime, case: &str| {
            for (dtype, expected) in dtypes.into_iter().zip(&expected) {
                let found = irregular_results(rt, dtype);
                assert_close(&found, expected, 2.0 * tolerance(dtype), (case, dtype));
            }
        };
        check(&fixture.with_lanes(1), "untuned");
        for (major, minor) in [(7, 5), (8, 0)] {
            let capped = Runtime::builder().lanes(1).max_compute_capability(major, minor);
            check(&fixture.runtime(capped), &format!("capped at {major}.{minor}"));
        }
        check(&tuned(), "tuned");
        let mut stored: Value = serde_json::from_slice(&fs::read(&cache).unwrap()).unwrap();
        let mut taken = 0;
        for name in Tiling::ALL.iter().map(Tiling::to_string) {
            fixture.clear();
            for entry in stored["choices"].as_array_mut().unwrap() {
                entry["choice"] = name.clone().into();
            }
            fs::write(&cache, stored.to_string()).unwrap();
            let rt = tuned();
            check(&rt, &name);
            taken += usize::from(rt.stats().tuning_trials == 0);
        }
        // Before Hopper, the tiling with a cluster is not offered.
        assert!(taken + 1 >= Tiling::ALL.len(), "only {taken} tilings ran");
    });
}

/// Kernels in a graph may start early, and the graph reuses its memory from layer to layer.
fn dependent_kernels_in_a_graph_see_whole_results(fixture: &Fixture) {
    let (rt, rng) = (&fixture.with_lanes(2), &mut StdRng::seed_from_u64(0));
    let (shape, depth) = ([1, 32, fixture.scale(5, 40), 9], fixture.scale(3, 40));
    let mut new = |shape: &[usize], scale| {
        WHOLE.place(rt, DType::F16, shape, &random(rng, shape, scale)).tensor
    };
    let filter = new(&[32, 32, 3, 3], 0.125);
    let network = |scope: &Scope, x: &Tensor| {
        (0..depth).fold(x.clone(), |x, _| {
            // Even the filter comes from the kernel just before.
            let scaled = scope.mul(&filter, &x.narrow(2, 0, 3).unwrap().narrow(3, 0, 3).unwrap());
            let conv = |w: &Tensor| scope.conv(&x, w).padding([1, 1]);
            let left = conv(&scaled.submit().unwrap()).submit().unwrap();
            scope.tanh(&conv(&filter).residual(&left).submit().unwrap()).submit().unwrap()
        })
    };
    let recording = rt.record();
    let y = network(&recording, &recording.input(DType::F16, shape, Layout::ChannelsLast).unwrap());
    let graph = recording.finish([&y]).submit().unwrap();
    for _ in 0..fixture.scale(2, 50) {
        let x = new(&shape, 1.0);
        assert!(read(&rt.replay(&graph, [&x]).submit().unwrap()[0]) == read(&network(rt, &x)));
    }
}
