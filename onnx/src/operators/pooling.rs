//! Pools over windows, and over whole images.

use gpulanes::ops::Pooling;

use super::call::Call;
use super::operator::{Operator, many, one};
use super::window::{Padding, per_axis, rounds_up};
use crate::element::ElementType;
use crate::error::{Result, require};
use crate::ir::{Function, Reduction, Value, Window};

pub(super) const OPERATORS: &[Operator] = &[
    one("AveragePool", average),
    one("GlobalAveragePool", |c| over_image(c.image(0)?, Reduction::Mean)),
    one("GlobalLpPool", |c| p_norm(c, |powers| over_image(powers, Reduction::Sum))),
    one("GlobalMaxPool", |c| over_image(c.image(0)?, Reduction::Max)),
    one("LpPool", |c| p_norm(c, |powers| Windows::of(c)?.sums(powers))),
    many("MaxPool", max_pool),
];

pub(super) fn average<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (windows, x) = (Windows::of(call)?, call.x()?);
    if !call.flag("count_include_pad")? {
        return windows.pool(x, Pooling::average_inside);
    }
    let y = windows.pool(x, Pooling::average)?;
    if call.opset < 19 || windows.rounds_up || matches!(Padding::of(call)?, Padding::Same { .. }) {
        return Ok(y);
    }
    // From opset 19 on, ONNX Runtime does not count the part of a window that exceeds the padded input.
    let Window { before, after, dilation, .. } = Window::of(call, windows.kernel.len())?;
    let share = |(axis, &taps): (usize, &usize)| {
        let counted = (before[axis] + x.shape()[axis + 2] + after[axis]).div_ceil(dilation[axis]);
        counted.min(taps) as f64 / taps as f64
    };
    let share: f64 = windows.kernel.iter().enumerate().map(share).product();
    Ok(if share == 1.0 { y } else { y / share })
}

pub(super) fn over_image(x: Value<'_>, reduction: Reduction) -> Result<Value<'_>> {
    x.reduce(reduction, &Vec::from_iter(2..x.rank()))
}

fn p_norm<'a>(call: &Call<'a>, sum: impl Fn(Value<'a>) -> Result<Value<'a>>) -> Result<Value<'a>> {
    let (x, p) = (call.image(0)?, call.count("p", 2)? as f64);
    let total = sum(x.widened().map(Function::Abs).zip(Function::Power, p))?;
    Ok(total.zip(Function::Power, 1.0 / p).typed(x.element()))
}

fn max_pool<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let windows = Windows::of(call)?;
    let mut outputs = vec![windows.pool(call.x()?, Pooling::max)?];
    if call.wants(1) {
        outputs.push(windows.max_indices(call.x()?, call.flag("storage_order")?)?);
    }
    Ok(outputs)
}

struct Windows {
    kernel: Vec<usize>,
    window: Window,
    rounds_up: bool,
    /// The output's shape.
    shape: Vec<usize>,
}

impl Windows {
    fn of(call: &Call<'_>) -> Result<Self> {
        let x = call.image(1)?.shape();
        require!(call.ints("kernel_shape")?.is_some(), "it has no kernel_shape");
        let kernel = per_axis(call, "kernel_shape", x.len() - 2, 1)?;
        let (window, positions) = Window::sliding(call, &x[2..], &kernel, true)?;
        Ok(Self {
            kernel,
            window,
            rounds_up: rounds_up(call)?,
            shape: [&x[..2], &positions].concat(),
        })
    }

    fn pool<'a>(&self, x: Value<'a>, kind: fn(Vec<usize>) -> Pooling) -> Result<Value<'a>> {
        if self.shape.contains(&0) {
            return x.builder.full(x.element(), &self.shape, 0.0);
        }
        let Window { stride, dilation, before, after } = &self.window;
        let pooling = kind(self.kernel.clone()).stride(stride).dilation(dilation);
        let pooling = pooling.uneven_padding(before, after);
        x.pool(if self.rounds_up { pooling.round_up() } else { pooling }, &self.shape)
    }

    /// Sums each window. The input is padded up to the last window's end, so that every average is over
    /// the same count and can be scaled to a sum.
    fn sums<'a>(mut self, x: Value<'a>) -> Result<Value<'a>> {
        for (axis, extent) in x.shape()[2..].iter().enumerate() {
            let last_start = self.shape[axis + 2].saturating_sub(1) * self.window.stride[axis];
            let end = last_start + self.window.span(axis, self.kernel[axis])?;
            self.window.after[axis] = end.saturating_sub(self.window.before[axis] + extent);
        }
        self.rounds_up = false;
        let taps: f64 = self.kernel.iter().map(|&taps| taps as f64).product();
        Ok(self.pool(x, Pooling::average)? * taps)
    }

    /// The flat index in `x` of each window's first maximum.
    fn max_indices<'a>(&self, x: Value<'a>, column_major: bool) -> Result<Value<'a>> {
        let (builder, shape) = (x.builder, x.shape());
        let (planes, area) = (shape[0] * shape[1], shape[2..].iter().product::<usize>());
        let taps = self.kernel.iter().fold(1usize, |taps, &extent| taps.saturating_mul(extent));
        let positions: usize = self.shape[2..].iter().product();
        let table = |column_major| {
            let offset =
                |index| self.offset(&shape, index / positions, index % positions, column_major);
            let entries = (0..taps.saturating_mul(positions)).map(offset);
            builder.table(
                ElementType::I64,
                &[taps, positions],
                entries.map(|it| it.unwrap_or(-1.0)),
            )
        };
        let offsets = table(false)?;
        let unfolded = x.as_floats().reshape(&[planes, area])?.gather(1, offsets)?;
        let best = offsets
            .less(0.0)
            .select(f64::NEG_INFINITY, unfolded)
            .reduce(Reduction::ArgMax, &[1])?;
        let entry = best * positions as f64 + builder.indices(positions, |position| position)?;
        let within = table(column_major)?.reshape(&[taps * positions])?.gather(0, entry)?;
        (within + builder.indices(planes, |plane| plane * area)?.trailing(2)?).reshape(&self.shape)
    }

    /// The offset of one window's tap in a plane of an input of this `shape`, or `None` in padding.
    fn offset(
        &self,
        shape: &[usize],
        mut tap: usize,
        mut position: usize,
        column_major: bool,
    ) -> Option<f64> {
        let (Window { stride, dilation, before, .. }, extents) = (&self.window, &shape[2..]);
        let mut offset = 0;
        for (axis, (&taps, &positions)) in
            self.kernel.iter().zip(&self.shape[2..]).enumerate().rev()
        {
            let padded = position % positions * stride[axis] + tap % taps * dilation[axis];
            let index = padded.checked_sub(before[axis]).filter(|&index| index < extents[axis])?;
            let inner = if column_major { &extents[..axis] } else { &extents[axis + 1..] };
            offset += index * inner.iter().product::<usize>();
            (tap, position) = (tap / taps, position / positions);
        }
        Some(offset as f64)
    }
}
