//! A filter that has to be rearranged is copied once, and any write to the filter invalidates that
//! copy.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use gpulanes::{DType, Error, Runtime, Scope, Tensor};
use gpulanes_tests::values::{read, write};
use gpulanes_tests::{Fixture, on_every_device};

use super::ones;
use crate::failures::host_op;
use crate::refusals::refused;

on_every_device!(
    a_copy_gives_the_same_values_and_is_dropped_with_its_source,
    any_write_invalidates_a_copy,
    a_recording_reads_the_filter_itself,
    a_filter_that_keeps_changing_is_never_copied,
    a_copy_hides_no_error_of_its_source,
    a_write_on_another_thread_is_never_missed,
    copies_are_bounded_and_evicted_for_memory,
);

const SHAPE: [usize; 3] = [4, 8, 3];

/// A filter whose first axis is innermost, a layout that no device can use directly.
fn transposed_filter(scope: &Scope, [filters, channels, taps]: [usize; 3]) -> Tensor {
    ones(scope, &[taps, channels, filters]).permute([2, 1, 0]).unwrap()
}

fn convolve(scope: &Scope, x: &Tensor, w: &Tensor) -> Vec<f32> {
    read(&scope.conv(x, w).submit().unwrap())
}

fn settled_bytes(rt: &Runtime) -> usize {
    rt.flush().wait().unwrap();
    rt.stats().live_bytes
}

/// Convolves until there is a copy. Making it is postponed while the pool grows.
fn warm(rt: &Runtime, x: &Tensor, w: &Tensor) {
    let before = settled_bytes(rt);
    let is_copied = (0..10_000).any(|_| {
        convolve(rt, x, w);
        settled_bytes(rt) > before
    });
    assert!(is_copied, "{w:?} was never copied");
}

fn a_copy_gives_the_same_values_and_is_dropped_with_its_source(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().lanes(2).poison_memory(true));
    let (x, bias) = (ones(rt, &[1, 8, 5]), ones(rt, &[4]));
    let (dy, without_filter) = (ones(rt, &[1, 4, 3]), settled_bytes(rt));
    let w = transposed_filter(rt, [8, 8, 3]);
    write(rt, &w, &Vec::from_iter((0..w.len()).map(|index| index as f32)));
    let halves = [0, 4].map(|start| w.narrow(0, start, 4).unwrap());
    let results = |w: &Tensor| {
        let y = rt.conv(&x, w).bias(&bias).residual(&dy).relu();
        let sum = y.accumulate(&ones(rt, dy.shape())).submit();
        let dx = rt.conv_backward_data(&dy, w, x.shape()).submit();
        [sum, dx].map(|result| read(&result.unwrap()))
    };
    let uncopied = halves.each_ref().map(results);
    halves.iter().for_each(|half| warm(rt, &x, half));
    let with_copies = settled_bytes(rt);
    for _ in 0..4 {
        assert_eq!(halves.each_ref().map(results), uncopied);
    }
    assert_eq!(settled_bytes(rt), with_copies);
    drop((w, halves));
    assert_eq!(settled_bytes(rt), without_filter);
}

fn any_write_invalidates_a_copy(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let (x, w) = (ones(rt, &[1, 8, 3]), transposed_filter(rt, SHAPE));
    let recording = rt.record();
    recording.fill(&w, 4.0).submit().unwrap();
    let refill = recording.finish([]).submit().unwrap();
    let recording = rt.record();
    let input = recording.input(DType::F32, SHAPE, Default::default()).unwrap();
    recording.add(&input, &input).overwrite(&input).submit().unwrap();
    let double = recording.finish([]).submit().unwrap();
    let writes: [(&dyn Fn(), [f32; 4]); 5] = [
        (&|| write(rt, &w, &[2.0; 96]), [48.0; 4]),
        (&|| write(rt, &w.narrow(0, 1, 1).unwrap(), &[3.0; 24]), [48.0, 72.0, 48.0, 48.0]),
        (&|| drop(rt.replay(&refill, []).submit().unwrap()), [96.0; 4]),
        (&|| drop(rt.replay(&double, [&w]).submit().unwrap()), [192.0; 4]),
        (&|| drop(rt.copy(&w).accumulate(&w).submit().unwrap()), [384.0; 4]),
    ];
    for (write, expected) in writes {
        let without_copy = settled_bytes(rt);
        warm(rt, &x, &w);
        write();
        assert_eq!(convolve(rt, &x, &w), expected);
        assert_eq!(settled_bytes(rt), without_copy);
    }
}

