//! The handle that tasks are submitted through. Each op adds its own method, in [`crate::ops`].

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use gpulanes_device::{Device, Group, Priority, RefCountPadding};

use crate::devices::{Core, Devices};
use crate::error::Error;
use crate::futures::Completion;
use crate::graph::Recorder;
use crate::reserved::ReservationLink;
use crate::tensor::{Memory, Tensor};
use crate::token::{Token, Tokens};

/// A cheap handle for submitting tasks that belong together, such as those of one request. They are
/// flushed and cancelled together, and share a device, a priority, a deadline and tokens.
///
/// A [`Runtime`](crate::Runtime) dereferences to its outermost scope. A new scope inherits the
/// device, priority, deadline and tokens of the scope that it is made from. A tensor from one scope
/// may be used in any other.
///
/// ```
/// use std::time::{Duration, Instant};
/// use gpulanes::{Error, Priority, Runtime};
///
/// # fn main() -> Result<(), Error> {
/// let rt = Runtime::builder().urgent_lanes(1).build()?;
/// let deadline = Instant::now() + Duration::from_secs(30);
/// let request = rt.with_priority(Priority::Urgent).with_deadline(deadline);
/// let x = request.upload([1f32, 2.0], [2])?;
/// assert_eq!(request.read::<f32>(&request.add(&x, &x).submit()?).wait()?, [2.0, 4.0]);
///
/// request.cancel();
/// assert!(matches!(request.add(&x, &x).submit(), Err(Error::Cancelled { .. })));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Scope {
    pub(crate) core: Arc<Core>,
    pub(crate) options: Arc<TaskOptions>,
    /// The recorder that takes the scope's tasks, if the scope is recording.
    pub(crate) recorder: Option<Arc<Recorder>>,
    /// The reservation that new tensors count against, while it lasts.
    pub(crate) reservation: Option<ReservationLink>,
    /// See [`Scope::called_from`].
    pub(crate) location: Option<&'static Location<'static>>,
}

/// The options that a scope's tasks are submitted with, on any device.
#[derive(Clone, Default)]
#[repr(C)]
pub(crate) struct TaskOptions {
    pub(crate) _padding: RefCountPadding,
    pub(crate) devices: Arc<Devices>,
    pub(crate) group: Arc<Group>,
    pub(crate) priority: Priority,
    pub(crate) tokens: Tokens,
}

impl Scope {
    pub(crate) fn new(core: Arc<Core>, options: Arc<TaskOptions>) -> Self {
        Self { core, options, recorder: None, reservation: None, location: None }
    }

    /// The outermost scope, for the crate's own use. It cannot reach the runtime's other devices.
    pub(crate) fn bare(core: Arc<Core>) -> Self {
        let options = core.bare_options.clone();
        Self::new(core, options)
    }

    /// A new scope inside this one.
    #[must_use]
    pub fn scope(&self) -> Self {
        self.child(|_| {})
    }

    /// A new scope inside this one, whose tasks have this priority.
    ///
    /// Urgent tasks have room of their own in the queue, go ahead of normal ones that have not been
    /// issued, and have the [`urgent_lanes`](crate::RuntimeBuilder::urgent_lanes) to themselves.
    /// The tasks that they wait for become urgent too. Results are the same at any priority.
    #[must_use]
    pub fn with_priority(&self, priority: Priority) -> Self {
        self.child(|options| options.priority = priority)
    }

