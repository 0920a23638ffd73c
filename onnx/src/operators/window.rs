//! The attributes that convolutions and pools share.

use super::call::Call;
use crate::error::{Result, invalid, require};
use crate::ir::Window;

const MAX_VALUE: i64 = i32::MAX as i64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Padding {
    Given,
    None,
    /// As much padding as keeps the extent. If that is odd, the extra element goes first or last.
    Same {
        odd_one_first: bool,
    },
}

impl Padding {
    pub(super) fn of(call: &Call<'_>) -> Result<Self> {
        let choices = [
            ("NOTSET", Self::Given),
            ("", Self::Given),
            ("VALID", Self::None),
            ("SAME_UPPER", Self::Same { odd_one_first: false }),
            ("SAME_LOWER", Self::Same { odd_one_first: true }),
        ];
        call.choice("auto_pad", &choices)
    }

    /// How much of `total` goes before the input.
    pub(super) fn before(self, total: i128) -> i128 {
        let half = total.div_euclid(2);
        if self == (Self::Same { odd_one_first: false }) { half } else { total - half }
    }
}

/// An attribute of `count` values that are at least `min`, which is also their default.
pub(super) fn per_axis(call: &Call<'_>, name: &str, count: usize, min: i64) -> Result<Vec<usize>> {
    let given = call.ints(name)?.filter(|given| !given.is_empty());
    let values = given.map_or(vec![min; count], <[i64]>::to_vec);
    require!(
        values.len() == count && values.iter().all(|value| (min..=MAX_VALUE).contains(value)),
        "its {name} is {values:?}, but {count} value(s) between {min} and {MAX_VALUE} are needed"
    );
    Ok(values.into_iter().map(|value| value as usize).collect())
}

impl Window {
    /// The window as the attributes give it, before any automatic padding.
    pub(super) fn of(call: &Call<'_>, rank: usize) -> Result<Self> {
        let mut before = match Padding::of(call)? {
            Padding::Given => per_axis(call, "pads", 2 * rank, 0)?,
            _ => vec![0; 2 * rank],
        };
        Ok(Self {
            stride: per_axis(call, "strides", rank, 1)?,
            dilation: per_axis(call, "dilations", rank, 1)?,
            after: before.split_off(rank),
            before,
        })
    }

    /// The number of input elements that a kernel with this many `taps` spans.
    pub(super) fn span(&self, axis: usize, taps: usize) -> Result<usize> {
        require!(
            (1..=MAX_VALUE as usize).contains(&taps),
            "its kernel has {taps} taps along an axis, but must have 1 to {MAX_VALUE}"
        );
        Ok((taps - 1) * self.dilation[axis] + 1)
    }

    /// The window that slides `kernel` over these spatial `extents`, and the output's extents. A pool's
    /// window `may_exceed` the input, as in ONNX Runtime, and is then cut off by more padding.
    pub(super) fn sliding(
        call: &Call<'_>,
        extents: &[usize],
        kernel: &[usize],
        may_exceed: bool,
    ) -> Result<(Self, Vec<usize>)> {
        let (mut window, padding) = (Self::of(call, kernel.len())?, Padding::of(call)?);
        let (rounds_up, mut output_dims) = (rounds_up(call)?, Vec::new());
        for (axis, (&extent, &taps)) in extents.iter().zip(kernel).enumerate() {
            let (span, stride) = (window.span(axis, taps)?, window.stride[axis]);
            if let Padding::Same { .. } = padding {
                let last_start = extent.div_ceil(stride).saturating_sub(1) * stride;
                let total = (last_start + span).saturating_sub(extent);
                window.before[axis] = padding.before(total as i128) as usize;
                window.after[axis] = total - window.before[axis];
            }
            let padded = window.before[axis] + extent + window.after[axis];
            let room = (padded + if rounds_up { stride - 1 } else { 0 }).checked_sub(span);
            // ONNX Runtime divides the negative room by the stride, and rounds towards zero.
            if room.is_none() && may_exceed && extent > 0 && span - padded < 2 * stride {
                window.after[axis] += span - padded;
                output_dims.push(usize::from(span - padded < stride));
                continue;
            }
            let room = room.ok_or_else(|| {
                invalid!(
                    "the kernel {kernel:?} spans {span} elements, but the input {extents:?} \
                          has {padded} with its padding"
                )
            })?;
            // Rounding up adds no window that starts past the input.
            let max_count = if rounds_up {
                (window.before[axis] + extent).div_ceil(stride)
            } else {
                usize::MAX
            };
            output_dims.push((room / stride + 1).min(max_count));
        }
        Ok((window, output_dims))
    }
}

pub(super) fn rounds_up(call: &Call<'_>) -> Result<bool> {
    Ok(call.flag("ceil_mode")? && Padding::of(call)? == Padding::Given)
}
