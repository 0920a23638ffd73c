//! Stops the workers when the process exits, before CUDA's libraries tear themselves down.
//!
//! Exit handlers and static destructors run in the reverse order of their registration. CUDA's
//! libraries register theirs whenever one of their parts is first used, which a worker may be doing
//! during the exit itself. Only the thread-local destructors of the exiting thread are sure to run
//! before all of them. So every thread that uses a GPU runtime gets a thread-local [`ExitGuard`].
//! For an exit from any other thread there is an exit handler, which is registered again after each
//! call that may have loaded part of a library.

use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::driver::is_forked;

/// How long an exiting process waits for one device's threads. Only a stuck task takes that long.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Threads that call CUDA, and so must stop before the process exits.
pub(crate) trait StopAtExit: Send + Sync {
    /// Tells the threads to fail the queued tasks and to stop calling the driver. It does not wait.
    fn abandon(&self);

    /// Waits up to `timeout` for the threads to end.
    fn await_end(&self, timeout: Duration);
}

static RUNNING: Mutex<Vec<Weak<dyn StopAtExit>>> = Mutex::new(Vec::new());

struct ExitGuard;

impl Drop for ExitGuard {
    fn drop(&mut self) {
        if is_inside_exit() {
            stop_all();
        }
    }
}

thread_local! {
    static EXIT_GUARD: ExitGuard = const { ExitGuard };
}

pub(crate) fn stop_at_exit(device: Weak<dyn StopAtExit>) {
    let mut running = RUNNING.lock();
    running.retain(|device| device.strong_count() > 0);
    running.push(device);
    drop(running);
    install_exit_guard();
    register_exit_handler();
}

pub(crate) fn install_exit_guard() {
    // This fails only while the thread is ending, and the exit handler covers that case.
    EXIT_GUARD.try_with(|_| ()).unwrap_or_default();
}

pub(crate) fn register_exit_handler() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let calls = CALLS.fetch_add(1, Ordering::Relaxed);
    // A handler can never be removed, so a long-lived process registers ever more rarely.
    // SAFETY: `stop_all` takes no arguments and does not unwind.
    if (calls < 1024 || calls.is_power_of_two()) && unsafe { libc::atexit(stop_all) } != 0 {
        tracing::warn!("no exit handler could be registered");
    }
}

extern "C" fn stop_all() {
    // A forked child has none of the threads, so it would wait for them in vain.
    if is_forked() {
        return;
    }
    let running = std::mem::take(&mut *RUNNING.lock());
    let running = Vec::from_iter(running.iter().filter_map(Weak::upgrade));
    // One device's tasks may be waiting for another's.
    running.iter().for_each(|device| device.abandon());
    running.iter().for_each(|device| device.await_end(STOP_TIMEOUT));
}

/// Whether the calling thread-local destructor runs because the process is exiting, rather than
/// because its thread has ended. The only way to tell is to look for `exit` on the call stack.
#[cfg(target_env = "gnu")]
fn is_inside_exit() -> bool {
    let mut returns = [std::ptr::null_mut(); 32];
    // SAFETY: the call writes at most the given number of addresses.
    let depth = unsafe { libc::backtrace(returns.as_mut_ptr(), returns.len() as i32) };
    returns.iter().take(depth as usize).any(|address| {
        // SAFETY: a zeroed `Dl_info` is valid. `dladdr` only looks the address up, and any name
        // that it finds ends in a zero byte. One is subtracted because `exit` never returns, so the
        // return address may lie just past its end.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address.wrapping_byte_sub(1), &mut found) != 0
                && !found.dli_sname.is_null()
                && std::ffi::CStr::from_ptr(found.dli_sname) == c"exit"
        }
    })
}

#[cfg(not(target_env = "gnu"))]
fn is_inside_exit() -> bool {
    false
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use std::process::{self, Command};
    use std::{env, thread};

    use super::*;

    struct Reporter;

    impl Drop for Reporter {
        fn drop(&mut self) {
            let word: &[u8] = if is_inside_exit() { b"process;" } else { b"thread;" };
            std::io::Write::write_all(&mut std::io::stderr(), word).unwrap();
        }
    }

    #[test]
    fn a_destructor_tells_the_end_of_the_process_from_that_of_its_thread() {
        thread_local!(static REPORTER: Reporter = const { Reporter });
        if env::var_os("GPULANES_TEST_CHILD").is_some() {
            thread::spawn(|| REPORTER.with(|_| ())).join().unwrap();
            REPORTER.with(|_| process::exit(0));
        }
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]).env("GPULANES_TEST_CHILD", "1");
        assert_eq!(String::from_utf8(child.output().unwrap().stderr).unwrap(), "thread;process;");
    }
}
