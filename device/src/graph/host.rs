//! The inputs and outputs of a replay that are on the host. The graph's own copies read and write them in
//! pinned memory, so such a replay is one launch on one lane.

use std::sync::Arc;

use gpulanes_pool::ALIGNMENT;

use crate::cuda::Sink;
use crate::cuda::staging::PIECE;
use crate::error::DeviceError;
use crate::tensor::View;

/// The most bytes that one replay can take from the host and give to it, together.
pub const MAX_HOST_BYTES: usize = PIECE;

/// Where one of a program's operands is during a replay. Data on the host is in row-major order.
pub enum Binding {
    /// It is the task's operand with this index.
    Operand(usize),
    /// It is read from the host. What the program writes to it is discarded.
    Source(Arc<dyn AsRef<[u8]> + Send + Sync>),
    /// It is an output that goes to the host.
    Sink(Arc<dyn Sink>),
}

/// What an operand of this many `bytes` counts towards [`MAX_HOST_BYTES`].
pub const fn staged_bytes(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT)
}

/// Returns `bytes` if they fill `view`. They come from a user's `as_ref`, so this is checked at every use.
pub(crate) fn fitted<'a>(bytes: &'a [u8], view: &View) -> Result<&'a [u8], DeviceError> {
    let (found, needed) = (bytes.len(), view.bytes());
    (found == needed).then_some(bytes).ok_or_else(|| {
        DeviceError::Body(format!("its data changed from {needed} to {found} bytes"))
    })
}
