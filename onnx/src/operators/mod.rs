//! What each ONNX operator means, as steps of a program.
//!
//! Each family of operators has a file, which `registry` lists. To add an operator, add a line to
//! its family's `OPERATORS` and to the table in `docs/onnx.md`.

mod activations;
mod arithmetic;
mod call;
mod convolution;
mod lower;
mod network;
mod normalization;
mod operator;
mod pooling;
mod products;
mod recurrent;
mod reductions;
mod registry;
mod resize;
mod shapes;
mod slicing;
mod window;

pub(crate) use self::lower::{InputSpec, lower};
pub(crate) use self::network::Network;
