//! The padding, stride and dilation of a convolution.

/// How the filter moves. Each array has an entry for each spatial axis, and is neutral beyond them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The number of zeros before the input.
    pub before: [usize; 3],
    /// The number of zeros after the input.
    pub after: [usize; 3],
    /// The step between outputs.
    pub stride: [usize; 3],
    /// The step between taps.
    pub dilation: [usize; 3],
    /// The taps are applied in reverse along every axis, which makes it a true convolution.
    pub flipped: bool,
}

impl Default for Window {
    fn default() -> Self {
        Self { before: [0; 3], after: [0; 3], stride: [1; 3], dilation: [1; 3], flipped: false }
    }
}

impl Window {
    /// Returns how many elements a filter of `taps` spans along a spatial axis. `taps` must be at
    /// least one.
    pub fn dilated_extent(&self, axis: usize, taps: usize) -> usize {
        (taps - 1).saturating_mul(self.dilation[axis]).saturating_add(1)
    }

    /// Returns the output's extent along a spatial axis, or `None` if the filter does not fit.
    pub fn output_extent(&self, axis: usize, extent: usize, taps: usize) -> Option<usize> {
        let padded = self.before[axis] + extent + self.after[axis];
        Some(padded.checked_sub(self.dilated_extent(axis, taps))? / self.stride[axis] + 1)
    }
}
