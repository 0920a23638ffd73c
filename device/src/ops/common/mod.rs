//! The parts that the specialised kernels share: division by multiplication, strided tensors with
//! 32-bit offsets, and epilogues and prologues that are pasted into a kernel.

mod image;
mod inline;

pub(super) use self::image::{Image, Layout, MAX_SPAN};
pub(super) use self::inline::{Inline, InlineParams, InlineSpec};

/// The CUDA C that such a kernel starts with.
pub(super) const HEADER: &str = include_str!("common.cuh");

/// Returns a `constexpr int` definition for each name and value.
pub(super) fn constants(values: &[(&str, usize)]) -> String {
    values.iter().map(|(name, value)| format!("constexpr int {name} = {value};\n")).collect()
}

/// Returns how many of a pixel's `packets`, each of these `bytes`, neighbouring threads take before
/// they move on to the next row. A narrow slab lets a block reuse more rows, but it should be whole
/// sectors of the cache.
pub(super) fn slab(packets: usize, bytes: usize) -> usize {
    let is_whole =
        |&slab: &usize| packets.is_multiple_of(slab) && (slab * bytes).is_multiple_of(32);
    let narrow = (64 / bytes..=128 / bytes).rev().find(is_whole);
    narrow.or((128 / bytes..=512 / bytes).find(is_whole)).unwrap_or(packets)
}
