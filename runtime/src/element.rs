//! The Rust type of each dtype.

use gpulanes_device::DType;
use half::{bf16, f16};

/// The Rust type of a tensor's elements: `f32`, [`f16`](struct@f16), [`bf16`](struct@bf16), `f64`,
/// `bool`, or an integer of 8 to 64 bits. No other type can implement it.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The dtype of a tensor with elements of this type.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    /// A device's memory may hold any byte where a `bool` belongs, so bytes become elements only here.
    pub trait Sealed: bytemuck::NoUninit + bytemuck::Zeroable {
        /// The type of the same size for which all bytes are valid.
        type Stored: bytemuck::Pod + Send;

        fn from_stored(stored: Vec<Self::Stored>) -> Vec<Self>;

        /// Returns `None` if one of the elements is invalid.
        fn view(bytes: &[u8]) -> Option<&[Self]>;

        /// First makes every element valid.
        fn view_mut(bytes: &mut [u8]) -> &mut [Self];
    }
}

macro_rules! numbers {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {
            type Stored = Self;

            fn from_stored(stored: Vec<Self>) -> Vec<Self> {
                stored
            }

            fn view(bytes: &[u8]) -> Option<&[Self]> {
                Some(bytemuck::cast_slice(bytes))
            }

            fn view_mut(bytes: &mut [u8]) -> &mut [Self] {
                bytemuck::cast_slice_mut(bytes)
            }
        }

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

numbers!(f32 => F32, f16 => F16, bf16 => BF16, f64 => F64);
numbers!(i64 => I64, i32 => I32, i16 => I16, i8 => I8, u64 => U64, u32 => U32, u16 => U16, u8 => U8);

impl sealed::Sealed for bool {
    type Stored = u8;

    fn from_stored(stored: Vec<u8>) -> Vec<Self> {
        stored.into_iter().map(|byte| byte != 0).collect()
    }

    fn view(bytes: &[u8]) -> Option<&[Self]> {
        bytemuck::checked::try_cast_slice(bytes).ok()
    }

    fn view_mut(bytes: &mut [u8]) -> &mut [Self] {
        bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        bytemuck::checked::cast_slice_mut(bytes)
    }
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}
