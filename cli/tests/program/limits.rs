//! Limits on memory: the program's flag and the system's.

use std::fs;
use std::process::Command;

use crate::stand_ins::{Driver, Machine};
use crate::{gpulanes, program, run};

#[test]
fn the_memory_limit_is_in_bytes_or_has_a_unit() {
    for (size, bytes) in [
        ("4194304", 4u64 << 20),
        ("4194304B", 4 << 20),
        ("64MiB", 64 << 20),
        ("64mib", 64 << 20),
        ("64Mi", 64 << 20),
        (" 1.5 GiB ", 3 << 29),
        ("2GB", 2_000_000_000),
        ("2g", 2_000_000_000),
        ("512M", 512_000_000),
    ] {
        let report = gpulanes(&["doctor", "--json", "--device=cpu", "--memory-limit", size], &[]);
        // The limit is rounded down to whole pages.
        assert_eq!(report.json()["memory_limit_bytes"], bytes >> 16 << 16, "{size}");
    }
    for size in ["", "0", "lots", "-1", "4 parsecs", "1,5GB", "80%"] {
        gpulanes(&["doctor", &format!("--memory-limit={size}")], &[])
            .assert_refused(2, "write a positive size");
    }
    gpulanes(&["doctor", "--memory-limit=1KiB"], &[]).assert_refused(1, "less than one page");
    gpulanes(&["doctor", "--memory-limit=9PB"], &[]).assert_refused(1, "is not between 1 and");
}

#[test]
fn a_workload_obeys_the_memory_limit() {
    let folder = tempfile::tempdir().unwrap();
    let workload = folder.path().join("gemm.jsonl");
    fs::write(&workload, r#"{"op":"gemm","m":2048,"n":2048,"k":1}"#).unwrap();
    gpulanes(&["bench", workload.to_str().unwrap(), "--memory-limit=8MiB"], &[])
        .assert_refused(1, "the limit is 8388608");
}

#[test]
fn a_limit_on_addresses_gives_a_smaller_pool() {
    let machine = Machine::with(Driver::USUAL);
    fs::write(machine.path("gemm.jsonl"), r#"{"op":"gemm","m":512,"n":512,"k":1}"#).unwrap();
    let in_two_gibibytes = |arguments: String| {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -v 2097152 && exec "$0" "$@""#]).arg(program().get_program());
        run(machine.host(shell.args(arguments.split(' '))))
    };
    for device in ["cpu", "cuda"] {
        let doctor = |flags| in_two_gibibytes(format!("doctor --json --device={device}{flags}"));
        let limit = doctor("").json()["memory_limit_bytes"].as_u64().unwrap();
        assert!((256 << 20..512 << 20).contains(&limit), "{limit}");
        let (fitting, lowered) = (doctor(" --memory-limit=200MiB"), doctor(" --memory-limit=8GiB"));
        assert_eq!(fitting.json()["memory_limit_bytes"], 200 << 20);
        assert!(
            !fitting.stderr.contains("ulimit") && lowered.stderr.contains("`ulimit -v` lowers")
        );
        let bench = in_two_gibibytes(format!("bench gemm.jsonl --device={device} --rounds=1"));
        assert_eq!(bench.status, Some(0), "{}", bench.stderr);
    }
}
