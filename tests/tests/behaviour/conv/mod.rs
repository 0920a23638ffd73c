//! Convolution, its gradients, transposed convolution and linear layers.

mod cached_filters;
mod dependent_launch;
mod edges;
mod fixtures;
mod gradients;

use std::fmt::Debug;

use gpulanes::{DType, Error, Scope, Tensor};
use gpulanes_tests::values::{read, tolerance};
use serde::Deserialize;

/// The settings that every convolution has.
#[derive(Clone, Debug, Default, Deserialize)]
struct Window {
    before: Vec<usize>,
    after: Vec<usize>,
    stride: Vec<usize>,
    dilation: Vec<usize>,
    groups: usize,
    flipped: bool,
}

/// Gives a builder the settings of a [`Window`].
macro_rules! windowed {
    ($builder:expr, $window:expr) => {{
        let $crate::conv::Window { before, after, stride, dilation, groups, flipped } = $window;
        let builder = $builder
            .uneven_padding(before, after)
            .stride(stride)
            .dilation(dilation)
            .groups(*groups);
        if *flipped { builder.flip_filter() } else { builder }
    }};
}
use windowed;

/// Collects the cases that fail, because the whole list says more than the first failure.
#[derive(Default)]
struct Failures(Vec<String>);

impl Failures {
    /// Differences count relative to the largest expected value, where that exceeds one.
    fn compare(
        &mut self,
        found: Result<Tensor, Error>,
        shape: &[usize],
        expected: &[f32],
        case: impl Debug,
    ) {
        let problem = match found.and_then(|found| found.ready().wait().map(|()| found)) {
            Err(error) => Some(error.to_string()),
            Ok(found) if found.shape() != shape => Some(format!("{found:?} is not {shape:?}")),
            Ok(found) => {
                let largest = expected.iter().fold(1f32, |max, value| max.max(value.abs()));
                let allowed = largest * tolerance(found.dtype());
                let is_close = |found: f32, expected: f32| (found - expected).abs() <= allowed;
                (read(&found).into_iter().zip(expected).enumerate())
                    .find(|&(_, (found, &expected))| !is_close(found, expected))
                    .map(|(index, (found, expected))| {
                        format!("[{index}] is {found}, not {expected}")
                    })
            }
        };
        self.0.extend(problem.map(|problem| format!("{case:?}: {problem}")));
    }

    #[track_caller]
    fn assert_none(self) {
        assert!(self.0.is_empty(), "{} cases failed:\n{}", self.0.len(), self.0.join("\n"));
    }
}

fn ones(scope: &Scope, shape: &[usize]) -> Tensor {
    scope.full(DType::F32, shape, 1.0).submit().unwrap()
}
