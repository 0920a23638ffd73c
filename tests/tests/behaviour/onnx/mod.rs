//! The ONNX engine. The scripts in `tests/onnx/` compare its values with ONNX Runtime's.

mod attention;
mod batching;
mod epilogues;
mod layouts;
mod linears;
mod loading;
mod norms;
mod passes;
mod precision;
mod pressure;
mod profiles;
mod random_batches;
mod recurrent;
mod rewriting;
mod running;
mod service;
mod streams;
mod widths;

use std::fmt::Debug;

use gpulanes_onnx::{Array, Error};

fn ones(shape: &[usize]) -> Array {
    Array::new(vec![1f32; shape.iter().product()], shape).unwrap()
}

#[track_caller]
fn refused<T: Debug>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
