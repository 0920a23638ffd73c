//! Fourier transforms and their windows.
//!
//! A transform is a matrix product in `f64`. A spectrum's weak frequencies are differences of large sums, and a
//! product in `f32` would lose more of them than a fast transform does.

use std::f64::consts::TAU;

use super::call::{self, Call};
use super::operator::{Operator, one};
use super::products::matmul;
use crate::array::element_count;
use crate::element::ElementType::{F32, F64};
use crate::error::{Result, require};
use crate::ir::{Builder, Function, Value};

/// A longer transform is done as two rounds of shorter ones, unless its length is prime.
const MAX_DIRECT_LEN: usize = 1024;

pub(super) const OPERATORS: &[Operator] = &[
    one("BlackmanWindow", |c| window(c, [0.42, 0.5, 0.08])).host(&[0]),
    one("DFT", dft).host(&[1, 2]),
    one("HammingWindow", |c| window(c, [25.0 / 46.0, 21.0 / 46.0, 0.0])).host(&[0]),
    one("HannWindow", |c| window(c, [0.5, 0.5, 0.0])).host(&[0]),
    one("MelWeightMatrix", mel_weights).host(&[0, 1, 2, 3, 4]),
    one("STFT", stft).host(&[1, 3]),
];

fn window<'a>(call: &Call<'a>, [a, b, c]: [f64; 3]) -> Result<Value<'a>> {
    let len = call.extent("size", 0)?;
    let period = len as f64 - f64::from(call.int("periodic", 1)? == 0);
    let at = |index| TAU * index as f64 / period;
    let numbers = (0..len).map(at).map(|angle| a - b * angle.cos() + c * (2.0 * angle).cos());
    call.builder.table(call.element("output_datatype")?.unwrap_or(F32), &[len], numbers)
}

/// Each band is a triangle between bins, which are evenly spaced in mels.
fn mel_weights<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (bands, len, rate) =
        (call.extent("num_mel_bins", 0)?, call.extent("dft_length", 1)?, call.scalar(2)?);
    let [low, high] = [call.scalar(3)?, call.scalar(4)?].map(|hertz| (hertz / 700.0).ln_1p());
    let bin = |edge: usize| {
        let hertz = 700.0 * (low + (high - low) * edge as f64 / (bands as f64 + 2.0)).exp_m1();
        ((len as f64 + 1.0) * hertz / rate).floor()
    };
    let weight = |index: usize| {
        let (at, [left, centre, right]) =
            ((index / bands) as f64, [0, 1, 2].map(|it| bin(index % bands + it)));
        let end = if at < centre { left } else { right };
        if at > left && at < right { (at - end) / (centre - end) } else { f64::from(at == centre) }
    };
    let (shape, element) = ([len / 2 + 1, bands], call.element("output_datatype")?.unwrap_or(F32));
    call.builder.table(element, &shape, (0..element_count(&shape)?).map(weight))
}

/// Complex numbers in `f64`. The imaginary part is missing if it is zero.
#[derive(Clone, Copy)]
struct Complex<'a>(Value<'a>, Option<Value<'a>>);

impl<'a> Complex<'a> {
    /// Splits the last axis of `x`.
    fn of(x: Value<'a>) -> Result<Self> {
        let shape = x.shape();
        require!(
            matches!(shape[..], [_, .., 1 | 2]),
            "its input is {shape:?}, but needs a last axis of 1 or 2"
        );
        let last = shape.len() - 1;
        let part = |index| x.typed(F64).narrow(last, index, 1)?.reshape(&shape[..last]);
        Ok(Self(part(0)?, (shape[last] == 2).then(|| part(1)).transpose()?))
    }

    /// `exp(sign · 2πi · row · column / period)`.
    fn roots(
        builder: &'a Builder,
        [rows, columns]: [usize; 2],
        period: usize,
        sign: f64,
    ) -> Result<Self> {
        let turns = (builder.counting(rows)?.trailing(1)? * builder.counting(columns)?)
            .zip(Function::Remainder, period as f64);
        builder.check()?;
        let angles = turns.typed(F64) * (sign * TAU / period as f64);
        Ok(Self(angles.map(Function::Cos), Some(angles.map(Function::Sin))))
    }

