//! Quantised operators: those of ONNX, and those that ONNX Runtime's quantiser adds.
//!
//! They compute in floats. Products and convolutions are in `f64`, so their sums are exactly those of integers.

mod scales;

pub(super) use self::scales::Scales;
use self::scales::{arranged, centred};
use super::activations::{along_axis, leaky_relu, sigmoid};
use super::attributes::Attributes;
use super::call::{self, Call};
use super::operator::{Operator, many, one};
use super::products::matmul;
use super::{convolution, pooling};
use crate::element::ElementType::{F32, F64, I32, U8};
use crate::error::{Result, require};
use crate::ir::{Function, Reduction, Value};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConvInteger", |c| {
        Ok(conv(c, [(c.x()?, c.optional(2)), (c.input(1)?, c.optional(3))], None)?.typed(I32))
    }),
    one("DequantizeLinear", dequantize),
    many("DynamicQuantizeLinear", |c| {
        let scales = Scales::fitted(c.x()?)?;
        Ok([scales.quantize(c.x()?, U8)?, scales.scale].into_iter().chain(scales.zero).collect())
    }),
    one("MatMulInteger", |c| {
        Ok(product([(c.x()?, c.optional(2)), (c.input(1)?, c.optional(3))])?.typed(I32))
    }),
    one("QLinearConv", quantized_conv),
    one("QLinearMatMul", |c| {
        let (a, b, y) =
            (Scales::at(c, 1)?, Scales::at(c, 4)?, Scales::at(c, 6)?.arranged(per_row)?);
        let sums = product([(c.x()?, a.zero), (c.input(3)?, b.zero)])?;
        requantize(c, sums, [a.arranged(per_row)?.scale, b.scale], y)
    }),
    one("QuantizeLinear", quantize),
    one("com.microsoft.DequantizeLinear", dequantize),
    one("com.microsoft.DynamicQuantizeMatMul", |c| {
        let (a, b) = (Scales::fitted(c.x()?)?, Scales::at(c, 2)?);
        real_product([(a.quantize(c.x()?, U8)?, a), (c.input(1)?, b)], c.optional(4))
    }),
    one("com.microsoft.MatMulIntegerToFloat", |c| {
        let operand = |at| -> Result<_> {
            Ok((c.input(at)?, Scales { scale: c.input(at + 2)?, zero: c.optional(at + 4) }))
        };
        real_product([operand(0)?, operand(1)?], c.optional(6))
    }),
    one("com.microsoft.QGemm", gemm),
    one("com.microsoft.QLinearAdd", |c| result(c, 6, real(c, 0)? + real(c, 3)?)),
    one("com.microsoft.QLinearAveragePool", |c| {
        pooled(c, |x| pooling::average(&c.with_inputs([Some(x)])))
    }),
    one("com.microsoft.QLinearConcat", |c| {
        let parts = (2..c.inputs.len().max(3))
            .step_by(3)
            .map(|at| real(c, at))
            .collect::<Result<Vec<_>>>()?;
        let joined = Value::concat(&parts, call::axis(c.int("axis", 0)?, parts[0].rank())?)?;
        Scales::at(c, 0)?.quantize(joined, c.input(2)?.element())
    }),
    one("com.microsoft.QLinearGlobalAveragePool", |c| {
        pooled(c, |x| pooling::over_image(x, Reduction::Mean))
    }),
    one("com.microsoft.QLinearLeakyRelu", |c| {
        result(c, 3, leaky_relu(real(c, 0)?, c.float("alpha", 0.01)?))
    }),
    one("com.microsoft.QLinearMul", |c| result(c, 6, real(c, 0)? * real(c, 3)?)),
    one("com.microsoft.QLinearSigmoid", |c| result(c, 3, sigmoid(real(c, 0)?))),
    one("com.microsoft.QLinearSoftmax", |c| {
        let attributes = Attributes { opset: c.int("opset", 13)?, ..c.attributes };
        let softmax = Call { attributes, ..c.with_inputs([Some(real(c, 0)?)]) };
        result(c, 3, along_axis(&softmax, |x, axis| x.softmax(axis, false))?)
    }),
    one("com.microsoft.QLinearWhere", |c| {
        Scales::at(c, 7)?.quantize(c.x()?.select(real(c, 1)?, real(c, 4)?), c.input(1)?.element())
    }),
    one("com.microsoft.QuantizeLinear", quantize),
];

/// Integers with their zero point.
type Operand<'a> = (Value<'a>, Option<Value<'a>>);

/// The numbers that an input stands for, by the scales that follow it.
fn real<'a>(call: &Call<'a>, index: usize) -> Result<Value<'a>> {
    Ok(Scales::at(call, index + 1)?.dequantize(call.input(index)?))
}

/// Quantises `y` by the scales at this input.
fn result<'a>(call: &Call<'a>, index: usize, y: Value<'a>) -> Result<Value<'a>> {
    Scales::at(call, index)?.quantize(y, call.x()?.element())
}

