//! Expressions in integers of 64 bits, which are exact and wrap.
//!
//! Wherever `f64` is exact too, both give the same result. So a quotient by zero saturates, as an
//! infinity does when it is stored, and a remainder by zero is zero, as NaN is.

use super::interpret::Number;
use super::{Binary, Node, Tuple, Unary};

/// Whether `number` is an integer that `i64` holds.
pub(crate) fn is_whole(number: f64) -> bool {
    number.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(&number)
}

impl<V> Tuple<V> {
    /// Whether integers can compute the expressions if their variables are integers. A quotient or a
    /// power may have a fraction, so it must be a result, which is truncated when it is stored anyway.
    pub(crate) fn keeps_integers(&self) -> bool {
        let mut is_argument = vec![false; self.nodes.len()];
        for operation in self.nodes.iter().flat_map(Node::as_operation::<()>) {
            operation.map_arguments(|argument| is_argument[argument] = true);
        }
        self.nodes.iter().zip(is_argument).all(|(node, is_argument)| match *node {
            Node::Number(bits) => is_whole(f64::from_bits(bits)),
            Node::Unary(function, _) => {
                matches!(function, Unary::Negate | Unary::Abs | Unary::Floor | Unary::RoundToEven)
            }
            Node::Binary(Binary::Divide | Binary::Power, ..) => !is_argument,
            Node::Variable(_) | Node::Binary(..) | Node::Select(_) => true,
        })
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Number for $integer {
            const RANGE: [Self; 2] = [Self::MIN, Self::MAX];

            fn of(number: f64) -> Self {
                number as i64 as Self
            }

            fn unary(function: Unary) -> fn(Self) -> Self {
                match function {
                    Unary::Negate => Self::wrapping_neg,
                    Unary::Abs => |a| i128::from(a).unsigned_abs() as Self,
                    Unary::Floor | Unary::RoundToEven => |a| a,
                    _ => unreachable!("{function:?} does not keep integers"),
                }
            }

            fn binary(function: Binary, a: Self, b: Self) -> Self {
                let (wide, shift) = (i128::from(a), (b as u64).min(64));
                match function {
                    Binary::Add => a.wrapping_add(b),
                    Binary::Subtract => a.wrapping_sub(b),
                    Binary::Multiply => a.wrapping_mul(b),
                    Binary::Divide if b == 0 && a != 0 => Self::RANGE[usize::from(a > 0)],
                    Binary::Divide => wide.checked_div(b.into()).unwrap_or(0) as Self,
                    Binary::Remainder => a.checked_rem(b).unwrap_or(0),
                    Binary::Power if i128::from(b) < 0 && wide.abs() != 1 => {
                        if a == 0 { Self::MAX } else { 0 }
                    }
                    Binary::Power => power(a as u64, b as u64) as Self,
                    Binary::Min => a.min(b),
                    Binary::Max => a.max(b),
                    Binary::Less => (a < b).into(),
                    Binary::Equal => (a == b).into(),
                    Binary::BitAnd => a & b,
                    Binary::BitOr => a | b,
                    Binary::BitXor => a ^ b,
                    Binary::ShiftLeft => (wide << shift) as Self,
                    Binary::ShiftRight => (wide >> shift) as Self,
                }
            }
        }
    )*};
}

integers!(i64, u64);

fn power(base: u64, exponent: u64) -> u64 {
    let bits = (0..u64::BITS - exponent.leading_zeros()).rev();
    bits.fold(1, |result: u64, bit| {
        result.wrapping_mul(result).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
    })
}
