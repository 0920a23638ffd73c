//! Waiting for tasks, with or without an executor.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use gpulanes_device::ops::transfer::Received;
use gpulanes_device::{Group, Scheduler, Task};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::element::Element;
use crate::error::Error;
use crate::nesting;
use crate::order::Writer;

/// A future that resolves when a set of tasks has finished. Its error is that of the first task
/// that did not do its work.
///
/// The tasks run whether or not the future is polled. Dropping or forgetting it cancels nothing,
/// and the runtime keeps the tasks' memory until they have finished.
pub struct Completion(State);

enum State {
    Waiting {
        scheduler: Scheduler,
        /// The tasks, oldest first.
        tasks: SmallVec<[Task; 1]>,
        /// The tasks from this index on have completed.
        completed_from: usize,
        report: Report,
    },
    /// One completion for each device.
    All(Vec<Completion>),
    Done(Result<(), Error>),
}

/// Which failure a completion reports.
enum Report {
    /// That of the first task that failed.
    Tasks,
    /// That of the first writer whose elements are invalid.
    Writers(Vec<Writer>),
    /// That of a flushed group, among its tasks before this sequence number.
    Flush(Arc<Group>, u64),
}

/// Runs `future` on this thread, as [`Completion::wait`] does. It spins briefly before it sleeps.
/// On one of a runtime's own threads it fails rather than block.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T, Error> {
    gpulanes_device::block_on(future).map_err(Error::would_deadlock)
}

impl Completion {
    pub(crate) fn of(scheduler: &Scheduler, mut tasks: SmallVec<[Task; 1]>) -> Self {
        tasks.sort_unstable_by_key(Task::id);
        Self::waiting(scheduler, tasks, Report::Tasks)
    }

    pub(crate) fn of_writers(scheduler: &Scheduler, mut writers: SmallVec<[Writer; 1]>) -> Self {
        if !writers.iter().any(Writer::is_accepted) {
            return Self::of(scheduler, writers.into_iter().map(|writer| writer.task).collect());
        }
        writers.sort_unstable_by_key(|writer| writer.task.id());
        let tasks = writers.iter().map(|writer| writer.task.clone()).collect();
        Self::waiting(scheduler, tasks, Report::Writers(writers.into_vec()))
    }

    pub(crate) fn flush(scheduler: &Scheduler, group: &Arc<Group>) -> Self {
        let (tasks, end) = scheduler.pending_in(group);
        Self::waiting(scheduler, tasks.into(), Report::Flush(group.clone(), end))
    }

    pub(crate) fn all(mut parts: Vec<Self>) -> Self {
        if parts.len() == 1 { parts.remove(0) } else { Self(State::All(parts)) }
    }

    pub(crate) fn refused(error: Error) -> Self {
        Self(State::Done(Err(error)))
    }

    fn waiting(scheduler: &Scheduler, tasks: SmallVec<[Task; 1]>, report: Report) -> Self {
        Self(State::Waiting {
            scheduler: scheduler.clone(),
            completed_from: tasks.len(),
            tasks,
            report,
        })
    }

    /// Blocks until the tasks have finished. On one of a runtime's own threads it fails rather than
    /// block.
    pub fn wait(self) -> Result<(), Error> {
        self.issue_if_lone();
        block_on(self)?
    }