    /// A new scope inside this one, whose tasks run only if they are issued before `deadline`, and
    /// before any deadline that this one has.
    ///
    /// A task that is late ends as a [cancelled](Self::cancel) task does, but with
    /// [`Error::DeadlineExceeded`]. A submit that is waiting gives up at the deadline.
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        self.child_with_deadline(Some(deadline), |_| {})
    }

    /// A new scope inside this one, each of whose tasks reads `token`. Such a task runs after the
    /// token's last writer, and is skipped if that failed.
    #[must_use]
    pub fn reading(&self, token: &Token) -> Self {
        self.child(|options| options.tokens.entry(token).reads = true)
    }

    /// A new scope inside this one, each of whose tasks writes `token`. Such a task runs after the
    /// token's last writer and after its readers since then, whether or not they succeeded.
    #[must_use]
    pub fn writing(&self, token: &Token) -> Self {
        self.child(|options| options.tokens.entry(token).writes = true)
    }

    /// This same scope, whose tasks give `location` as the place where they were submitted, in errors
    /// and in traces. An engine passes the location of its own caller. If the scope has a location
    /// already, that one stays, since it is the outermost caller's.
    #[must_use]
    pub fn called_from(&self, location: &'static Location<'static>) -> Self {
        Self { location: self.location.or(Some(location)), ..self.clone() }
    }

    /// The priority of this scope's tasks.
    pub fn priority(&self) -> Priority {
        self.options.priority
    }

    /// Whether an engine may do this scope's work inside a task of `other`, together with other scopes'
    /// work, as a batch does. It must then see to each scope's [`refusal`](Self::refusal) itself.
    ///
    /// Both scopes must be on one device that is not in deterministic mode. Neither may be urgent, be
    /// recording, or have tokens or a reservation.
    pub fn may_merge_into(&self, other: &Self) -> bool {
        let is_plain = |scope: &Self| {
            scope.options.priority == Priority::Normal
                && scope.options.tokens.is_empty()
                && scope.recorder.is_none()
                && scope.reservation.is_none()
        };
        Arc::ptr_eq(&self.core, &other.core)
            && !self.core.numerics.deterministic
            && is_plain(self)
            && is_plain(other)
    }

    /// This same scope, submitting to the device with this index. Devices are counted from zero, in
    /// the order of [`add_device`](crate::RuntimeBuilder::add_device).
    ///
    /// A task writes only tensors on its own device. For an input that lives on another device it
    /// gets a copy, which later tasks reuse until the input's buffer is written or memory runs
    /// short. The copy of a view with gaps includes the gaps, so first `copy` a sparse view on its
    /// own device.
    pub fn on(&self, device: usize) -> Result<Self, Error> {
        let devices = self.options.devices.numbered();
        let core = devices.get(device).ok_or_else(|| {
            let count = devices.len();
            Error::setting(
                "on",
                format_args!("there is no device {device}; the runtime has {count}"),
            )
        })?;
        self.moved_to("on", core.clone())
    }

    /// This same scope, submitting to the CPU device that runs [host tasks](Self::host_task). Every
    /// runtime has one besides those that it was built with. The first call starts its threads.
    pub fn on_host(&self) -> Result<Self, Error> {
        self.core.check_process()?;
        self.moved_to("on_host", self.options.devices.host()?)
    }

    /// Cancels the tasks of this scope, and of the scopes inside it, that have not been issued to a
    /// stream. The scope refuses all further tasks. This does not block.
    ///
    /// A cancelled task changes no memory, but marks its outputs as a failed task does. It resolves
    /// to [`Error::Cancelled`] only after the tasks that it depends on have finished. Issued tasks
    /// run to their end. Flushing a scope that contains this one does not report the cancellation.
    ///
    /// After the outermost scope is cancelled, the whole runtime refuses tasks, including reads.
    pub fn cancel(&self) {
        self.options.group.cancel();
        self.device().interrupt_submitters();
    }

    /// Resolves once this scope refuses tasks, to the error that it refuses them with: it has been
    /// cancelled, its deadline has passed, or its device is lost or shut down. An engine awaits this
    /// beside a wait of its own, so that a request still ends on time.
    pub async fn refusal(&self) -> Error {
        let check = || {
            self.watch_deadline();
            self.check_open().err().map_or(Poll::Pending, Poll::Ready)
        };
        self.device().check_at_interruptions(check).await
    }

    /// Fails at once with the error that [`Scope::refusal`] would resolve to now, if there is one.
    pub fn check_open(&self) -> Result<(), Error> {
        self.check_can_submit().and_then(|()| self.device_health())
    }

    /// Has blocked submitters interrupted at this scope's deadline.
    pub(crate) fn watch_deadline(&self) {
        let deadline = self.options.group.deadline().filter(|_| self.check_can_submit().is_ok());
        deadline.into_iter().for_each(|deadline| self.device().retry_by(deadline));
    }

    /// Resolves when all tasks submitted so far through this scope, and those inside it, have
    /// finished on every device. It reports the first failure among them that no flush of this scope
    /// has covered.
    #[must_use = "nothing waits unless it is awaited or waited for"]
    pub fn flush(&self) -> Completion {
        let flush = |core: Arc<Core>| Completion::flush(&core.device, &self.options.group);
        if let Err(error) = self.core.check_process() {
            return Completion::refused(error);
        }
        match self.recorder {
            None => Completion::all(self.options.devices.all().map(flush).collect()),
            Some(_) => Completion::refused(Error::waiting_for_recording("flush")),
        }
    }

    /// Fails in a forked child, or if the scope has been cancelled or its deadline has passed.
    #[inline]
    pub(crate) fn check_can_submit(&self) -> Result<(), Error> {
        self.core.check_process()?;
        if self.options.group.is_cancelled() {
            // A shutdown that misses its deadline cancels everything. The shutdown is then the more
            // useful error.
            return self.device_health().and(Err(Error::Cancelled { task: None }));
        }
        match self.options.group.is_late() {
            true => Err(Error::DeadlineExceeded { task: None }),
            false => Ok(()),
        }
    }

    /// The version of `tensor`'s buffer as this scope's tasks see it. It grows by one with each
    /// write, submitted or recorded, that they are ordered with.
    pub(crate) fn version_of(&self, tensor: &Tensor) -> u64 {
        self.recorder.as_ref().map_or_else(|| tensor.version(), |recorder| recorder.writes(tensor))
    }

    /// Whether `tensor` lives on this scope's device.
    #[inline]
    pub(crate) fn has(&self, tensor: &Tensor) -> bool {
        Arc::ptr_eq(&tensor.0.buffer.core, &self.core)
    }

    /// Whether `tensor` lives on another device, and this scope's tasks can be given a copy of it.
    #[inline]
    pub(crate) fn can_fetch(&self, tensor: &Tensor) -> bool {
        !self.has(tensor)
            && self.core.shares_runtime_with(&tensor.0.buffer.core)
            && self.recorder.is_none()
            && !tensor.is_recorded()
    }

    /// Refuses an `operand` of `op` that belongs to another device or recording.
    #[inline]
    pub(crate) fn check_usable(
        &self,
        op: &str,
        operand: impl fmt::Display,
        tensor: &Tensor,
    ) -> Result<(), Error> {
        let buffer = &tensor.0.buffer;
        match buffer.memory {
            Memory::Recorded { recording, .. }
                if self.recorder.as_ref().is_none_or(|recorder| recorder.id != recording) =>
            {
                Err(Error::outside_recording(op, operand))
            }
            _ => self.check_owns(op, operand, &buffer.core),
        }
    }

    /// Refuses an `operand` of `op` that belongs to `owner`, unless that is this scope's device.
    #[inline]
    pub(crate) fn check_owns(
        &self,
        op: &str,
        operand: impl fmt::Display,
        owner: &Arc<Core>,
    ) -> Result<(), Error> {
        match Arc::ptr_eq(owner, &self.core) {
            true => Ok(()),
            false => Err(Error::elsewhere(op, &operand, owner, &self.core)),
        }
    }

    pub(crate) fn device(&self) -> &Device {
        &self.core.device
    }

    fn child(&self, change: impl FnOnce(&mut TaskOptions)) -> Self {
        self.child_with_deadline(None, change)
    }

    fn child_with_deadline(
        &self,
        deadline: Option<Instant>,
        change: impl FnOnce(&mut TaskOptions),
    ) -> Self {
        let mut options = TaskOptions {
            group: self.options.group.child(deadline),
            ..TaskOptions::clone(&self.options)
        };
        change(&mut options);
        Self {
            core: self.core.clone(),
            options: Arc::new(options),
            recorder: self.recorder.clone(),
            reservation: self.reservation.clone(),
            ..*self
        }
    }

    fn moved_to(&self, op: &str, core: Arc<Core>) -> Result<Self, Error> {
        if self.recorder.is_some() && !Arc::ptr_eq(&core, &self.core) {
            return Err(Error::recording(op, "a recording stays on one device"));
        }
        Ok(Self {
            core,
            options: self.options.clone(),
            recorder: self.recorder.clone(),
            reservation: self.reservation.clone(),
            ..*self
        })
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("device", &self.device().name()).finish_non_exhaustive()
    }
}
