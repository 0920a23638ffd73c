//! What each ONNX operator means, as steps of a program.
//!
//! Each family of operators has a file, which `registry` lists. To add an operator, add a line to
//! its family's `OPERATORS` and to the table in `docs/onnx.md`.

mod activations;
mod arithmetic;
mod attention;
mod attributes;
mod call;
mod control;
mod control_flow;
mod convolution;
mod einsum;
mod indexing;
mod losses;
mod lower;
mod network;
mod normalization;
mod operator;
mod pooling;
mod products;
mod quantization;
mod random;
mod recurrent;
mod reductions;
mod registry;
mod resize;
mod sampling;
mod selection;
mod shapes;
mod signal;
mod slicing;
mod unpooling;
mod window;

pub(crate) use self::attributes::MAX_LIST_LEN;
pub(crate) use self::call::axis;
pub(crate) use self::control::{Control, Direction, SequenceOp};
pub(crate) use self::lower::{InputSpec, Piece, PieceInput, lower};
pub(crate) use self::network::Network;
