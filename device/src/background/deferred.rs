//! A value that is computed once, by whichever thread gets to it first.

use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::thread_pool::ThreadPool;
use crate::error::{DeviceError, catch_panic};
use crate::wakers::Wakers;

type Compute<T> = Box<dyn FnOnce() -> Result<T, DeviceError> + Send>;

/// A handle on such a value. If all handles are dropped before a thread starts on the value, it is
/// never computed.
pub(crate) struct Deferred<T>(Arc<Inner<T>>);

struct Inner<T> {
    outcome: OnceLock<Result<T, DeviceError>>,
    state: Mutex<State<T>>,
}

struct State<T> {
    /// The thread that takes this sets the outcome.
    compute: Option<Compute<T>>,
    /// The pools in whose queues it has been put, so that none gets it twice.
    pools: Vec<usize>,
    wakers: Wakers,
}

impl<T> Clone for Deferred<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone + Send + Sync + 'static> Deferred<T> {
    /// A value that `compute` will make. A panic in it becomes an error.
    pub(crate) fn new(compute: impl FnOnce() -> Result<T, DeviceError> + Send + 'static) -> Self {
        Self::with(OnceLock::new(), Some(Box::new(compute)))
    }

    /// A value that is known already.
    pub(crate) fn ready(value: T) -> Self {
        Self::with(Ok(value).into(), None)
    }

    fn with(outcome: OnceLock<Result<T, DeviceError>>, compute: Option<Compute<T>>) -> Self {
        let state = Mutex::new(State { compute, pools: Vec::new(), wakers: Wakers::default() });
        Self(Arc::new(Inner { outcome, state }))
    }

    /// Queues the computation on `pool`, unless it has started or is in that pool's queue. It may wait
    /// in several queues at once. If the pool refuses it, the value becomes that error.
    pub(crate) fn start_on(&self, pool: &ThreadPool) {
        let mut state = self.0.state.lock();
        if state.compute.is_none() || state.pools.contains(&pool.id()) {
            return;
        }
        state.pools.push(pool.id());
        drop(state);
        let inner = Arc::downgrade(&self.0);
        pool.spawn(move |started| inner.upgrade().into_iter().for_each(|it| it.run(&started)));
    }

    /// Computes the value on this thread, or blocks while another thread does.
    pub(crate) fn wait(&self) -> Result<T, DeviceError> {
        self.0.run(&Ok(()));
        self.wait_for_pool()
    }

    /// Blocks until a pool on which it was started has computed the value.
    pub(crate) fn wait_for_pool(&self) -> Result<T, DeviceError> {
        self.0.outcome.wait().clone()
    }

    /// The value, if it is ready. If not, `waker` is woken when it is.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Result<T, DeviceError>> {
        if self.peek().is_none() {
            self.0.state.lock().wakers.insert(waker.clone());
        }
        // The outcome is set before the wakers are taken, so either this sees it or `waker` is woken.
        self.peek().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    /// The value, if it is ready.
    pub(crate) fn peek(&self) -> Option<&Result<T, DeviceError>> {
        self.0.outcome.get()
    }
}

impl<T> Inner<T> {
    fn run(&self, started: &Result<(), DeviceError>) {
        let Some(compute) = self.state.lock().compute.take() else { return };
        self.outcome.get_or_init(|| catch_panic(|| started.clone().and_then(|()| compute())));
        let wakers = std::mem::take(&mut self.state.lock().wakers);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Inner<T> {
    /// Whoever polled holds no handle, so a cache may evict a value that is still awaited. The waker then
    /// makes that caller ask again.
    fn drop(&mut self) {
        std::mem::take(&mut self.state.get_mut().wakers).into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::task::Wake;

    use super::*;

    struct Report(mpsc::Sender<()>);

    impl Wake for Report {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }

    #[test]
    fn a_waiter_overtakes_a_blocked_queue_and_wakes_the_pollers() {
        let (pool, (open, gate)) = (ThreadPool::new("test", 1), mpsc::channel::<()>());
        pool.spawn(move |_| _ = gate.recv());
        let (value, (report, woken)) = (Deferred::new(|| Ok(7)), mpsc::channel());
        value.start_on(&pool);
        value.start_on(&pool);
        assert_eq!(pool.unfinished(), 2);
        assert!(value.poll(&Arc::new(Report(report)).into()).is_pending());
        assert_eq!(value.wait().unwrap(), 7);
        assert!(woken.try_recv().is_ok());
        drop(open);
        pool.close();
    }

    #[test]
    fn dropping_a_value_that_was_never_computed_wakes_the_pollers() {
        let (value, (report, woken)) = (Deferred::new(|| Ok(7)), mpsc::channel());
        assert!(value.poll(&Arc::new(Report(report)).into()).is_pending());
        drop(value);
        assert!(woken.try_recv().is_ok());
    }

    #[test]
    fn a_panic_or_a_closed_pool_is_an_error() {
        let panics = Deferred::<u8>::new(|| panic!("no luck"));
        assert!(matches!(panics.wait(), Err(DeviceError::Panicked(text)) if text == "no luck"));
        let (pool, refused) = (ThreadPool::new("test", 1), Deferred::new(|| Ok(7)));
        pool.close();
        refused.start_on(&pool);
        assert!(matches!(refused.peek(), Some(Err(DeviceError::Closed))));
    }
}