    fn issue_if_lone(&self) {
        if let State::Waiting { scheduler, tasks, .. } = &self.0
            && let [task] = &tasks[..]
        {
            scheduler.issue_if_lone(task);
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. It neither blocks nor calls the driver.
    pub fn is_finished(&self) -> bool {
        match &self.0 {
            State::Waiting { scheduler, tasks, .. } => {
                tasks.iter().rev().all(Task::is_complete) || scheduler.check_process().is_err()
            }
            State::All(parts) => parts.iter().all(Self::is_finished),
            State::Done(_) => true,
        }
    }

    /// Calls `listener` once with the result, for callers that have no executor.
    ///
    /// If the tasks have already finished, the listener runs at once on this thread. Otherwise it
    /// runs on a lane's worker, which issues nothing meanwhile, so it should be brief, like sending
    /// on a channel. A listener on a worker cannot wait, not even for room in the queue: submit
    /// with `try_submit`, and pass work that comes back busy to another thread. A panic on a worker
    /// is logged and has no other effect.
    ///
    /// Listeners nest at most 32 deep. One that would run deeper runs on the same thread as soon as
    /// the listener that registered it returns or panics, so a chain of listeners may be of any length.
    ///
    /// ```
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = gpulanes::Runtime::builder().build()?;
    /// let (sender, events) = std::sync::mpsc::channel();
    /// rt.upload([1f32], [1])?.ready().on_finish(move |status| _ = sender.send(("node 7", status)));
    /// assert!(matches!(events.recv(), Ok(("node 7", Ok(())))));
    /// # Ok(()) }
    /// ```
    pub fn on_finish(self, listener: impl FnOnce(Result<(), Error>) + Send + 'static) {
        ListenerWaker::start(self, listener);
    }
}

impl State {
    fn poll_tasks(&mut self, waker: &Waker) -> Poll<()> {
        if let Self::Waiting { scheduler, .. } = self
            && let Err(error) = scheduler.check_process()
        {
            *self = Self::Done(Err(Error::of_submit_error(error)));
        }
        match self {
            Self::Waiting { scheduler, tasks, completed_from, .. } => {
                // The newest task tends to finish last, so starting with it takes the fewest
                // wake-ups.
                while let Some(task) = tasks[..*completed_from].last() {
                    ready!(scheduler.poll(task, waker));
                    *completed_from -= 1;
                }
            }
            Self::All(parts) => {
                for part in parts {
                    ready!(part.0.poll_tasks(waker));
                }
            }
            Self::Done(_) => {}
        }
        Poll::Ready(())
    }

    /// The result, once all tasks have completed. A flush takes its group's failures only here, so
    /// a flush that is dropped earlier leaves them for the next one.
    fn take_result(&self) -> Result<(), Error> {
        let failure = match self {
            Self::Waiting { scheduler, report: Report::Flush(group, end), .. } => {
                group.take_failure(scheduler.index(), *end)
            }
            Self::Waiting { report: Report::Writers(writers), .. } => {
                writers.iter().find_map(Writer::failure).cloned()
            }
            Self::Waiting { tasks, .. } => tasks.iter().find_map(Task::failure).cloned(),
            Self::All(parts) => {
                // Tasks on different devices have no common order, but a failure is reported in
                // preference to the tasks that were skipped because of it.
                let errors = parts.iter().filter_map(|part| part.0.take_result().err());
                return errors
                    .min_by_key(|it| matches!(it, Error::Skipped { .. }))
                    .map_or(Ok(()), Err);
            }
            Self::Done(outcome) => return outcome.clone(),
        };
        failure.map_or(Ok(()), |failure| Err(Error::of_failure(&failure)))
    }
}

impl Future for Completion {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(self.0.poll_tasks(context.waker()));
        let outcome = self.0.take_result();
        self.0 = State::Done(outcome.clone());
        Poll::Ready(outcome)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}

/// A future that resolves to a tensor's elements, in row-major order of their indices.
///
/// The read is already submitted. If the future is dropped or forgotten, the read still runs, into
/// memory that the runtime owns.
#[must_use = "the elements are lost unless it is awaited or waited for"]
pub struct Reading<T> {
    completion: Completion,
    received: Option<Arc<dyn Elements<T>>>,
}

/// What a read has received, as valid elements.
trait Elements<T>: Send + Sync {
    fn take(&self) -> Vec<T>;
}

impl<T: Element> Elements<T> for Received<T::Stored> {
    fn take(&self) -> Vec<T> {
        T::from_stored(Self::take(self))
    }
}

impl<T: Send + 'static> Reading<T> {
    pub(crate) fn new(completion: Completion, received: Arc<Received<T::Stored>>) -> Self
    where
        T: Element,
    {
        Self { completion, received: Some(received) }
    }

    pub(crate) fn refused(error: Error) -> Self {
        Self { completion: Completion::refused(error), received: None }
    }

    /// Blocks until the elements have arrived. On one of a runtime's own threads it fails rather
    /// than block.
    pub fn wait(self) -> Result<Vec<T>, Error> {
        self.completion.issue_if_lone();
        block_on(self)?
    }

    /// See [`Completion::is_finished`].
    pub fn is_finished(&self) -> bool {
        self.completion.is_finished()
    }

    /// See [`Completion::on_finish`].
    pub fn on_finish(self, listener: impl FnOnce(Result<Vec<T>, Error>) + Send + 'static) {
        ListenerWaker::start(self, listener);
    }
}

impl<T> Future for Reading<T> {
    type Output = Result<Vec<T>, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(Pin::new(&mut self.completion).poll(context))?;
        let received = self.received.take().expect("a `Reading` was polled after it resolved");
        Poll::Ready(Ok(received.take()))
    }
}

impl<T> fmt::Debug for Reading<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reading").finish_non_exhaustive()
    }
}

/// A future with a listener for its result. Whichever thread wakes the future also polls it.
struct ListenerWaker<F, L>(Mutex<Option<(F, L)>>);

impl<F: Future + Unpin + Send + 'static, L: FnOnce(F::Output) + Send + 'static>
    ListenerWaker<F, L>
{
    fn start(future: F, listener: L) {
        Arc::new(Self(Mutex::new(Some((future, listener))))).wake();
    }
}

impl<F: Future + Unpin + Send + 'static, L: FnOnce(F::Output) + Send + 'static> Wake
    for ListenerWaker<F, L>
{
    fn wake(self: Arc<Self>) {
        let (waker, mut slot) = (Waker::from(self.clone()), self.0.lock());
        let Some((mut future, listener)) = slot.take() else {
            return;
        };
        match Pin::new(&mut future).poll(&mut Context::from_waker(&waker)) {
            Poll::Pending => *slot = Some((future, listener)),
            Poll::Ready(outcome) => {
                drop(slot);
                nesting::call(move || listener(outcome));
            }
        }
    }
}
