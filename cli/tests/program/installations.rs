//! Whole and broken installations of cuDNN, made of stand-in libraries.

use std::fs;
use std::path::Path;

use gpulanes_tests::{Fixture, Kind, skip};
use serde_json::Value;

use crate::gpulanes;
use crate::stand_ins::install_cudnn;

const VERSION: u32 = 97_701;
const VERSION_MISMATCH: u32 = 1002;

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
        install_cudnn(&root.path().join(layout), VERSION, &[]);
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
    install_cudnn(&mixed, VERSION, &[("cudnnAdvVersionCheck", VERSION_MISMATCH)]);
    install_cudnn(&old, 87_701, &[]);
    install_cudnn(&damaged, VERSION, &[]);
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
    install_cudnn(
        &environment.path().join("lib/python3.12/site-packages/nvidia/cudnn/lib"),
        VERSION,
        &[],
    );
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
        install_cudnn(root.path(), 87_701, &[]);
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
