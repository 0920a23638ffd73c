//! The bounds on what clients can make a server hold.

use std::time::Duration;

/// The bounds on what clients can make a [`Server`](crate::Server) hold. Change the fields of the default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The connections that are open on each port. The default is 1,000.
    pub connections: usize,
    /// The requests for inference that are being read or run. The default is 1,024.
    pub requests: usize,
    /// The bytes of one request, before and after it is inflated. The default is 128 MiB.
    pub body_bytes: usize,
    /// The bytes of all requests and answers together, with the room to decode them. The default is 512 MiB.
    pub held_bytes: usize,
    /// How long a connection may be without a request, which includes the time to send its headers. The default is 30 s.
    pub header_time: Duration,
    /// How long a client may take to send a body, and again to read an answer. The default is 30 s.
    pub transfer_time: Duration,
    /// How long a request may wait for its result. A client can ask for less. The default is 60 s.
    pub run_time: Duration,
    /// The sequences that are open on each model. The default is 10,000.
    pub sequences: usize,
    /// How long a sequence may be without a request. The default is 60 s.
    pub sequence_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 1000,
            requests: 1024,
            body_bytes: 128 << 20,
            held_bytes: 512 << 20,
            header_time: Duration::from_secs(30),
            transfer_time: Duration::from_secs(30),
            run_time: Duration::from_secs(60),
            sequences: 10_000,
            sequence_time: Duration::from_secs(60),
        }
    }
}

impl Limits {
    /// Lowers what stands for no limit to values that no counter or clock overflows with.
    pub(crate) fn clamped(mut self) -> Self {
        const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
        let Self { connections, requests, sequences, body_bytes, held_bytes, .. } = &mut self;
        for count in [connections, requests, sequences, body_bytes, held_bytes] {
            *count = (*count).min(1 << 48);
        }
        let Self { header_time, transfer_time, run_time, sequence_time, .. } = &mut self;
        for time in [header_time, transfer_time, run_time, sequence_time] {
            *time = (*time).min(YEAR);
        }
        self
    }
}
