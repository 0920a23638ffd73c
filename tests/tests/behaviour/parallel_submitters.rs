//! Threads admit tasks at the same time, and still agree on their order, their memory and the queue's limit.

use std::sync::Barrier;
use std::thread;

use gpulanes::{DType, Runtime, Tensor, TrySubmitError};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};

on_every_device!(
    racing_updates_of_shared_tensors_all_count,
    a_write_of_weights_follows_the_reads_of_every_thread,
    a_write_follows_a_task_that_read_one_part_of_weights_and_wrote_another,
    racing_readers_see_whole_writes_in_order,
    a_block_is_not_reused_while_another_threads_task_reads_it,
    the_blocks_that_threads_have_cached_go_to_a_large_request,
    threads_together_fill_the_queue_exactly,
);

const THREADS: usize = 6;
const LEN: usize = 64;

/// Runs `body` on several threads that start together, and returns their results.
fn on_threads<T: Send>(body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, body) = (&Barrier::new(THREADS), &body);
    thread::scope(|scope| {
        let spawn = |index| {
            scope.spawn(move || {
                start.wait();
                body(index)
            })
        };
        Vec::from_iter((0..THREADS).map(spawn)).into_iter().map(|it| it.join().unwrap()).collect()
    })
}

/// Some tasks read one sum and write the other, and some do the opposite, so a cycle would hang.
fn racing_updates_of_shared_tensors_all_count(fixture: &Fixture) {
    const ROUNDS: usize = 300;
    let rt = fixture.with_lanes(4);
    let (one, sums) = (constant(&rt, LEN, 1.0), [0.0; 2].map(|zero| constant(&rt, LEN, zero)));
    on_threads(|index| {
        for round in 0..ROUNDS {
            let [own, other] = [0, 1].map(|offset| &sums[(index + round + offset) % 2]);
            let zero = rt.sub(other, other).submit().unwrap();
            rt.add(&one, &zero).accumulate(own).submit().unwrap();
            rt.sub(other, other).accumulate(own).submit().unwrap();
        }
    });
    for sum in &sums {
        assert_eq!(read(sum), [(THREADS * ROUNDS / 2) as f32; LEN]);
    }
}

fn a_write_of_weights_follows_the_reads_of_every_thread(fixture: &Fixture) {
    let rt = fixture.with_lanes(4);
    let (weights, input) = (constant(&rt, LEN, 0.0), constant(&rt, LEN / 2, 0.0));
    let half = weights.narrow(0, 0, LEN / 2).unwrap();
    read(&rt.add(&input, &half).submit().unwrap());
    for round in 0..4 {
        let gate = Gate::without_kernel(fixture);
        gate.hold(&rt, &input);
        let sums = on_threads(|_| Vec::from_iter((0..20).map(|_| rt.add(&input, &half).submit())));
        rt.fill(if round % 2 == 0 { &weights } else { &half }, f64::from(round + 1))
            .submit()
            .unwrap();
        assert!(!half.ready().is_finished());
        drop(gate);
        assert!(sums.into_iter().flatten().all(|it| read(&it.unwrap()) == [round as f32; LEN / 2]));
    }
}

fn a_write_follows_a_task_that_read_one_part_of_weights_and_wrote_another(fixture: &Fixture) {
    let rt = fixture.with_lanes(4);
    let (weights, zeros) = (constant(&rt, 2 * LEN, 1.0), constant(&rt, LEN, 0.0));
    let [first, second] = [0, LEN].map(|start| weights.narrow(0, start, LEN).unwrap());
    rt.fill(&first, 1.0).submit().unwrap();
    rt.add(&first, &zeros).overwrite(&second).submit().unwrap();
    for _ in 0..4 {
        on_threads(|_| read(&rt.add(&first, &zeros).submit().unwrap()));
    }
    let gate = Gate::without_kernel(fixture);
    gate.hold(&rt, &zeros);
    rt.add(&first, &zeros).overwrite(&second).submit().unwrap();
    rt.fill(&first, 2.0).submit().unwrap();
    read(&constant(&rt, LEN, 3.0));
    assert!(!first.ready().is_finished());
    drop(gate);
    assert_eq!(read(&second), [1.0; LEN]);
}

fn racing_readers_see_whole_writes_in_order(fixture: &Fixture) {
    const WRITES: usize = 100;
    let rt = fixture.with_lanes(4);
    let weights = constant(&rt, 16 * LEN, 0.0);
    on_threads(|index| {
        let copy = |step: usize| {
            if index == 0 && step.is_multiple_of(4) {
                rt.fill(&weights, step as f64).submit().unwrap();
            }
            rt.copy(&weights).submit().unwrap()
        };
        let copies = Vec::from_iter((0..4 * WRITES).map(copy));
        let seen = Vec::from_iter(copies.iter().map(read));
        assert!(seen.iter().all(|values| values.iter().all(|value| *value == values[0])));
        assert!(seen.is_sorted_by_key(|values| values[0]));
    });
}

fn a_block_is_not_reused_while_another_threads_task_reads_it(fixture: &Fixture) {
    let rt = fixture.with_lanes(4);
    let (zeros, gate) = (constant(&rt, LEN, 0.0), Gate::without_kernel(fixture));
    read(&rt.add(&zeros, &zeros).submit().unwrap());
    gate.hold(&rt, &zeros);
    let sums = Vec::from_iter((0..30).map(|round| {
        let input = constant(&rt, LEN, round as f32);
        let elsewhere = || rt.add(&input, &zeros).submit().unwrap();
        let sum = thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        // The task that follows this read could take the block if the other reader were overlooked.
        let copy: Tensor = rt.add(&input, &input).submit().unwrap();
        drop(input);
        rt.add(&copy, &copy).submit().unwrap().ready().wait().unwrap();
        sum
    }));
    drop(gate);
    for (round, sum) in sums.iter().enumerate() {
        assert_eq!(read(sum), [round as f32; LEN]);
    }
}

fn the_blocks_that_threads_have_cached_go_to_a_large_request(fixture: &Fixture) {
    let limit = fixture.mebibytes(64);
    let rt = fixture.runtime(Runtime::builder().lanes(2).memory_limit(limit));
    on_threads(|_| (0..50).for_each(|_| constant(&rt, LEN, 1.0).ready().wait().unwrap()));
    rt.full(DType::F32, [limit / 4], 1.0).submit().unwrap().ready().wait().unwrap();
    assert_eq!(rt.stats().live_bytes, 0);
}

fn threads_together_fill_the_queue_exactly(fixture: &Fixture) {
    const CAPACITY: usize = 300;
    let rt = fixture.runtime(Runtime::builder().lanes(2).queue_capacity(CAPACITY));
    let (input, gate) = (constant(&rt, LEN, 1.0), Gate::without_kernel(fixture));
    let outputs = [(); THREADS].map(|()| rt.add(&input, &input).submit().unwrap());
    rt.add(&input, &input).overwrite(&outputs[0]).submit().unwrap();
    rt.flush().wait().unwrap();
    gate.hold(&rt, &input);
    let counts = on_threads(|index| {
        let submit = || match rt.add(&input, &input).overwrite(&outputs[index]).try_submit() {
            Err(TrySubmitError::Busy(_)) => None,
            outcome => Some(outcome.unwrap()),
        };
        std::iter::from_fn(submit).count()
    });
    assert_eq!(counts.iter().sum::<usize>(), CAPACITY - 1);
}
