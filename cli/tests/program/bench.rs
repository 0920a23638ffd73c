//! `gpulanes bench`.

use std::collections::BTreeSet;
use std::fs;

use gpulanes_tests::{Fixture, Kind};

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
    Fixture::run(Kind::Cuda, |_| check_the_built_in_workload("cuda:0"));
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
    for flag in [
        "--lanes=0",
        "--lanes=1,x",
        "--dtype=f64",
        "--device=tpu",
        "--rounds=0",
        "--fast",
        "--tune=speed",
        "--tuning-cache=file",
    ] {
        gpulanes(&["bench", flag], &[]).assert_refused(2, flag.split('=').next().unwrap());
    }
}

fn replay_and_trace(device: &str) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.json");
    fs::write(&path, "x".repeat(1 << 22)).unwrap();
    for (mode, names) in [("--graph", &["replay"][..]), ("--rounds=1", &["conv", "gemm", "rnn"])] {
        let flags =
            ["bench", "--check", "--json", "--lanes=2", "--dtype=f16", mode, "--device", device];
        let outcome = gpulanes(&[&flags[..], &["--trace", path.to_str().unwrap()]].concat(), &[]);
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        let overlap = outcome.json()["runs"][0]["workload"]["overlap"].as_f64();
        assert!(
            overlap.map_or(mode == "--graph", |overlap| (1.0..=2.0).contains(&overlap)),
            "{overlap:?}"
        );
        let trace: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let tasks =
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
        assert_eq!(
            Vec::from_iter(BTreeSet::from_iter(tasks.map(|task| task["name"].as_str().unwrap()))),
            names
        );
    }
}

#[test]
fn graphs_pass_the_check_and_traces_are_written_on_the_cpu() {
    replay_and_trace("cpu");
}

#[test]
fn graphs_pass_the_check_and_traces_are_written_on_cuda() {
    Fixture::run(Kind::Cuda, |_| replay_and_trace("cuda"));
}

#[test]
fn a_trace_is_refused_where_it_cannot_or_must_not_go() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tasks.jsonl");
    fs::write(&path, GEMM).unwrap();
    let name = path.to_str().unwrap();
    gpulanes(&["bench", name, "--trace", name], &[]).assert_refused(1, "is the workload");
    gpulanes(&["bench", name, "--trace", &format!("{name}/out")], &[])
        .assert_refused(1, "cannot be written");
    assert_eq!(fs::read_to_string(&path).unwrap(), GEMM);
}

#[test]
fn a_second_process_runs_no_trials_on_cuda() {
    Fixture::run(Kind::Cuda, |_| {
        let folder = tempfile::tempdir().unwrap();
        let trials = |objective| {
            let flags = [
                "bench",
                "--check",
                "--json",
                "--rounds=1",
                "--lanes=2",
                "--dtype=f16",
                "--device=cuda",
                objective,
            ];
            let outcome = gpulanes(&flags, &[("XDG_CACHE_HOME", folder.path())]);
            assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
            (
                outcome.json()["runs"][0]["tuning_trials"].as_u64().unwrap() > 0,
                outcome.stderr.contains("is ignored"),
            )
        };
        assert_eq!(trials("--tune=throughput"), (true, false));
        assert_eq!(trials("--tune=throughput"), (false, false));
        assert_eq!(trials("--tune=latency"), (true, false));
        fs::write(folder.path().join("gpulanes/tuning-v1.json"), "{\"version\": 1, \"cho").unwrap();
        assert_eq!(trials("--tune=latency"), (true, true));
    });
}
