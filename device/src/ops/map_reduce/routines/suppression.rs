//! Greedy non-maximum suppression of boxes. Overlaps are computed in `f32`.

use super::super::{MapReduce, Place};
use super::lines::{Lines, line_len};
use super::{Kind, Launcher, Places, Routine, Spec};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::tensor::{DType, Geometry, View};

/// `BATCH * HELPERS` in `suppression.cu`.
const THREADS: usize = 1024;

/// Which boxes are kept.
#[derive(Clone, Copy, Debug)]
pub struct Suppression {
    /// A box is dropped if its intersection over union with a kept one is above this.
    pub max_overlap: f64,
    /// A box is dropped unless its score is at least this.
    pub min_score: f64,
}

/// The places are the boxes, the sorted scores, the box of each score, the output, and a GPU's copy of the kept boxes.
struct Suppress([Place; 5], Suppression);

/// `Params` in `suppression.cu` has the same layout.
#[repr(C)]
struct Params {
    lines: Lines<4>,
    kept: usize,
    coordinate_stride: usize,
    len: usize,
    limit: usize,
    max_overlap: f64,
    min_score: f64,
}

impl MapReduce {
    /// For `boxes` as `[images, count, 4]` and `scores` as `[images, classes, count]`, fills each line of
    /// `output`, which is `[images, classes, limit]`, with the indices of the kept boxes and then with -1.
    pub fn suppress(&mut self, boxes: Place, scores: Place, settings: Suppression, output: Place) {
        let slots = output.geometry().len();
        if slots > 0 {
            let [scores, order] = self.sorted(scores, 2, true);
            let kept = self.temporary(
                DType::F32,
                Geometry::contiguous(&[slots.min(scores.geometry().len()), 4]),
            );
            let work = slots.saturating_mul(line_len(scores.geometry()).max(1));
            self.push_routine(Suppress([boxes, scores, order, output, kept], settings), work);
        }
    }
}

fn area([left, top, right, bottom]: [f32; 4]) -> f32 {
    (right - left) * (bottom - top)
}

fn overlaps(a: [f32; 4], b: [f32; 4], max_overlap: f32) -> bool {
    let both = [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])];
    both[0] < both[2]
        && both[1] < both[3]
        && area(both) / (area(a) + area(b) - area(both)) > max_overlap
}

impl Routine for Suppress {
    fn places(&self) -> (Places, usize) {
        (self.0[..].into(), 3)
    }

    fn spec(&self) -> Spec {
        Spec(Kind::Suppression, self.0[0].dtype(), self.0[1].dtype())
    }

    fn run(&self, mut host: Host<'_>) {
        let (&[images, classes, limit], len) =
            (&self.0[3].geometry().dims[..], line_len(self.0[1].geometry()))
        else {
            unreachable!("the output has three axes");
        };
        let corners = host.load_all::<f32>(0).into_owned();
        let boxes = corners.as_chunks().0.iter();
        let boxes =
            Vec::from_iter(boxes.map(|&[a, b, c, d]| [a.min(c), b.min(d), a.max(c), b.max(d)]));
        for line in 0..images * classes {
            let (boxes, mut kept) = (&boxes[line / classes * len..], Vec::<i64>::new());
            let scores = host.load::<f64>(1, line * len, len).into_owned();
            for (score, index) in scores.into_iter().zip(host.read_integers(2, line * len, len)) {
                let suppresses = |&other: &i64| {
                    overlaps(
                        boxes[other as usize],
                        boxes[index as usize],
                        self.1.max_overlap as f32,
                    )
                };
                if kept.len() < limit && score >= self.1.min_score && !kept.iter().any(suppresses) {
                    kept.push(index);
                }
            }
            kept.resize(limit, -1);
            host.write_integers(3, line * limit, &kept);
        }
    }

    unsafe fn issue(&self, launcher: Launcher<'_>, views: &[View]) -> Result<(), DeviceError> {
        let (strides, dims) = (views[0].geometry.strides, views[1].geometry.dims);
        let of_classes =
            Geometry { dims, strides: [strides[0], 0, strides[1]].into_iter().collect() };
        let params = Params {
            lines: Lines::of([&views[0].with(0, of_classes), &views[1], &views[2], &views[3]]),
            kept: views[4].address,
            coordinate_stride: strides[2],
            len: dims[2],
            limit: line_len(&views[3].geometry),
            max_overlap: self.1.max_overlap,
            min_score: self.1.min_score,
        };
        // SAFETY: the caller meets this function's contract. The sort has written only indices of boxes, and the
        // kernel keeps no more of them than there are, or than the limit.
        unsafe { launcher.launch(params.lines.count, THREADS, &params) }
    }
}
