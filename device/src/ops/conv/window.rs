//! Where a filter is applied.

/// How the filter moves. Each array has an entry for each spatial axis, and is neutral beyond them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Zeros before the input.
    pub before: [usize; 3],
    /// Zeros after it.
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
    /// How many elements a filter of `taps` reaches over, along a spatial axis. There is a tap at least.
    pub fn reach(&self, axis: usize, taps: usize) -> usize {
        (taps - 1).saturating_mul(self.dilation[axis]).saturating_add(1)
    }

    /// In how many places the filter fits along a spatial axis, if in any.
    pub fn places(&self, axis: usize, extent: usize, taps: usize) -> Option<usize> {
        let padded = self.before[axis] + extent + self.after[axis];
        Some(padded.checked_sub(self.reach(axis, taps))? / self.stride[axis] + 1)
    }
}
