//! One model at many widths: the memory that they share, and the kernels that they reuse.

use gpulanes::{DType, DeviceKind, Runtime};
use gpulanes_onnx::{Array, ElementType, Model};
use gpulanes_tests::onnx::{FLOAT, Graph};
use gpulanes_tests::values::{assert_close, random};
use gpulanes_tests::{Fixture, on_every_device, wait_until};
use rand::SeedableRng;
use rand::rngs::StdRng;

on_every_device!(
    many_widths_need_little_more_than_the_widest_and_no_more_kernels,
    a_width_that_is_used_much_gets_its_best_graph,
    pinned_arrays_are_inputs_like_others,
);

/// Two convolutions with a squeeze between them, and attention over the columns.
fn reader() -> Vec<u8> {
    let mut rng = StdRng::seed_from_u64(0);
    let mut graph = Graph::default().input("x", FLOAT, "1 16 8 w").ints("flat", &[1, 32, -1]);
    for (name, shape) in [("dense", [32, 16, 3, 3]), ("point", [32, 32, 1, 1])] {
        graph = graph.floats(name, &shape, random(&mut rng, &shape.map(|it| it as usize), 0.2));
    }
    let nodes = "a = Conv x dense pads=1,1,1,1; b = Relu a; mean = GlobalAveragePool b; c = Mul b mean; \
        d = Conv c point; e = MaxPool d kernel_shape=8,1; keys = Reshape e flat; \
        rows = Transpose keys perm=0,2,1; scores = MatMul rows keys; weights = Softmax scores; \
        mixed = MatMul weights rows; y = Softmax mixed";
    nodes.split("; ").fold(graph, Graph::node).output("y").model(17)
}

fn run(model: &Model, width: usize) -> Vec<f32> {
    let (mut rng, shape) = (StdRng::seed_from_u64(width as u64), [1, 16, 8, width]);
    let x = Array::new(random(&mut rng, &shape, 1.0), shape).unwrap();
    model.run([("x", x)]).wait().unwrap()[0].cast(ElementType::F32).to_vec().unwrap()
}

fn many_widths_need_little_more_than_the_widest_and_no_more_kernels(fixture: &Fixture) {
    let (rt, step) = (fixture.with_lanes(2), fixture.scale(4, 40));
    let open = |rt| Model::builder().dtype(DType::F16).graph_limit(40).parse(rt, reader()).unwrap();
    let cpu = Runtime::builder().device(DeviceKind::Cpu).build().unwrap();
    let (model, reference) = (open(&rt), Model::builder().parse(&cpu, reader()).unwrap());
    run(&model, 40);
    let kernels = rt.stats().kernels.misses;
    for width in (1..40).map(|index| 40 + step * index) {
        let found = run(&model, width);
        if width % 7 == 0 {
            assert_close(&found, &run(&reference, width), 2e-2, width);
        }
    }
    assert_eq!(rt.stats().kernels.misses, kernels);

    let alone = fixture.with_lanes(2);
    let widest = open(&alone);
    run(&widest, 40 + step * 39);
    wait_until(|| rt.stats().live_bytes <= 2 * alone.stats().live_bytes);
    assert_eq!(model.graphs(), 40);
}

fn a_width_that_is_used_much_gets_its_best_graph(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let model = Model::builder().dtype(DType::F16).parse(&rt, reader()).unwrap();
    let instances_after = |width, runs| {
        let first = run(&model, width);
        (1..runs).for_each(|_| assert_close(&run(&model, width), &first, 2e-2, width));
        wait_until(|| model.stats().pending_graphs == 0);
        rt.stats().graph_instances
    };
    let counts = [(9, 40), (8, 31), (8, 1), (8, 40), (160, 40)]
        .map(|(width, runs)| instances_after(width, runs));
    // The first width, and one that is far from the others, get their best graphs at once.
    assert_eq!((counts, model.graphs()), ([1, 2, 3, 3, 4], 3));
}

fn pinned_arrays_are_inputs_like_others(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let graph = Graph::default().input("x", FLOAT, "n").node("y = Neg x").output("y").model(17);
    let model = Model::builder().parse(&rt, graph).unwrap();
    // The replay takes both transfers of the first length, one of the second, and none of the third.
    for (len, transfers) in [(1000, 0), (200_000, 1), (300_000, 2)] {
        let count = || rt.stats().copy_lanes.iter().map(|lane| lane.tasks).sum::<u64>();
        let (before, mut pinned) = (count(), rt.pinned::<f32>(len).unwrap());
        pinned.iter_mut().zip(0..).for_each(|(element, at)| *element = at as f32);
        let outputs =
            model.run([("x", Array::from_pinned(pinned, [len]).unwrap())]).wait().unwrap();
        assert!(
            outputs[0].to_vec::<f32>().unwrap().into_iter().eq((0..len).map(|at| -(at as f32)))
        );
        assert_eq!(count() - before, transfers);
    }
}
