//! The types of elements, in ONNX, in Rust and on a device.

use std::fmt;

use gpulanes::{DType, bf16, f16};

use crate::error::{Result, unsupported};

/// A Rust type that an [`Array`](crate::Array) can hold. No other type can implement it.
pub trait Scalar: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The element type that corresponds to this Rust type.
    const ELEMENT: ElementType;
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit {
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

macro_rules! element_types {
    ($($name:ident $rust:ident = $code:literal, $label:literal, $to_float:expr, $from_float:expr;)*) => {
        /// The type of a tensor's elements in a model.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("ONNX's ", $label, ".")] $name,)*
        }

        $(impl Scalar for $rust {
            const ELEMENT: ElementType = ElementType::$name;
        })*

        impl ElementType {
            /// The bytes that one element takes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$name => size_of::<$rust>(),)*
                }
            }

            /// The dtype with the same elements, in which a tensor holds an array's bytes as they are.
            pub const fn stored(self) -> DType {
                match self {
                    $(Self::$name => DType::$name,)*
                }
            }

            /// Converts from the code of a `TensorProto.DataType`.
            pub(crate) fn from_code(code: i64) -> Result<Self> {
                match code {
                    $($code => Ok(Self::$name),)*
                    _ => Err(unsupported!("the type {} is not supported", unsupported_type_name(code))),
                }
            }

            pub(crate) fn decode(self, bytes: &[u8]) -> Vec<f64> {
                let elements = bytes.chunks_exact(self.size());
                match self {
                    $(Self::$name => {
                        elements.map(<$rust as sealed::Sealed>::from_bytes).map($to_float).collect()
                    })*
                }
            }

            /// Converts `numbers` to this type's bytes. For an integer type, a number is truncated
            /// towards zero, saturates at 64 bits, and then wraps.
            pub(crate) fn encode(self, numbers: impl Iterator<Item = f64>) -> Vec<u8> {
                let mut bytes = Vec::with_capacity(numbers.size_hint().0 * self.size());
                match self {
                    $(Self::$name => numbers.map($from_float).for_each(|element: $rust| {
                        bytes.extend_from_slice(bytemuck::bytes_of(&element));
                    }),)*
                }
                bytes
            }
        }

        impl From<DType> for ElementType {
            fn from(dtype: DType) -> Self {
                match dtype {
                    $(DType::$name => Self::$name,)*
                    _ => unreachable!("{dtype} has no type in ONNX"),
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => $label,)*
                })
            }
        }
    };
}

element_types! {
    F32 f32 = 1, "float32", f64::from, |x| x as f32;
    F16 f16 = 10, "float16", f64::from, f16::from_f64;
    BF16 bf16 = 16, "bfloat16", f64::from, bf16::from_f64;
    F64 f64 = 11, "float64", |x| x, |x| x;
    I8 i8 = 3, "int8", f64::from, |x| x as i64 as i8;
    I16 i16 = 5, "int16", f64::from, |x| x as i64 as i16;
    I32 i32 = 6, "int32", f64::from, |x| x as i64 as i32;
    I64 i64 = 7, "int64", |x| x as f64, |x| x as i64;
    U8 u8 = 2, "uint8", f64::from, |x| x as i64 as u8;
    U16 u16 = 4, "uint16", f64::from, |x| x as i64 as u16;
    U32 u32 = 12, "uint32", f64::from, |x| x as i64 as u32;
    Bool bool = 9, "bool", f64::from, |x| x != 0.0;
    U64 u64 = 13, "uint64", |x| x as f64, |x| if x < 0.0 { x as i64 as u64 } else { x as u64 };
}

macro_rules! impl_sealed_for_pod {
    ($($rust:ty),*) => {$(
        impl sealed::Sealed for $rust {
            fn from_bytes(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}
impl_sealed_for_pod!(f32, f16, bf16, f64, i8, i16, i32, i64, u8, u16, u32, u64);

impl sealed::Sealed for bool {
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

fn unsupported_type_name(code: i64) -> String {
    let name = match code {
        8 => "string",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        25 => "uint2",
        26 => "int2",
        _ => return format!("with the code {code}"),
    };
    name.into()
}

impl ElementType {
    /// The dtype in which [`Model::run_on_device`](crate::Model::run_on_device) returns such elements. That is
    /// `I64` for `Bool` and for every integer but `U64`. An input may have it too, or the element's own dtype.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F64 => DType::F64,
            Self::U64 => DType::U64,
            _ => DType::I64,
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        self.stored().is_float()
    }

    pub(crate) fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether it is `float16` or `bfloat16`.
    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Decodes integers or booleans exactly.
    pub(crate) fn decode_integers(self, bytes: &[u8]) -> Vec<i128> {
        let (is_signed, spare_bits) = (self.range()[0] < 0.0, 128 - 8 * self.size());
        let decode = |element: &[u8]| {
            let bits = element.iter().rev().fold(0, |bits, &byte| bits << 8 | i128::from(byte));
            match self {
                Self::Bool => bits.min(1),
                _ if is_signed => bits << spare_bits >> spare_bits,
                _ => bits,
            }
        };
        bytes.chunks_exact(self.size()).map(decode).collect()
    }

    /// Converts `integers` to this type's bytes. They wrap if they do not fit an integer type.
    pub(crate) fn encode_integers(self, integers: impl Iterator<Item = i128>) -> Vec<u8> {
        match self.is_integer() {
            true => {
                integers.flat_map(|it| it.to_le_bytes().into_iter().take(self.size())).collect()
            }
            false => self.encode(integers.map(|it| it as f64)),
        }
    }

    /// The type's minimum and maximum.
    pub(crate) fn range(self) -> [f64; 2] {
        let count = 256f64.powi(self.size() as i32);
        match self {
            Self::Bool => [0.0, 1.0],
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => [0.0, count - 1.0],
            _ if self.is_float() => [f64::NEG_INFINITY, f64::INFINITY],
            _ => [-count / 2.0, count / 2.0 - 1.0],
        }
    }
}
