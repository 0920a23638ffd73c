//! `gpulanes bench`.

use std::fs;

use gpulanes_tests::{Bed, Kind};

use crate::{Outcome, gpulanes};

const GEMM: &str = r#"{"op":"gemm","m":3,"n":4,"k":5}"#;

fn bench(workload: &str, flags: &[&str]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tasks.jsonl");
    fs::write(&path, workload).unwrap();
    gpulanes(&[&["bench", path.to_str().unwrap(), "--rounds=1"], flags].concat(), &[])
}

fn check_the_built_in_workload(device: &str) {
    for dtype in ["f32", "tf32", "f16", "bf16"] {
        let flags = [
            "bench",
            "--check",
            "--json",
            "--rounds=1",
            "--lanes=2",
            "--device",
            device,
            "--dtype",
            dtype,
        ];
        let outcome = gpulanes(&flags, &[]);
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        let report = outcome.json();
        assert!(report["device"]["kind"] == device && report["dtype"] == dtype);
        let rows = report["runs"][0]["rows"].as_array().unwrap();
        assert!(
            rows.len() == 10
                && rows.iter().all(|row| row["check"]["compared"].as_u64() > Some(1000))
        );
    }
}

#[test]
fn the_built_in_workload_passes_its_check_on_the_cpu() {
    check_the_built_in_workload("cpu");
}

#[test]
fn the_built_in_workload_passes_its_check_on_cuda() {
    Bed::run(Kind::Cuda, |_| check_the_built_in_workload("cuda:0"));
}

#[test]
fn the_table_has_each_row_for_each_lane_count() {
    let empty = r#"{"op":"rnn","cell":"gru","hidden":2,"batch":0,"steps":3}"#;
    let outcome = bench(&format!("\u{feff}{GEMM}\r\n\r\n{empty}\r\n"), &["--lanes=1,3", "--check"]);
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    assert!(outcome.stderr.starts_with("device: c"), "{}", outcome.stderr);
    let starts: Vec<_> =
        outcome.stdout.lines().map(|line| line.split_whitespace().next().unwrap()).collect();
    assert_eq!(starts, ["line", "1", "1", "3", "3", "all", "all"]);
}

#[test]
fn a_bad_workload_is_a_failure_that_names_its_line() {
    for (line, words) in [
        ("gemm 3 4 5", "line 2: this is not a JSON object"),
        (
            r#"{"op":"conv","input":[1,3,4,4],"filter":[2,2,1,1]}"#,
            "line 2: conv: input [1, 3, 4, 4]",
        ),
        (r#"{"op":"conv","input":[],"filter":[],"bias":true}"#, "line 2: conv: input []"),
        (r#"{"op":"rnn","cell":"gru","hidden":0,"batch":1,"steps":1}"#, "line 2: rnn weights"),
        (r#"{"op":"gemm","m":18446744073709551615,"n":9,"k":9}"#, "line 2: empty: the size of"),
        (r#"{"op":"gemm","m":9999999,"n":9999999,"k":0}"#, "line 2: out of memory"),
    ] {
        bench(&format!("{GEMM}\n{line}"), &["--device=cpu"]).assert_refused(1, words);
    }
    gpulanes(&["bench", "no-such.jsonl"], &[]).assert_refused(1, "no-such.jsonl cannot be read");
    bench(GEMM, &["--device=cuda:99"]).assert_refused(1, "driver");
}

#[test]
fn a_bad_flag_is_bad_usage() {
    for flag in ["--lanes=0", "--lanes=1,x", "--dtype=f64", "--device=tpu", "--rounds=0", "--fast"]
    {
        gpulanes(&["bench", flag], &[]).assert_refused(2, flag.split('=').next().unwrap());
    }
}
