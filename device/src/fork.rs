//! Tells a forked child from the process that it was copied from.
//!
//! A child inherits its parent's memory but none of its other threads. So nothing would run a task
//! that it submits to an inherited device, and a lock that was held at the fork is never released.
//! Whatever may wait must therefore check [`Process::is_current`] before it takes a lock.
#![allow(unsafe_code, reason = "registers a handler with the C library")]

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many forks lie between the first process that registered the handler and this one.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made. Unlike a process id, checking it needs no system call.
#[derive(Clone, Copy, Debug)]
pub struct Process(usize);

impl Process {
    /// Returns the calling process.
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: the handler only changes an atomic, which a child may do right after a fork.
            if unsafe { libc::pthread_atfork(None, None, Some(count_fork)) } != 0 {
                tracing::warn!("no fork handler could be registered, so forks will go unnoticed");
            }
        });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Returns false in a child that was forked from this process.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }
}
