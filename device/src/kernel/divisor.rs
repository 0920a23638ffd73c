//! A divisor as a kernel's parameter. `prelude.cuh` has the same layout.

use bytemuck::{Pod, Zeroable};

/// Division by a multiplication, for dividends below 2³¹.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// `value` is at least one, and below 2³¹.
    pub(crate) fn new(value: usize) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        let multiplier = (1u64 << shift).div_ceil(value as u64) as u32;
        Self { value: value as u32, multiplier, shift }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_up_to_its_limit() {
        const MAX: usize = i32::MAX as usize;
        for value in (1..300).chain([12_543, (1 << 20) + 1, (1 << 28) - 1, 3 << 28, MAX]) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value);
            let last_multiple = MAX / value * value;
            for index in [0, value - 1, value, last_multiple - 1, last_multiple, MAX] {
                let quotient = (index * multiplier as usize) >> shift;
                assert_eq!(quotient, index / value, "{index} / {value}");
            }
        }
    }
}
