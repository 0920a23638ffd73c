//! Divides a batch that is too large for one cuDNN call.
//!
//! The parts have one size, so that one plan serves them all. The last may therefore overlap the one
//! before it, whose results it merely writes again.

use crate::ops::conv::MAX_BATCH;

/// Parts start at multiples of this many images, which keeps them aligned in every dtype.
const ALIGNMENT: usize = 8;
const STEP: usize = 1 << 15;

/// Returns the number of images in each part.
pub(super) fn part_size(batch: usize) -> usize {
    if batch <= MAX_BATCH { batch } else { STEP + batch % ALIGNMENT }
}

/// Returns the index of the first image of each part.
pub(super) fn part_starts(batch: usize) -> impl Iterator<Item = usize> {
    let last = batch - part_size(batch);
    (0..last).step_by(STEP).chain([last])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_aligned_and_cover_the_batch() {
        for batch in [1, 65_535, 65_536, 65_537, 98_311, 1_000_003] {
            let (size, mut covered) = (part_size(batch), 0);
            for start in part_starts(batch) {
                assert!(start <= covered && start.is_multiple_of(ALIGNMENT), "{start} of {batch}");
                covered = start + size;
            }
            assert!(covered == batch && size <= MAX_BATCH, "{batch}");
        }
    }
}
