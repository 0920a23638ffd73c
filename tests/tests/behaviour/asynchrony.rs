//! The futures never block an executor, and work with any executor.

use std::pin::pin;
use std::time::Duration;

use gpulanes::ops::{self, CustomOp, RnnWeights};
use gpulanes::{Completion, DType, Error, Reading, Runtime, Scope, Tensor, TrySubmitError};
use gpulanes_tests::values::{constant, is_pending, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};

on_every_device!(
    a_single_threaded_executor_keeps_running_while_futures_wait,
    planning_and_growth_happen_off_the_submitting_thread,
    an_unfinished_submit_async_submits_nothing,
    many_async_submitters_share_a_short_queue,
);

const _: () = {
    const fn is_shareable<T: Clone + Send + Sync + 'static>() {}
    const fn can_be_spawned<T: Future + Send + 'static>() {}
    is_shareable::<(Runtime, Scope, Tensor, Error, CustomOp, RnnWeights)>();
    is_shareable::<(ops::Conv, ops::Rnn, ops::Gemm, ops::Upload, ops::Read<f32>, ops::Custom)>();
    can_be_spawned::<Completion>();
    can_be_spawned::<Reading<f32>>();
};

/// The gate opens only after the ticker has run, so a future that blocked the executor would never
/// resolve.
fn a_single_threaded_executor_keeps_running_while_futures_wait(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().queue_capacity(2));
    let len = fixture.mebibytes(1024) / 4;
    let (image, gate) = (rt.full(DType::F32, [1, 1, 4], 2.0).submit().unwrap(), Gate::new(fixture));
    for _ in 0..2 {
        gate.hold(&rt, &image);
    }
    let executor = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    executor.block_on(async {
        let work = tokio::spawn(async move {
            let square = rt.conv(&image, &image).submit_async().await?;
            let large = rt.empty(DType::F32, [1, 1, len]).submit_async().await?;
            rt.fill(&large, 1.0).submit_async().await?;
            rt.add(&large, &square).overwrite(&large).submit_async().await?;
            rt.prepare_read::<f32>(&large).submit_async().await?.await
        });
        let mut ticker = tokio::time::interval(Duration::from_millis(1));
        for _ in 0..20 {
            ticker.tick().await;
        }
        assert!(!work.is_finished());
        drop(gate);
        let values = work.await.unwrap().unwrap();
        assert!(values.len() == len && values.iter().all(|&value| value == 17.0));
    });
}

fn planning_and_growth_happen_off_the_submitting_thread(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let Err(TrySubmitError::Busy(growing)) = rt.full(DType::F32, [1, 1, 4], 2.0).try_submit()
    else {
        panic!("the pool has no page yet");
    };
    let image = growing.submit().unwrap();
    // Only the simulator can hold a plan back. Elsewhere it may be ready before the submitter looks.
    let stall = fixture.simulator().map(|simulator| simulator.stall_plan());
    let square = match rt.conv(&image, &image).try_submit() {
        Err(TrySubmitError::Busy(planning)) => {
            drop(stall);
            planning.submit().unwrap()
        }
        outcome => {
            assert!(stall.is_none(), "the shape has no plan yet");
            outcome.unwrap()
        }
    };
    assert_eq!(read(&square), [16.0]);
    assert_eq!(read(&rt.conv(&image, &image).try_submit().unwrap()), [16.0]);
}

fn an_unfinished_submit_async_submits_nothing(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().queue_capacity(1));
    let (tensor, gate) = (constant(&rt, 1, 1.0), Gate::new(fixture));
    drop(rt.fill(&tensor, 2.0).submit_async());
    gate.hold(&rt, &tensor);
    assert!(is_pending(&mut pin!(rt.fill(&tensor, 3.0).submit_async())));
    drop(gate);
    rt.flush().wait().unwrap();
    assert_eq!(read(&tensor), [1.0]);
}

fn many_async_submitters_share_a_short_queue(fixture: &Fixture) {
    let rt = fixture.runtime(Runtime::builder().queue_capacity(3));
    let executor = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    let request = |number: usize| {
        let scope = rt.scope();
        executor.spawn(async move {
            let x = scope.prepare_upload([number as f32], [1]).submit_async().await?;
            let doubled = scope.add(&x, &x).submit_async().await?;
            scope.prepare_read::<f32>(&doubled).submit_async().await?.await
        })
    };
    for (number, request) in Vec::from_iter((0..200).map(request)).into_iter().enumerate() {
        assert_eq!(executor.block_on(request).unwrap().unwrap(), [2.0 * number as f32]);
    }
}

#[test]
fn the_future_of_a_submit_holds_its_builder_once() {
    let rt = Runtime::builder().device(gpulanes::DeviceKind::Cpu).lanes(1).build().unwrap();
    let image = rt.empty(DType::F32, [1, 1, 1]).submit().unwrap();
    let conv = rt.conv(&image, &image);
    let (builder, future) = (size_of_val(&conv), size_of_val(&conv.submit_async()));
    assert!(future < 2 * builder, "{future} bytes for a builder of {builder}");
}
