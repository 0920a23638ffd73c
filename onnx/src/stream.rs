//! Streams of chunks, each with a state that stays on the device between them.

use std::fmt;
use std::panic::Location;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use gpulanes::Scope;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::array::Array;
use crate::batching::Delivery;
use crate::error::Error;
use crate::model::Model;
use crate::prepared::start_read;
use crate::run::Run;
use crate::signature::{Input, Source};
use crate::turns::Turns;

/// Opens the streams of one model, up to a limit. See [`Model::streams`].
#[derive(Clone)]
pub struct Streams {
    model: Model,
    wiring: Arc<Wiring>,
    places: Arc<Semaphore>,
    limit: usize,
}

/// One sequence of chunks, such as one caller's audio. Its clones are the same stream, and it ends when
/// they and their runs are dropped.
///
/// Its calls take effect in the order in which they were made. So a [`Run`] that is neither polled nor
/// dropped holds up the later ones of its stream. A call that fails, is cancelled or is dropped before it
/// resolves leaves the state as it was.
#[derive(Clone)]
pub struct Stream(Arc<Handle>);

/// A call keeps this, and so touches no count of references that other streams share.
struct Handle {
    model: Model,
    shared: Arc<Shared>,
}

/// An output that feeds an input, by their positions among the model's.
struct Link {
    output: usize,
    input: usize,
    initial: Array,
}

struct Wiring {
    links: Vec<Link>,
    deliveries: Arc<[Delivery]>,
}

struct Shared {
    wiring: Arc<Wiring>,
    turns: Turns,
    /// The value for each link. No task writes these tensors: a chunk that succeeds replaces them.
    state: Mutex<Vec<Source>>,
    _place: OwnedSemaphorePermit,
}

impl Model {
    /// Prepares for up to `limit` streams at once. Each entry of `state` names an output, the input that
    /// it feeds in the next chunk, and that input's value in a stream's first chunk.
    ///
    /// ```no_run
    /// # use gpulanes_onnx::{Array, Model};
    /// # fn main() -> Result<(), gpulanes_onnx::Error> {
    /// # let rt = gpulanes::Runtime::builder().build()?;
    /// # let model = Model::load(&rt, "detector.onnx")?;
    /// let zeros = Array::new(vec![0f32; 128], [1, 128])?;
    /// let stream = model.streams(1000, [("new_state", "state", zeros)])?.open()?;
    /// for _ in 0..10 {
    ///     let outputs = stream.run([("audio", Array::new(vec![0f32; 512], [1, 512])?)]).wait()?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn streams(
        &self,
        limit: usize,
        state: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>, Array)>,
    ) -> Result<Streams, Error> {
        if !(1..=Semaphore::MAX_PERMITS).contains(&limit) {
            return Err(Error::argument(format_args!(
                "the limit on streams is {limit}, but must be from 1 to {}",
                Semaphore::MAX_PERMITS
            )));
        }
        let (signature, mut links) = (self.signature(), Vec::<Link>::new());
        let mut deliveries = self.selection().to_host.to_vec();
        for (from, to, initial) in state {
            let (from, to) = (from.as_ref(), to.as_ref());
            let (output, input) = (signature.output(from)?, signature.input(to)?);
            let (source, port) = (&signature.outputs[output], signature.port(input));
            if links.iter().any(|link| link.input == input) {
                return Err(Error::input(to, "is fed twice"));
            }
            if let Some(node) = &port.needed_on_host_by {
                let problem =
                    format_args!("cannot be a state, because {node} needs it on the host");
                return Err(Error::input(to, problem));
            }
            if source.element != port.element {
                return Err(Error::input(to, format_args!("is {port}, but {from:?} is {source}")));
            }
            signature.check(input, &initial)?;
            deliveries[output] = Delivery::Device;
            links.push(Link { output, input, initial });
        }
        let wiring = Arc::new(Wiring { links, deliveries: deliveries.into() });
        Ok(Streams { model: self.clone(), wiring, places: Arc::new(Semaphore::new(limit)), limit })
    }
}

impl Wiring {
    fn initial(&self) -> Vec<Source> {
        self.links.iter().map(|link| Source::Host(link.initial.clone())).collect()
    }
}

impl Streams {
    /// Opens a stream in the initial state, or fails with [`Error::TooManyStreams`].
    pub fn open(&self) -> Result<Stream, Error> {
        let place = self.places.clone().try_acquire_owned();
        let shared = Shared {
            wiring: self.wiring.clone(),
            turns: Turns::default(),
            state: Mutex::new(self.wiring.initial()),
            _place: place.map_err(|_| Error::TooManyStreams { limit: self.limit })?,
        };
        Ok(Stream(Arc::new(Handle { model: self.model.clone(), shared: Arc::new(shared) })))
    }
}

