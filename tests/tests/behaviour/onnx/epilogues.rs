//! Element-wise nodes that become the epilogue of a convolution or a matrix product.

use gpulanes::{DType, DeviceKind, Runtime};
use gpulanes_onnx::{Array, Model};
use gpulanes_tests::onnx::{FLOAT, Graph};
use gpulanes_tests::{Fixture, on_every_device};

use super::rewriting::numbers;

on_every_device!(an_epilogue_saves_a_task_and_changes_no_value);

/// Each makes `a` in the shape of `x`, which is the first entry. The second is the shape of a weight
/// with a value for each channel.
const LAYERS: [(&[usize], &[i64], &str); 6] = [
    (&[2, 16, 5, 3], &[16, 1, 1], "a = Conv x filter bias pads=1,1,1,1"),
    (&[2, 16, 5, 3], &[16, 1, 1], "a = Conv x depthwise bias pads=1,1,1,1 group=16"),
    (&[3, 16], &[16], "a = Gemm x matrix bias transB=1"),
    (&[40, 16], &[16], "a = Gemm x matrix bias"),
    (&[2, 5, 16], &[16], "a = MatMul x matrix"),
    (&[2, 16, 16], &[16], "a = MatMul x x"),
];

/// Each makes `b` from `a`.
const CHAINS: [&str; 11] = [
    "b = Sigmoid a",
    "s = Sigmoid a; b = Mul a s",
    "b = HardSwish a",
    "b = Clip a zero half",
    "b = LeakyRelu a",
    "b = PRelu a channels",
    "d = Div a root; e = Erf d; f = Add e one; g = Mul a f; b = Mul g half",
    "r = Relu a; m = Mul r channels; b = Add m channels",
    "t = Tanh a; b = Add x t",
    "r = Add a x; b = Elu r",
    "l = Less a x; b = Where l channels a",
];

fn graph(shape: &[usize], channels: &[i64], nodes: &str) -> Graph {
    let shape = Vec::from_iter(shape.iter().map(usize::to_string)).join(" ");
    let graph = Graph::default()
        .input("x", FLOAT, &shape)
        .floats("filter", &[16, 16, 3, 3], numbers(16 * 16 * 9, 0.2))
        .floats("depthwise", &[16, 1, 3, 3], numbers(16 * 9, 0.5))
        .floats("matrix", &[16, 16], numbers(16 * 16, 0.5))
        .floats("bias", &[16], numbers(16, 0.3))
        .floats("channels", channels, numbers(channels[0] as usize, -0.7));
    let scalars = [("zero", 0.0), ("half", 0.5), ("one", 1.0), ("root", 2f32.sqrt())];
    let graph = scalars.iter().fold(graph, |graph, &(name, it)| graph.floats(name, &[], [it]));
    nodes.split("; ").fold(graph, Graph::node).output("y")
}

fn input(shape: &[usize]) -> [(&str, Array); 1] {
    [("x", Array::new(Vec::from_iter(numbers(shape.iter().product(), 1.0)), shape).unwrap())]
}

fn an_epilogue_saves_a_task_and_changes_no_value(fixture: &Fixture) {
    let (rt, cpu) = (fixture.with_lanes(2), cpu());
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 2e-2)] {
        for ((shape, channels, layer), chain) in
            LAYERS.into_iter().flat_map(|layer| CHAINS.map(|chain| (layer, chain)))
        {
            // The sum keeps the cast of a 16-bit output out of the chain.
            let nodes = format!("{layer}; {chain}; y = ReduceSum b last");
            let graph = graph(shape, channels, &nodes).ints("last", &[-1]);
            let fused = Model::builder().dtype(dtype).parse(&rt, graph.clone().model(17)).unwrap();
            // A layer whose own result is an output takes no epilogue.
            let apart = Model::builder().parse(&cpu, graph.output("a").model(17)).unwrap();
            let [found, expected] = [&fused, &apart]
                .map(|model| model.run(input(shape)).wait().unwrap()[0].to_vec::<f32>().unwrap());
            let largest = expected.iter().fold(1f32, |largest, it| largest.max(it.abs()));
            for (found, expected) in found.iter().zip(&expected) {
                let is_close = (found - expected).abs() <= tolerance * largest;
                assert!(is_close, "{nodes} in {dtype}: {found} is not {expected}");
            }
            let tasks = fused.graph_for(input(shape)).wait().unwrap().tasks();
            let casts = if dtype == DType::F16 { 2 } else { 0 };
            assert_eq!(tasks, 2 + casts, "{nodes} in {dtype}");
        }
    }
}

