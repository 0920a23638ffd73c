//! The copies into and out of a graph, from tensors and from ordinary or pinned memory on the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpulanes::ops::{HostReplay, HostReplayed, ReplayInput};
use gpulanes::{DType, Error, Graph, Layout, Pinned, Reading, Runtime, Scope, Tensor};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};

use crate::refusals::refused;

on_every_device!(
    transfers_in_any_layout_are_part_of_one_task,
    any_number_of_operands_in_any_layouts_arrive,
    replays_in_flight_keep_their_own_data,
    a_replay_that_is_skipped_fails_its_readings,
    wrong_host_operands_are_refused,
    pinned_data_is_read_from_any_offset,
);

fn bytes_of(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

fn from_host(values: &[f32]) -> ReplayInput {
    ReplayInput::from_bytes(bytes_of(values))
}

fn counting(first: usize, len: usize) -> Vec<f32> {
    (first..first + len).map(|it| it as f32).collect()
}

#[track_caller]
fn assert_reads(reading: Reading<u8>, expected: impl IntoIterator<Item = f32>) {
    assert!(reading.wait().unwrap() == bytes_of(&Vec::from_iter(expected)));
}

fn doubler(scope: &Scope, len: usize) -> Graph {
    let recording = scope.record();
    let x = recording.input(DType::F32, [len], Layout::RowMajor).unwrap();
    let y = recording.add(&x, &x).submit().unwrap();
    recording.finish([&y]).submit().unwrap()
}

fn transfers_in_any_layout_are_part_of_one_task(fixture: &Fixture) {
    const SHAPE: [usize; 4] = [2, 3, 5, 7];
    let rt = fixture.runtime(Runtime::builder().poison_memory(true));
    let (recording, bound) = (rt.record(), constant(&rt, 3, 9.0));
    let [x, y] =
        [(); 2].map(|()| recording.input(DType::F32, SHAPE, Layout::ChannelsLast).unwrap());
    let empty = recording.input(DType::F32, [0], Layout::RowMajor).unwrap();
    recording.add(&x, &y).overwrite(&x).submit().unwrap();
    let odd = x.slice(3, 1..7, 2).unwrap();
    let graph = recording.finish([&x, &odd, &empty, &bound, &x]).submit().unwrap();
    let y = rt.full(DType::F32, SHAPE, 1.0).submit().unwrap();
    rt.flush().wait().unwrap();

    let tasks = || {
        let stats = rt.stats();
        [stats.lanes, stats.copy_lanes].map(|lanes| lanes.iter().map(|it| it.tasks).sum::<u64>())
    };
    for first in [0, 1000] {
        let (before, sums) = (tasks(), counting(first + 1, 210));
        let inputs = [from_host(&counting(first, 210)), y.clone().into(), from_host(&[])];
        let HostReplayed { tensors, readings, completion, .. } =
            rt.host_replay(&graph, inputs, [3, 0, 2, 1, 0]).submit().unwrap();
        completion.wait().unwrap();
        assert_eq!(tasks(), [before[0] + 1, before[1]]);
        let odd = sums.chunks(7).flat_map(|row| [row[1], row[3], row[5]]).collect();
        assert_eq!((tensors.len(), readings.len()), (1, 4));
        for (reading, expected) in
            readings.into_iter().zip([sums.clone(), odd, vec![], vec![9.0; 3]])
        {
            assert_reads(reading, expected);
        }
        assert_eq!(read(&tensors[0]), sums);
    }
}

/// These are more rows, and more layouts, than one copy kernel takes.
fn any_number_of_operands_in_any_layouts_arrive(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    for count in [1, 8, 9, 300] {
        let (recording, shape) = (rt.record(), |at: usize| [1, 2 + at % 3, 1 + at % 5, 4]);
        let declare = |at| recording.input(DType::F32, shape(at), Layout::ChannelsLast).unwrap();
        let declared = Vec::from_iter((0..count).map(declare));
        let graph = recording.finish(&declared).submit().unwrap();
        for round in 0..3 {
            let values = |at| counting(100 * at + round, shape(at).iter().product());
            let input = |at: usize| match (at + round) % 3 {
                0 => from_host(&values(at)),
                1 => rt.upload(values(at), shape(at)).unwrap().into(),
                _ => {
                    let upload = rt.prepare_upload(values(at), shape(at));
                    upload.layout(Layout::ChannelsLast).submit().unwrap().into()
                }
            };
            let even = (0..count).step_by(2);
            let done =
                rt.host_replay(&graph, (0..count).map(input), even.clone()).submit().unwrap();
            even.zip(done.readings).for_each(|(at, reading)| assert_reads(reading, values(at)));
            let odd = (1..count).step_by(2).map(values);
            assert_eq!(Vec::from_iter(done.tensors.iter().map(read)), Vec::from_iter(odd));
        }
    }
}

/// A lane's staging memory holds only a few of these at once.
fn replays_in_flight_keep_their_own_data(fixture: &Fixture) {
    for (lanes, len) in [(1, 100_001), (4, HostReplay::MAX_BYTES / 8)] {
        let (rt, order) = (fixture.with_lanes(lanes), gpulanes::Token::new());
        let (graph, chain) = (doubler(&rt, len), rt.writing(&order));
        let submit = |first: usize| {
            let scope: &Scope = if first < 12 { &chain } else { &rt };
            scope.host_replay(&graph, [from_host(&counting(first, len))], [0]).submit().unwrap()
        };
        for (first, mut done) in Vec::from_iter((0..24).map(submit)).into_iter().enumerate() {
            assert_reads(done.readings.remove(0), counting(first, len).iter().map(|it| 2.0 * it));
        }
    }
}

fn a_replay_that_is_skipped_fails_its_readings(fixture: &Fixture) {
    struct Shrinks(Arc<AtomicBool>);
    impl AsRef<[u8]> for Shrinks {
        fn as_ref(&self) -> &[u8] {
            &[0; 4][..if self.0.load(Ordering::SeqCst) { 2 } else { 4 }]
        }
    }
    let rt = fixture.with_lanes(2);
    let (graph, scope, has_shrunk) =
        (doubler(&rt, 1), rt.scope(), Arc::new(AtomicBool::new(false)));
    let gate = Gate::without_kernel(fixture);
    gate.occupy(&rt);
    let submit = |scope: &Scope, input| {
        scope.host_replay(&graph, [input], [0]).submit().unwrap().readings.remove(0)
    };
    let cancelled = submit(&scope, from_host(&[1.0]));
    let changed = submit(&rt, ReplayInput::from_bytes(Shrinks(has_shrunk.clone())));
    let good = submit(&rt, from_host(&[2.0]));
    scope.cancel();
    has_shrunk.store(true, Ordering::SeqCst);
    drop(gate);
    assert!(matches!(cancelled.wait(), Err(Error::Cancelled { .. })));
    refused(changed.wait(), "its data changed from 4 to 2 bytes");
    assert_reads(good, [4.0]);
}

fn wrong_host_operands_are_refused(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let (graph, len) = (doubler(&rt, 2), HostReplay::MAX_BYTES / 8 + 1);
    let replay = |input, read| rt.host_replay(&graph, [input], [read]).submit();
    refused(replay(from_host(&[1.0]), 0), "input 0 has 4 bytes, but f32 [2] takes 8");
    refused(replay(constant(&rt, 3, 1.0).into(), 0), "input 0 is [3], but [2] is needed");
    refused(replay(from_host(&[1.0; 2]), 1), "has 1 output(s), so none has index 1");
    refused(rt.host_replay(&graph, [], []).submit(), "has 1 input(s), but got 0");
    let large = rt.host_replay(&doubler(&rt, len), [from_host(&counting(0, len))], [0]);
    refused(large.submit(), "the bytes to and from the host");
    refused(rt.pinned::<f64>(usize::MAX / 4), "cannot pin memory");
}

fn pinned_data_is_read_from_any_offset(fixture: &Fixture) {
    /// So many bytes of the elements, from this byte on.
    struct Part(Pinned<f32>, usize, usize);
    impl AsRef<[u8]> for Part {
        fn as_ref(&self) -> &[u8] {
            &bytemuck::cast_slice(&self.0)[self.1..][..self.2]
        }
    }
    let rt = fixture.with_lanes(2);
    let part = |offset: usize, values: &[f32]| {
        let (mut pinned, bytes) = (rt.pinned::<f32>(values.len() + 4).unwrap(), bytes_of(values));
        bytemuck::cast_slice_mut(&mut pinned)[offset..][..bytes.len()].copy_from_slice(&bytes);
        Part(pinned, offset, bytes.len())
    };
    let (graph, small, large) = (doubler(&rt, 12), counting(0, 12), counting(0, 3 << 18));
    for offset in [0, 1, 4, 16] {
        let input = ReplayInput::from_bytes(part(offset, &small));
        let mut done = rt.host_replay(&graph, [input], [0]).submit().unwrap();
        let upload = |layout| -> Tensor {
            let data = part(offset, &large);
            let upload = rt.prepare_upload_bytes(data, DType::F32, [1, 3, 512, 512]);
            upload.layout(layout).submit().unwrap()
        };
        assert!(
            [Layout::RowMajor, Layout::ChannelsLast].map(upload).iter().all(|it| read(it) == large)
        );
        assert_reads(done.readings.remove(0), small.iter().map(|it| 2.0 * it));
    }

    let mut kept = rt.pinned::<i64>(3).unwrap();
    assert!(rt.pinned::<f32>(0).unwrap().is_empty());
    for len in [0, 33, (1 << 20) + 7] {
        let bytes = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
        assert!(*rt.pinned_copy(&bytes).unwrap() == bytes);
    }
    rt.trim().unwrap();
    rt.shutdown(None).unwrap();
    kept.copy_from_slice(&[1, 2, 3]);
    assert_eq!(kept[..], [1, 2, 3]);
    assert!(matches!(rt.pinned::<f32>(1), Err(Error::ShutDown)));
}
