//! Tests the optimiser by counting the tasks that it leaves.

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
fn a_batch_norm_a_residual_and_a_relu_fold_into_a_convolution() {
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

#[test]
fn chains_of_scales_and_shifts_fold_into_the_filter_and_the_bias() {
    let graph = Graph::default().input("x", FLOAT, "1 2 1 1").output("y");
    let graph = graph.floats("w", &[2, 2, 1, 1], [1.0, 2.0, 3.0, 4.0]).floats("two", &[1], [2.0]);
    let graph = graph.floats("c", &[2, 1, 1], [4.0, -8.0]).node("a = Conv x w");
    let nodes = ["b = Mul a c", "d = Add b two", "e = Div d two", "f = Mul c e", "y = Sub f c"];
    let rt = Runtime::builder().device(DeviceKind::Cpu).build().unwrap();
    let bytes = nodes.into_iter().fold(graph, Graph::node).model(17);
    let (model, x) = (Model::builder().parse(&rt, bytes).unwrap(), [("x", ones(&[1, 2, 1, 1]))]);
    assert_eq!(model.run(x.clone()).wait().unwrap()[0].to_vec::<f32>().unwrap(), [24.0, 224.0]);
    assert_eq!(model.graph_for(x).wait().unwrap().tasks(), 1);
}

#[test]
fn integer_arithmetic_is_exact_whether_the_host_or_the_device_does_it() {
    const ODD: i64 = (1 << 52) + 1;
    let rt = Runtime::builder().device(DeviceKind::Cpu).build().unwrap();
    // The host leaves the arithmetic on the longer list to the device.
    for len in [3, 100_000] {
        let graph = Graph::default().input("x", FLOAT, "1").output("y").ints("odd", &[ODD]);
        let graph = graph.ints("len", &[len]).ints("even", &[ODD - 7]).ints("two", &[2]);
        let nodes = [
            "a = Expand odd len",
            "b = Sub a even",
            "d = Div b two",
            "f = Cast d to=1",
            "y = Mul f x",
        ];
        let bytes = nodes.into_iter().fold(graph, Graph::node).model(17);
        let outputs = Model::builder().parse(&rt, bytes).unwrap().run([("x", ones(&[1]))]).wait();
        assert_eq!(outputs.unwrap()[0].to_vec::<f32>().unwrap(), vec![3.0; len as usize]);
    }
}
