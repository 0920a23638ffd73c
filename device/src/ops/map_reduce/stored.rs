//! Loads and stores, on the CPU, of the types that passes compute in.

use bytemuck::cast_slice;

use crate::cpu::Host;
use crate::expr::Number;

/// `f64` loads and stores any dtype, and the integers those that are no floats.
pub(super) trait Stored: Number {
    fn load(host: &Host<'_>, operand: usize, first: usize, count: usize) -> Vec<Self>;

    fn store(host: &mut Host<'_>, operand: usize, first: usize, values: &[Self]);

    fn load_all(host: &Host<'_>, operand: usize) -> Vec<Self> {
        Self::load(host, operand, 0, host.operands()[operand].geometry.len())
    }
}

/// Calls a generic function with the type that holds every value of a dtype.
macro_rules! exactly {
    ($dtype:expr, $object:ident . $function:ident $arguments:tt) => {
        match $dtype {
            dtype if dtype.is_float() => $object.$function::<f64> $arguments,
            $crate::tensor::DType::U64 => $object.$function::<u64> $arguments,
            _ => $object.$function::<i64> $arguments,
        }
    };
}
pub(super) use exactly;

impl Stored for f64 {
    fn load(host: &Host<'_>, operand: usize, first: usize, count: usize) -> Vec<Self> {
        host.load(operand, first, count).into_owned()
    }

    fn store(host: &mut Host<'_>, operand: usize, first: usize, values: &[Self]) {
        host.write(operand, first, values);
    }
}

impl Stored for i64 {
    fn load(host: &Host<'_>, operand: usize, first: usize, count: usize) -> Vec<Self> {
        host.read_integers(operand, first, count)
    }

    fn store(host: &mut Host<'_>, operand: usize, first: usize, values: &[Self]) {
        host.write_integers(operand, first, values);
    }
}

impl Stored for u64 {
    fn load(host: &Host<'_>, operand: usize, first: usize, count: usize) -> Vec<Self> {
        i64::load(host, operand, first, count).into_iter().map(i64::cast_unsigned).collect()
    }

    fn store(host: &mut Host<'_>, operand: usize, first: usize, values: &[Self]) {
        host.write_integers(operand, first, cast_slice(values));
    }
}
