//! `run` and `bench` on ONNX models.

use std::fs;

use gpulanes_tests::onnx::{FLOAT, Graph, two_outputs};
use tempfile::TempDir;

use crate::{Outcome, gpulanes};

/// A `.npy` file as `numpy.save` writes it, except for the header's padding.
fn npy(kind: &str, fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let header = format!("{{'descr': '{kind}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub struct Folder(TempDir);

impl Folder {
    pub fn with(model: &[u8]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.path("model.onnx"), model).unwrap();
        folder
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn run(&self, name: &str, input: &[u8]) -> Outcome {
        fs::write(self.path("a=b.npy"), input).unwrap();
        let (model, input) = (self.path("model.onnx"), format!("{name}={}", self.path("a=b.npy")));
        gpulanes(
            &["run", &model, "--input", &input, "--output", &self.path("out/new"), "--json"],
            &[],
        )
    }

    pub fn bench(&self, flags: &[&str]) -> Outcome {
        gpulanes(&[&["bench", &self.path("model.onnx"), "--rounds=1"], flags].concat(), &[])
    }
}

#[test]
fn run_takes_either_order_of_bytes_and_of_axes_and_any_float() {
    let folder = Folder::with(&two_outputs());
    let by_column = [1f64, 0.0, 2.0, 0.0, 1.0, 1.0];
    let inputs = [
        npy("<f4", false, "3, 2", &floats(&[1.0, 0.0, 0.0, 1.0, 2.0, 1.0])),
        npy(">f8", true, "3, 2", &by_column.map(f64::to_be_bytes).concat()),
        npy(
            "<f2",
            true,
            "3, 2",
            &by_column.map(|it| gpulanes::f16::from_f64(it).to_le_bytes()).concat(),
        ),
    ];
    for input in inputs {
        let report = folder.run("x", &input).json();
        assert_eq!(report["outputs"][1]["name"], "z");
        let written = fs::read(folder.path("out/new/0.npy")).unwrap();
        assert!(String::from_utf8_lossy(&written).contains("'descr': '<f4'"));
        assert!(written.ends_with(&floats(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 6.0, 9.0, 12.0])));
    }
    assert_eq!(fs::read_dir(folder.path("out/new")).unwrap().count(), 2);
}

#[test]
fn run_takes_several_inputs_after_one_flag() {
    let graph = Graph::default().input("a", FLOAT, "").input("b", FLOAT, "");
    let folder = Folder::with(&graph.node("y = Sub a b").output("y").model(17));
    let [a, b] = [("a", 5.0), ("b", 3.0)].map(|(name, value)| {
        fs::write(folder.path(name), npy("<f4", false, "", &floats(&[value]))).unwrap();
        format!("{name}={}", folder.path(name))
    });
    let model = folder.path("model.onnx");
    gpulanes(&["run", &model, "--input", &b, &a, "--output", &folder.path("out")], &[]);
    assert!(fs::read(folder.path("out/0.npy")).unwrap().ends_with(&floats(&[2.0])));
}

#[test]
fn run_narrows_integers_only_if_they_fit() {
    let graph = Graph::default().input("x", 2, "").node("y = Cast x to=1").output("y");
    let folder = Folder::with(&graph.model(17));
    assert_eq!(folder.run("x", &npy("<i8", false, "", &200i64.to_le_bytes())).status, Some(0));
    assert!(fs::read(folder.path("out/new/0.npy")).unwrap().ends_with(&floats(&[200.0])));
    let too_large = folder.run("x", &npy("<i8", false, "", &300i64.to_le_bytes()));
    too_large.assert_refused(1, "do not fit the model's uint8");
}

#[test]
fn run_names_what_is_wrong_and_writes_nothing() {
    let (folder, row) = (Folder::with(&two_outputs()), floats(&[1.0, 2.0]));
    let cases = [
        ("q", npy("<f4", false, "1, 2", &row), r#""q" is unknown; the model takes ["x"]"#),
        (
            "x",
            npy("<f4", false, "2,", &row),
            "has the shape [2], but the model takes float32 [n, 2]",
        ),
        ("x", npy("<i4", false, "1, 2", &row), "is int32, but the model takes float32"),
        ("x", npy("<c8", false, "1,", &row), "<c8 is not supported"),
        ("x", npy("<f4", false, "9, 2", &row), "takes 72 bytes, but there are 8"),
        ("x", npy("<f4", false, "99999999999, 99999999999", &row), "its shape is too large"),
        ("x", npy("<f4", false, &"(".repeat(500), &row), "records"),
        ("x", npy("<f4", false, "1, 2", &row)[..20].into(), "truncated"),
        ("x", b"PK\x03\x04".into(), "numpy.save"),
        ("x", Vec::new(), "not a .npy file"),
    ];
    for (name, input, words) in cases {
        folder.run(name, &input).assert_refused(1, words);
    }
    assert!(!fs::exists(folder.path("out")).unwrap());
    Folder::with(&two_outputs()[..40]).run("x", &[]).assert_refused(1, "truncated");
    gpulanes(&["run", "model.onnx"], &[]).assert_refused(2, "--output");
}

#[test]
fn bench_times_and_checks_a_model() {
    let folder = Folder::with(&two_outputs());
    let flags =
        ["--json", "--check", "--dtype=f16", "--in-flight=3", "--lanes=1,2", "--shape=x=5,2"];
    let report = folder.bench(&flags).json();
    assert_eq!((&report["in_flight"], &report["runs"][1]["lanes"]), (&3.into(), &2.into()));
    for run in report["runs"].as_array().unwrap() {
        assert!(run["check"]["passed"] == true && run["check"]["error"].as_f64() > Some(0.0));
        assert!(run["on_device"]["us_per_run"].is_f64() && run["from_host"]["latency_us"].is_f64());
    }
    let table = folder.bench(&["--single-chain", "--trace", &folder.path("trace.json")]);
    assert!(table.stdout.contains("from host"), "{}", table.stderr);
    assert!(fs::read_to_string(folder.path("trace.json")).unwrap().contains("replay"));

    folder.bench(&["--shape=y=1"]).assert_refused(1, r#"the random inputs are ["x"]"#);
    folder.bench(&["--in-flight=0"]).assert_refused(2, "--in-flight");
    gpulanes(&["bench", "--in-flight=2"], &[]).assert_refused(2, "ends in .onnx");
    let indexed = Graph::default().input("x", FLOAT, "2").input("at", 7, "1");
    let indexed = Folder::with(&indexed.node("y = Gather x at").output("y").model(17));
    indexed.bench(&[]).assert_refused(1, "give it with --input");
}

#[test]
fn bench_reports_latencies_and_batches() {
    let folder = Folder::with(&two_outputs());
    for (flag, largest) in [("--max-batch=1", 1.0), ("--max-batch=4", 4.0)] {
        let report = folder.bench(&["--json", "--in-flight=16", "--lanes=1", flag]).json();
        for data in ["on_device", "from_host"] {
            let number = |name: &str| report["runs"][0][data][name].as_f64().unwrap();
            assert!(0.0 < number("median_us") && number("median_us") <= number("p99_us"));
            assert!((1.0..=largest).contains(&number("mean_batch")), "{report}");
        }
    }
    folder.bench(&["--max-batch=0"]).assert_refused(2, "--max-batch");
    gpulanes(&["bench", "--max-batch=2"], &[]).assert_refused(2, "ends in .onnx");
}

#[test]
fn bench_asks_for_a_shape_if_open_extents_of_one_are_too_small() {
    let graph = Graph::default().input("x", FLOAT, "1 1 width").floats("k", &[1, 1, 3], [1.0; 3]);
    let folder = Folder::with(&graph.node("y = Conv x k").output("y").model(17));
    folder.bench(&[]).assert_refused(1, "taken as 1; pass its shape with --shape");
    assert!(!folder.bench(&["--shape=x=1,1,2"]).stderr.contains("--shape"));
    assert!(folder.bench(&["--shape=x=1,1,3", "--json"]).json()["runs"].is_array());
}

#[test]
fn bench_profiles_a_model_by_kernel_and_by_node() {
    const NAME: &str = "\u{1b}[2J\n\"gate\"";
    let graph = Graph::default().input("x", FLOAT, "4 2").floats("w", &[2, 2], [0.5; 4]);
    let nodes = ["a = MatMul x w", &format!("{NAME} = Tanh a"), &format!("y = Softmax {NAME}")];
    let folder = Folder::with(&nodes.into_iter().fold(graph, Graph::node).output("y").model(17));

    let report = folder.bench(&["--profile", "--json"]).json();
    let (profile, fused) = (&report["profile"], &report["profile"]["by_node"][0]);
    let expected = [("a", "MatMul"), (NAME, "Tanh")]
        .map(|(name, operator)| serde_json::json!({"name": name, "operator": operator}));
    assert_eq!(fused["nodes"].as_array().unwrap(), &expected);
    assert_eq!(fused["by_kernel"][0]["op"], "linear");
    let total = profile["total_us"].as_f64().unwrap();
    for table in ["by_kernel", "by_node"] {
        let rows = profile[table].as_array().unwrap();
        let sum: f64 = rows.iter().map(|row| row["us"].as_f64().unwrap()).sum();
        assert!(rows.len() == 2 && sum > 0.0 && (sum - total).abs() < 1e-6 * total, "{profile}");
    }
    assert!(report["runs"][0]["on_device"]["latency_us"].is_f64());
    assert!(folder.bench(&["--json"]).json().get("profile").is_none());

    let table = folder.bench(&["--profile"]).stdout;
    assert!(table.contains(r#"MatMul "a" + Tanh "\u{1b}[2J\n\"gate\"""#), "{table}");
    gpulanes(&["bench", "--profile"], &[]).assert_refused(2, "ends in .onnx");
}
