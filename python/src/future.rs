//! Results that are on their way, for threads and for asyncio.

use std::future::poll_fn;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use gpulanes::Scope;
use gpulanes_device::Wakers;
use gpulanes_onnx::Array;
use parking_lot::Mutex;
use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::errors::{Failure, OrRaise, check_process, raised};
use crate::tensor::Tensor;
use crate::{arrays, waiting};

/// A result that needs no GIL.
#[derive(Clone)]
pub(crate) enum Value {
    None,
    Array(Array),
    Arrays(Vec<Array>),
    Tensors(Vec<Tensor>),
}

impl Value {
    pub(crate) fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::None => Ok(py.None().into_bound(py)),
            Self::Array(array) => arrays::to_python(py, array),
            Self::Arrays(all) => arrays::to_list(py, all),
            Self::Tensors(all) => Ok(PyList::new(py, all.iter().cloned())?.into_any()),
        }
    }
}

#[derive(Default)]
struct State {
    outcome: Option<Result<Value, Failure>>,
    /// Whether the background task has ended. It has no outcome then only if it panicked.
    has_ended: bool,
    wakers: Wakers,
}

/// Wakes the waiters when the background task ends, however it ends.
struct Ending(Arc<Mutex<State>>);

impl Drop for Ending {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.has_ended = true;
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A result that is on its way. Call `wait()`, or `await` it under asyncio.
///
/// The work goes on whether or not anything waits for it. Cancelling an asyncio task that awaits the
/// future cancels the work.
#[pyclass(frozen, generic, module = "gpulanes")]
pub(crate) struct Future {
    state: Arc<Mutex<State>>,
    /// The scope that holds the future's work and nothing else.
    scope: Scope,
}

impl Future {
    pub(crate) fn spawn<E: Into<Failure>>(
        py: Python<'_>,
        scope: Scope,
        work: impl std::future::Future<Output = Result<Value, E>> + Send + 'static,
    ) -> PyResult<Self> {
        let state = Arc::<Mutex<State>>::default();
        let ending = Ending(state.clone());
        waiting::executor(py)?.spawn(async move {
            let outcome = work.await.map_err(Into::into);
            ending.0.lock().outcome = Some(outcome);
            drop(ending);
        });
        Ok(Self { state, scope })
    }

    /// Returns whether the work has ended, and otherwise has `waker` woken once it does.
    fn poll(&self, waker: &Waker) -> Poll<()> {
        let mut state = self.state.lock();
        if state.has_ended {
            return Poll::Ready(());
        }
        state.wakers.insert(waker.clone());
        Poll::Pending
    }
}

#[pymethods]
impl Future {
    /// Blocks until the result is there, and returns it or raises its error. Ctrl-C ends the wait, but not the work.
    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if !self.done()? {
            waiting::block(py, poll_fn(|it| self.poll(it.waker()).map(Ok::<_, Failure>)))?;
        }
        let outcome = self.state.lock().outcome.clone();
        let outcome =
            outcome.ok_or_else(|| raised("Error", "a defect in gpulanes ended this work"))?;
        outcome.or_raise()?.to_python(py)
    }

    /// Whether `wait()` would return at once.
    fn done(&self) -> PyResult<bool> {
        check_process(&self.scope)?;
        Ok(self.state.lock().has_ended)
    }

    /// Cancels the work, unless it is on the device already. `wait()` then raises `Cancelled`.
    fn cancel(&self) {
        self.scope.cancel();
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting(this.as_any(), this.py().None().bind(this.py()))
    }

    /// Does a coroutine's step, so that `asyncio.create_task` takes a future.
    #[pyo3(signature = (_value, /))]
    fn send<'py>(
        this: &Bound<'py, Self>,
        _value: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if this.get().done()? {
            return Err(PyStopIteration::new_err((this.get().wait(this.py())?.unbind(),)));
        }
        this.py().import("gpulanes._asyncio")?.call_method1("step", (this,))
    }

    /// Cancels the work, and raises `error`. That is how an asyncio task is cancelled, even before its first step.
    #[pyo3(signature = (error, _value = None, _traceback = None, /))]
    fn throw(
        &self,
        error: Bound<'_, PyAny>,
        _value: Option<Py<PyAny>>,
        _traceback: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        self.cancel();
        Err(PyErr::from_value(error))
    }

    /// Does nothing, but a coroutine has it.
    fn close(&self) {}

    /// Gives `token` to `notifier` once the future is done.
    fn _notify(&self, notifier: &Notifier, token: u64) {
        let waker = Waker::from(Arc::new(Notice { shared: notifier.shared.clone(), token }));
        if self.poll(&waker).is_ready() {
            waker.wake();
        }
    }
}

/// Returns the generator that awaits `future`, and ends with `tensor` if that is not `None`.
pub(crate) fn awaiting<'py>(
    future: &Bound<'py, PyAny>,
    tensor: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    static WAIT: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
    WAIT.import(future.py(), "gpulanes._asyncio", "wait")?.call1((future, tensor))
}

struct Notices {
    tokens: Mutex<Vec<u64>>,
    writer: UnixStream,
    /// This end stays open for as long as anything may write, because a write would otherwise raise SIGPIPE.
    reader: UnixStream,
}

struct Notice {
    shared: Arc<Notices>,
    token: u64,
}

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        let mut tokens = self.shared.tokens.lock();
        tokens.push(self.token);
        let is_first = tokens.len() == 1;
        drop(tokens);
        // A write can fail only if the socket is full, and then the event loop wakes anyway.
        if is_first {
            _ = (&self.shared.writer).write(&[0]);
        }
    }
}

/// Tells one event loop which futures are done, through a socket, so that no other thread needs the GIL.
#[pyclass(frozen, module = "gpulanes._native")]
pub(crate) struct Notifier {
    shared: Arc<Notices>,
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self { shared: Arc::new(Notices { tokens: Mutex::default(), writer, reader }) })
    }

    /// The descriptor that is readable while there are tokens to take.
    fn fileno(&self) -> i32 {
        self.shared.reader.as_raw_fd()
    }

    /// Takes the tokens of the futures that have become done.
    fn take(&self) -> Vec<u64> {
        // The socket is read first, so a token that this call misses leaves it readable. It may be empty.
        _ = std::io::Read::read(&mut &self.shared.reader, &mut [0; 64]);
        std::mem::take(&mut *self.shared.tokens.lock())
    }
}
