//! The cached copy of a filter that a convolution's plan can ask for.

use crate::tensor::Geometry;

/// The filter's values in the layout that a plan would otherwise copy them to in every task.
#[derive(Clone, Copy, Debug)]
pub struct FilterCopy {
    /// The copy's layout. The copy starts at an aligned address.
    pub geometry: Geometry,
    /// The scratch memory that a task needs if it reads the copy, in place of
    /// [`Plan::scratch`](crate::plan::Plan::scratch).
    pub scratch: usize,
}
