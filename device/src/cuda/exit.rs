//! Stops the workers when the process exits, before CUDA's libraries tear themselves down.
//!
//! Exit handlers and static destructors run in the reverse order of their registration, and the
//! libraries register theirs as their parts are first used, which may be at this very moment on a
//! worker. Only the exiting thread's own destructors are sure to run before them all. So every thread
//! that uses a GPU runtime gets one. For an exit from any other thread there is a handler, which is
//! registered again after each step that may have loaded a part.

use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::driver::is_forked;

/// How long exit waits for one device's threads. Only a stuck task takes that long.
const PATIENCE: Duration = Duration::from_secs(10);

/// Threads that call CUDA, and so must stop before the process exits.
pub(crate) trait StopAtExit: Send + Sync {
    /// Tells the threads to fail what is queued and to leave the driver. It does not wait.
    fn abandon(&self);

    /// Waits up to `timeout` for the threads to end.
    fn await_end(&self, timeout: Duration);
}

static RUNNING: Mutex<Vec<Weak<dyn StopAtExit>>> = Mutex::new(Vec::new());

struct Lookout;

impl Drop for Lookout {
    fn drop(&mut self) {
        if is_inside_exit() {
            stop_all();
        }
    }
}

thread_local! {
    static LOOKOUT: Lookout = const { Lookout };
}

pub(crate) fn stop_at_exit(device: Weak<dyn StopAtExit>) {
    let mut running = RUNNING.lock();
    running.retain(|device| device.strong_count() > 0);
    running.push(device);
    drop(running);
    watch_this_thread();
    rearm_exit_hook();
}

pub(crate) fn watch_this_thread() {
    // This fails only while the thread is ending, and the handler then serves.
    LOOKOUT.try_with(|_| ()).unwrap_or_default();
}

pub(crate) fn rearm_exit_hook() {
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
    running.iter().for_each(|device| device.await_end(PATIENCE));
}

/// Whether the process is ending, rather than this thread alone. Only the stack can tell.
#[cfg(target_env = "gnu")]
fn is_inside_exit() -> bool {
    let mut returns = [std::ptr::null_mut(); 32];
    // SAFETY: writes at most the given number of addresses.
    let depth = unsafe { libc::backtrace(returns.as_mut_ptr(), returns.len() as i32) };
    returns.iter().take(depth as usize).any(|address| {
        // SAFETY: a zeroed `Dl_info` is valid. `dladdr` only looks the address up, and a name that it
        // finds is terminated. The call is one byte back, since `exit` has no code after it.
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

    struct Witness;

    impl Drop for Witness {
        fn drop(&mut self) {
            let word: &[u8] = if is_inside_exit() { b"process;" } else { b"thread;" };
            std::io::Write::write_all(&mut std::io::stderr(), word).unwrap();
        }
    }

    #[test]
    fn a_destructor_tells_the_end_of_the_process_from_that_of_its_thread() {
        thread_local!(static WITNESS: Witness = const { Witness });
        if env::var_os("GPULANES_TEST_CHILD").is_some() {
            thread::spawn(|| WITNESS.with(|_| ())).join().unwrap();
            WITNESS.with(|_| process::exit(0));
        }
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]).env("GPULANES_TEST_CHILD", "1");
        assert_eq!(String::from_utf8(child.output().unwrap().stderr).unwrap(), "thread;process;");
    }
}
