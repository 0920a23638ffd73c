//! Models that are damaged, absurd or unsupported, and weights in other files.

use std::fs;
use std::os::unix::fs::symlink;

use gpulanes::{DeviceKind, Runtime};
use gpulanes_onnx::{Array, Error, Model};
use gpulanes_tests::onnx::{FLOAT, Graph, Message, tensor, two_outputs};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{ones, refused};

fn cpu() -> Runtime {
    Runtime::builder().device(DeviceKind::Cpu).memory_limit(64 << 20).build().unwrap()
}

fn from_x() -> Graph {
    Graph::default().input("x", FLOAT, "2").output("y")
}

fn run(rt: &Runtime, model: Vec<u8>) -> Result<Vec<Array>, Error> {
    Model::builder().parse(rt, model)?.run([("x", ones(&[2]))]).wait()
}

#[test]
fn every_truncated_file_is_reported_as_truncated() {
    let (rt, whole) = (cpu(), two_outputs());
    for len in 1..whole.len() {
        refused(Model::builder().parse(&rt, whole[..len].to_vec()), "truncated");
    }
    refused(Model::builder().parse(&rt, []), "it is empty");
    refused(
        Model::builder().parse(&rt, "version https://git-lfs.github.com/spec/v1"),
        "git lfs pull",
    );
    refused(Model::load(&rt, "no/such.onnx"), "cannot read no/such.onnx");
}

#[test]
fn a_corrupted_model_never_causes_a_panic() {
    let graph = (Graph::default().input("x", FLOAT, "1 2 4 4").output("y"))
        .floats("w", &[2, 2, 1, 1], [0.5; 4])
        .ints("shape", &[2, 0, -1])
        .floats("r", &[1, 3, 1], [0.5; 3])
        .floats("g", &[1, 3, 2], [0.5; 6])
        .node("a = Conv x w pads=1,0,1,0 strides=2,1 group=1")
        .node("b i = MaxPool a kernel_shape=2,2 strides=2,2 dilations=1,1 ceil_mode=1")
        .node("c = ConvTranspose b w strides=1,1 output_padding=0,0")
        .node("d = Reshape c shape")
        .node("e f = Split d axis=0")
        .node("h = Concat f e axis=1")
        .node("t = Transpose h perm=1,0,2")
        .node("y = GRU t g r");
    let (rt, whole, rng) = (cpu(), graph.model(17), &mut StdRng::seed_from_u64(0));
    let attempt =
        |bytes| Model::builder().parse(&rt, bytes)?.run([("x", ones(&[1, 2, 4, 4]))]).wait();
    attempt(whole.clone()).unwrap();
    for round in 0..10_000 {
        let mut bytes = whole.clone();
        for _ in 0..rng.random_range(1..3) {
            bytes[rng.random_range(0..whole.len())] = rng.random_range(0..=[3, 255][round % 2]);
        }
        let message = attempt(bytes).err().map(|error| error.to_string()).unwrap_or_default();
        assert!(!message.contains("defect"), "round {round}");
    }
}

#[test]
fn an_invalid_graph_is_refused_with_the_cause() {
    let rt = cpu();
    let cases = [
        (
            from_x().node("y = Add x z").node("z = Neg y"),
            "a cycle through the Add node that makes \"y\"",
        ),
        (from_x().node("y = Neg y"), "a cycle"),
        (from_x().node("y = Add x z"), "reads \"z\", which nothing defines"),
        (from_x().node("y = Neg x").node("y = Abs x"), "defines \"y\" twice"),
        (from_x().node("y = Add x"), "its input 1 is missing"),
        (from_x().floats("y", &[3], [1.0]), "takes 12 bytes, but there are 4"),
        (from_x().floats("y", &[-3], []), "is negative"),
        (from_x().floats("w", &[3], [1.0; 3]).node("y = Add x w"), "[2] and [3] do not broadcast"),
        (from_x().ints("i", &[0, 2]).node("y = Gather x i"), "[2] has no index 2 along axis 0"),
    ];
    cases.into_iter().for_each(|(graph, words)| refused(run(&rt, graph.model(17)), words));
}

#[test]
fn absurd_sizes_are_refused_before_they_take_memory() {
    let rt = cpu();
    let grown = |op: &str, list: &[i64]| from_x().ints("n", list).node(&format!("y = {op} x n"));
    let range =
        from_x().ints("a", &[0]).ints("b", &[1 << 39]).ints("c", &[1]).node("y = Range a b c");
    let doubling = (0..60).fold(from_x().ints("v0", &[1]), |graph, index| {
        graph.node(&format!("v{} = Concat v{index} v{index} axis=0", index + 1))
    });
    let cases = [
        (from_x().floats("y", &[1 << 40, 1 << 40], []), "more than 1099511627776 elements"),
        (grown("Expand", &[1 << 62, 2]), "more than 1099511627776 elements"),
        (grown("Expand", &[1 << 36, 2]), "out of memory"),
        (grown("Tile", &[i64::MAX]), "more than 1099511627776 elements"),
        (grown("Pad", &[i64::MAX, i64::MAX]), "more than 1099511627776 elements"),
        (grown("Reshape", &[1, 1, 1, 1, 1, 1, 1, 1, 2]), "9 axes"),
        (range, "out of memory"),
        (doubling.node("y = Identity v60"), "more than 1099511627776 elements"),
    ];
    cases.into_iter().for_each(|(graph, words)| refused(run(&rt, graph.model(17)), words));
    let empty_nodes = [0x0a, 0].repeat(5_000_000);
    refused(
        Model::builder().parse(&rt, Message::default().bytes(7, empty_nodes)),
        "more than 4194304",
    );
    let nest = |graph, _| {
        Message::default().bytes(1, Message::default().bytes(5, Message::default().bytes(6, graph)))
    };
    let nested = Message::default().bytes(7, (0..1000).fold(Message::default(), nest));
    refused(Model::builder().parse(&rt, nested), "nested more than");
}

