//! Pools bilinear samples of regions of images. Positions are computed in `f32`.

use std::array::from_fn;

use super::super::gpu::THREADS;
use super::super::{MapReduce, Place};
use super::{Kind, Launcher, Places, Routine, Spec};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::expr::maximum;
use crate::tensor::View;

/// How each bin of a region is pooled.
#[derive(Clone, Copy, Debug)]
pub struct RoiAlign {
    /// The samples along each axis. With zero, there is one for each pixel that the bin spans.
    pub samples: usize,
    /// Whether a bin is the greatest weighted neighbour of any sample, and not the samples' mean.
    pub takes_max: bool,
}

/// The places are the images, the regions, the image of each region, and the output.
struct Align([Place; 4], RoiAlign);

/// `Params` in `roi_align.cu` has the same layout.
#[repr(C)]
struct Params {
    addresses: [usize; 4],
    /// The extents and the strides of the images, and then those of the output.
    geometries: [[[usize; 4]; 2]; 2],
    region_strides: [usize; 2],
    image_stride: usize,
    order: [usize; 4],
    count: usize,
    samples: usize,
    takes_max: usize,
}

impl MapReduce {
    /// `x` is `[N, C, H, W]` with between 1 and 2²⁰ rows and columns. `regions` is `[R, 4]`, each as left, top, width
    /// and height, and `images` is `[R]` in `i64`. The output is `[R, C, h, w]`.
    pub fn roi_align(
        &mut self,
        [x, regions, images]: [Place; 3],
        settings: RoiAlign,
        output: Place,
    ) {
        let work = output.geometry().len().saturating_mul(settings.samples.max(2).pow(2));
        self.push_routine(Align([x, regions, images, output], settings), work);
    }
}

/// The samples of one bin along one axis.
struct Samples {
    count: f32,
    /// For each sample inside the image, its two neighbours with their weights.
    inside: Vec<[(usize, f32); 2]>,
}

impl Samples {
    fn of(origin: f32, length: f32, [bin, bins, fixed, extent]: [usize; 4]) -> Self {
        let (size, extent) = (length / bins as f32, extent as f32);
        let start = origin + bin as f32 * size;
        let count = if fixed > 0 { fixed as f32 } else { size.ceil().max(0.0) };
        // Samples are then over half a pixel apart, so a region of any size has few inside the image.
        let (mut first, mut tried) = (0.0, count);
        if fixed == 0 && count > 2.0 {
            first = (-2.0 * count / size - start * count / size).floor().max(0.0).min(count);
            tried = (count - first).min(2.0 * extent + 8.0);
        }
        let positions =
            (0..tried as usize).map(|index| start + (first + index as f32 + 0.5) * size / count);
        let neighbours = |position: f32| {
            let position = position.clamp(0.0, extent - 1.0);
            let (low, weight) = (position.floor(), position.fract());
            [(low as usize, 1.0 - weight), ((low + 1.0).min(extent - 1.0) as usize, weight)]
        };
        Self {
            count,
            inside: positions.filter(|it| (-1.0..=extent).contains(it)).map(neighbours).collect(),
        }
    }
}

impl Align {
    fn pool(&self, plane: &[f64], rows: &Samples, columns: &Samples) -> f64 {
        let (width, mut sum, mut largest) = (self.0[0].geometry().dims[3], 0.0, f64::NEG_INFINITY);
        for &(y, down) in rows.inside.as_flattened() {
            for &(x, right) in columns.inside.as_flattened() {
                let term = f64::from(down * right) * plane[y * width + x];
                (sum, largest) = (sum + term, maximum(largest, term));
            }
        }
        let all = (rows.count * columns.count).max(1.0);
        match self.1.takes_max {
            false => sum / f64::from(all),
            true if ((rows.inside.len() * columns.inside.len()) as f32) < all => {
                maximum(largest, 0.0)
            }
            true => largest,
        }
    }
}

impl Routine for Align {
    fn places(&self) -> (Places, usize) {
        (self.0.into(), 3)
    }

    fn spec(&self) -> Spec {
        Spec(Kind::RoiAlign, self.0[0].dtype(), self.0[1].dtype())
    }

    fn run(&self, mut host: Host<'_>) {
        let [[count, channels, height, width], [_, _, high, wide]] =
            [0, 3].map(|place| from_fn(|axis| self.0[place].geometry().dims[axis]));
        let (x, regions) =
            (host.load_all::<f64>(0).into_owned(), host.load_all::<f32>(1).into_owned());
        let images = host.read_integers(2, 0, regions.len() / 4);
        for (index, (&[left, top, across, down], image)) in
            regions.as_chunks().0.iter().zip(images).enumerate()
        {
            let mut pooled = vec![f64::NAN; channels * high * wide];
            if (0..count as i64).contains(&image) && (left + top + across + down).is_finite() {
                let along = |origin, length, bins, extent| {
                    let of_bin =
                        |bin| Samples::of(origin, length, [bin, bins, self.1.samples, extent]);
                    Vec::from_iter((0..bins).map(of_bin))
                };
                let (rows, columns) =
                    (along(top, down, high, height), along(left, across, wide, width));
                for (at, result) in pooled.iter_mut().enumerate() {
                    let plane =
                        &x[(image as usize * channels + at / wide / high) * height * width..];
                    *result = self.pool(plane, &rows[at / wide % high], &columns[at % wide]);
                }
            }
            host.write(3, index * pooled.len(), &pooled);
        }
    }

    unsafe fn issue(&self, launcher: Launcher<'_>, views: &[View]) -> Result<(), DeviceError> {
        let output = &views[3].geometry;
        let mut order = [3, 2, 1, 0];
        order.sort_by_key(|&axis| output.strides[axis]);
        let params = Params {
            addresses: from_fn(|place| views[place].address),
            geometries: [&views[0].geometry, output]
                .map(|it| [it.dims, it.strides].map(|list| from_fn(|axis| list[axis]))),
            region_strides: from_fn(|axis| views[1].geometry.strides[axis]),
            image_stride: views[2].geometry.strides[0],
            order,
            count: output.len(),
            samples: self.1.samples,
            takes_max: self.1.takes_max.into(),
        };
        // SAFETY: the caller meets this function's contract. The kernel checks each image's index, and clamps each
        // position to the image.
        unsafe { launcher.launch(params.count.div_ceil(THREADS), THREADS, &params) }
    }
}
