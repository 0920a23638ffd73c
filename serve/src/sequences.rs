//! The open sequences of a model that has state. Each is one of the engine's streams.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpulanes_onnx::{Stream, Streams};
use parking_lot::Mutex;
use serde::de::{self, Deserialize, Deserializer, Visitor};

use crate::refusal::{Refusal, Result};

const MAX_ID_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SequenceId {
    Number(u64),
    Text(String),
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

/// An untagged enum would first copy any value into a tree, which takes many times the size of its JSON.
impl<'de> Deserialize<'de> for SequenceId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Id;
        impl Visitor<'_> for Id {
            type Value = SequenceId;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a sequence_id, which is a string or an integer from zero")
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<SequenceId, E> {
                Ok(SequenceId::Number(number))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<SequenceId, E> {
                Ok(SequenceId::Text(text.into()))
            }
        }
        deserializer.deserialize_any(Id)
    }
}

/// Where a request stands in its sequence.
#[derive(Default)]
pub(crate) struct Position {
    pub(crate) id: Option<SequenceId>,
    pub(crate) is_start: bool,
    pub(crate) is_end: bool,
}

/// One sequence. A request has a handle until it ends.
pub(crate) struct Sequence {
    id: SequenceId,
    pub(crate) stream: Stream,
    last_use: Mutex<Instant>,
}

impl Sequence {
    /// Says that a request has just started or ended.
    pub(crate) fn touch(&self) {
        *self.last_use.lock() = Instant::now();
    }
}

pub(crate) struct Sequences {
    streams: Streams,
    open: Mutex<HashMap<SequenceId, Arc<Sequence>>>,
    pub(crate) idle_time: Duration,
}

impl Sequences {
    pub(crate) fn new(streams: Streams, idle_time: Duration) -> Self {
        Self { streams, open: Mutex::default(), idle_time }
    }

    /// The sequence of a request, which is opened or closed as the request says.
    pub(crate) fn find(
        &self,
        Position { id, is_start, is_end }: Position,
    ) -> Result<Arc<Sequence>> {
        let id = match id {
            Some(SequenceId::Text(text)) if text.len() > MAX_ID_BYTES => {
                let problem = format_args!(
                    "sequence_id has {} bytes, and the limit is {MAX_ID_BYTES}",
                    text.len()
                );
                return Err(Refusal::invalid(problem));
            }
            Some(id) if id != SequenceId::Number(0) && id != SequenceId::Text(String::new()) => id,
            _ => {
                return Err(Refusal::invalid(
                    "the model has state, so a request needs the parameter sequence_id",
                ));
            }
        };
        let mut open = self.open.lock();
        let sequence = match (
            open.remove(&id).filter(|it| !is_start && !self.is_expired(it)),
            is_start,
        ) {
            (Some(sequence), _) => sequence,
            (None, true) => {
                let (stream, last_use) = (self.streams.open()?, Instant::now().into());
                Arc::new(Sequence { id: id.clone(), stream, last_use })
            }
            (None, false) => {
                return Err(Refusal::invalid(format_args!(
                    "the sequence {id} was never started, has ended or was idle for {:?}; send sequence_start",
                    self.idle_time
                )));
            }
        };
        sequence.touch();
        if !is_end {
            open.insert(id, sequence.clone());
        }
        Ok(sequence)
    }

    /// Undoes the end of `sequence`, whose last request has failed, unless its id has been started anew.
    pub(crate) fn reopen(&self, sequence: &Arc<Sequence>) {
        self.open.lock().entry(sequence.id.clone()).or_insert_with(|| sequence.clone());
    }

    fn is_expired(&self, sequence: &Arc<Sequence>) -> bool {
        Arc::strong_count(sequence) == 1 && sequence.last_use.lock().elapsed() >= self.idle_time
    }

    /// Closes the sequences that have been idle for too long.
    pub(crate) fn expire(&self) {
        self.open.lock().retain(|_, sequence| !self.is_expired(sequence));
    }

    pub(crate) fn len(&self) -> usize {
        self.open.lock().len()
    }
}
