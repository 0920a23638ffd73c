//! The parts that the specialised kernels share: division by multiplication, strided tensors with
//! 32-bit offsets, and epilogues and prologues that are pasted into a kernel.

mod image;
mod inline;

pub(super) use self::image::{Divisor, Image, Layout, MAX_SPAN};
pub(super) use self::inline::{Inline, InlineParams, InlineSpec};

/// The CUDA C that such a kernel starts with.
pub(super) const HEADER: &str = include_str!("common.cuh");

/// Returns a `constexpr int` definition for each name and value.
pub(super) fn constants(values: &[(&str, usize)]) -> String {
    values.iter().map(|(name, value)| format!("constexpr int {name} = {value};\n")).collect()
}
