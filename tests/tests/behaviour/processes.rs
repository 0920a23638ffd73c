//! Tests that need a process to themselves: how it exits, how its memory grows, and when its
//! threads sleep.
//!
//! Each test runs itself again in a child process, which does the work.

use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, thread};

use gpulanes::{DType, Layout, Priority, Runtime};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{
    Fixture, Gate, Kind, REACHED_THE_END, check_forked_child, cudnn_leak_per_handle,
    in_child_process, on_every_device, skip, wait_until,
};

on_every_device!(
    exit_with_work_queued_succeeds,
    any_thread_may_exit,
    a_runtime_may_stay_in_a_static,
    a_forked_child_is_refused_and_exits,
    creating_and_dropping_runtimes_does_not_grow_memory,
    unawaited_products_do_not_grow_memory,
    distinct_shapes_do_not_grow_memory,
    an_idle_runtime_sleeps,
    an_urgent_lane_stays_awake_under_load_and_no_longer,
);

/// How long the tests watch a thread. It is far longer than any worker spins.
const INTERVAL: Duration = Duration::from_millis(100);

fn status(path: &str, field: &str) -> usize {
    let status = fs::read_to_string(path).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim_end_matches("kB").trim().parse().unwrap()
}

fn resident_mebibytes() -> usize {
    status("/proc/self/status", "VmRSS:") >> 10
}

/// The folders in /proc of the runtime's threads.
fn runtime_threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let is_ours = |task: &std::path::PathBuf| {
        fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("gpulanes-"))
    };
    tasks.filter(is_ours).map(|task| task.display().to_string()).collect()
}

fn queue_work(rt: &Runtime) {
    let x = rt.full(DType::F32, [4, 16, 32, 32], 0.0).submit().unwrap();
    let w = rt.full(DType::F32, [16, 16, 3, 3], 0.0).submit().unwrap();
    for _ in 0..500 {
        let matrix = rt.conv(&x, &w).submit().unwrap().reshape([64, 900]).unwrap();
        rt.gemm(&matrix, &matrix).transpose_b().submit().unwrap();
    }
}

fn exit_with_work_queued_succeeds(fixture: &Fixture) {
    in_child_process(|| {
        let rt = fixture.unowned_runtime(Runtime::builder().lanes(8));
        queue_work(&rt);
        println!("{REACHED_THE_END}");
        std::process::exit(0);
    });
}

fn any_thread_may_exit(fixture: &Fixture) {
    in_child_process(|| {
        let rt = fixture.unowned_runtime(Runtime::builder().lanes(8));
        queue_work(&rt);
        rt.flush().wait().unwrap();
        queue_work(&rt);
        println!("{REACHED_THE_END}");
        thread::spawn(|| std::process::exit(0)).join().unwrap();
    });
}

fn a_runtime_may_stay_in_a_static(fixture: &Fixture) {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    in_child_process(|| {
        queue_work(RUNTIME.get_or_init(|| fixture.unowned_runtime(Runtime::builder())));
        // This runtime is still shutting down as the process ends.
        queue_work(&fixture.unowned_runtime(Runtime::builder()));
    });
}

fn a_forked_child_is_refused_and_exits(fixture: &Fixture) {
    in_child_process(|| {
        let rt = fixture.unowned_runtime(Runtime::builder().lanes(2));
        let x = rt.full(DType::F32, [2], 3.0).submit().unwrap();
        check_forked_child(rt, || {});
        assert_eq!(read(&x), [3.0, 3.0]);
    });
}

/// Runs `step` `count` times, and allows memory to grow only during the first quarter.
fn assert_no_growth(count: usize, max_mebibytes: usize, mut step: impl FnMut(usize)) {
    (0..count / 4).for_each(&mut step);
    let before = resident_mebibytes();
    (count / 4..count).for_each(step);
    let after = resident_mebibytes();
    assert!(after <= before + max_mebibytes, "memory grew from {before} to {after} MiB");
}

fn creating_and_dropping_runtimes_does_not_grow_memory(fixture: &Fixture) {
    in_child_process(|| {
        let free_on_gpu = || {
            (fixture.kind == Kind::Cuda).then(|| cudarc::driver::result::mem_get_info().unwrap().0)
        };
        let _context =
            (fixture.kind == Kind::Cuda).then(|| cudarc::driver::CudaContext::new(0).unwrap());
        let await_threads = || wait_until(|| runtime_threads().is_empty());
        drop(fixture.unowned_runtime(Runtime::builder().lanes(1)));
        await_threads();
        // Each of the 150 runtimes that count has five cuDNN handles: two for its lanes, one to capture
        // graphs and two to make plans.
        let cudnn_loses =
            if fixture.kind == Kind::Cuda { 150 * 5 * cudnn_leak_per_handle() } else { 0 };
        let mut free_early = None;
        assert_no_growth(200, 8 + (cudnn_loses >> 20), |round| {
            let rt = fixture.unowned_runtime(Runtime::builder().lanes(2));
            let x = rt.full(DType::F32, [1, 1, 1 << 18], 2.0).submit().unwrap();
            let y =
                rt.conv(&x.narrow(2, 0, 1).unwrap(), &x.narrow(2, 0, 1).unwrap()).submit().unwrap();
            assert_eq!(read(&y), [4.0]);
            drop((rt, x, y));
            await_threads();
            if round == 10 {
                free_early = free_on_gpu();
            }
        });
        assert!(free_on_gpu().map(|free| free + (16 << 20)) >= free_early);
    });
}

