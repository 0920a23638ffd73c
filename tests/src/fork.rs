//! Checks what a forked child can do with its parent's runtime.
#![allow(unsafe_code, reason = "only the C library can fork")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process;

use gpulanes::{DType, Error, Runtime};

/// A child that hangs is killed after this many seconds. That is less than the time for which an
/// exiting process waits for a GPU's threads.
const TIMEOUT_SECONDS: u32 = 8;

/// Forks. The child must get an error from every use of `rt`, run `more_checks`, drop its handles and
/// exit. The parent's runtime must go on working. Call it inside [`in_child_process`](crate::in_child_process).
pub fn check_forked_child(rt: Runtime, more_checks: impl FnOnce()) {
    let x = rt.full(DType::F32, [4], 1.0).submit().unwrap();
    let recording = rt.record();
    let sum = recording.add(&x, &x).submit().unwrap();
    let graph = recording.finish([&sum]).submit().unwrap();
    drop(sum);
    rt.flush().wait().unwrap();
    let (reading, flush) = (x.read::<f32>(), rt.flush());
    // SAFETY: the child runs only the checks below, and exits without returning to the test harness.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: this only sets a timer.
        unsafe { libc::alarm(TIMEOUT_SECONDS) };
        let checks = catch_unwind(AssertUnwindSafe(move || {
            assert!(flush.is_finished());
            for outcome in [
                reading.wait().map(drop),
                flush.wait(),
                rt.add(&x, &x).submit().map(drop),
                rt.replay(&graph, []).submit().map(drop),
                rt.upload([1f32], [1]).map(drop),
                x.read::<f32>().wait().map(drop),
                x.ready().wait(),
                rt.flush().wait(),
                rt.health(),
                rt.device_health(),
                rt.on_host().map(drop),
                rt.trace().map(drop),
                rt.trim().map(drop),
                rt.shutdown(None),
            ] {
                let says_why = |reason: &str| reason.contains("forked from");
                assert!(
                    matches!(&outcome, Err(Error::Unavailable { reason, .. }) if says_why(reason)),
                    "{outcome:?}"
                );
            }
            more_checks();
        }));
        process::exit(i32::from(checks.is_err()));
    }
    let mut status = -1;
    // SAFETY: this writes one integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child failed or hung");
    reading.wait().unwrap();
    rt.replay(&graph, []).submit().unwrap()[0].ready().wait().unwrap();
}