#[test]
fn a_small_model_cannot_keep_the_host_busy() {
    let rt = cpu();
    let bad = from_x().ints("to", &[i64::MIN; 1 << 16]).node("v0 = Reshape x to");
    let chain = (0..5000).fold(bad, |graph, at| graph.node(&format!("v{} = Relu v{at}", at + 1)));
    let message = run(&rt, chain.node("y = Relu v5000").model(17)).unwrap_err().to_string();
    assert!(message.contains("cannot be reshaped") && message.len() < 1000);

    let parts = from_x().ints("one", &[1]).ints("tall", &[1 << 22, 1]).ints("empty", &[1 << 22, 0]);
    let parts = parts.node("a = Expand one tall").node("b = Expand one empty");
    let joined = parts.node(&format!("c = Concat a{} axis=1", " b".repeat(20_000)));
    assert_eq!(run(&rt, joined.node("y = Size c").model(17)).unwrap().len(), 1);

    let wide = from_x().floats("in", &[8192, 1 << 25, 0], []).floats("w", &[1, 3, 0], []);
    let wide = wide.floats("r", &[1, 3, 1], [0.0; 3]).node("y = GRU in w r");
    refused(run(&rt, wide.model(17)), "its batch is 33554432");
}

#[test]
fn a_long_model_needs_no_deep_stack_and_no_order() {
    let chain = (0..100_000).rev().fold(from_x().node("y = Neg v100000"), |graph, index| {
        graph.node(&format!("v{} = Neg v{index}", index + 1))
    });
    let outputs = run(&cpu(), chain.node("v0 = Abs x").model(17)).unwrap();
    assert_eq!(outputs[0].to_vec::<f32>().unwrap(), [-1.0; 2]);
}

#[test]
fn one_error_lists_all_unsupported_features() {
    let graph = from_x().input("words", 8, "1").node("a = Det x").node("b = Cast a to=17");
    let graph = graph.node("y = BitCast b").node("dead = NonZero x");
    let Err(Error::Unsupported { items, .. }) = Model::builder().parse(&cpu(), graph.model(99))
    else {
        panic!("it is unsupported");
    };
    let expected = [
        "opset 99: only 6 to 27 are supported",
        "the Det node that makes \"a\": the operator is not supported",
        "the Cast node that makes \"b\": the type float8 is not supported",
        "the BitCast node that makes \"y\": the operator is not supported",
        "input \"words\": the type string is not supported",
    ];
    assert_eq!(items, expected);
}

#[test]
fn external_weights_stay_inside_the_models_folder() {
    let (rt, root) = (cpu(), tempfile::tempdir().unwrap());
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir_all(folder.join("parts")).unwrap();
    for path in [&folder.join("parts/w"), &outside] {
        fs::write(path, [7f32, 2.0, 3.0].map(f32::to_le_bytes).concat()).unwrap();
    }
    symlink(&outside, folder.join("link")).unwrap();
    let model = |location: &str, offset: &str| {
        let entry = |key, value| Message::default().bytes(1, key).bytes(2, value);
        let weight = tensor("w", FLOAT, &[2]).int(14, 1).bytes(13, entry("location", location));
        from_x()
            .initializer(weight.bytes(13, entry("offset", offset)))
            .node("y = Add x w")
            .model(17)
    };
    let load = |location, offset| {
        fs::write(folder.join("model.onnx"), model(location, offset)).unwrap();
        Model::load(&rt, folder.join("model.onnx"))
    };
    let outputs = load("parts/w", "4").unwrap().run([("x", ones(&[2]))]).wait().unwrap();
    assert_eq!(outputs[0].to_vec::<f32>().unwrap(), [3.0, 4.0]);
    for location in ["../outside", "link", outside.to_str().unwrap()] {
        refused(load(location, "0"), "is outside the model's folder");
    }
    refused(load("parts/w", "8"), "it takes 8 bytes from 8 on, but parts/w has only 12");
    refused(load("parts", "0"), "not a regular file");
    refused(load("gone", "0"), "cannot read its file gone");
    refused(Model::builder().parse(&rt, model("parts/w", "0")), "must be loaded from a path");
}
