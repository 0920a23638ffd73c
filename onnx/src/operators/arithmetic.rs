//! Arithmetic, comparisons, logic and casts, element by element.

use super::call::{self, Call};
use super::operator::{Operator, one};
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::Function::{self, *};
use crate::ir::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("Abs", |c| Ok(c.x()?.map(Abs))),
    one("Acos", |c| c.x().map(|x| 2.0 * ((1.0 - x) / (1.0 + x)).map(Sqrt).map(Atan))),
    one("Acosh", |c| {
        c.x().map(|x| x - 1.0).map(|t| (t + t.map(Sqrt) * (t + 2.0).map(Sqrt)).map(LogOnePlus))
    }),
    one("Asin", |c| c.x().map(|x| (x / ((1.0 - x) * (1.0 + x)).map(Sqrt)).map(Atan))),
    one("Asinh", |c| Ok(inverse_sinh(c.x()?))),
    one("Atanh", |c| c.x().map(|x| 0.5 * (x.map(LogOnePlus) - (-x).map(LogOnePlus)))),
    one("Cosh", |c| c.x().map(|x| 0.5 * x.map(Exp) + 0.5 * (-x).map(Exp))),
    one("Sinh", |c| c.x().map(|x| 0.5 * x.map(ExpMinusOne) - 0.5 * (-x).map(ExpMinusOne))),
    one("Tan", |c| c.x().map(|x| x.map(Sin) / x.map(Cos))),
    one("Atan", |c| Ok(c.x()?.map(Atan))),
    one("Ceil", |c| Ok(-(-c.x()?).map(Floor))),
    one("Cos", |c| Ok(c.x()?.map(Cos))),
    one("Erf", |c| Ok(c.x()?.map(Erf))),
    one("Exp", |c| Ok(c.x()?.map(Exp))),
    one("Floor", |c| Ok(c.x()?.map(Floor))),
    one("Log", |c| Ok(c.x()?.map(Log))),
    one("Neg", |c| Ok(-c.x()?)),
    one("Reciprocal", |c| Ok(1.0 / c.x()?)),
    one("Round", |c| Ok(c.x()?.map(Round))),
    one("Sign", |c| c.x().map(|x| x.less(0.0).select(-1.0, x.greater(0.0).select(1.0, x)))),
    one("Sin", |c| Ok(c.x()?.map(Sin))),
    one("Sqrt", |c| Ok(c.x()?.map(Sqrt))),
    one("Add", |c| binary(c, |a, b| a + b)),
    one("Div", |c| binary(c, |a, b| a / b)),
    one("Mod", modulo),
    one("Mul", |c| binary(c, |a, b| a * b)),
    one("Pow", |c| binary(c, power)),
    one("Sub", |c| binary(c, |a, b| a - b)),
    one("Max", |c| fold(c, Max)),
    one("Mean", |c| Ok(fold(c, Add)? / c.inputs.len() as f64)),
    one("Min", |c| fold(c, Min)),
    one("Sum", |c| fold(c, Add)),
    one("Equal", |c| binary(c, Value::equals)),
    one("Greater", |c| binary(c, Value::greater)),
    one("GreaterOrEqual", |c| binary(c, |a, b| a.greater(b).max(a.equals(b)))),
    one("IsInf", is_infinite),
    one("IsNaN", |c| Ok(!c.x()?.equals(c.x()?))),
    one("Less", |c| binary(c, Value::less)),
    one("LessOrEqual", |c| binary(c, |a, b| a.less(b).max(a.equals(b)))),
    one("And", |c| binary(c, Value::min)),
    one("Not", |c| Ok(!c.x()?)),
    one("Or", |c| binary(c, Value::max)),
    one("Where", |c| Ok(c.x()?.select(c.input(1)?, c.input(2)?))),
    one("Xor", |c| binary(c, |a, b| !a.equals(b))),
    one("BitShift", |c| {
        bitwise(c, c.choice("direction", &[("LEFT", ShiftLeft), ("RIGHT", ShiftRight)])?)
    }),
    one("BitwiseAnd", |c| bitwise(c, BitAnd)),
    one("BitwiseNot", |c| Ok(integers(c.x()?)?.zip(BitXor, -1.0))),
    one("BitwiseOr", |c| bitwise(c, BitOr)),
    one("BitwiseXor", |c| bitwise(c, BitXor)),
    one("Cast", |c| {
        let code = c.optional_int("to")?.ok_or_else(|| invalid!("it has no attribute \"to\""))?;
        Ok(c.x()?.cast(ElementType::from_code(code)?))
    }),
    one("CastLike", |c| Ok(c.x()?.cast(c.input(1)?.element()))).shape_of(1),
];

