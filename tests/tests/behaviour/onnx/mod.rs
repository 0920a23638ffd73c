//! The ONNX engine. The scripts in `tests/onnx/` compare its values with ONNX Runtime's.

mod attention;
mod batching;
mod control_flow;
mod dynamic_shapes;
mod epilogues;
mod integers;
mod layouts;
mod linears;
mod loading;
mod norms;
mod passes;
mod precision;
mod pressure;
mod profiles;
mod random_batches;
mod random_numbers;
mod recurrent;
mod rewriting;
mod running;
mod service;
mod specification;
mod streams;
mod widths;

use std::fmt::Debug;

use gpulanes_onnx::{Array, Error, Run, Scalar};

fn ones(shape: &[usize]) -> Array {
    Array::new(vec![1f32; shape.iter().product()], shape).unwrap()
}

fn list<T: Scalar>(elements: &[T]) -> Array {
    Array::new(elements, [elements.len()]).unwrap()
}

fn scalar<T: Scalar>(element: T) -> Array {
    Array::new([element], []).unwrap()
}

/// The elements of the first output of a run.
#[track_caller]
fn first<T: Scalar>(run: Run<Vec<Array>>) -> Vec<T> {
    run.wait().unwrap()[0].to_vec().unwrap()
}

#[track_caller]
fn refused<T: Debug>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
