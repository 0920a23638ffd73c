//! The optimiser, by the number of tasks that it leaves.

use gpulanes::{DType, DeviceKind, Runtime};
use gpulanes_onnx::Model;
use gpulanes_tests::onnx::{FLOAT, Graph};

use super::ones;

/// `x` is an image of 8 channels, `w` and `v` are filters that keep its shape, and `c` has a value for
/// each channel. In `f16`, the casts of the input and the output are tasks too.
fn tasks(dtype: DType, nodes: &[&str]) -> usize {
    let graph =
        Graph::default().input("x", FLOAT, "1 8 4 4").output("y").floats("c", &[8], [0.5; 8]);
    let graph = graph.floats("w", &[8, 8, 1, 1], [0.25; 64]).floats("v", &[8, 8, 1, 1], [0.5; 64]);
    let rt = Runtime::builder().device(DeviceKind::Cpu).build().unwrap();
    let bytes = nodes.iter().fold(graph, |graph, node| graph.node(node)).model(17);
    let model = Model::builder().dtype(dtype).parse(&rt, bytes).unwrap();
    model.graph_for([("x", ones(&[1, 8, 4, 4]))]).wait().unwrap().tasks()
}

#[test]
fn a_convolution_takes_its_norm_its_residual_and_its_relu() {
    let nodes = ["a = Conv x w c", "b = BatchNormalization a c c c c", "d = Add x b", "y = Relu d"];
    assert_eq!([DType::F32, DType::F16].map(|dtype| tasks(dtype, &nodes)), [1, 3]);
}

#[test]
fn a_run_of_element_wise_nodes_is_one_task() {
    let nodes =
        ["a = Sigmoid x", "b = Mul a x", "d = Less a b", "e = Where d a b", "y = HardSwish e"];
    assert_eq!([DType::F32, DType::F16].map(|dtype| tasks(dtype, &nodes)), [1, 1]);
}

#[test]
fn constants_shapes_and_dead_nodes_cost_nothing() {
    let nodes = [
        "u = Conv w v",
        "s = Shape x",
        "f = Flatten x",
        "r = Reshape f s",
        "dead = Exp x",
        "y = Conv r u",
    ];
    assert_eq!(tasks(DType::F32, &nodes), 1);
}

#[test]
fn branches_write_into_their_concatenation_and_siblings_merge() {
    let nodes = [
        "a = Conv x w",
        "b = Conv x v",
        "d = Conv b w",
        "p = MaxPool x kernel_shape=3,3 pads=1,1,1,1",
        "inner = Concat d p axis=1",
        "y = Concat a inner axis=1",
    ];
    assert_eq!([DType::F32, DType::F16].map(|dtype| tasks(dtype, &nodes)), [4, 3 + 2]);
}
