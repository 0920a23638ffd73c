//! Writes updates at indices. The indices are sorted first, so the updates of one element are applied in their
//! order, without atomics, and every run gives the same result.

use super::super::gpu::THREADS;
use super::super::stored::{Stored, exactly};
use super::super::{MapReduce, Place, formulas};
use super::lines::{Lines, line_len};
use super::{Kind, Launcher, Places, Routine, Spec};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::expr::Binary;
use crate::tensor::{DType, Geometry, View, dims_of};

/// What a scatter does with an element and an update of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// Keeps the update. Of several, the last one stays.
    Replace,
    /// Adds them.
    Add,
    /// Multiplies them.
    Multiply,
    /// Keeps the lesser, or NaN.
    Min,
    /// Keeps the greater, or NaN.
    Max,
}

/// The places are the sorted indices, the position of each one's update, the updates and the output.
struct Scatter([Place; 4], Combine);

/// `Params` in `scatter.cu` has the same layout.
#[repr(C)]
struct Params {
    lines: Lines<4>,
    combine: usize,
    len: usize,
    extent: usize,
}

impl MapReduce {
    /// Combines each of the `updates` into `output`, at its index along `axis`. The `indices` broadcast to
    /// the updates, and along every other axis those are no longer than the output.
    pub fn scatter(
        &mut self,
        mut output: Place,
        axis: usize,
        [indices, updates]: [Place; 2],
        combine: Combine,
    ) {
        let (dims, extent) = (updates.geometry().dims, output.geometry().dims[axis]);
        if updates.geometry().is_empty() || extent == 0 {
            return;
        }
        // Indices that several lines share are sorted only once.
        let mut own = dims_of(&vec![1; dims.len() - indices.geometry().dims.len()]);
        own.extend_from_slice(&indices.geometry().dims);
        own[axis] = dims[axis];
        let wrapped = self.temporary(DType::I64, Geometry::contiguous(&own));
        let inputs = [indices.into(), (extent as f64).into()];
        self.map(&formulas::WRAP_INDEX, &own, &inputs, &[Some(wrapped.sink())]);
        let [indices, positions] = self.sorted(wrapped, axis, false).map(|it| it.broadcast(&dims));
        for other in (0..dims.len()).filter(|&other| other != axis) {
            output = output.narrow(other, 0, dims[other]);
        }
        let places = [indices, positions, updates, output].map(|place| place.with_last(axis));
        self.push_routine(Scatter(places, combine), updates.geometry().len());
    }
}

impl Scatter {
    /// The lengths of the updates' lines and of the output's.
    fn lens(&self) -> [usize; 2] {
        [2, 3].map(|place| line_len(self.0[place].geometry()))
    }

    fn run_in<N: Stored>(&self, mut host: Host<'_>) {
        let function = match self.1 {
            Combine::Replace => None,
            Combine::Add => Some(Binary::Add),
            Combine::Multiply => Some(Binary::Multiply),
            Combine::Min => Some(Binary::Min),
            Combine::Max => Some(Binary::Max),
        };
        let [len, extent] = self.lens();
        for line in 0..self.0[2].geometry().len() / len {
            let [indices, positions] = [0, 1].map(|it| host.read_integers(it, line * len, len));
            let (updates, mut positions) = (N::load(&host, 2, line * len, len), &positions[..]);
            for equal in indices.chunk_by(PartialEq::eq) {
                let own = positions.split_off(..equal.len()).unwrap_or_default();
                if (0..extent as i64).contains(&equal[0]) {
                    let at = line * extent + equal[0] as usize;
                    let combine = |old, new| function.map_or(new, |it| N::binary(it, old, new));
                    let new = own.iter().map(|&position| updates[position as usize]);
                    let result = new.fold(N::load(&host, 3, at, 1)[0], combine);
                    N::store(&mut host, 3, at, &[result]);
                }
            }
        }
    }
}

impl Routine for Scatter {
    fn places(&self) -> (Places, usize) {
        (self.0.into(), 3)
    }

    fn spec(&self) -> Spec {
        Spec(Kind::Scatter, self.0[3].dtype(), self.0[3].dtype())
    }

    fn run(&self, host: Host<'_>) {
        exactly!(self.0[3].dtype(), self.run_in(host));
    }

    unsafe fn issue(&self, launcher: Launcher<'_>, views: &[View]) -> Result<(), DeviceError> {
        let (lines, [len, extent]) = (Lines::of(std::array::from_fn(|at| &views[at])), self.lens());
        let params = Params { lines, combine: self.1 as usize, len, extent };
        // SAFETY: the caller meets this function's contract. The kernel checks each index against the extent, and
        // the sort has written only positions within a line.
        unsafe { launcher.launch(views[2].geometry.len().div_ceil(THREADS), THREADS, &params) }
    }
}
