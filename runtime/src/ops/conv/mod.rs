//! Convolution, its gradients, and transposed convolution.

mod forward;
mod gradients;
mod settings;
mod task;
mod transposed;

pub use forward::Conv;
pub use gradients::{ConvBackwardData, ConvBackwardFilter};
pub use transposed::ConvTranspose;
