//! The two threads of a model that batches. Each ends once this handle is dropped and its work is done.

use std::sync::mpsc;
use std::{io, thread};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Threads {
    futures: UnboundedSender<BoxFuture<'static, ()>>,
    jobs: mpsc::Sender<Job>,
}

impl Threads {
    pub(super) fn start() -> io::Result<Self> {
        let ((futures, mut spawned), (jobs, queued)) =
            (unbounded_channel(), mpsc::channel::<Job>());
        let spawned = stream::poll_fn(move |context| spawned.poll_recv(context));
        let poll_all = move || gpulanes::block_on(spawned.for_each_concurrent(None, |it| it));
        thread::Builder::new().name("gpulanes-batch".into()).spawn(poll_all)?;
        let run_all = move || queued.into_iter().for_each(|job| job());
        thread::Builder::new().name("gpulanes-onnx".into()).spawn(run_all)?;
        Ok(Self { futures, jobs })
    }

    /// Polls `future` to its end, beside the others.
    pub(super) fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        // The thread ends only after this handle is dropped.
        _ = self.futures.send(future.boxed());
    }

    /// Runs `job`, which may block for long, after the earlier ones.
    pub(super) fn run_blocking(&self, job: impl FnOnce() + Send + 'static) {
        _ = self.jobs.send(Box::new(job));
    }
}
