//! Reads and inflates the bodies of requests, within the limits.

use std::io::{self, Read};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode};
use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::access::Shared;
use crate::budget::Buffer;
use crate::refusal::{Refusal, Result};

/// A declared length is believed up to this size. Past it, memory is taken only as the bytes arrive.
const TRUSTED_BYTES: usize = 512 << 10;
const DISCARD_TIME: Duration = Duration::from_millis(250);
/// Work on more bytes than this takes long enough to delay the other requests of its thread.
const MAX_INLINE_BYTES: usize = 256 << 10;

/// A buffer for a body of the `declared` length, which may be up to `limit`.
pub(crate) fn buffer_for(shared: &Shared, declared: Option<u64>, limit: usize) -> Result<Buffer> {
    let Some(declared) = declared else { return Ok(shared.budget.buffer(limit)) };
    if declared > limit as u64 {
        return Err(Refusal::too_large(format_args!(
            "the body has {declared} bytes, and the limit is {limit}"
        )));
    }
    let mut buffer = shared.budget.buffer(declared as usize);
    buffer.reserve(TRUSTED_BYTES.min(declared as usize))?;
    Ok(buffer)
}

/// The body's next bytes, which are not empty, or `None` at its end.
pub(crate) async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>> {
    while let Some(frame) = body.frame().await {
        let frame =
            frame.map_err(|error| Refusal::invalid(format_args!("the body is broken: {error}")))?;
        if let Some(chunk) = frame.into_data().ok().filter(|it| !it.is_empty()) {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// Refuses a client that takes too long over what `reading` reads.
pub(crate) async fn in_time<T>(
    shared: &Shared,
    reading: impl Future<Output = Result<T>>,
) -> Result<T> {
    let limit = shared.limits.transfer_time;
    timeout(limit, reading).await.unwrap_or_else(|_| {
        Err(Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            format_args!("the body did not arrive within {limit:?}"),
        ))
    })
}

/// Reads on for a moment in the body of a request that is refused. A socket that is closed with unread bytes is reset, and
/// a client that is still sending would then never see why.
pub(crate) async fn discard(mut body: Body, refusal: Refusal) -> Refusal {
    _ = timeout(DISCARD_TIME, async { while let Ok(Some(_)) = next_chunk(&mut body).await {} })
        .await;
    refusal
}

/// Reads a whole body.
pub(crate) async fn read(shared: &Shared, mut body: Body) -> Result<Bytes> {
    let reading = async {
        let mut buffer = buffer_for(shared, body.size_hint().exact(), shared.limits.body_bytes)?;
        while let Some(chunk) = next_chunk(&mut body).await? {
            buffer.extend(&chunk)?;
        }
        Ok(buffer.freeze())
    };
    match in_time(shared, reading).await {
        Err(refusal) => Err(discard(body, refusal).await),
        bytes => bytes,
    }
}

/// Undoes the `encoding` that a header names, for a body of up to `limit` bytes.
pub(crate) async fn inflate(
    shared: &Shared,
    body: Bytes,
    encoding: Option<&HeaderValue>,
    limit: usize,
) -> Result<Bytes> {
    let name = encoding.map(|it| it.as_bytes().to_ascii_lowercase());
    let mut decoder: Box<dyn Read + Send> = match name.as_deref() {
        None | Some(b"identity") => return Ok(body),
        Some(b"gzip") => Box::new(MultiGzDecoder::new(io::Cursor::new(body))),
        Some(b"deflate") => Box::new(ZlibDecoder::new(io::Cursor::new(body))),
        Some(other) => {
            let problem =
                format_args!("the encoding \"{}\" is not gzip or deflate", other.escape_ascii());
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem));
        }
    };
    let mut buffer = shared.budget.buffer(limit);
    offload(usize::MAX, move || {
        let broken = |error| io::Error::other(format!("the body cannot be inflated: {error}"));
        buffer.write_with(|out| io::copy(&mut decoder, out).map(drop).map_err(broken))?;
        Ok(buffer.freeze())
    })
    .await
}

/// Does `work` on this many `bytes`, on another thread if they are many.
pub(crate) async fn offload<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match bytes <= MAX_INLINE_BYTES {
        true => work(),
        false => tokio::task::spawn_blocking(work).await.map_err(Refusal::internal)?,
    }
}
