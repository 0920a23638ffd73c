//! Launches the kernels of `kernels.cu`.

use std::ops::Range;
use std::sync::Arc;

use super::Combine;
use crate::cuda::{Function, GpuLane, Module, argument};
use crate::error::DeviceError;
use crate::tensor::Walk;
use crate::tensor::{DType, MAX_RANK, View};

const THREADS: usize = 256;
/// Enough to fill any card. Beyond that, each thread loops.
const MAX_BLOCKS: usize = 1 << 16;
/// The widest access that a thread can make.
const PACKET: usize = 16;

pub(crate) struct Kernels {
    /// By dtype: on single elements, and on packets.
    combine: [[Function; 2]; 5],
    copy_2: Function,
    copy_4: Function,
    copy_8: Function,
    copy_packets: Function,
}

impl Kernels {
    pub(crate) const SOURCE: &str =
        concat!(include_str!("../elements.cuh"), include_str!("kernels.cu"));

    pub(crate) fn load(module: &Arc<Module>) -> Result<Self, DeviceError> {
        let find = |name| module.function(name);
        Ok(Self {
            combine: [
                [find(c"combine_f32x1")?, find(c"combine_f32x4")?],
                [find(c"combine_f16x1")?, find(c"combine_f16x8")?],
                [find(c"combine_bf16x1")?, find(c"combine_bf16x8")?],
                [find(c"combine_f64x1")?, find(c"combine_f64x2")?],
                [find(c"combine_i64x1")?, find(c"combine_i64x2")?],
            ],
            copy_2: find(c"copy_2")?,
            copy_4: find(c"copy_4")?,
            copy_8: find(c"copy_8")?,
            copy_packets: find(c"copy_16")?,
        })
    }

    fn combine(&self, dtype: DType, packets: bool) -> &Function {
        let [f32, f16, bf16, f64, i64] = &self.combine;
        let pair = match dtype {
            DType::F32 => f32,
            DType::F16 => f16,
            DType::BF16 => bf16,
            DType::F64 => f64,
            DType::I64 => i64,
        };
        &pair[usize::from(packets)]
    }

    fn copy_elements(&self, dtype: DType) -> &Function {
        match dtype {
            DType::F64 | DType::I64 => &self.copy_8,
            DType::F32 => &self.copy_4,
            DType::F16 | DType::BF16 => &self.copy_2,
        }
    }
}

/// A walk as the kernels take it, innermost axis first.
#[repr(C)]
struct Axes<const N: usize> {
    rank: usize,
    extents: [usize; MAX_RANK],
    strides: [[usize; N]; MAX_RANK],
}

impl<const N: usize> Axes<N> {
    fn new(walk: &Walk<N>) -> Self {
        let mut axes =
            Self { rank: walk.axes.len(), extents: [1; MAX_RANK], strides: [[0; N]; MAX_RANK] };
        for (index, axis) in walk.axes.iter().rev().enumerate() {
            (axes.extents[index], axes.strides[index]) = (axis.extent, axis.strides);
        }
        axes
    }

    /// Recounts the axes in packets if every view consists of whole, aligned ones.
    fn pack(&mut self, addresses: [usize; N], dtype: DType) -> bool {
        let width = PACKET / dtype.size();
        let [inner, outer @ ..] = &mut self.strides;
        let outer = outer.as_flattened_mut();
        let whole = *inner == [1; N]
            && self.extents[0].is_multiple_of(width)
            && outer.iter().all(|stride| stride.is_multiple_of(width))
            && addresses.iter().all(|address| address.is_multiple_of(PACKET));
        if whole {
            self.extents[0] /= width;
            outer.iter_mut().for_each(|stride| *stride /= width);
        }
        whole
    }

    fn count(&self) -> usize {
        self.extents.iter().product()
    }
}

#[repr(C)]
struct Terms {
    views: [usize; 4],
    start: f64,
    inputs: i32,
    relu: i32,
    accumulate: i32,
}

impl Combine {
    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with these views as the operands.
    pub(crate) unsafe fn issue<'a>(
        &self,
        lane: &GpuLane,
        inputs: impl IntoIterator<Item = &'a View>,
        output: &View,
    ) -> Result<(), DeviceError> {
        // Absent inputs look like the output, so that they constrain neither axes nor packets.
        let mut geometries = [(); 4].map(|()| output.geometry);
        let mut terms = Terms {
            views: [output.address; 4],
            inputs: 0,
            start: 0.0,
            relu: self.relu.into(),
            accumulate: self.accumulate.into(),
        };
        for (slot, input) in (1..).zip(inputs) {
            geometries[slot] = input.geometry.broadcast(output.dims());
            terms.views[slot] = input.address;
            terms.inputs += 1;
        }
        terms.start = self.start(terms.inputs as usize);
        let mut axes = Axes::new(&Walk::physical(geometries.each_ref()));
        let packets = axes.pack(terms.views, output.dtype);
        let (kernel, count) = (lane.kernels().combine(output.dtype, packets), axes.count());
        let arguments = &mut [argument(&terms), argument(&axes), argument(&count)];
        // SAFETY: the caller's promise, and the axes reach exactly the views' elements.
        unsafe { launch(lane, kernel, count, arguments) }
    }
}

/// Copies between views of one shape and dtype.
///
/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with these views as the operands.
pub(crate) unsafe fn copy(lane: &GpuLane, from: &View, to: &View) -> Result<(), DeviceError> {
    let mut axes = Axes::new(&Walk::physical([&to.geometry, &from.geometry]));
    let kernel = match axes.pack([to.address, from.address], to.dtype) {
        true => &lane.kernels().copy_packets,
        false => lane.kernels().copy_elements(to.dtype),
    };
    // SAFETY: the caller's promise, and the axes reach exactly the views' elements.
    unsafe { launch_copy(lane, kernel, from, to, &axes, 0..axes.count()) }
}

/// Copies only these elements, counted in row-major order.
///
/// # Safety
/// As for [`copy`], but only these elements need to exist.
pub(crate) unsafe fn copy_range(
    lane: &GpuLane,
    from: &View,
    to: &View,
    elements: Range<usize>,
) -> Result<(), DeviceError> {
    let axes = Axes::new(&Walk::logical([&to.geometry, &from.geometry]));
    let kernel = lane.kernels().copy_elements(to.dtype);
    // SAFETY: the caller's promise.
    unsafe { launch_copy(lane, kernel, from, to, &axes, elements) }
}

/// # Safety
/// `kernel` is a copy, and the task may touch what `axes` reach at `indices`.
unsafe fn launch_copy(
    lane: &GpuLane,
    kernel: &Function,
    from: &View,
    to: &View,
    axes: &Axes<2>,
    indices: Range<usize>,
) -> Result<(), DeviceError> {
    let arguments = &mut [
        argument(&to.address),
        argument(&from.address),
        argument(axes),
        argument(&indices.start),
        argument(&indices.end),
    ];
    // SAFETY: the caller's promise.
    unsafe { launch(lane, kernel, indices.len(), arguments) }
}

/// # Safety
/// As for [`Function::launch`], on the lane's thread.
unsafe fn launch(
    lane: &GpuLane,
    kernel: &Function,
    count: usize,
    arguments: &mut [*mut std::ffi::c_void],
) -> Result<(), DeviceError> {
    let blocks = count.div_ceil(THREADS).min(MAX_BLOCKS);
    if blocks == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise. The lane keeps its kernels until its stream is empty.
    unsafe { kernel.launch_early(lane, blocks as u32, THREADS as u32, arguments) }
}
