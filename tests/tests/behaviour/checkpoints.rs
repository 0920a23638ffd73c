//! Checkpoints round-trip, exchange with PyTorch, and lose nothing when a file is wrong.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gpulanes::ops::{Cell, RnnSpec, RnnWeights};
use gpulanes::{Checkpoint, DType, Error, Scope, Tensor};
use gpulanes_tests::values::{FLOATS, Placement, assert_close, constant, read};
use gpulanes_tests::{Fixture, on_every_device};

on_every_device!(
    every_dtype_and_view_comes_back,
    pytorchs_weights_load_by_their_names,
    a_file_of_version_1_loads,
    a_wrong_file_is_explained_and_changes_nothing,
    a_failed_save_keeps_the_earlier_file,
);

fn of(tensors: &[(&str, &Tensor)]) -> Checkpoint {
    let mut checkpoint = Checkpoint::new();
    tensors.iter().for_each(|(name, tensor)| checkpoint.insert(*name, tensor).unwrap());
    checkpoint
}

/// The bytes of a safetensors file.
fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn every_dtype_and_view_comes_back(fixture: &Fixture) {
    let (rt, folder) = (&fixture.with_lanes(2), tempfile::tempdir().unwrap());
    let (path, values) = (folder.path().join("all"), [1.0, -2.0, 3.0, 4.0, 0.0, 6.0]);
    let place = |placement: Placement, values: &[f32]| {
        let dtypes = FLOATS.into_iter().chain([DType::I64]);
        let placed =
            Vec::from_iter(dtypes.map(|dtype| placement.place(rt, dtype, &[2, 3], values)));
        let mut checkpoint = of(&[("empty", &constant(rt, 0, 0.0))]);
        for it in &placed {
            checkpoint.insert(format!("\"{}\"\n/é", it.tensor.dtype()), &it.tensor).unwrap();
        }
        (placed, checkpoint)
    };
    for (&from, &to) in Placement::ALL.iter().zip(Placement::ALL.iter().rev()) {
        place(from, &values).1.save(rt, &path).unwrap();
        let (placed, checkpoint) = place(to, &[9.0; 6]);
        checkpoint.load(rt, &path).unwrap();
        placed.iter().for_each(|it| assert_eq!(it.read(), values));
    }
    let plain = folder.path().join("plain");
    fs::write(&plain, "").unwrap();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode();
    assert_eq!((mode(&path), fs::read_dir(&folder).unwrap().count()), (mode(&plain), 2));
}

/// `fixtures/lstm_checkpoint.py` wrote the file.
fn pytorchs_weights_load_by_their_names(fixture: &Fixture) {
    // The file is built in, because GPU hosts run the tests without the source.
    let (rt, file) = (&fixture.with_lanes(2), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, include_bytes!("../../fixtures/lstm.safetensors")).unwrap();
    let spec = RnnSpec::new(Cell::Lstm, 3, 4).layers(2).bidirectional(true).projection(2);
    let empty = |shape: &[usize]| rt.empty(DType::F32, shape).submit().unwrap();
    let weights = RnnWeights::new(spec, &empty(&[spec.weight_count().unwrap()])).unwrap();
    let (x, y) = (empty(&[5, 2, 3]), empty(&[5, 2, 4]));
    let mut checkpoint = of(&[("x", &x), ("y", &y)]);
    checkpoint.insert_rnn("encoder", &weights).unwrap();
    checkpoint.load(rt, file.path()).unwrap();
    assert_close(
        &read(&rt.rnn(&x, &weights).submit().unwrap().output),
        &read(&y),
        1e-5,
        "the output",
    );
}

fn a_file_of_version_1_loads(fixture: &Fixture) {
    let (rt, folder) = (&fixture.with_lanes(1), tempfile::tempdir().unwrap());
    let (path, x) = (folder.path().join("x"), constant(rt, 1, 0.0));
    let header = r#"{"__metadata__":{"gpulanes_checkpoint":"1","format":"pt"},"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
    fs::write(&path, file(header, &2.5f32.to_le_bytes())).unwrap();
    of(&[("x", &x)]).load(rt, &path).unwrap();
    assert_eq!(read(&x), [2.5]);

    of(&[("x", &x)]).save(rt, &path).unwrap();
    assert!(
        String::from_utf8_lossy(&fs::read(&path).unwrap()).contains(r#""gpulanes_checkpoint":"1""#)
    );
}

fn a_wrong_file_is_explained_and_changes_nothing(fixture: &Fixture) {
    let (rt, folder) = (&fixture.with_lanes(1), tempfile::tempdir().unwrap());
    let (path, [a, b]) =
        (folder.path().join("model"), [1.0, 2.0].map(|value| constant(rt, 2, value)));
    let checkpoint = of(&[("a", &a), ("b", &b)]);
    let refused = |words: &str| {
        let error = checkpoint.load(rt, &path).unwrap_err();
        assert!(
            matches!(error, Error::Checkpoint { .. }) && error.to_string().contains(words),
            "{error}"
        );
        assert_eq!([read(&a), read(&b)], [[1.0; 2], [2.0; 2]]);
    };
    refused("cannot be read");
    let (zeros, longer) = (constant(rt, 2, 0.0), constant(rt, 3, 0.0));
    let halves = rt.full(DType::F16, [2], 0.0).submit().unwrap();
    for (others, words) in [
        (&[][..], r#"lacks ["b"]"#),
        (&[("b", &longer)], r#"has "b" as F32 [3], but F32 [2] is needed"#),
        (&[("b", &halves)], r#"has "b" as F16 [2], but F32 [2] is needed"#),
        (&[("b", &zeros), ("c", &zeros)], r#"has the unexpected ["c"]"#),
    ] {
        of(&[&[("a", &zeros)], others].concat()).save(rt, &path).unwrap();
        refused(words);
    }
    let whole = fs::read(&path).unwrap();
    for (bytes, words) in [
        (whole[..whole.len() - 1].to_vec(), "is not a whole safetensors file"),
        (Vec::new(), "is not a whole safetensors file"),
        (b"PK\x03\x04 as torch.save writes".into(), "is not a whole safetensors file"),
        (file(r#"{"__metadata__":{"gpulanes_checkpoint":"2"}}"#, &[]), r#"has version "2""#),
    ] {
        fs::write(&path, bytes).unwrap();
        refused(words);
    }

    fs::write(&path, whole).unwrap();
    let recording: &Scope = &rt.record();
    assert!(matches!(checkpoint.load_subset(recording, &path), Err(Error::Recording { .. })));
    checkpoint.load_subset(rt, &path).unwrap();
    assert_eq!(read(&b), [0.0; 2]);
    for name in ["a", "__metadata__"] {
        assert!(checkpoint.clone().insert(name, &a).unwrap_err().to_string().contains("is taken"));
    }
}

fn a_failed_save_keeps_the_earlier_file(fixture: &Fixture) {
    let (rt, folder) = (&fixture.with_lanes(1), tempfile::tempdir().unwrap());
    let (path, x) = (folder.path().join("model"), constant(rt, 2, 1.0));
    of(&[("x", &x)]).save(rt, &path).unwrap();
    let earlier = fs::read(&path).unwrap();
    let unwritten = rt.empty(DType::F32, [2]).submit().unwrap();
    assert!(matches!(of(&[("x", &unwritten)]).save(rt, &path), Err(Error::NeverWritten { .. })));
    for wrong in [folder.path().join("missing/model"), folder.path().into()] {
        let error = of(&[("x", &x)]).save(rt, wrong).unwrap_err();
        assert!(error.to_string().contains("cannot be written"), "{error}");
    }
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (earlier, 1));
}
