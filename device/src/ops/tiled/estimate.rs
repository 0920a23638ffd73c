//! The model by which the built-in kernels estimate their times.
//!
//! Each kernel counts what one block does, and weighs each count in nanoseconds. The weights are a fit
//! to the times of every tiling on about 950 layers of many families, at small and large batches on an
//! H200. The fit favours the right order of the tilings over the right times, so a weight is no
//! measurement by itself, and a change to a kernel needs a new fit.

use std::time::Duration;

use super::Layer;

/// What bounds a kernel's time, in nanoseconds.
pub(in crate::ops) struct Bounds {
    /// The time of a launch that does nothing.
    pub(super) launch: f64,
    /// The work of the busiest multiprocessor, if it never has to wait.
    pub(super) work: f64,
    /// The time that its blocks take one after another, with their waits for memory.
    pub(super) latency: f64,
    /// The time to move each operand once.
    pub(super) memory: f64,
}

impl Bounds {
    /// The largest bound dominates, but bounds that are close overlap only in part.
    pub(super) fn time(&self) -> Duration {
        let cubes = [self.work, self.latency, self.memory].map(|bound| bound.powi(3));
        Duration::from_secs_f64(1e-9 * (self.launch + cubes.iter().sum::<f64>().cbrt()))
    }
}

/// The counts of a layer that the kernels' estimates share.
pub(super) struct Counts {
    /// The accesses that a chunk of the input, of the filter and of the output takes.
    pub(super) x_accesses: f64,
    pub(super) filter_accesses: f64,
    pub(super) y_accesses: f64,
    /// This is one if the window has several taps, and otherwise zero.
    pub(super) has_window: f64,
    pub(super) prologue_instructions: f64,
    pub(super) prologue_tensors: f64,
    pub(super) epilogue_instructions: f64,
    /// The tensors that are read again for each pixel of the output.
    pub(super) output_tensors: f64,
    /// The size of the input, the filter, the output and the residual.
    pub(super) bytes: f64,
}

impl Counts {
    pub(super) fn of(layer: &Layer) -> Self {
        let [x_accesses, filter_accesses, y_accesses] =
            layer.runs(super::layer::CHUNK).map(|run| (super::layer::CHUNK / run) as f64);
        // A product reads its residual only in the rare task that has a beta.
        let residuals = usize::from(layer.residual.is_some() && !layer.groups.are_images);
        let varying = layer.epilogue.tensors().iter().filter(|it| it.strides[..3] != [0; 3]);
        let [images, pixels, taps] = [layer.output[0], layer.pixels(), layer.taps()];
        let input = (images * layer.window.input.iter().product::<usize>()).min(pixels * taps);
        let elements = input * layer.channels
            + layer.filters * (taps * layer.channels + (1 + residuals) * pixels);
        Self {
            x_accesses,
            filter_accesses,
            y_accesses,
            has_window: (taps > 1).into(),
            prologue_instructions: layer.prologue.instructions() as f64,
            prologue_tensors: layer.prologue.tensors().len() as f64,
            epilogue_instructions: layer.epilogue.instructions() as f64,
            output_tensors: (residuals + varying.count()) as f64,
            bytes: (layer.groups.count * elements * layer.dtype().size()) as f64,
        }
    }
}
