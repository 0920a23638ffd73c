//! Times on the GPU, told by the host's clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::driver::{Event, Stream};
use crate::error::DeviceError;

/// The driver gives differences as `f32` milliseconds, which are coarse beyond this.
const LONGEST_DIFFERENCE: Duration = Duration::from_secs(1);

/// A finished event, and when it finished.
pub(super) struct Anchor {
    event: Event,
    time: Instant,
}

impl Anchor {
    /// Waits for `stream`.
    pub(super) fn now(stream: &Stream) -> Result<Arc<Self>, DeviceError> {
        let event = Event::timed(&stream.context)?;
        stream.record(&event)?;
        stream.synchronize()?;
        Ok(Arc::new(Self { event, time: Instant::now() }))
    }
}

/// The time stamps of one stream, first in, first out.
#[derive(Default)]
pub(super) struct Stamps {
    in_flight: VecDeque<Event>,
    spare: Vec<Event>,
    recent: Option<Anchor>,
}

impl Stamps {
    pub(super) fn push(&mut self, stream: &Stream) -> Result<(), DeviceError> {
        let event = self.spare.pop().map_or_else(|| Event::timed(&stream.context), Ok)?;
        stream.record(&event)?;
        self.in_flight.push_back(event);
        Ok(())
    }

    /// The oldest stamp has finished.
    pub(super) fn pop(&mut self, origin: &Anchor) -> Result<Instant, DeviceError> {
        let event = self.in_flight.pop_front().expect("each stamp is read once");
        let anchor =
            self.recent.as_ref().filter(|recent| recent.time > origin.time).unwrap_or(origin);
        let seconds = event.seconds_since(&anchor.event)?;
        let difference = Duration::from_secs_f64(seconds.abs());
        let time = if seconds < 0.0 { anchor.time - difference } else { anchor.time + difference };
        if difference > LONGEST_DIFFERENCE {
            self.recent = Some(Anchor { event, time });
        } else {
            self.spare.push(event);
        }
        Ok(time)
    }
}
