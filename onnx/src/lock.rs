//! Takes the locks that every run of a model needs for a moment.

use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// A holder that takes longer than this has lost its core.
const MAX_SPIN: Duration = Duration::from_micros(30);

/// Spins for longer than the mutex would. Waking a thread takes many times as long as these locks are held, so
/// once some threads sleep on one, more keep joining them.
pub(crate) fn lock_briefly<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let mut until = None;
    loop {
        if let Some(guard) = mutex.try_lock() {
            return guard;
        }
        let now = Instant::now();
        if now > *until.get_or_insert(now + MAX_SPIN) {
            return mutex.lock();
        }
        (0..4).for_each(|_| std::hint::spin_loop());
    }
}
