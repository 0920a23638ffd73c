//! Turns optimised programs into graphs, and keeps those graphs and the weights that they share.

mod cache;
mod compiler;
mod constants;
mod emit;
mod layers;
mod record;
mod weights;

pub(crate) use self::cache::{Cached, GraphCache};
pub(crate) use self::compiler::GraphSpec;
pub(crate) use self::emit::upload;
pub(crate) use self::record::{Compiled, Variant, is_about_operands};