    fn map(self, function: impl Fn(Value<'a>) -> Result<Value<'a>>) -> Result<Self> {
        Ok(Self(function(self.0)?, self.1.map(function).transpose()?))
    }

    /// The complex product that `times` gives with `roots`, which have both parts.
    fn product(
        self,
        roots: Self,
        times: fn(Value<'a>, Value<'a>) -> Result<Value<'a>>,
    ) -> Result<Self> {
        let (cos, sin) = (roots.0, roots.1.unwrap_or(roots.0));
        let (real, imaginary) = (times(self.0, cos)?, times(self.0, sin)?);
        Ok(match self.1 {
            None => Self(real, Some(imaginary)),
            Some(own) => Self(real - times(own, sin)?, Some(imaginary + times(own, cos)?)),
        })
    }

    /// Crops the last axis to `len`, or pads it with zeros.
    fn resized(self, len: usize) -> Result<Self> {
        let (last, mut widths) = (self.0.rank() - 1, vec![[0; 2]; self.0.rank()]);
        let kept = self.0.shape()[last].min(len);
        widths[last][1] = len - kept;
        self.map(|x| x.narrow(last, 0, kept)?.pad(&widths, 0.0))
    }

    /// The first `bins` of the transform along the last axis.
    fn transform(self, bins: usize, sign: f64) -> Result<Self> {
        let (mut shape, builder) = (self.0.shape(), self.0.builder);
        let len = shape.pop().unwrap_or(1);
        require!(len > 0, "its transform has a length of zero");
        let factor = (2..=len.isqrt())
            .rev()
            .find(|&it| len.is_multiple_of(it))
            .filter(|_| len > MAX_DIRECT_LEN);
        let Some(outer) = factor else {
            return self.product(Self::roots(builder, [len, bins], len, sign)?, matmul);
        };
        let (rows, inner) = (self.0.len() / len, len / outer);
        let swapped = |x: Value<'a>| x.permute(&[0, 2, 1]);
        let first =
            self.map(|x| swapped(x.reshape(&[rows, outer, inner])?))?.transform(outer, sign)?;
        let turned =
            first.product(Self::roots(builder, [inner, outer], len, sign)?, |a, b| Ok(a * b))?;
        let second = turned.map(swapped)?.transform(inner, sign)?;
        shape.push(len);
        second.map(|x| swapped(x)?.reshape(&shape))?.resized(bins)
    }

    /// The parts along a new last axis, in the type of the node's input.
    fn joined(self, call: &Call<'a>) -> Result<Value<'a>> {
        let element = call.x()?.element();
        let parts = [self.0].into_iter().chain(self.1).map(|part| part.typed(element).trailing(1));
        Value::concat(&parts.collect::<Result<Vec<_>>>()?, self.0.rank())
    }
}

fn dft<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, is_inverse, is_one_sided) =
        (Complex::of(call.x()?)?, call.flag("inverse")?, call.flag("onesided")?);
    let axis = if call.opset < 20 { call.int("axis", 1)? } else { call.scalar_or(2, -2.0)? as i64 };
    let (axis, last) = (call::axis(axis, x.0.rank() + 1)?, x.0.rank() - 1);
    require!(axis <= last, "its axis {axis} holds the parts of its numbers");
    let len = match (call.optional(1), x.0.shape()[axis]) {
        (Some(_), _) => call.extent("dft_length", 1)?,
        (None, bins) if is_inverse && is_one_sided => 2 * bins.saturating_sub(1),
        (None, own) => own,
    };
    let x = x.map(|part| part.moved(axis, last))?.resized(len)?;
    let y = match (is_inverse, is_one_sided) {
        (false, _) => x.transform(if is_one_sided { len / 2 + 1 } else { len }, -1.0)?,
        (true, false) => x.transform(len, 1.0)?.map(|part| Ok(part / len as f64))?,
        (true, true) => {
            // Each bin between the first and the middle one also stands for its mirror image.
            let count =
                |bin: usize| f64::from(2 * bin <= len) + f64::from(bin > 0 && 2 * bin < len);
            let weights =
                call.builder.table(F64, &[len], (0..len).map(|bin| count(bin) / len as f64))?;
            Complex(x.map(|part| Ok(part * weights))?.transform(len, 1.0)?.0, None)
        }
    };
    y.map(|part| part.moved(last, axis))?.joined(call)
}

fn stft<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let signal = if call.x()?.rank() == 2 { call.x()?.trailing(1)? } else { call.x()? };
    require!(signal.rank() == 3, "its signal is {:?}, but needs three axes", signal.shape());
    let (samples, step, window) =
        (signal.shape()[1], call.extent("frame_step", 1)?, call.optional(2));
    let len = call
        .optional(3)
        .map_or(Ok(window.map_or(samples, Value::len)), |_| call.extent("frame_length", 3))?;
    require!(
        step > 0 && len <= samples,
        "frames of {len} in steps of {step} do not fit {samples} samples"
    );
    let starts = call.builder.counting((samples - len) / step + 1)? * step as f64;
    let frames = Complex::of(signal.gather(1, starts.trailing(1)? + call.builder.counting(len)?)?)?;
    let windowed = frames
        .map(|part| window.map_or(Ok(part), |it| Ok(part * it.reshape(&[len])?.typed(F64))))?;
    windowed
        .transform(if call.int("onesided", 1)? != 0 { len / 2 + 1 } else { len }, -1.0)?
        .joined(call)
}
