//! The intermediate representation: a model for one set of input shapes, as a program of steps.
//!
//! Operators write a program through a [`Builder`], which evaluates on the host what is small and known.
//! The passes then rewrite it, and it is recorded as a graph.
//!
//! # Rules
//!
//! 1. A step's shape and type agree with its inputs'. The builder checks that, and passes keep it.
//! 2. A step comes after its inputs, and the outputs need every step. A pass may break this by
//!    replacing steps and adding others, and [`Program::sorted_and_pruned`] restores it.
//! 3. A constant step depends on no input of the model. It runs once, before the graph is recorded.

mod builder;
mod function;
mod host;
mod indexing;
mod layers;
mod lengths;
mod program;
mod step;
mod value;

pub(crate) use self::builder::{Builder, Value};
pub(crate) use self::function::{Formula, Function, Term};
pub(crate) use self::host::{HostEvaluator, MAX_HOST_FLOATS, MAX_HOST_INTEGERS};
pub(crate) use self::layers::MAX_RESAMPLED;
pub(crate) use self::program::{LengthsInput, Program, Settings};
pub(crate) use self::step::{Attention, Conv, Id, Norm, Op, Reduction, Step, Window};
pub(crate) use self::value::broadcast;
