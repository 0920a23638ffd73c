//! Runs ONNX models on [`gpulanes`].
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
//! and records that as one [`Graph`](gpulanes::Graph). A run is then a single replay. Many runs at once
//! are batched, so that several share one replay. A model whose shapes or branches depend on data is
//! several such graphs.

// A model passes through nine modules, in this order:
//
//   file       decodes the protobuf, checks it and sorts its nodes
//   operators  knows what each node means, and lowers the nodes for one set of input shapes
//   plan       cuts the nodes into pieces where the host must see a value; most models are one piece
//   ir         is what they are lowered to: a program of steps
//   passes     rewrite that program so that it needs fewer and faster tasks
//   batching   turns the program of one request into that of several
//   exec       records the program as a graph, and keeps the graphs and the weights
//   dispatch   starts each run, alone or in a batch
//   flow       runs a model of several pieces, with its branches and loops
//
// Imports follow the same order, except that `operators` comes after the `ir` that it writes. Each
// module imports only those before it in this list, and no two files import each other:
//
//   error, element, array, port, metadata, stats, run, lock, turns, file, ir, operators, plan, passes, batching, exec,
//   signature, prepared, selection, dispatch, flow, profile, model, stream, builder

mod array;
mod batching;
mod builder;
mod dispatch;
mod element;
mod error;
mod exec;
mod file;
mod flow;
mod ir;
mod lock;
mod metadata;
mod model;
mod operators;
mod passes;
mod plan;
mod port;
mod prepared;
mod profile;
mod run;
mod selection;
mod signature;
mod stats;
mod stream;
mod turns;

pub use array::Array;
pub use builder::ModelBuilder;
pub use element::{ElementType, Scalar};
pub use error::Error;
pub use metadata::Metadata;
pub use model::Model;
pub use port::{Dimension, Port};
pub use profile::{NodeName, ProfiledTask};
pub use run::Run;
pub use signature::Input;
pub use stats::ModelStats;
pub use stream::{Stream, Streams};
