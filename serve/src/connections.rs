//! Accepts connections, and closes those that are idle or do not take their answers.
//!
//! The HTTP library may keep an answer's bytes long after it has taken them from the body, until the client has
//! room for them. So each piece of an answer owns its share of the budget and its deadline, and gives both up only
//! when the library drops it. That works alike for a full socket and for HTTP/2's flow control.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::graceful::GracefulConnection;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use slab::Slab;
use tokio::io::{self, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};

use crate::access::Shared;
use crate::budget::Share;

/// How often a connection's deadlines are checked, and how long one that is told to close has for that.
const TICK: Duration = Duration::from_millis(500);
/// The most that one connection buffers outside the budget, for headers and for bodies that nothing reads yet.
const BUFFER_BYTES: u32 = 128 << 10;
/// HTTP/2 buffers up to its window, and a large request is slow through a small one.
const WINDOW_BYTES: u32 = 512 << 10;
/// The calls at once on one gRPC connection.
const MAX_CALLS: u32 = 256;
/// This many connections past the limit are told so at once. Any more are only closed.
const MAX_TURNED_AWAY: usize = 16;
const FULL: &str = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n\
    content-type: application/json\r\ncontent-length: 41\r\n\r\n{\"error\":\"too many connections are open\"}";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transport {
    Http,
    Grpc,
}

/// Serves `routes` until the server is to stop, and then until its connections have ended.
pub(crate) async fn accept(
    listener: TcpListener,
    transport: Transport,
    routes: Router,
    shared: &Arc<Shared>,
) {
    let (mut open, mut turned_away, mut stopping) =
        (JoinSet::new(), JoinSet::new(), pin!(shared.stopping()));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stopping => break,
        };
        while open.try_join_next().is_some() || turned_away.try_join_next().is_some() {}
        match accepted {
            Ok((socket, _)) if open.len() < shared.limits.connections => {
                open.spawn(serve(socket, transport, routes.clone(), shared.clone()));
            }
            Ok((socket, _))
                if transport == Transport::Http && turned_away.len() < MAX_TURNED_AWAY =>
            {
                turned_away.spawn(timeout(TICK, turn_away(socket)));
            }
            Ok(_) => {}
            // The process may be out of descriptors, and only time mends that.
            Err(error) => {
                tracing::warn!(%error, "a connection cannot be accepted");
                sleep(TICK / 10).await;
            }
        }
    }
    drop(listener);
    while open.join_next().await.is_some() {}
}

/// A socket that is closed with unread bytes is reset, which may lose the answer. So this reads on.
async fn turn_away(mut socket: TcpStream) -> io::Result<u64> {
    socket.write_all(FULL.as_bytes()).await?;
    socket.shutdown().await?;
    io::copy(&mut socket, &mut io::sink()).await
}

/// What one connection is doing.
struct Activity {
    /// The requests whose headers have arrived, and whose answers' bodies have not ended.
    requests: usize,
    /// When each piece of an answer that is not yet sent was made.
    pieces: Slab<Instant>,
    /// When a request or a piece last ended.
    last_end: Instant,
}

type SharedActivity = Arc<Mutex<Activity>>;

async fn serve(socket: TcpStream, transport: Transport, routes: Router, shared: Arc<Shared>) {
    if let Err(error) = socket.set_nodelay(true) {
        return tracing::debug!(%error, "a connection ended at once");
    }
    let activity = Arc::new(Mutex::new(Activity {
        requests: 0,
        pieces: Slab::new(),
        last_end: Instant::now(),
    }));
    let (routes, owned) = (TowerToHyperService::new(routes), (activity.clone(), shared.clone()));
    let service = service_fn(move |request| {
        let (answering, response) = (Answering::new(&owned.0, &owned.1), routes.call(request));
        async move { Ok::<_, Infallible>(response.await?.map(|body| Answer { body, answering })) }
    });
    let socket = TokioIo::new(socket);
    match transport {
        Transport::Http => {
            let mut builder = http1::Builder::new();
            // Without `writev`, the library would copy an answer and drop its pieces at once.
            builder.max_buf_size(BUFFER_BYTES as usize).writev(true).header_read_timeout(None);
            watch(builder.serve_connection(socket, service), &activity, &shared).await;
        }
        Transport::Grpc => {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            (builder.max_concurrent_streams(MAX_CALLS).max_frame_size(BUFFER_BYTES))
                .initial_stream_window_size(WINDOW_BYTES)
                .initial_connection_window_size(WINDOW_BYTES);
            watch(builder.serve_connection(socket, service), &activity, &shared).await;
        }
    }
}

/// Runs `connection` until it ends or misses a deadline.
async fn watch<C: GracefulConnection<Error = hyper::Error>>(
    connection: C,
    activity: &SharedActivity,
    shared: &Shared,
) {
    let (mut connection, mut stopping, mut ticks) =
        (pin!(connection), pin!(shared.stopping()), interval(TICK));
    let (limits, mut closing_since) = (&shared.limits, None);
    loop {
        tokio::select! {
            biased;
            outcome = &mut connection => {
                return outcome.unwrap_or_else(|error| tracing::debug!(%error, "a connection failed"));
            }
            () = &mut stopping, if closing_since.is_none() => {}
            _ = ticks.tick() => {
                let Activity { requests, pieces, last_end } = &*activity.lock();
                if pieces.iter().any(|(_, made)| made.elapsed() > limits.transfer_time) {
                    return tracing::debug!("a client did not read its answer in time");
                }
                let is_idle_for = |time| *requests == 0 && pieces.is_empty() && last_end.elapsed() > time;
                match closing_since.map(|it: Instant| it.elapsed()) {
                    // A client that never finishes its headers does not end by itself.
                    Some(time) if time > TICK && is_idle_for(TICK) => return,
                    None if is_idle_for(limits.header_time) => {}
                    _ => continue,
                }
            }
        }
        connection.as_mut().graceful_shutdown();
        closing_since = Some(Instant::now());
    }
}

/// Counts a request on its connection.
struct Answering {
    activity: SharedActivity,
    shared: Arc<Shared>,
}

impl Answering {
    fn new(activity: &SharedActivity, shared: &Arc<Shared>) -> Self {
        activity.lock().requests += 1;
        Self { activity: activity.clone(), shared: shared.clone() }
    }

    fn track(&self, bytes: Bytes) -> Bytes {
        let (activity, _share) = (self.activity.clone(), self.shared.budget.count(bytes.len()));
        let key = activity.lock().pieces.insert(Instant::now());
        Bytes::from_owner(Piece { bytes, _share, activity, key })
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        let mut activity = self.activity.lock();
        activity.requests -= 1;
        activity.last_end = Instant::now();
    }
}

/// A body whose pieces are tracked.
struct Answer {
    body: Body,
    answering: Answering,
}

impl http_body::Body for Answer {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(|bytes| self.answering.track(bytes)))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

struct Piece {
    bytes: Bytes,
    _share: Share,
    activity: SharedActivity,
    key: usize,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let mut activity = self.activity.lock();
        activity.pieces.remove(self.key);
        activity.last_end = Instant::now();
    }
}