fn a_recording_reads_the_filter_itself(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let (x, w) = (ones(rt, &[1, 8, 3]), transposed_filter(rt, SHAPE));
    warm(rt, &x, &w);
    let recording = rt.record();
    let outputs = [(); 5].map(|()| recording.conv(&x, &w).submit().unwrap());
    let graph = recording.finish(&outputs).submit().unwrap();
    assert_eq!(graph.tasks(), outputs.len());
    rt.fill(&w, 2.0).submit().unwrap();
    for output in rt.replay(&graph, []).submit().unwrap() {
        assert_eq!(read(&output), [48.0; 4]);
    }
}

fn a_filter_that_keeps_changing_is_never_copied(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let (x, w, dy) = (ones(rt, &[1, 8, 3]), transposed_filter(rt, SHAPE), ones(rt, &[1, 4, 1]));
    let before = settled_bytes(rt);
    for step in 0..8 {
        rt.fill(&w, step).submit().unwrap();
        assert_eq!(convolve(rt, &x, &w), [24.0 * step as f32; 4]);
        rt.conv_backward_data(&dy, &w, x.shape()).submit().unwrap();
        assert_eq!(settled_bytes(rt), before);
    }
}

fn a_copy_hides_no_error_of_its_source(fixture: &Fixture) {
    let (rt, other) = (&fixture.with_lanes(2), &fixture.with_lanes(1));
    let (x, w) = (ones(rt, &[1, 8, 3]), transposed_filter(rt, SHAPE));
    warm(rt, &x, &w);
    let inside = w.narrow(1, 0, 1).unwrap().narrow(2, 0, 1).unwrap().permute([1, 0, 2]).unwrap();
    refused(rt.conv(&x, &w).overwrite(&inside).submit(), "the output overlaps the filter");
    refused(
        other.conv(&ones(other, x.shape()), &w).submit(),
        "the filter belongs to another runtime",
    );

    let failing = host_op("broken", || Err("no luck".into()));
    rt.custom(&failing).overwrites(&w).submit().unwrap();
    for _ in 0..8 {
        let outcome = rt.conv(&x, &w).submit().unwrap().ready().wait();
        assert!(
            matches!(&outcome, Err(Error::Skipped { task, origin, .. })
                if task.name == "conv" && origin.name == "broken"),
            "{outcome:?}"
        );
    }
    rt.fill(&w, 2.0).submit().unwrap();
    assert_eq!(convolve(rt, &x, &w), [48.0; 4]);
}

/// One task negates both factors, so only a stale filter can change the product's sign.
fn a_write_on_another_thread_is_never_missed(fixture: &Fixture) {
    let rt = &fixture.with_lanes(2);
    let (x, w) = (ones(rt, &[1, 8, 3]), transposed_filter(rt, SHAPE));
    let graphs = [-1.0, 1.0].map(|value| {
        let recording = rt.record();
        for factor in [&x, &w] {
            recording.fill(factor, value).submit().unwrap();
        }
        recording.finish([]).submit().unwrap()
    });
    let is_done = AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(|| {
            for graph in graphs.iter().cycle().take_while(|_| !is_done.load(Ordering::Relaxed)) {
                rt.replay(graph, []).submit().unwrap();
                // These uses cause the copy to be made, for the other thread to find.
                (0..4).for_each(|_| assert_eq!(convolve(rt, &x, &w), [24.0; 4]));
            }
        });
        let outputs = Vec::from_iter((0..1000).map(|index| {
            let y = rt.conv(&x, &w).submit()?;
            if index % 8 == 0 { y.ready().wait().map(|()| y) } else { Ok(y) }
        }));
        is_done.store(true, Ordering::Relaxed);
        outputs.into_iter().for_each(|y| assert_eq!(read(&y.unwrap()), [24.0; 4]));
    });
}

fn copies_are_bounded_and_evicted_for_memory(fixture: &Fixture) {
    let limit = fixture.mebibytes(256);
    let rt = &fixture.runtime(Runtime::builder().lanes(1).memory_limit(limit));
    // Each filter takes 3/32 of the pool, and copies may take an eighth.
    let channels = limit / 32 / size_of::<f32>() / 256;
    let x = ones(rt, &[1, channels, 3]);
    let [first, second] = [(); 2].map(|()| transposed_filter(rt, [256, channels, 3]));
    let without_copies = settled_bytes(rt);

    warm(rt, &x, &first);
    let with_one = settled_bytes(rt);
    for _ in 0..8 {
        assert_eq!(convolve(rt, &x, &second), [3.0 * channels as f32; 256]);
    }
    assert_eq!(settled_bytes(rt), with_one);
    rt.trim().unwrap();
    assert_eq!(settled_bytes(rt), without_copies);

    warm(rt, &x, &first);
    let more_than_is_free = limit - with_one + limit / 64;
    drop(rt.empty(DType::F32, [more_than_is_free / size_of::<f32>()]).submit().unwrap());
    assert_eq!(settled_bytes(rt), without_copies);
}
