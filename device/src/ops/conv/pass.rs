//! The forward and backward passes, which share one convolution's shapes.

/// Which of the three tensors of `y = x ⋆ w` is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Computes `y` from `x` and `w`.
    Forward,
    /// Computes the gradient of `x` from the gradient of `y` and from `w`.
    BackwardData,
    /// Computes the same sums as [`Pass::BackwardData`], as a layer of their own.
    Transposed,
    /// Computes the gradient of `w`, from `x` and the gradient of `y`.
    BackwardFilter,
}

impl Pass {
    /// Returns the pass's name in errors, traces and the tuning cache.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Forward => "conv",
            Self::BackwardData => "conv_backward_data",
            Self::Transposed => "conv_transpose",
            Self::BackwardFilter => "conv_backward_filter",
        }
    }

    /// Puts `[x, w, y]` in a task's order: the two factors, and then the result.
    pub(super) fn task_order<T>(self, [x, w, y]: [T; 3]) -> [T; 3] {
        match self {
            Self::Forward => [x, w, y],
            Self::BackwardData | Self::Transposed => [y, w, x],
            Self::BackwardFilter => [x, y, w],
        }
    }

    /// Puts the two factors and the result in the order `[x, w, y]`.
    pub fn conv_order<T>(self, tensors: [T; 3]) -> [T; 3] {
        // Each order is a swap, and so its own inverse.
        self.task_order(tensors)
    }
}
