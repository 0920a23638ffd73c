//! What a 16-bit run keeps in `f32`, pinning nodes, and the node that `--check` names.

use std::path::Path;

use gpulanes_tests::onnx::{FLOAT, Graph};

use crate::gpulanes;
use crate::models::Folder;

/// Each makes `b` from `a`, which has the shape `[2, 8, 8]`.
const USUAL_BLOCKS: [&str; 14] = [
    "g = MatMul a w; u = MatMul a v; s = Sigmoid g; t = Mul g s; b = Mul t u",
    "g h = Split a axis=1; s = Sigmoid g; t = Mul g s; b = Mul t h",
    "p = GlobalAveragePool a; c = Conv p filter; s = Sigmoid c; b = Mul a s",
    "p = Pow a 3; m = Mul p 0.044; s = Add a m; t = Tanh s; o = Add t 1; b = Mul a o",
    "s = Add a 3; c = Clip s 0 6; m = Mul a c; b = Div m 6",
    "e = Elu a; m = Mish e; b = Softsign m",
    "l = Abs a; m = Mul l 0.5; b = Add a m",
    "c = Clip a -3e38 inf; b = Add c x",
    "m = MatMul a w; s = Mul m 1e-6; t = Transpose s perm=0,2,1; b = Add a t",
    "k = MatMul a w; s = MatMul a k; m = Add s causal; p = Softmax m; b = MatMul p a",
    "k = MatMul a w; s = MatMul a k; m = Add s mask; p = Softmax m; b = MatMul p a",
    "k = MatMul a w; s = MatMul a k; l = Less mask 0; m = Where l -3e38 s; p = Softmax m; \
     b = MatMul p a",
    "b = LogSoftmax a",
    "b = Concat token a axis=1",
];

fn model(nodes: &str) -> Folder {
    let weights = |seed: usize| (0..64).map(move |it| 0.3 * ((it * it + seed) as f32).sin());
    let causal = (0..64).map(|it| if it % 8 > it / 8 { -1e9 } else { 0.0 });
    let graph = (Graph::default().input("x", FLOAT, "2 8 8").input("mask", FLOAT, "2 1 8"))
        .floats("w", &[8, 8], weights(1))
        .floats("v", &[8, 8], weights(2))
        .floats("filter", &[8, 8, 1], weights(3))
        .floats("causal", &[8, 8], causal)
        .floats("token", &[2, 1, 8], [1e-6; 16]);
    let words = std::collections::BTreeSet::from_iter(nodes.split([' ', ';']));
    let numbers = words.into_iter().filter_map(|word| Some((word, word.parse().ok()?)));
    let graph = numbers.fold(graph, |graph, (word, number)| graph.floats(word, &[], [number]));
    Folder::with(&nodes.split("; ").fold(graph, Graph::node).output("y").model(17))
}

/// The log's lines for the results that have the size of a layer's and are stored in `f32`.
fn large_f32_results(nodes: &str, flags: &[&str]) -> Vec<String> {
    let folder = model(nodes);
    let path = folder.path("model.onnx");
    let arguments = [&["bench", &path, "--rounds=1", "--dtype=f16", "--check"], flags].concat();
    let variables = [("RUST_LOG", Path::new("gpulanes_onnx=debug")), ("NO_COLOR", Path::new("1"))];
    let outcome = gpulanes(&arguments, &variables);
    assert_eq!(outcome.status, Some(0), "{nodes}: {}", outcome.stderr);
    let is_small = |line: &str| line.contains(" 1]") || line.contains("[2, 1, 8]");
    let lines = outcome.stderr.lines().filter(|it| it.contains("stored in f32") && !is_small(it));
    lines.map(String::from).collect()
}

#[test]
fn usual_blocks_stay_in_16_bits() {
    for block in USUAL_BLOCKS {
        let nodes = format!("a = MatMul x w; {block}; y = MatMul b v");
        assert_eq!(large_f32_results(&nodes, &[]), [""; 0], "{block}");
    }
}

#[test]
fn a_final_normalisation_leaves_its_layer_in_16_bits() {
    for end in ["n = ReduceL2 a axes=2; c = Max n 1e-12; y = Div a c", "p = Softmax a; y = Log p"] {
        let lines = large_f32_results(&format!("a = MatMul x w; {end}"), &[]);
        assert!(!lines.is_empty() && lines.iter().all(|it| !it.contains("MatMul")), "{lines:?}");
    }
}

#[test]
fn only_the_pinned_node_is_kept_in_f32() {
    let lines =
        large_f32_results("a = MatMul x w; b = MatMul a v; y = MatMul b w", &["--keep-f32=b"]);
    assert!(!lines.is_empty() && lines.iter().all(|it| it.contains(r#"makes "b""#)), "{lines:?}");

    let folder = model("y = MatMul x w");
    folder.bench(&["--keep-f32=z"]).assert_refused(1, r#""z" cannot be kept in f32"#);
    let (path, output) = (folder.path("model.onnx"), folder.path("out"));
    gpulanes(&["run", &path, "--output", &output, "--keep-f32=z"], &[])
        .assert_refused(1, r#""z" cannot be kept in f32"#);
    gpulanes(&["bench", "--keep-f32=y"], &[]).assert_refused(2, "ends in .onnx");
}

#[test]
fn a_failed_check_names_the_first_node_that_goes_astray() {
    // Each layer's weights look ordinary, and the fourth result overflows.
    let graph = Graph::default().input("x", FLOAT, "64 1").floats("w", &[1, 1], [30.5]);
    let nodes =
        ["a = MatMul x w", "b = MatMul a w", "c = MatMul b w", "d = MatMul c w", "y = Neg d"];
    let folder = Folder::with(&nodes.into_iter().fold(graph, Graph::node).output("y").model(17));

    let text = folder.bench(&["--dtype=f16", "--check"]);
    text.assert_refused(1, r#"the first node that goes astray is MatMul "d""#);
    text.assert_refused(1, r#"--keep-f32 "d""#);
    assert!(text.stdout.contains(r#"first at MatMul "d""#), "{}", text.stdout);
    let report = folder.bench(&["--dtype=f16", "--check", "--json"]).json();
    let expected = serde_json::json!({"name": "d", "operator": "MatMul"});
    assert_eq!(report["runs"][0]["check"]["first_mismatch"], expected);

    let report = folder.bench(&["--dtype=f16", "--check", "--json", "--keep-f32", "d"]).json();
    let check = &report["runs"][0]["check"];
    assert!(check["passed"] == true && check["first_mismatch"].is_null(), "{check}");
}
