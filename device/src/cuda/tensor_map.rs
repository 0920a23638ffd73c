//! Tensor maps, which describe tensors to the tensor memory accelerator (TMA) of Hopper and later
//! GPUs. That unit copies tiles to and from shared memory.

use std::ptr;

use cudarc::driver::sys::{
    CUtensorMapDataType as DataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use super::driver::driver;
use super::pointer;
use crate::error::DeviceError;
use crate::tensor::{DType, View};

/// How the rows of a tile are shuffled in shared memory, by the bytes that one pattern spans.
#[allow(missing_docs, reason = "the names say it all")]
#[derive(Clone, Copy, Debug)]
pub enum Swizzle {
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

/// A `CUtensorMap`. A kernel takes it as a `const __grid_constant__` parameter of 128 bytes that is
/// aligned to 64.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// Describes `view` in tiles of the extents `tile`. Elements outside the view are read as zero.
    ///
    /// The view's last axis has no gaps, and the kernel gives its coordinate first. The driver refuses
    /// more than five axes, and an address or stride that is no multiple of 16 bytes.
    pub fn tiled(view: &View, tile: &[u32], swizzle: Swizzle) -> Result<Self, DeviceError> {
        let (dims, strides) = (view.dims(), &view.geometry.strides);
        if tile.len() != dims.len() || strides.last() != Some(&1) {
            return Err(DeviceError::Unsupported(format!(
                "no tensor map describes {dims:?} with strides {strides:?} in tiles of {tile:?}"
            )));
        }
        let extents = Vec::from_iter(dims.iter().rev().map(|&extent| extent as u64));
        let bytes = Vec::from_iter(strides.iter().rev().map(|it| (it * view.dtype.size()) as u64));
        let (tile, steps) = (Vec::from_iter(tile.iter().rev().copied()), vec![1; dims.len()]);
        let data_type = match view.dtype {
            DType::F32 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            DType::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            DType::BF16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            DType::F64 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
            other => match other.size() {
                1 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
                2 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
                _ => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
            },
        };
        let swizzle = match swizzle {
            Swizzle::None => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let mut map = Self([0; 16]);
        // SAFETY: the call writes one map, and reads a value for each axis from each list. The list
        // of strides leaves out the innermost axis. It does not touch the view's memory.
        #[rustfmt::skip]
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                ptr::from_mut(&mut map).cast(), data_type, dims.len() as u32, pointer(view.address),
                extents.as_ptr(), bytes[1..].as_ptr(), tile.as_ptr(), steps.as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
        };
        Ok(map)
    }
}
