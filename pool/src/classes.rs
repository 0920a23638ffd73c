//! Two-level size classes, as in the TLSF allocator. Two bit scans find a non-empty list of
//! segments that are large enough for a request.

use crate::ALIGNMENT;

/// How many size classes there are for each power of two.
const STEPS: usize = 16;
const GROUPS: usize = usize::BITS as usize;

/// The class that holds segments of `len` bytes. Every segment of a later class is longer.
pub(crate) fn class_of(len: usize) -> usize {
    let units = len / ALIGNMENT;
    if units < STEPS {
        return units;
    }
    let shift = (units.ilog2() - STEPS.ilog2()) as usize;
    shift * STEPS + (units >> shift)
}

/// The first segment of each class's list, with bitmaps of the lists that are not empty.
pub(crate) struct FreeLists {
    heads: Vec<Option<u32>>,
    occupied_groups: u64,
    occupied_steps: [u16; GROUPS],
}

impl FreeLists {
    pub(crate) fn new() -> Self {
        Self { heads: vec![None; GROUPS * STEPS], occupied_groups: 0, occupied_steps: [0; GROUPS] }
    }

    pub(crate) fn get(&self, class: usize) -> Option<u32> {
        self.heads[class]
    }

    pub(crate) fn set(&mut self, class: usize, head: Option<u32>) {
        let (group, step) = (class / STEPS, class % STEPS);
        self.heads[class] = head;
        if head.is_some() {
            self.occupied_steps[group] |= 1 << step;
            self.occupied_groups |= 1 << group;
        } else {
            self.occupied_steps[group] &= !(1 << step);
            if self.occupied_steps[group] == 0 {
                self.occupied_groups &= !(1 << group);
            }
        }
    }

    /// The first class, starting at `class`, whose list is not empty.
    pub(crate) fn first_from(&self, class: usize) -> Option<usize> {
        let (group, step) = (class / STEPS, class % STEPS);
        let steps = self.occupied_steps[group] >> step;
        if steps != 0 {
            return Some(class + steps.trailing_zeros() as usize);
        }
        let groups = self.occupied_groups >> (group + 1);
        (groups != 0).then(|| {
            let group = group + 1 + groups.trailing_zeros() as usize;
            group * STEPS + self.occupied_steps[group].trailing_zeros() as usize
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_grow_with_length_and_skip_none() {
        for units in 1..100_000 {
            let step = class_of((units + 1) * ALIGNMENT) - class_of(units * ALIGNMENT);
            assert!(step <= 1, "at {units} units");
        }
        assert!(class_of(usize::MAX) < (GROUPS - 1) * STEPS);
    }
}
