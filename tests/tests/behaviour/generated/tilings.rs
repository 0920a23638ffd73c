//! Forces each tiling of the built-in kernels, by writing its name into a tuning cache.

use std::fs;

use gpulanes::ops::Expr;
use gpulanes::{DType, Objective, Runtime};
use gpulanes_device::ops::tiled::tiling_names;
use gpulanes_tests::values::{Placement, read};
use gpulanes_tests::{Fixture, Kind};
use serde_json::Value;

use super::{Case, Draws, SLICE, WHOLE, assert_none, cpu, disagreement};

/// No extent is a multiple of a tile, and the depth is enough for every tiling.
fn products(draws: &Draws<'_>) -> Vec<f32> {
    let (rt, shape) = (draws.rt, [3, 72, 9, 8]);
    let (x, w) = (draws.tensor(SLICE, &[3, 88, 17, 7]), draws.weights(WHOLE, &[72, 88, 3, 2], 528));
    let conv = || rt.conv(&x, &w).uneven_padding([2, 0], [0, 3]).stride([2, 1]).dilation([1, 2]);
    let (bias, y) = (draws.tensor(Placement::ROW_MAJOR, &[72]), draws.placed(SLICE, &shape));
    conv().bias(&bias).residual(&y.tensor).relu().overwrite(&y.tensor).submit().unwrap();

    // The epilogue reads one tensor of each kind: loaded in chunks, repeated along the channels, in
    // `f32`, and the output itself.
    let (gate, rows) = (draws.placed(SLICE, &shape), draws.tensor(Placement::ROW_MAJOR, &[9, 1]));
    let (gain, shift) = (draws.floats(&[72, 1, 1]), draws.floats(&[88, 1, 1]));
    let gated = conv().prologue(|x| (x + &shift).max(0.0));
    let gated = gated.epilogue(|y| y.tanh() * &gain + Expr::from(&gate.tensor) * &rows);
    gated.overwrite(&gate.tensor).submit().unwrap();

    let (a, b) = (draws.tensor(WHOLE, &[150, 1060]), draws.weights(WHOLE, &[301, 1060], 1060));
    [y.read(), gate.read(), read(&rt.linear(&a, &b).submit().unwrap())].concat()
}

fn narrow_groups(draws: &Draws<'_>) -> Vec<f32> {
    let (x, y) = (draws.tensor(SLICE, &[2, 24, 9, 37]), draws.placed(SLICE, &[2, 24, 5, 19]));
    let conv = |channels: usize| {
        let w = draws.weights(Placement::Reversed, &[24, channels, 3, 5], 15 * channels);
        draws.rt.conv(&x, &w).groups(24 / channels).padding([1, 2])
    };
    let bias = draws.tensor(Placement::ROW_MAJOR, &[24]);
    conv(1)
        .stride([2, 2])
        .bias(&bias)
        .residual(&y.tensor)
        .relu()
        .overwrite(&y.tensor)
        .submit()
        .unwrap();
    [y.read(), read(&conv(4).submit().unwrap())].concat()
}

/// Runs `case` with each tiling that `names` lists for a dtype.
fn assert_all_agree(case: Case, dtypes: [DType; 2], names: &[(DType, String)]) {
    Fixture::run(Kind::Cuda, |fixture| {
        let (folder, cpu) = (tempfile::tempdir().unwrap(), cpu());
        let tuned = |name: &str| {
            let builder = Runtime::builder().lanes(1).tune(Objective::Latency);
            fixture.unowned_runtime(builder.tuning_cache(folder.path().join(name)))
        };
        let first = tuned("first");
        for dtype in dtypes {
            assert_eq!(disagreement(case, [&first, &cpu], dtype, 0), None);
        }
        first.shutdown(None).unwrap();
        let stored: Value =
            serde_json::from_slice(&fs::read(folder.path().join("first")).unwrap()).unwrap();
        let is_hopper = ["H100", "H200"]
            .iter()
            .any(|name| stored["choices"][0]["gpu"].to_string().contains(name));
        assert_none(names, |(dtype, name)| {
            let mut stored = stored.clone();
            for entry in stored["choices"].as_array_mut().unwrap() {
                entry["choice"] = name.clone().into();
            }
            let file = format!("{dtype} {name}");
            fs::write(folder.path().join(&file), stored.to_string()).unwrap();
            let rt = tuned(&file);
            let wrong = disagreement(case, [&rt, &cpu], *dtype, 0);
            // Other GPUs are not offered every tiling.
            let skipped =
                (is_hopper && rt.stats().tuning_trials > 0).then(|| "it did not run".into());
            // compute-sanitizer needs many minutes to close a runtime while twenty others are open.
            rt.shutdown(None).unwrap();
            Vec::from_iter(
                wrong.into_iter().chain(skipped).map(|problem| format!("{name}: {problem}")),
            )
        });
    });
}

fn assert_every_tiling_agrees(kernel: &str, case: Case) {
    let dtypes = [DType::F16, DType::BF16];
    let names = tiling_names().into_iter().filter(|(own, _)| *own == kernel).map(|(_, name)| name);
    assert_all_agree(case, dtypes, &Vec::from_iter(dtypes.into_iter().cycle().zip(names)));
}

/// The tilings are those of a layer of 90 units. They cover each transport, with and without the input
/// matrix, for each kind of product, and with several states for each thread.
#[test]
fn the_kinds_of_rnn_tiling_agree_with_the_cpu() {
    let names = [
        (DType::F16, "1x96 units 1 slices 1 sequences"),
        (DType::F16, "1x96 units 1 slices 4 sequences input"),
        (DType::F16, "6x16 units 4 slices 1 sequences messages"),
        (DType::F16, "2x48 units 2 slices 8 sequences messages input"),
        (DType::F16, "3x32 units 4 slices 24 sequences copies"),
        (DType::F16, "3x32 units 2 slices 2 sequences copies input"),
        (DType::F32, "1x96 units 4 slices 1 sequences"),
        (DType::F32, "6x16 units 4 slices 8 sequences messages"),
        (DType::F32, "3x32 units 8 slices 4 sequences copies input"),
    ];
    let names = names.map(|(dtype, name)| (dtype, name.into()));
    assert_all_agree(super::rnns::ragged_layers, [DType::F16, DType::F32], &names);
}

#[test]
fn every_direct_tiling_agrees_with_the_cpu() {
    assert_every_tiling_agrees("direct", narrow_groups);
}

#[test]
fn every_mma_tiling_agrees_with_the_cpu() {
    assert_every_tiling_agrees("mma", products);
}

#[test]
fn every_wgmma_tiling_agrees_with_the_cpu() {
    assert_every_tiling_agrees("wgmma", products);
}