/// In opset 6, an `axis` says where the second operand's axes start among the first's.
fn binary<'a>(
    call: &Call<'a>,
    function: fn(Value<'a>, Value<'a>) -> Value<'a>,
) -> Result<Value<'a>> {
    let (a, mut b) = (call.x()?, call.input(1)?);
    if let Some(axis) = call.optional_int("axis")?.filter(|_| call.opset < 7) {
        b = b.trailing((a.rank() - call::axis(axis, a.rank())?).saturating_sub(b.rank()))?;
    }
    Ok(function(a, b))
}

fn fold<'a>(call: &Call<'a>, function: Function) -> Result<Value<'a>> {
    Ok(call.all_inputs()?[1..].iter().fold(call.x()?, |total, &next| total.zip(function, next)))
}

fn power<'a>(base: Value<'a>, exponent: Value<'a>) -> Value<'a> {
    let is_scalar = exponent.len() == 1 && exponent.rank() <= base.rank();
    if is_scalar && exponent.known().is_some_and(|exponent| exponent.numbers() == [2.0]) {
        return base * base;
    }
    if base.element().is_float() {
        return base.zip(Power, exponent.as_floats());
    }
    let wide = if base.element() == ElementType::U64 { base.element() } else { ElementType::I64 };
    let exact = base.typed(wide).zip(Power, exponent.typed(wide)).typed(base.element());
    if !exponent.element().is_float() {
        return exact;
    }
    // A GPU's `pow` can return slightly less than an exact root, so the result is raised a little before it
    // is truncated.
    let real =
        base.as_floats().zip(Power, exponent.typed(ElementType::F64)) * (1.0 + 2.0 * f64::EPSILON);
    exponent.map(Floor).equals(exponent).select(exact, real.typed(base.element()))
}

/// This form neither overflows for a large argument nor loses the digits of a small one.
fn inverse_sinh(x: Value<'_>) -> Value<'_> {
    let (size, inverse) = (x.map(Abs), 1.0 / x.map(Abs));
    let result = (size + size / (inverse + (1.0 + inverse * inverse).map(Sqrt))).map(LogOnePlus);
    x.less(0.0).select(-result, result)
}

fn integers(x: Value<'_>) -> Result<Value<'_>> {
    require!(x.element().is_integer(), "its operand is {}, but must be an integer", x.element());
    Ok(x)
}

fn bitwise<'a>(call: &Call<'a>, function: Function) -> Result<Value<'a>> {
    Ok(integers(call.x()?)?.zip(function, call.input(1)?))
}

/// Lowers `Mod`. Unless the attribute `fmod` is set, the result has the divisor's sign.
fn modulo<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (a, b) = (call.x()?, call.input(1)?);
    if call.flag("fmod")? {
        return Ok(a.zip(Remainder, b));
    }
    let rest = a.zip(Remainder, b);
    let has_other_sign = rest.less(0.0).min(b.greater(0.0)).max(rest.greater(0.0).min(b.less(0.0)));
    Ok(has_other_sign.select(rest + b, rest))
}

fn is_infinite<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = call.x()?;
    let equals = |name, infinity| -> Result<_> {
        Ok(x.equals(if call.int(name, 1)? == 0 { f64::NAN } else { infinity }))
    };
    Ok(equals("detect_positive", f64::INFINITY)?.max(equals("detect_negative", f64::NEG_INFINITY)?))
}
