//! Resizing. Along each axis, each output is a weighted sum of a few inputs.

use super::call::{self, Call};
use super::operator::{Operator, one};
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::{Function, Value};

pub(super) const OPERATORS: &[Operator] =
    &[one("Resize", resize).host(&[1, 2, 3]), one("Upsample", resize).host(&[1])];

/// The settings for resizing one axis.
#[derive(Clone, Copy)]
struct AxisResize {
    from: f64,
    to: f64,
    /// The scale as a numerator and a denominator, so that positions which should be integers are
    /// exact.
    scale: [f64; 2],
    /// The region of interest, as fractions of the input.
    region: [f64; 2],
    /// Whether positions are rounded to `f32`, the type of the scale. Only in that type is 6 / 1.2
    /// exactly the index 5.
    rounds_to_f32: bool,
}

impl AxisResize {
    fn unscaled(&self, position: f64) -> f64 {
        let unscaled = position * self.scale[1] / self.scale[0];
        if self.rounds_to_f32 { (unscaled as f32).into() } else { unscaled }
    }

    /// The output's extent before it was rounded.
    fn exact(&self) -> f64 {
        self.from * self.scale[0] / self.scale[1]
    }

    fn half_pixel(&self, index: f64) -> f64 {
        self.unscaled(index + 0.5) - 0.5
    }

    fn corner_to_corner(&self, index: f64) -> Option<f64> {
        (self.exact() > 1.0).then(|| index * (self.from - 1.0) / (self.exact() - 1.0))
    }
}

/// Maps an index of the output to a position in the input.
type Mapping = fn(&AxisResize, f64) -> f64;

const CROP: &str = "tf_crop_and_resize";
const ASYMMETRIC: Mapping = AxisResize::unscaled;
const MAPPINGS: [(&str, Mapping); 7] = [
    ("half_pixel", AxisResize::half_pixel),
    ("half_pixel_symmetric", |it, at| {
        it.from / 2.0 * (1.0 - it.to / it.exact()) + it.half_pixel(at)
    }),
    ("pytorch_half_pixel", |it, at| if it.to > 1.0 { it.half_pixel(at) } else { 0.0 }),
    ("align_corners", |it, at| it.corner_to_corner(at).unwrap_or(0.0)),
    ("asymmetric", ASYMMETRIC),
    ("tf_half_pixel_for_nn", |it, at| it.unscaled(at + 0.5)),
    (CROP, |it, at| {
        let whole = it.corner_to_corner(at).unwrap_or((it.from - 1.0) / 2.0);
        it.region[0] * (it.from - 1.0) + (it.region[1] - it.region[0]) * whole
    }),
];

type Rounding = fn(f64) -> f64;

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", |position| (position - 0.5).ceil()),
    ("round_prefer_ceil", |position| (position + 0.5).floor()),
    ("floor", f64::floor),
    ("ceil", f64::ceil),
];

/// The radius of each mode's interpolation kernel. `nearest` has no kernel.
const RADII: [(&str, usize); 4] = [("nearest", 0), ("linear", 1), ("bilinear", 1), ("cubic", 2)];

fn resize<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let (x, name) = (call.x()?, "coordinate_transformation_mode");
    let mapping = if call.opset < 11 { ASYMMETRIC } else { call.choice(name, &MAPPINGS)? };
    let crops = call.strings(name)?.is_some_and(|words| words == [CROP]);
    let (radius, mut axis_resizes) = (call.choice("mode", &RADII)?, axis_resizes(call, crops)?);
    axis_resizes.retain(|(_, it)| {
        it.scale[0] != it.scale[1] || it.to != it.from || it.region != [0.0, 1.0]
    });
    let (mut y, mut tables) = (if radius == 0 { x } else { x.as_floats() }, Vec::new());
    for (axis, axis_resize) in &axis_resizes {
        require!(x.shape()[*axis] > 0, "{:?} has nothing to resize along axis {axis}", x.shape());
        let position = |index: usize| mapping(axis_resize, index as f64);
        match radius {
            _ if axis_resize.to == 0.0 => y = y.narrow(*axis, 0, 0)?,
            0 => {
                let round = match call.opset < 11 {
                    true if axis_resize.exact() < axis_resize.from => f64::ceil,
                    true => f64::floor,
                    false => call.choice("nearest_mode", &ROUNDINGS)?,
                };
                let nearest =
                    |index| round(position(index)).clamp(0.0, axis_resize.from - 1.0) as usize;
                y = y.pick(*axis, axis_resize.to as usize, nearest)?;
            }
            _ => {
                let [indices, weights] =
                    Interpolation::of(call, radius, axis_resize)?.tables(y, position)?;
                tables.push((*axis, indices, weights));
            }
        }
    }
    y = y.resample(&tables)?;
    for (axis, axis_resize) in axis_resizes.iter().filter(|_| crops) {
        let is_inside =
            |index| (0.0..=axis_resize.from - 1.0).contains(&mapping(axis_resize, index as f64));
        let inside =
            call.builder.indices(axis_resize.to as usize, |index| is_inside(index).into())?;
        let inside = inside.cast(ElementType::Bool).trailing(x.rank() - axis - 1)?;
        y = inside.select(y, call.float("extrapolation_value", 0.0)?);
    }
    if !x.element().is_float() && radius > 0 {
        let [min, max] = x.element().range();
        y = y.map(Function::Round).max(min).min(max);
    }
    Ok(y.typed(x.element()))
}

