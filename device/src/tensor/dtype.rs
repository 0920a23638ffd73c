//! The types of elements.

use std::fmt;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $size:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// The bytes that one element takes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

dtypes! {
    /// IEEE 754 single precision.
    F32 "f32" 4,
    /// IEEE 754 half precision.
    F16 "f16" 2,
    /// Brain float: the range of `F32` with 8 bits of precision.
    BF16 "bf16" 2,
    /// IEEE 754 double precision.
    F64 "f64" 8,
    /// Signed integers of 64 bits. Indices and labels have this type.
    I64 "i64" 8,
    /// Signed integers of 32 bits.
    I32 "i32" 4,
    /// Signed integers of 16 bits.
    I16 "i16" 2,
    /// Signed integers of 8 bits.
    I8 "i8" 1,
    /// Unsigned integers of 64 bits.
    U64 "u64" 8,
    /// Unsigned integers of 32 bits.
    U32 "u32" 4,
    /// Unsigned integers of 16 bits.
    U16 "u16" 2,
    /// Unsigned integers of 8 bits.
    U8 "u8" 1,
    /// Booleans of one byte each. Any byte but zero is true.
    Bool "bool" 1,
}

impl DType {
    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F64)
    }

    /// Whether `f32` would lose digits of it.
    pub(crate) const fn is_wide(self) -> bool {
        self.size() >= 4 && !matches!(self, Self::F32)
    }

    /// The name of its struct in `prelude.cuh`.
    pub(crate) fn in_cuda(self) -> String {
        if self == Self::Bool {
            "boolean".into()
        } else {
            self.to_string().replace("u64", "uint64")
        }
    }
}