fn cpu() -> Runtime {
    Runtime::builder().device(DeviceKind::Cpu).build().unwrap()
}

/// The operators of each task's nodes, with a space between those of one task.
fn tasks(dtype: DType, shape: &[usize], nodes: &str) -> Vec<String> {
    let (rt, bytes) = (cpu(), graph(shape, &[5, 1], nodes).model(17));
    let model = Model::builder().dtype(dtype).parse(&rt, bytes).unwrap();
    let profile = model.profile(input(shape)).wait().unwrap();
    let operators = profile
        .iter()
        .filter(|task| !task.nodes.is_empty())
        .map(|task| Vec::from_iter(task.nodes.iter().map(|node| &*node.operator)).join(" "));
    operators.collect()
}

const IMAGE: &[usize] = &[1, 16, 3, 3];

#[test]
fn a_result_with_another_reader_is_not_computed_twice() {
    let nodes = "a = Conv x filter; b = Sigmoid a; p = Softmax a; y = MatMul b p";
    assert_eq!(tasks(DType::F32, IMAGE, nodes), ["Conv", "Sigmoid", "Softmax", "MatMul"]);
}

#[test]
fn a_gate_stays_fused_with_the_larger_tensor_that_it_scales() {
    let nodes = "a = Conv x filter; g = Sigmoid a; y = Mul g x";
    assert_eq!(tasks(DType::F32, IMAGE, nodes), ["Conv", "Sigmoid Mul"]);
}

#[test]
fn parallel_layers_do_not_wait_for_each_other_and_siblings_still_merge() {
    let nodes = "a = Conv x filter; b = Conv x filter; t = Tanh a; s = Sigmoid b; y = Mul t s";
    assert_eq!(tasks(DType::F32, IMAGE, nodes), ["Conv", "Conv", "Tanh Sigmoid Mul"]);
    assert_eq!(tasks(DType::F16, IMAGE, nodes), ["Conv Conv", "Tanh Sigmoid Mul"]);
}

#[test]
fn siblings_with_different_epilogues_stay_apart() {
    let nodes = "a = Conv x filter; b = Conv x filter; r = Relu a; y = Concat r b axis=1";
    assert_eq!(tasks(DType::F16, IMAGE, nodes), ["Conv Relu", "Conv"]);
}

#[test]
fn a_product_takes_no_epilogue_that_would_cost_a_copy() {
    let beside = "a = MatMul x matrix; b = Tanh a; y = Concat b x axis=1";
    assert_eq!(tasks(DType::F32, &[4, 16], beside), ["MatMul Tanh", "Concat"]);
    // In the concatenation, the rows of one item are closer together than those of two items.
    let with_gaps = "a = MatMul x matrix; b = Tanh a; y = Concat b x axis=1";
    assert_eq!(tasks(DType::F32, &[2, 4, 16], with_gaps), ["MatMul", "Tanh", "Concat"]);
    // The product has ten rows, and `channels` repeats after five of them.
    let by_row = "a = MatMul x matrix; y = Add a channels";
    assert_eq!(tasks(DType::F32, &[2, 5, 16], by_row), ["MatMul", "Add"]);
    assert_eq!(tasks(DType::F32, &[1, 5, 16], by_row), ["MatMul Add"]);
}

#[test]
fn a_chain_with_more_tensors_than_an_epilogue_may_read_stays_a_task() {
    for (tensors, expected) in [(12, 1), (13, 2)] {
        let mut graph = graph(IMAGE, &[5, 1], "a = Conv x filter; b0 = Tanh a");
        for index in 0..tensors {
            graph = graph.floats(&format!("w{index}"), &[16, 1, 1], numbers(16, index as f32));
            graph = graph.node(&format!("b{} = Add b{index} w{index}", index + 1));
        }
        let (rt, bytes) = (cpu(), graph.node(&format!("y = Neg b{tensors}")).model(17));
        let model = Model::builder().parse(&rt, bytes).unwrap();
        assert_eq!(model.graph_for(input(IMAGE)).wait().unwrap().tasks(), expected);
    }
}
