//! Chains of kernels that may start before their predecessors have finished.

use gpulanes::ops::Pooling;
use gpulanes::{DType, Layout, Scope, Tensor};
use gpulanes_tests::values::{Placement, random, read};
use gpulanes_tests::{Fixture, on_every_device};
use rand::SeedableRng;
use rand::rngs::StdRng;

on_every_device!(dependent_kernels_in_a_graph_see_whole_results);

const WHOLE: Placement = Placement::Whole(Layout::ChannelsLast);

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
            let sum = conv(&filter).residual(&left).submit().unwrap();
            let taps = filter.narrow(1, 0, 1).unwrap();
            let blurred = scope.conv(&sum, &taps).groups(32).padding([1, 1]).submit().unwrap();
            let pooled = scope.pool(&blurred, &Pooling::max([3, 3]).stride([1, 1]).padding([1, 1]));
            let normalised = scope.layer_norm(&pooled.submit().unwrap(), [1]).submit().unwrap();
            let heads = normalised.permute([0, 3, 2, 1]).unwrap();
            let attended = scope.attention(&heads, &heads, &heads).submit().unwrap();
            let task = scope.tanh(&attended.permute([0, 3, 2, 1]).unwrap());
            task.layout(Layout::ChannelsLast).submit().unwrap()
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
