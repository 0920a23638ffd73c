//! Measures what a submit costs the submitting thread once its plan exists. It needs no GPU,
//! because a submit makes no driver call.
#![allow(missing_docs, reason = "criterion's macros define public items")]

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use gpulanes::ops::CustomOp;
use gpulanes::{DType, DeviceKind, Layout, Runtime};

const BURST: u64 = 1000;

/// Times bursts of submits while the only lane is blocked, so that no worker competes for a core.
fn time(runtime: &Runtime, count: u64, submit: impl Fn()) -> Duration {
    let latch = Arc::new(Mutex::new(()));
    let watched = latch.clone();
    let hold = CustomOp::new("hold").on_cpu(move |_| {
        drop(watched.lock());
        Ok(())
    });
    let burst = |first: u64| {
        let held = latch.lock();
        runtime.custom(&hold).submit().expect("it is valid");
        let start = Instant::now();
        (first..count.min(first + BURST)).for_each(|_| submit());
        let took = start.elapsed();
        drop(held);
        runtime.flush().wait().expect("no task fails");
        took
    };
    (0..count).step_by(BURST as usize).map(burst).sum()
}

fn warm_submits(criterion: &mut Criterion) {
    let rt = &Runtime::builder().device(DeviceKind::Cpu).lanes(1).build().expect("the CPU opens");
    let new =
        |shape: &[usize]| rt.full(DType::F32, shape, 1.0).layout(Layout::ChannelsLast).submit();
    let [x, bias, matrix] =
        [&[1, 1, 1, 1][..], &[1], &[1, 1]].map(|shape| new(shape).expect("it fits"));
    let idle = CustomOp::recordable("idle").on_cpu(|_| Ok(()));
    let recording = rt.record();
    let weights = Vec::from_iter((0..100).map(|_| new(&[1]).expect("it fits")));
    let task = weights.iter().fold(recording.custom(&idle), |task, weight| task.reads(weight));
    task.submit().expect("it is recordable");
    let graph = recording.finish([&x]).submit().expect("it is valid");
    let submits: [(_, &dyn Fn() -> bool); 5] = [
        ("replay with 100 weights", &|| rt.replay(&graph, []).submit().is_ok()),
        ("conv", &|| rt.conv(&x, &x).padding([0, 0]).bias(&bias).relu().submit().is_ok()),
        ("gemm", &|| rt.gemm(&matrix, &matrix).submit().is_ok()),
        ("add", &|| rt.add(&x, &x).submit().is_ok()),
        ("custom", &|| rt.custom(&idle).updates(&bias).submit().is_ok()),
    ];
    let mut group = criterion.benchmark_group("submit");
    for (name, submit) in submits {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|count| time(rt, count, || assert!(submit())))
        });
    }
}

criterion_group!(benches, warm_submits);
criterion_main!(benches);
