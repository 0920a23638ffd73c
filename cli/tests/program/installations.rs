//! Whole and broken installations of cuDNN, made of stand-in libraries that only report a version.

use std::fs;
use std::path::Path;
use std::process::Command;

use gpulanes_tests::{Fixture, Kind, skip};
use serde_json::Value;

use crate::gpulanes;

const BINDINGS: &str = include_str!("../../../device/src/cuda/cudnn/mod.rs");
const PARTS: [&str; 7] =
    ["graph", "ops", "cnn", "adv", "engines_precompiled", "engines_runtime_compiled", "heuristic"];
const VERSION_MISMATCH: usize = 1002;

/// Builds `libcudnn.so.<major>` and its parts with the C compiler that Rust links with.
fn install(folder: &Path, major: usize, version_check: usize) {
    let names = BINDINGS.split("fn cudnn").skip(1).map(|rest| rest.split('(').next().unwrap());
    let define = |name| match name {
        "GetErrorString" => {
            r#"const char *cudnnGetErrorString() { return "MISMATCH"; }"#.to_owned()
        }
        "GetVersion" => format!("long cudnnGetVersion() {{ return {major}7701; }}"),
        "GetCudartVersion" => "long cudnnGetCudartVersion() { return 12000; }".to_owned(),
        "AdvVersionCheck" => format!("int cudnnAdvVersionCheck() {{ return {version_check}; }}"),
        _ => format!("int cudnn{name}() {{ return 0; }}"),
    };
    fs::create_dir_all(folder).unwrap();
    let (source, library) = (folder.join("cudnn.c"), folder.join(format!("libcudnn.so.{major}")));
    fs::write(&source, String::from_iter(names.chain(["GetVersion"]).map(define))).unwrap();
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    for part in PARTS {
        fs::copy(&library, folder.join(format!("libcudnn_{part}.so.{major}"))).unwrap();
    }
}

fn cudnn_with(variables: &[(&str, &Path)]) -> Value {
    let outcome = gpulanes(&["doctor", "--json", "--device=cpu"], variables);
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    outcome.json()["libraries"]["cudnn"].take()
}

#[track_caller]
fn assert_error(found: &Value, words: &[&str]) {
    let error = found["error"].as_str().unwrap_or_else(|| panic!("{found}"));
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

#[test]
fn versioned_names_load_from_a_folder_or_a_wheel() {
    for layout in ["", "lib64", "nvidia/cudnn/lib"] {
        let root = tempfile::tempdir().unwrap();
        install(&root.path().join(layout), 9, 0);
        let found = cudnn_with(&[("GPULANES_CUDA_DIR", root.path())]);
        assert_eq!(found["version"], "9.77.1", "{found}");
        assert!(
            Path::new(found["path"].as_str().unwrap())
                .ends_with(Path::new(layout).join("libcudnn.so.9"))
        );
    }
}

#[test]
fn a_broken_cudnn_is_reported_with_its_path_and_version() {
    let root = tempfile::tempdir().unwrap();
    let [mixed, old, damaged] = ["mixed", "old", "damaged"].map(|name| root.path().join(name));
    install(&mixed, 9, VERSION_MISMATCH);
    install(&old, 8, 0);
    install(&damaged, 9, 0);
    fs::write(damaged.join("libcudnn_adv.so.9"), "not a library").unwrap();
    for (folder, words) in [
        (mixed, ["mixed/libcudnn_adv.so.9", "cuDNN 9.77.1 is mixed with parts of another version"]),
        (old, ["old/libcudnn.so.8", "cuDNN 9 is needed"]),
        (damaged, ["damaged/libcudnn_adv.so.9", "pip install"]),
    ] {
        assert_error(&cudnn_with(&[("GPULANES_CUDA_DIR", &folder)]), &words);
    }
    let nowhere = root.path().join("nowhere");
    gpulanes(&["doctor"], &[("GPULANES_CUDA_DIR", &nowhere)])
        .assert_refused(1, "nowhere, does not exist");
}

#[test]
fn a_missing_cudnn_is_found_once_its_wheel_is_installed() {
    let missing = cudnn_with(&[]);
    if missing["error"].is_null() {
        return skip("this machine has a cuDNN");
    }
    assert_error(&missing, &["libcudnn.so.9 was not found in", "pip install nvidia-cudnn"]);
    let environment = tempfile::tempdir().unwrap();
    install(&environment.path().join("lib/python3.12/site-packages/nvidia/cudnn/lib"), 9, 0);
    assert_eq!(cudnn_with(&[("VIRTUAL_ENV", environment.path())])["version"], "9.77.1");
}

#[test]
fn without_a_usable_gpu_auto_says_why_and_cuda_fails() {
    let hidden = [("CUDA_VISIBLE_DEVICES", Path::new(""))];
    let auto = gpulanes(&["doctor"], &hidden);
    assert!(
        auto.status == Some(0) && auto.stdout.contains("device  cpu, because "),
        "{}",
        auto.stdout
    );
    gpulanes(&["doctor", "--device=cuda"], &hidden).assert_refused(1, "driver");
}

#[test]
fn products_work_without_cudnn_on_cuda() {
    Fixture::run(Kind::Cuda, |_| {
        let root = tempfile::tempdir().unwrap();
        install(root.path(), 8, 0);
        let workload = root.path().join("gemm.jsonl");
        fs::write(&workload, r#"{"op":"gemm","m":3,"n":4,"k":5}"#).unwrap();
        let bench = |file: &[&str]| {
            gpulanes(
                &[&["bench", "--check", "--device=cuda"], file].concat(),
                &[("GPULANES_CUDA_DIR", root.path())],
            )
        };
        assert_eq!(bench(&[workload.to_str().unwrap()]).status, Some(0));
        bench(&[]).assert_refused(1, "cuDNN 9 is needed");
    });
}
