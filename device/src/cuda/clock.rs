//! Converts the times of GPU events to the host's clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::driver::{Event, Stream};
use crate::error::DeviceError;

/// The driver gives the time between two events as `f32` milliseconds, which lose precision beyond
/// this.
const MAX_DIFFERENCE: Duration = Duration::from_secs(1);

/// A finished event with the host's time at which it finished. Other events are measured from it.
pub(super) struct ClockReference {
    event: Event,
    time: Instant,
}

impl ClockReference {
    /// Records an event on `stream`, and blocks until it has finished.
    pub(super) fn now(stream: &Stream) -> Result<Arc<Self>, DeviceError> {
        let event = Event::timed(&stream.context)?;
        stream.record(&event)?;
        stream.synchronize()?;
        Ok(Arc::new(Self { event, time: Instant::now() }))
    }
}

/// The timed events of one stream, in the order in which they were recorded.
#[derive(Default)]
pub(super) struct Stamps {
    in_flight: VecDeque<Event>,
    spare: Vec<Event>,
    recent: Option<ClockReference>,
}

impl Stamps {
    pub(super) fn push(&mut self, stream: &Stream) -> Result<(), DeviceError> {
        let event = self.spare.pop().map_or_else(|| Event::timed(&stream.context), Ok)?;
        stream.record(&event)?;
        self.in_flight.push_back(event);
        Ok(())
    }

    /// Removes the oldest time stamp, whose event must have finished, and returns its time.
    pub(super) fn pop(&mut self, origin: &ClockReference) -> Result<Instant, DeviceError> {
        let event = self.in_flight.pop_front().expect("each stamp is read once");
        let reference =
            self.recent.as_ref().filter(|recent| recent.time > origin.time).unwrap_or(origin);
        let seconds = event.seconds_since(&reference.event)?;
        let difference = Duration::from_secs_f64(seconds.abs());
        let time =
            if seconds < 0.0 { reference.time - difference } else { reference.time + difference };
        if difference > MAX_DIFFERENCE {
            self.recent = Some(ClockReference { event, time });
        } else {
            self.spare.push(event);
        }
        Ok(time)
    }
}
