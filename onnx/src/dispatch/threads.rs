//! The threads of a model that batches. Each ends once this handle is dropped and its work is done.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};
use std::{io, thread};

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

/// Submitting and answering take a few microseconds for each request of a batch, which would limit small models.
/// So batches are spread over a thread for every four cores, up to this many.
const MAX_BATCH_THREADS: usize = 4;

type Job = Box<dyn FnOnce() + Send>;

/// A thread that polls futures to their ends, side by side.
struct Executor(UnboundedSender<BoxFuture<'static, ()>>);

pub(super) struct Threads {
    main: Executor,
    /// Each is started when it is first needed. If that fails, `main` does its work.
    for_batches: Box<[OnceLock<Option<Executor>>]>,
    batches: AtomicUsize,
    jobs: mpsc::Sender<Job>,
}

impl Executor {
    fn start() -> io::Result<Self> {
        let (futures, mut spawned) = unbounded_channel();
        let spawned = stream::poll_fn(move |context| spawned.poll_recv(context));
        let poll_all = move || gpulanes::block_on(spawned.for_each_concurrent(None, |it| it));
        thread::Builder::new().name("gpulanes-batch".into()).spawn(poll_all)?;
        Ok(Self(futures))
    }

    fn spawn(&self, future: BoxFuture<'static, ()>) {
        // The thread ends only after this handle is dropped.
        _ = self.0.send(future);
    }
}

impl Threads {
    pub(super) fn start() -> io::Result<Self> {
        let (jobs, queued) = mpsc::channel::<Job>();
        let run_all = move || queued.into_iter().for_each(|job| job());
        thread::Builder::new().name("gpulanes-onnx".into()).spawn(run_all)?;
        let count = thread::available_parallelism().map_or(0, |cores| cores.get() / 4);
        let for_batches = (0..count.min(MAX_BATCH_THREADS)).map(|_| OnceLock::new()).collect();
        Ok(Self { main: Executor::start()?, for_batches, batches: AtomicUsize::new(0), jobs })
    }

    /// Polls `future` to its end. Such futures are first polled in the order of these calls.
    pub(super) fn spawn(&self, future: BoxFuture<'static, ()>) {
        self.main.spawn(future);
    }

    /// Like [`Threads::spawn`], in no order, for the work of a batch.
    pub(super) fn spawn_batch(&self, future: BoxFuture<'static, ()>) {
        let turn = self.batches.fetch_add(1, Ordering::Relaxed).checked_rem(self.for_batches.len());
        let own = turn
            .and_then(|it| self.for_batches[it].get_or_init(|| Executor::start().ok()).as_ref());
        own.unwrap_or(&self.main).spawn(future);
    }

    /// Runs `job`, which may block for long, after the earlier ones.
    pub(super) fn run_blocking(&self, job: impl FnOnce() + Send + 'static) {
        _ = self.jobs.send(Box::new(job));
    }
}