/// The scales of `QuantizeLinear` and `DequantizeLinear`, which may differ along an axis or between blocks of it.
fn along_the_axis<'a>(call: &Call<'a>) -> Result<Scales<'a>> {
    let shape = call.x()?.shape();
    Scales::at(call, 1)?.arranged(|given| {
        let axis = call.axis(1)?;
        let spread = match call.int("block_size", 0)? {
            0 => given.reshape(&[shape[axis]])?.trailing(shape.len() - axis - 1)?,
            _ => {
                let block = call.count("block_size", None)?;
                require!(
                    given.rank() == shape.len(),
                    "its scales {:?} do not fit {shape:?}",
                    given.shape()
                );
                given.pick(axis, shape[axis], |index| index / block)?
            }
        };
        spread.expand(&shape).map(|_| spread)
    })
}

fn quantize<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    along_the_axis(call)?.quantize(call.x()?, call.element("output_dtype")?.unwrap_or(U8))
}

fn dequantize<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let scales = along_the_axis(call)?;
    Ok(scales
        .dequantize(call.x()?)
        .typed(call.element("output_dtype")?.unwrap_or(scales.scale.element())))
}

/// A list for the first factor of a product has an entry for each row.
fn per_row(given: Value<'_>) -> Result<Value<'_>> {
    given.trailing(usize::from(given.rank() == 1))
}

fn product<'a>([a, b]: [Operand<'a>; 2]) -> Result<Value<'a>> {
    let (of_rows, of_columns) =
        (a.1.map(|it| arranged(it, per_row)), b.1.map(|it| arranged(it, Ok)));
    matmul(centred(a.0, of_rows.transpose()?), centred(b.0, of_columns.transpose()?))
}

fn real_product<'a>(
    [a, b]: [(Value<'a>, Scales<'a>); 2],
    bias: Option<Value<'a>>,
) -> Result<Value<'a>> {
    let scale = a.1.arranged(per_row)?.scale.typed(F32) * b.1.arranged(Ok)?.scale.typed(F32);
    let y = product([(a.0, a.1.zero), (b.0, b.1.zero)])?.typed(F32) * scale;
    Ok(bias.map_or(y, |bias| y + bias).typed(b.1.scale.element()))
}

/// Turns `sums` of products of factors with these `scales` into integers of the scales `y`.
fn requantize<'a>(
    call: &Call<'a>,
    sums: Value<'a>,
    scales: [Value<'a>; 2],
    y: Scales<'a>,
) -> Result<Value<'a>> {
    let factor = scales[0].typed(F32) * scales[1].typed(F32) / y.scale.typed(F32);
    y.requantize(sums.cast(F32) * factor, call.x()?.element())
}

/// The sums of a convolution. A library may compute them by a transform, so they are rounded.
fn conv<'a>(
    call: &Call<'a>,
    [x, w]: [Operand<'a>; 2],
    bias: Option<Value<'a>>,
) -> Result<Value<'a>> {
    let of_image = x.1.map(|it| it.reshape(&[])).transpose()?;
    let of_filters =
        w.1.map(|it| arranged(it, |it| it.trailing(w.0.rank().saturating_sub(1)))).transpose()?;
    let inputs = [
        Some(centred(x.0, of_image)),
        Some(centred(w.0, of_filters)),
        bias.map(|it| it.typed(F64)),
    ];
    Ok(convolution::conv(&call.with_inputs(inputs))?.map(Function::Round))
}

fn quantized_conv<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, w) = (Scales::at(call, 1)?, Scales::at(call, 4)?);
    let sums = conv(call, [(call.x()?, x.zero), (call.input(3)?, w.zero)], call.optional(8))?;
    let of_channels = w.arranged(|it| it.trailing(sums.rank() - 2))?.scale;
    requantize(call, sums, [x.scale, of_channels], Scales::at(call, 6)?)
}

/// Without scales for its result, `QGemm` gives floats.
fn gemm<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let factor =
        |index, flag| call.input(index)?.permute(if call.flag(flag)? { &[1, 0] } else { &[0, 1] });
    let (a, b) = (Scales::at(call, 1)?, Scales::at(call, 4)?);
    let sums = product([(factor(0, "transA")?, a.zero), (factor(3, "transB")?, b.zero)])?;
    let sums = call.optional(6).map_or(sums, |bias| sums + bias.typed(F64));
    let scales = [a.scale * call.float("alpha", 1.0)?, b.scale];
    match call.optional(7) {
        Some(_) => requantize(call, sums, scales, Scales::at(call, 7)?),
        None => Ok(sums.cast(F32) * (scales[0] * scales[1])),
    }
}

fn pooled<'a>(call: &Call<'a>, pool: impl Fn(Value<'a>) -> Result<Value<'a>>) -> Result<Value<'a>> {
    let channels = if call.flag("channels_last")? { call.image(0)?.rank() - 1 } else { 1 };
    result(call, 3, pool(real(call, 0)?.moved(channels, 1)?)?.moved(1, channels)?)
}
