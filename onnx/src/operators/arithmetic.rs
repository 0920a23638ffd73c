//! Arithmetic, comparisons, logic and casts, element by element.

use super::call::{self, Call};
use super::operator::{Operator, one};
use crate::element::ElementType;
use crate::error::{Result, invalid};
use crate::ir::Function::{self, *};
use crate::ir::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("Abs", |c| Ok(c.x()?.map(Abs))),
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
    one("Cast", |c| {
        let code = c.optional_int("to")?.ok_or_else(|| invalid!("it has no attribute \"to\""))?;
        Ok(c.x()?.cast(ElementType::from_code(code)?))
    }),
    one("CastLike", |c| Ok(c.x()?.cast(c.input(1)?.element()))),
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
    match base.element().is_float() {
        true => base.zip(Power, exponent.as_floats()),
        // A GPU's `pow` can return slightly less than the exact integer, so the result is raised a
        // little before it is truncated.
        false => {
            let real = base.as_floats().zip(Power, exponent.typed(ElementType::F64));
            (real * (1.0 + 2.0 * f64::EPSILON)).typed(base.element())
        }
    }
}

/// Lowers `Mod`. Unless the attribute `fmod` is set, the result has the divisor's sign.
fn modulo<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (a, b) = (call.x()?, call.input(1)?);
    if call.flag("fmod")? {
        return Ok(a.zip(Remainder, b));
    }
    let (rest, b) = (a.as_floats().zip(Remainder, b.as_floats()), b.as_floats());
    Ok((rest * b).less(0.0).select(rest + b, rest).typed(a.element()))
}

fn is_infinite<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = call.x()?;
    let equals = |name, infinity| -> Result<_> {
        Ok(x.equals(if call.int(name, 1)? == 0 { f64::NAN } else { infinity }))
    };
    Ok(equals("detect_positive", f64::INFINITY)?.max(equals("detect_negative", f64::NEG_INFINITY)?))
}
