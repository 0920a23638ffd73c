//! Memory that is set aside, so that an engine can admit a request as a whole.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use gpulanes_device::Reserved;
use gpulanes_device::graph::Replayer;
use smallvec::SmallVec;

use crate::reserved::{Holder, ReservationLink};
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{Error, Graph, Scope};

const OP: &str = "reserve";

/// A [`Scope`] whose new tensors and scratch memory come from memory that is set aside for it. See
/// [`Scope::reserve`].
///
/// Dropping it frees what is left of that memory, and never blocks. Its tensors and tasks live on.
pub struct Reservation {
    scope: Scope,
    holder: Arc<Holder>,
}

/// A request for a [`Reservation`]. See [`Scope::reserve`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Reserve {
    scope: Scope,
    sizes: SmallVec<[usize; 4]>,
    graph: Option<Graph>,
}

impl Scope {
    /// Sets memory aside for tensors of these `sizes` in bytes, which may all be live at once.
    ///
    /// Requests that each make several tensors can together run out of memory, although each fits alone.
    /// If each first reserves what it needs, they wait their turn instead, in order of priority and
    /// arrival. A reservation fails only if it could not fit once all others have ended.
    ///
    /// ```
    /// use gpulanes::{DType, Runtime};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().memory_limit(64 << 20).build()?;
    /// let request = rt.reserve([20 << 20, 20 << 20]).submit()?;
    /// assert!(rt.reserve([40 << 20]).try_submit().is_err());
    ///
    /// let x = request.full(DType::F32, [5 << 20], 1.0).submit()?;
    /// let y = request.add(&x, &x).submit()?;
    /// drop((x, y, request));
    /// rt.reserve([40 << 20]).submit()?;
    /// # Ok(()) }
    /// ```
    ///
    /// A tensor that is dropped gives its bytes back to the reservation. A task that needs more than is
    /// left gets memory that nobody has reserved, or else [`Error::OutOfMemory`].
    ///
    /// Like a lock, a reservation makes others wait: another reservation, or a task outside any, that
    /// fits only once it has ended. So while you hold one, submit through it alone. Reserving
    /// through it never waits and sets nothing more aside. A reservation ends early if a `submit_async`
    /// future of its scope is not polled within two seconds of being woken.
    pub fn reserve(&self, sizes: impl AsRef<[usize]>) -> Reserve {
        Reserve { scope: self.clone(), sizes: sizes.as_ref().into(), graph: None }
    }
}

impl Reserve {
    /// Also reserves what one replay of `graph` needs: its outputs, and an instance, which is not evicted
    /// while the reservation lasts.
    pub fn for_replay(self, graph: &Graph) -> Self {
        Self { graph: Some(graph.clone()), ..self }
    }

    submit_methods!(Reservation);
}

impl Work for Reserve {
    type Output = Reservation;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn replayer(&self) -> Option<&Replayer> {
        Some(self.graph.as_ref()?.replayer())
    }

    fn attempt(&mut self, caller: Caller) -> Result<Reservation, AttemptError> {
        let (scope, mut sizes, mut pin) = (&self.scope, self.sizes.clone(), None);
        if scope.recorder.is_some() {
            return Err(Error::recording(OP, "reserve for the replay instead").into());
        }
        if let Some(graph) = &self.graph {
            scope.check_owns(OP, "the graph", graph.core())?;
            let (taken, instance) = graph.replayer().pin();
            sizes.extend(graph.output_sizes().chain(instance));
            pin = Some(taken);
        }
        let requester = caller.requester(scope);
        let reserved = scope.device().admission()?.reserve(&sizes, requester)?;
        let id = reserved.as_ref().map(Reserved::id).or(requester.reservation);
        let holder = Holder::new((pin, reserved));
        let reservation = id.map(|id| ReservationLink { id, holder: Arc::downgrade(&holder) });
        Ok(Reservation { scope: Scope { reservation, ..scope.clone() }, holder })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // A submit that waits may have a handle on the holder too.
        self.holder.release();
    }
}

impl Deref for Reservation {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.scope
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").finish_non_exhaustive()
    }
}