fn axis_resizes(call: &Call<'_>, crops: bool) -> Result<Vec<(usize, AxisResize)>> {
    let (shape, is_old) = (call.x()?.shape(), call.opset < 11);
    let axes = call::axes_or_all(call.ints("axes")?, shape.len())?;
    let given = |index| -> Result<_> { Ok(call.numbers(index)?.filter(|all| !all.is_empty())) };
    let (scales, sizes) = match call.floats("scales")? {
        Some(scales) => (Some(scales.iter().map(|&scale| scale.into()).collect()), None),
        None if is_old || call.node.operator == "Upsample" => (given(1)?, None),
        None => (given(2)?, given(3)?),
    };
    let numbers =
        sizes.as_ref().or(scales.as_ref()).ok_or_else(|| invalid!("it has no scales or sizes"))?;
    require!(
        numbers.len() == axes.len()
            && numbers
                .iter()
                .all(|&it| (it > 0.0 || (it == 0.0 && sizes.is_some())) && it.is_finite()),
        "it cannot resize the axes {axes:?} by or to {numbers:?}"
    );
    let region = if crops { given(1)? } else { None };
    require!(
        region.as_ref().is_none_or(|it| it.len() == 2 * axes.len()),
        "its roi does not fit {axes:?}"
    );

    let ratios = axes.iter().zip(numbers).map(|(&axis, &size)| [size, shape[axis] as f64]);
    let by_value = |a: &[f64; 2], b: &[f64; 2]| (a[0] / a[1]).total_cmp(&(b[0] / b[1]));
    let policies = [
        ("stretch", None),
        ("not_larger", ratios.clone().min_by(by_value)),
        ("not_smaller", ratios.max_by(by_value)),
    ];
    let common = call.choice("keep_aspect_ratio_policy", &policies)?;
    let rounds_to_f32 = sizes.is_none() && call.choice("mode", &RADII)? == 0;
    let axis_resize = |(index, &axis): (usize, &usize)| {
        let (from, number) = (shape[axis] as f64, numbers[index]);
        let (to, scale) = match (&sizes, common) {
            // ONNX's shape inference computes this in `f32`.
            (None, _) => ((from as f32 * number as f32).floor().into(), [number, 1.0]),
            (Some(_), None) => (number, [number, from]),
            (Some(_), Some(scale)) => ((from * scale[0] / scale[1]).round(), scale),
        };
        let region = region.as_ref().map_or([0.0, 1.0], |it| [it[index], it[index + axes.len()]]);
        (axis, AxisResize { from, to, scale, region, rounds_to_f32 })
    };
    Ok(axes.iter().enumerate().map(axis_resize).collect())
}

/// Linear or cubic interpolation along one axis.
struct Interpolation {
    axis_resize: AxisResize,
    /// The cubic coefficient, or `None` for linear interpolation.
    cubic: Option<f64>,
    /// With antialiasing, the kernel is widened by the factor by which the axis shrinks.
    width: f64,
    taps: usize,
    excludes_outside: bool,
}

impl Interpolation {
    fn of(call: &Call<'_>, radius: usize, axis_resize: &AxisResize) -> Result<Self> {
        let width = if call.flag("antialias")? { axis_resize.unscaled(1.0).max(1.0) } else { 1.0 };
        Ok(Self {
            axis_resize: *axis_resize,
            cubic: Some(call.float("cubic_coeff_a", -0.75)?).filter(|_| radius == 2),
            width,
            taps: (2.0 * (radius as f64 * width).ceil()) as usize,
            excludes_outside: call.flag("exclude_outside")?,
        })
    }

    /// The index of one tap around `position`, which may lie outside the input.
    fn tap(&self, position: f64, tap: usize) -> f64 {
        position.floor() + 1.0 + tap as f64 - (self.taps / 2) as f64
    }

    fn weight(&self, position: f64, tap: usize) -> f64 {
        let index = self.tap(position, tap);
        let x = (index - position).abs() / self.width;
        match self.cubic {
            _ if self.excludes_outside && !(0.0..self.axis_resize.from).contains(&index) => 0.0,
            None => (1.0 - x).max(0.0),
            Some(a) if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Some(a) if x < 2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
            Some(_) => 0.0,
        }
    }

    /// The indices and the weights with which `x` is resampled.
    fn tables<'a>(&self, x: Value<'a>, position: impl Fn(usize) -> f64) -> Result<[Value<'a>; 2]> {
        let (len, last) = (self.axis_resize.to as usize, self.axis_resize.from - 1.0);
        let (shape, entries) = ([self.taps, len], 0..self.taps.saturating_mul(len));
        let source = |entry| self.tap(position(entry % len), entry / len).clamp(0.0, last);
        let indices = x.builder.table(ElementType::I64, &shape, entries.clone().map(source))?;
        let total =
            |index| (0..self.taps).map(|tap| self.weight(position(index), tap)).sum::<f64>();
        let totals = Vec::from_iter((0..len).map(total));
        let weight = |entry| self.weight(position(entry % len), entry / len) / totals[entry % len];
        let element = if x.element() == ElementType::F64 { x.element() } else { ElementType::F32 };
        Ok([indices, x.builder.table(element, &shape, entries.map(weight))?])
    }
}
