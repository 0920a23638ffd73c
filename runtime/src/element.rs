//! The Rust type of each dtype.

use gpulanes_device::DType;
use half::{bf16, f16};

/// The Rust type of a tensor's elements: `f32`, [`f16`](struct@f16), [`bf16`](struct@bf16), `f64`
/// or `i64`. No other type can implement it.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The dtype of a tensor with elements of this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, f16 => F16, bf16 => BF16, f64 => F64, i64 => I64);
