//! The ops on boxes that object detectors need. Neither can accumulate.

use gpulanes_device::Access;
use gpulanes_device::ops::map_reduce::{RoiAlign, Suppression};

use super::Compute;
use crate::error::{check_at_most, check_float};
use crate::{DType, Error, Layout, Scope, Tensor};

const MAX_SAMPLES: usize = 256;
/// Positions are computed in `f32`.
const MAX_SIDE: usize = 1 << 20;

/// How [`Scope::roi_align`] divides and pools each region.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RoiPooling {
    bins: [usize; 2],
    settings: RoiAlign,
}

impl RoiPooling {
    /// Divides each region into this many rows and columns of bins. A bin is the mean of about one sample for each
    /// pixel that it covers.
    pub fn new(bins: [usize; 2]) -> Self {
        Self { bins, settings: RoiAlign { samples: 0, takes_max: false } }
    }

    /// Takes this many samples along each side of a bin, up to 256. Zero is the default.
    pub fn samples(mut self, samples: usize) -> Self {
        self.settings.samples = samples;
        self
    }

    /// Makes a bin the greatest of the weighted pixels that its samples are made of, as ONNX's mode `max` does.
    pub fn max(mut self) -> Self {
        self.settings.takes_max = true;
        self
    }
}

impl Scope {
    /// Goes through the boxes of each image and class from the best score down, and keeps each box whose
    /// intersection over union with all kept ones is at most `max_overlap` and whose score is at least `min_score`.
    ///
    /// `boxes` is `[images, count, 4]`, each as two opposite corners, and `scores` is `[images, classes, count]`. They
    /// may differ in dtype. The output is `[images, classes, limit]` in `i64`: the indices of the first `limit` kept
    /// boxes, followed by -1.
    pub fn non_max_suppression(
        &self,
        boxes: &Tensor,
        scores: &Tensor,
        max_overlap: f64,
        min_score: f64,
        limit: usize,
    ) -> Compute {
        let (boxes, scores) = (boxes.clone(), scores.clone());
        Compute::new(self, "non_max_suppression", move |task, target| {
            let &[images, classes, count] = scores.shape() else {
                let problem = format_args!(
                    "the scores are {:?}, but [images, classes, count] is needed",
                    scores.shape()
                );
                return Err(Error::shape(task.op, problem));
            };
            task.check_within("the overlap", max_overlap, 0.0..=1.0)?;
            let boxes =
                task.floats("the tensor of boxes", &boxes, &[images, count, 4], Access::Read)?;
            let scores =
                task.floats("the tensor of scores", &scores, scores.shape(), Access::Read)?;
            let to =
                task.plain_output(target, DType::I64, &[images, classes, limit], Layout::RowMajor)?;
            task.passes.suppress(boxes, scores, Suppression { max_overlap, min_score }, to);
            Ok(())
        })
    }

    /// Pools regions of the images `x`, which are `[N, C, H, W]`, into `[R, C, rows, columns]` by bilinear sampling.
    ///
    /// `regions` is `[R, 4]` in any float dtype, each as its left, top, width and height, where the centres of pixels
    /// are at whole numbers. `images` is `[R]` in `i64`, and says which image each region is in. A sample that is more
    /// than a pixel outside the image is zero. A region that is not finite or in no image yields NaN.
    pub fn roi_align(
        &self,
        x: &Tensor,
        regions: &Tensor,
        images: &Tensor,
        pooling: RoiPooling,
    ) -> Compute {
        let (x, regions, images) = (x.clone(), regions.clone(), images.clone());
        Compute::new(self, "roi_align", move |task, target| {
            let (op, RoiPooling { bins: [rows, columns], settings }) = (task.op, pooling);
            check_float(op, "the input", x.dtype())?;
            let &[_, channels, 1..=MAX_SIDE, 1..=MAX_SIDE] = x.shape() else {
                let problem = format_args!(
                    "the input is {:?}, but [N, C, H, W] with sides of 1 to {MAX_SIDE} is needed",
                    x.shape()
                );
                return Err(Error::shape(op, problem));
            };
            check_at_most(op, "the number of samples", settings.samples as u128, MAX_SAMPLES)?;
            let count = images.len();
            images.expect(op, "the tensor of images", DType::I64, &[count])?;
            let inputs = [
                task.disjoint("the input", &x, Access::Read),
                task.floats("the tensor of regions", &regions, &[count, 4], Access::Read)?,
                task.disjoint("the tensor of images", &images, Access::Read),
            ];
            let (shape, layout) =
                ([count, channels, rows, columns], Layout::following(x.geometry()));
            let to = task.plain_output(target, x.dtype(), &shape, layout)?;
            task.passes.roi_align(inputs, settings, to);
            Ok(())
        })
    }
}
