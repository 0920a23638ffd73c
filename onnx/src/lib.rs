//! Runs convolutional and recurrent ONNX models on [`gpulanes`].
//!
//! ```no_run
//! use gpulanes::{DType, Runtime};
//! use gpulanes_onnx::{Array, Model};
//!
//! # fn main() -> Result<(), gpulanes_onnx::Error> {
//! let rt = Runtime::builder().build()?;
//! let model = Model::builder().dtype(DType::F16).load(&rt, "resnet18.onnx")?;
//! let image = Array::new(vec![0f32; 3 * 224 * 224], [1, 3, 224, 224])?;
//! let outputs = model.run([("input", image)]).wait()?; // Or `.await`.
//! let scores: Vec<f32> = outputs[0].to_vec()?;
//! # Ok(()) }
//! ```
//!
//! For each new set of input shapes, a model works out its shapes on the host, optimises what is left
//! and records that as one [`Graph`](gpulanes::Graph). A run is then a single replay.

mod array;
mod builder;
mod compiler;
mod element;
mod error;
mod file;
mod model;
mod network;
mod operators;
mod plan;
mod signature;

pub use array::Array;
pub use builder::ModelBuilder;
pub use element::{ElementType, Scalar};
pub use error::Error;
pub use model::{Model, Run};
pub use signature::{Dimension, Input, Port};
