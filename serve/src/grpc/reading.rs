//! Splits the body of a call into its messages, within the limits.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use bytes::Bytes;
use prost::Message;

use crate::access::Shared;
use crate::bodies;
use crate::budget::Buffer;
use crate::refusal::{Refusal, Result};

/// A message starts with a byte that says whether it is compressed, and four of its length.
pub(super) const PREFIX_BYTES: usize = 5;
/// The most bytes of a message that is not for inference, and of one that has no fields. Anyone may send the latter.
const MAX_SMALL_BYTES: usize = 16 << 10;
const MAX_EMPTY_BYTES: usize = 64;

pub(super) struct Reader {
    shared: Arc<Shared>,
    body: Body,
    encoding: Option<HeaderValue>,
    /// What has arrived after the last message.
    rest: Bytes,
}

pub(super) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(Refusal::invalid)
}

impl Reader {
    pub(super) fn new(shared: Arc<Shared>, request: Request) -> Self {
        let encoding = request.headers().get("grpc-encoding").cloned();
        Self { shared, body: request.into_body(), encoding, rest: Bytes::new() }
    }

    /// Waits without a limit for the first byte of another message, and returns whether there is one.
    pub(super) async fn has_more(&mut self) -> Result<bool> {
        if self.rest.is_empty() {
            self.rest = bodies::next_chunk(&mut self.body).await?.unwrap_or_default();
        }
        Ok(!self.rest.is_empty())
    }

    /// Reads the next message, which must be there and may have `limit` bytes.
    pub(super) async fn next(&mut self, limit: usize) -> Result<Bytes> {
        let shared = self.shared.clone();
        let reading = async {
            let prefix = self.fill(shared.budget.buffer(PREFIX_BYTES), PREFIX_BYTES).await?;
            let len = u32::from_be_bytes([prefix[1], prefix[2], prefix[3], prefix[4]]);
            Ok((
                prefix[0] != 0,
                self.fill(bodies::buffer_for(&shared, Some(len.into()), limit)?, len as usize)
                    .await?,
            ))
        };
        let (is_compressed, message) = bodies::in_time(&shared, reading).await?;
        bodies::inflate(&shared, message, self.encoding.as_ref().filter(|_| is_compressed), limit)
            .await
    }

    /// Reads the message of a call that has just one.
    pub(super) async fn only<M: Message + Default>(&mut self) -> Result<M> {
        decode(self.next(MAX_SMALL_BYTES).await?)
    }

    /// Reads the message of a call that takes no arguments.
    pub(super) async fn empty(&mut self) -> Result<()> {
        decode(self.next(MAX_EMPTY_BYTES).await?)
    }

    async fn fill(&mut self, mut buffer: Buffer, len: usize) -> Result<Bytes> {
        while buffer.len() < len {
            if !self.has_more().await? {
                return Err(Refusal::invalid("the call ended before its message did"));
            }
            buffer.extend(&self.rest.split_to(self.rest.len().min(len - buffer.len())))?;
        }
        Ok(buffer.freeze())
    }
}
