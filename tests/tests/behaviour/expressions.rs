//! Expressions at their limits. `layers.rs` compares their values with PyTorch's.

use gpulanes::ops::Expr;
use gpulanes::{DType, Layout, f16};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, on_every_device};

use crate::refusals::refused;

on_every_device!(
    dtypes_mix_and_integers_keep_their_precision,
    errors_name_the_limit,
    a_chain_has_no_branches
);

fn dtypes_mix_and_integers_keep_their_precision(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let large = rt.upload([(1i64 << 40) + 3, 5], [2, 1]).unwrap();
    let halves = rt.upload([0.5, 2.0].map(f16::from_f32), [2]).unwrap();
    let y = rt.evaluate(Expr::from(&large) % 16.0 * &halves, DType::F32, [2, 2]).submit().unwrap();
    assert_eq!(read(&y), [1.5, 6.0, 2.5, 10.0]);
    let filled = rt.evaluate(-2.7, DType::I64, [3]).submit().unwrap();
    assert_eq!(filled.read::<i64>().wait().unwrap(), [-2; 3]);
}

fn errors_name_the_limit(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let ones = Vec::from_iter((0..=Expr::MOST_TENSORS).map(|_| constant(&rt, 2, 1.0)));
    let run = |expression: Expr| rt.evaluate(expression, DType::F32, [2]).submit();
    let sum = |terms: usize| ones[..terms].iter().fold(Expr::from(0.0), |sum, one| sum + one);
    assert_eq!(read(&run(sum(15)).unwrap()), [15.0; 2]);
    refused(run(sum(16)), "the number of tensors is 16, and the limit is 15");

    // Written out as a tree, this expression would have 2²⁵⁵ leaves.
    let squared = |times| (0..times).fold(Expr::from(&ones[0]), |x, _| x.clone() * x);
    assert_eq!(read(&run(squared(255)).unwrap()), [1.0; 2]);
    for too_long in [squared(256), squared(10_000) + 1.0, 1.0 + squared(300)] {
        refused(run(too_long), "more than 256 parts");
    }
    refused(rt.evaluate(&ones[0], DType::F32, [1]).submit(), "[2] does not broadcast to [1]");
}

fn a_chain_has_no_branches(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let recording = rt.record().single_chain();
    let x = recording.input(DType::F32, [2], Layout::RowMajor).unwrap();
    let ends = [1.0, 2.0, 3.0].map(|factor| recording.mul(&x, factor).submit().unwrap());
    let graph = recording.finish(&ends).submit().unwrap();
    assert!(graph.to_dot().contains("t0 -> t1") && graph.to_dot().contains("t1 -> t2"));
    let outputs = rt.replay(&graph, [&constant(&rt, 2, 2.0)]).submit().unwrap();
    assert_eq!(Vec::from_iter(outputs.iter().map(|y| read(y)[0])), [2.0, 4.0, 6.0]);
}
