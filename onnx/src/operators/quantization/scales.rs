//! The map between real numbers and the integers that stand for them.

use crate::element::ElementType::{self, F32, F64, U8};
use crate::error::{Result, require};
use crate::ir::{Function, Reduction, Value};
use crate::operators::call::Call;
use crate::operators::reductions::minimum;

/// An integer `q` stands for `(q - zero) · scale`. Both broadcast to the tensor.
#[derive(Clone, Copy)]
pub(in crate::operators) struct Scales<'a> {
    pub(super) scale: Value<'a>,
    pub(super) zero: Option<Value<'a>>,
}

impl<'a> Scales<'a> {
    /// The scale and the zero point at this input and the next.
    pub(in crate::operators) fn at(call: &Call<'a>, index: usize) -> Result<Self> {
        Self { scale: call.input(index)?, zero: call.optional(index + 1) }.arranged(Ok)
    }

    /// Fits the range of `x`, and zero, into `uint8`.
    pub(in crate::operators) fn fitted(x: Value<'a>) -> Result<Self> {
        let all = x.widened().flattened()?;
        let (low, high) =
            (minimum(all, &[0])?.min(0.0), all.reduce(Reduction::Max, &[0])?.max(0.0));
        let scale = high.equals(low).select(1.0, (high - low) / 255.0).reshape(&[])?;
        Ok(Self {
            scale,
            zero: Some(saturated((-low.reshape(&[])? / scale).map(Function::Round), U8)),
        })
    }

    /// Applies `arrange` to what has several elements. What has one becomes a scalar.
    pub(in crate::operators) fn arranged(
        self,
        arrange: impl Fn(Value<'a>) -> Result<Value<'a>>,
    ) -> Result<Self> {
        let each = |x| arranged(x, &arrange);
        Ok(Self { scale: each(self.scale)?, zero: self.zero.map(each).transpose()? })
    }

    /// The result has the type of the zero point, or else `default`.
    pub(super) fn quantize(self, x: Value<'a>, default: ElementType) -> Result<Value<'a>> {
        let ratio = x.typed(F32) / self.scale.typed(F32);
        self.requantize(
            if self.scale.element().is_half() {
                ratio.cast(self.scale.element()).typed(F32)
            } else {
                ratio
            },
            default,
        )
    }

    /// Like [`Self::quantize`], for a number that is already divided by the scale.
    pub(super) fn requantize(self, ratio: Value<'a>, default: ElementType) -> Result<Value<'a>> {
        let (element, steps) =
            (self.zero.map_or(default, Value::element), ratio.map(Function::Round));
        require!(element.is_integer(), "its result is {element}, but must be an integer");
        Ok(saturated(self.zero.map_or(steps, |zero| steps + zero.typed(F32)), element))
    }

    pub(in crate::operators) fn dequantize(self, x: Value<'a>) -> Value<'a> {
        self.zero.map_or(x.typed(F32), |zero| x.typed(F32) - zero.typed(F32))
            * self.scale.typed(F32)
    }

    /// The nearest numbers to `x` that the integers stand for.
    pub(in crate::operators) fn rounded(self, x: Value<'a>) -> Result<Value<'a>> {
        Ok(self.dequantize(self.quantize(x, U8)?).typed(x.element()))
    }
}

pub(super) fn arranged<'a>(
    x: Value<'a>,
    arrange: impl Fn(Value<'a>) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    if x.len() == 1 { x.reshape(&[]) } else { arrange(x) }
}

/// `x` less its zero point. In `f64`, sums of products of these are exact.
pub(super) fn centred<'a>(x: Value<'a>, zero: Option<Value<'a>>) -> Value<'a> {
    zero.map_or(x.typed(F64), |zero| x.typed(F64) - zero.typed(F64))
}

fn saturated(x: Value<'_>, element: ElementType) -> Value<'_> {
    let [min, max] = element.range();
    x.max(min).min(max).typed(element)
}