impl Stream {
    /// Returns the same stream, but with calls that have the priority, deadline and cancellation of `scope`.
    #[must_use]
    pub fn within(&self, scope: &Scope) -> Self {
        Self(Arc::new(Handle { model: self.0.model.within(scope), shared: self.0.shared.clone() }))
    }

    /// Runs one chunk on the inputs that are not state, and returns the model's outputs that are not.
    #[track_caller]
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Run<Vec<Array>> {
        let owned = inputs.into_iter().map(|(name, it)| (name.as_ref().to_owned(), it.into().0));
        let (inputs, location) = (Vec::from_iter(owned), Location::caller());
        self.in_turn(async move |stream| {
            let Handle { model, shared } = &*stream;
            let (Wiring { links, deliveries }, signature) = (&*shared.wiring, model.signature());
            let names = links.iter().map(|link| signature.port(link.input).name());
            let state = names.zip(shared.state.lock().clone());
            let given = inputs.iter().map(|(name, source)| (&**name, source.clone()));
            let bound = signature.bind(given.chain(state))?;
            let outputs = model.dispatch(bound, deliveries, location).await?;
            let new = Vec::from_iter(links.iter().filter_map(|it| outputs[it.output].clone()));
            for tensor in new.iter().filter_map(Source::tensor).filter(|it| !it.is_ready()) {
                tensor.ready().await?;
            }
            shared.replace_state(new);
            Ok(model.selection().arrays(&outputs))
        })
    }

    /// Copies the state to the host, in the order in which [`Model::streams`] was given it.
    #[track_caller]
    pub fn state(&self) -> Run<Vec<Array>> {
        let scope = self.0.model.scope().called_from(Location::caller());
        self.in_turn(async move |stream| {
            let Handle { model, shared } = &*stream;
            let (state, mut arrays) = (shared.state.lock().clone(), Vec::new());
            for (source, link) in state.into_iter().zip(&shared.wiring.links) {
                let array = match source {
                    Source::Host(array) => array,
                    Source::Device(tensor) => start_read(&scope, &tensor).await?.await?,
                };
                arrays.push(array.cast(model.signature().port(link.input).element));
            }
            Ok(arrays)
        })
    }

    /// Replaces the state by arrays like those that [`Stream::state`] returns.
    pub fn set_state(&self, state: impl IntoIterator<Item = Array>) -> Run<()> {
        let arrays = Vec::from_iter(state);
        self.in_turn(async move |stream| {
            let Handle { model, shared } = &*stream;
            let (links, found) = (&shared.wiring.links, arrays.len());
            if found != links.len() {
                let needed = links.len();
                let problem =
                    format_args!("the state has {needed} array(s), but {found} are given");
                return Err(Error::argument(problem));
            }
            for (link, array) in links.iter().zip(&arrays) {
                model.signature().check(link.input, array)?;
            }
            shared.replace_state(arrays.into_iter().map(Source::Host).collect());
            Ok(())
        })
    }

    /// Returns the stream to its initial state.
    pub fn reset(&self) -> Run<()> {
        self.in_turn(async |stream| {
            stream.shared.replace_state(stream.shared.wiring.initial());
            Ok(())
        })
    }

    /// Calls `body` once the stream's earlier calls have ended, unless the scope refuses tasks before then.
    fn in_turn<T, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        body: impl FnOnce(Arc<Handle>) -> F + Send + 'static,
    ) -> Run<T> {
        let (stream, ticket) = (self.0.clone(), self.0.shared.turns.ticket());
        Run::new(async move {
            // Watching for a refusal takes a lock that all streams share, so a call that can go on only checks.
            let scope = stream.model.scope();
            if let Either::Right((refusal, _)) =
                select(pin!(ticket.turn()), pin!(scope.refusal())).await
            {
                return Err(refusal.into());
            }
            scope.check_open()?;
            let outcome = body(stream).await;
            drop(ticket);
            outcome
        })
    }
}

impl Shared {
    fn replace_state(&self, new: Vec<Source>) {
        let old = std::mem::replace(&mut *self.state.lock(), new);
        // Dropping a tensor can run a waker, so the lock is released first.
        drop(old);
    }
}

impl fmt::Debug for Streams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let open = self.limit - self.places.available_permits();
        f.debug_struct("Streams").field("open", &open).field("limit", &self.limit).finish()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}
