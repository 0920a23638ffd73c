//! The native module of the Python package. The manual's page is `docs/python.md`.
//!
//! Two rules keep the interpreter and the runtime apart:
//!
//! 1. No thread but the interpreter's own takes the GIL or owns a Python object. Data is copied out of an array
//!    before the call returns, and results become arrays on the thread that asks for them.
//! 2. A thread of the interpreter releases the GIL whenever it waits.
//!
//! The doc comments of the classes and their methods are the package's docstrings.

mod arrays;
mod dlpack;
mod dtypes;
mod errors;
mod future;
mod graph;
mod model;
mod ops;
mod rnn;
mod runtime;
mod scope;
mod stats;
mod stream;
mod tensor;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        dlpack::stop_releasing,
        future::{Future, Notifier},
        graph::{Graph, Recording},
        model::{Model, Port},
        rnn::RnnWeights,
        runtime::{Runtime, count_gpus},
        scope::Scope,
        stats::{Trace, Tracing},
        stream::{Stream, Streams},
        tensor::Tensor,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
