//! Reads every element of a constant. Weights are large and this delays a model's first run, so it works
//! in `f32`, on pieces that stay in the cache, with loops that the compiler can vectorise.

use crate::array::Array;
use crate::element::ElementType;

const PIECE_LEN: usize = 4096;
const LANES: usize = 16;

/// NaN is ignored throughout.
#[derive(Debug, PartialEq)]
pub(super) struct Summary {
    pub(super) bounds: [f64; 2],
    /// The smallest magnitude.
    pub(super) least: f64,
    /// The largest finite magnitude.
    pub(super) size: f64,
    /// The sum of the finite elements' squares.
    pub(super) squares: f64,
    /// The sum of the finite elements in the pieces that have only one sign.
    pub(super) sum: f64,
    pub(super) is_whole: bool,
}

impl Summary {
    pub(super) fn of(array: &Array) -> Self {
        let (element, least) = (array.element_type(), f64::INFINITY);
        let mut summary = Self {
            bounds: [least, -least],
            least,
            size: 0.0,
            squares: 0.0,
            sum: 0.0,
            is_whole: true,
        };
        for piece in array.as_bytes().chunks(PIECE_LEN * element.size()) {
            summary.add(&match element {
                ElementType::F32 => bytemuck::pod_collect_to_vec(piece),
                _ => Vec::from_iter(element.decode(piece).into_iter().map(saturated)),
            });
        }
        if summary.bounds[0] > summary.bounds[1] {
            (summary.bounds, summary.least) = ([0.0; 2], 0.0);
        }
        summary
    }

    fn add(&mut self, numbers: &[f32]) {
        // These comparisons are one instruction each, unlike `f32::min` and `f32::max`.
        let min = |kept: f32, new: f32| if new < kept { new } else { kept };
        let max = |kept: f32, new: f32| if new > kept { new } else { kept };
        let finite = |number: f32| if number.abs() < f32::INFINITY { number.abs() } else { 0.0 };

        let low = fold(numbers, f32::INFINITY, |it| it, min);
        let high = fold(numbers, f32::NEG_INFINITY, |it| it, max);
        let size = match max(-low, high) {
            size if size.is_finite() => size,
            _ => fold(numbers, 0.0, finite, max),
        };
        // The elements are scaled, so that their squares neither overflow nor underflow.
        let scale = 1.0 / size.max(f32::MIN_POSITIVE);
        let square = |it: f32| (finite(it) * scale) * (finite(it) * scale);
        self.squares +=
            f64::from(fold(numbers, 0.0, square, |a, b| a + b)) / f64::from(scale).powi(2);
        if low >= 0.0 || high <= 0.0 {
            let sum = fold(numbers, 0.0, |it| finite(it) * scale, |a, b| a + b);
            self.sum += f64::from(if low < 0.0 { -sum } else { sum }) / f64::from(scale);
        }
        self.bounds = [self.bounds[0].min(low.into()), self.bounds[1].max(high.into())];
        self.least = self.least.min(fold(numbers, f32::INFINITY, f32::abs, min).into());
        self.size = self.size.max(size.into());
        self.is_whole = self.is_whole && numbers.iter().all(|number| number.fract() == 0.0);
    }
}

/// A finite number stays finite, so that it still counts towards the size.
fn saturated(number: f64) -> f32 {
    if number.is_finite() { (number as f32).clamp(f32::MIN, f32::MAX) } else { number as f32 }
}

fn fold(
    numbers: &[f32],
    neutral: f32,
    map: impl Fn(f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((rows, rest), mut lanes) = (numbers.as_chunks::<LANES>(), [neutral; LANES]);
    for row in rows {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], map(row[lane]));
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&number| map(number))).fold(neutral, combine)
}

#[cfg(test)]
mod tests {
    use super::{Array, PIECE_LEN, Summary};

    #[test]
    fn an_outlier_is_found_anywhere_and_an_infinity_has_no_size() {
        for position in [2, 17, PIECE_LEN, PIECE_LEN + 20] {
            let mut numbers = vec![0f32; PIECE_LEN + 21];
            (numbers[0], numbers[1], numbers[position]) = (f32::INFINITY, f32::NAN, -4.0);
            let summary = Summary::of(&Array::new(numbers, [PIECE_LEN + 21]).unwrap());
            let bounds = [-4.0, f64::INFINITY];
            let sum = if position < PIECE_LEN { 0.0 } else { -4.0 };
            let expected =
                Summary { bounds, least: 0.0, size: 4.0, squares: 16.0, sum, is_whole: false };
            assert_eq!(summary, expected);
        }
    }
}