fn unawaited_products_do_not_grow_memory(fixture: &Fixture) {
    in_child_process(|| {
        let rt = fixture.with_lanes(4);
        let a = rt.full(DType::F32, [16, 16], 1.0).submit().unwrap();
        assert_no_growth(100_000, 8, |_| drop(rt.gemm(&a, &a).submit().unwrap()));
        assert!(rt.stats().peak_reserved_bytes <= 4 << 20, "{:?}", rt.stats());
    });
}

fn distinct_shapes_do_not_grow_memory(fixture: &Fixture) {
    in_child_process(|| {
        let rt = fixture.runtime(Runtime::builder().lanes(2).plan_limit(256).queue_capacity(64));
        let ones =
            |shape| rt.full(DType::F16, shape, 1.0).layout(Layout::ChannelsLast).submit().unwrap();
        let (w, canvas) = (ones([8, 8, 1, 1]), ones([1, 8, 100, 200]));
        assert_no_growth(20_000, fixture.scale(4, 64), |index| {
            // Every quarter of the run has shapes of every size, so that all kernels are loaded in
            // the first quarter.
            let (height, width) = (1 + index % 100, 1 + (index / 100 % 50) * 4 + index / 5000);
            // On other devices than a GPU there is only planning to test, so the batch is empty.
            let x = canvas.narrow(0, 0, fixture.scale(0, 1)).unwrap();
            let x = x.narrow(2, 0, height).unwrap().narrow(3, 0, width).unwrap();
            rt.conv(&x, &w).submit().unwrap();
        });
        rt.flush().wait().unwrap();
        assert_eq!(rt.stats().plans.entries, 256);
    });
}

fn is_asleep(thread: &str) -> bool {
    fs::read_to_string(format!("{thread}/status")).unwrap().contains("State:\tS")
}

/// Waits for an interval in which no thread of the runtime is scheduled at all.
fn assert_all_fall_asleep(threads: usize) {
    let activity = || {
        let of_thread = |thread: &String| {
            is_asleep(thread)
                .then(|| status(&format!("{thread}/status"), "voluntary_ctxt_switches:"))
        };
        runtime_threads().iter().map(of_thread).collect::<Option<Vec<_>>>()
    };
    let is_quiet = |_| {
        let before = activity();
        thread::sleep(INTERVAL);
        // A thread takes its name when it first runs, so some may be missing at first.
        before.as_ref().is_some_and(|named| named.len() >= threads) && before == activity()
    };
    assert!((0..300).any(is_quiet), "{:?} in {:?}", activity(), runtime_threads());
}

fn an_idle_runtime_sleeps(fixture: &Fixture) {
    in_child_process(|| {
        let rt = fixture.with_lanes(4);
        read(&constant(&rt, 1, 1.0));
        assert_all_fall_asleep(7);
    });
}

fn an_urgent_lane_stays_awake_under_load_and_no_longer(fixture: &Fixture) {
    // The cores are for two lanes, the urgent lane and two copy lanes, with two more for the
    // program.
    let has_spare_cores = thread::available_parallelism().unwrap().get() >= 7;
    let stays_awake = has_spare_cores && fixture.kind != Kind::Cpu;
    if !has_spare_cores {
        skip("with fewer than 7 cores, this shows only that the worker sleeps");
    }
    in_child_process(|| {
        let rt = fixture.runtime(Runtime::builder().lanes(2).urgent_lanes(1));
        let urgent = rt.with_priority(Priority::Urgent);
        let serve = || constant(&urgent, 1, 1.0).ready().wait().unwrap();
        // A first request loads the kernel, because loading it later would wait for the gate.
        serve();
        let gate = Gate::new(fixture);
        gate.task(&rt).submit().unwrap();
        wait_until(|| rt.stats().queued_tasks == 0);
        serve();
        let is_urgent_lane = |thread: &String| {
            fs::read_to_string(format!("{thread}/comm")).unwrap() == "gpulanes-2\n"
        };
        let worker = runtime_threads().into_iter().find(is_urgent_lane).unwrap();
        let is_as_expected = |_| {
            thread::sleep(INTERVAL);
            is_asleep(&worker) != stays_awake
        };
        assert!((0..20).any(is_as_expected), "it should be awake: {stays_awake}");
        drop(gate);
        assert_all_fall_asleep(6);
    });
}
