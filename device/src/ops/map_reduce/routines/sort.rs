//! A stable sort along lines, of which only the first elements may be wanted. NaN is the greatest value.

use std::cmp::Ordering;

use super::super::gpu::THREADS;
use super::super::stored::{Stored, exactly};
use super::super::{MapReduce, Place};
use super::lines::{Lines, line_len};
use super::{Kind, Launcher, Places, Routine, Spec};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::tensor::{DType, Geometry, View};

/// `sort.cu` has these too.
const MAX_TILE: usize = 2048;
const ENTRY_WORDS: usize = 2;

struct Sort {
    x: Place,
    values: Place,
    positions: Place,
    /// A GPU merges from one of these into the other, unless each line is a single tile.
    buffers: [Place; 2],
    is_descending: bool,
}

/// `Params` in `sort.cu` has the same layout.
#[repr(C)]
struct Params {
    lines: Lines<3>,
    from: usize,
    to: usize,
    len: usize,
    wanted: usize,
    run: usize,
    flipped_bits: u64,
}

impl MapReduce {
    /// Sorts `x` along `axis`, and writes as many of the first values and of their positions in `i64` as
    /// the outputs have room for along that axis.
    pub fn sort(&mut self, x: Place, axis: usize, is_descending: bool, outputs: [Place; 2]) {
        if outputs[0].geometry().is_empty() {
            return;
        }
        let merges = self.capability.is_some() && x.geometry().dims[axis] > MAX_TILE;
        let entries =
            Geometry::contiguous(&[usize::from(merges) * x.geometry().len(), ENTRY_WORDS]);
        let buffers = [(); 2].map(|()| self.temporary(DType::U64, entries));
        let [x, values, positions] = [x, outputs[0], outputs[1]].map(|it| it.with_last(axis));
        let work = x.geometry().len().saturating_mul(line_len(x.geometry()).ilog2() as usize + 1);
        self.push_routine(Sort { x, values, positions, buffers, is_descending }, work);
    }

    /// Sorts all of `x` along `axis` into new temporaries, and returns the values and their positions.
    pub(super) fn sorted(&mut self, x: Place, axis: usize, is_descending: bool) -> [Place; 2] {
        let geometry = Geometry::contiguous(&x.geometry().dims);
        let outputs = [x.dtype(), DType::I64].map(|dtype| self.temporary(dtype, geometry));
        self.sort(x, axis, is_descending, outputs);
        outputs
    }
}

fn compare<N: PartialOrd>(a: &N, b: &N) -> Ordering {
    let is_nan = |value: &N| value.partial_cmp(value).is_none();
    a.partial_cmp(b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
}

impl Sort {
    fn run_in<N: Stored>(&self, mut host: Host<'_>) {
        let [len, wanted] = [self.x, self.values].map(|place| line_len(place.geometry()));
        for line in 0..self.x.geometry().len() / len {
            let mut entries =
                Vec::from_iter(N::load(&host, 0, line * len, len).into_iter().zip(0i64..));
            let order = |a: &(N, i64), b: &(N, i64)| {
                let by_value = compare(&a.0, &b.0);
                if self.is_descending { by_value.reverse() } else { by_value }.then(a.1.cmp(&b.1))
            };
            entries.select_nth_unstable_by(wanted - 1, order);
            entries.truncate(wanted);
            entries.sort_unstable_by(order);
            let (values, positions): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
            N::store(&mut host, 1, line * wanted, &values);
            host.write_integers(2, line * wanted, &positions);
        }
    }
}

impl Routine for Sort {
    fn places(&self) -> (Places, usize) {
        ([self.x, self.values, self.positions].into_iter().chain(self.buffers).collect(), 1)
    }

    fn spec(&self) -> Spec {
        Spec(Kind::Sort, self.x.dtype(), self.x.dtype())
    }

    fn run(&self, host: Host<'_>) {
        exactly!(self.x.dtype(), self.run_in(host));
    }

    unsafe fn issue(&self, launcher: Launcher<'_>, views: &[View]) -> Result<(), DeviceError> {
        let [len, wanted] = [self.x, self.values].map(|place| line_len(place.geometry()));
        let lines = Lines::of([&views[0], &views[1], &views[2]]);
        let (count, run) = (lines.count, len.next_power_of_two().min(MAX_TILE));
        let (to, mut spare) = (views[3].address, views[4].address);
        let flipped_bits = if self.is_descending { u64::MAX } else { 0 };
        let mut params = Params { lines, from: 0, to, len, wanted, run, flipped_bits };
        // SAFETY: the caller meets this function's contract. Only lines of several tiles use the buffers, which
        // then have an entry for each element.
        unsafe { launcher.launch(count * len.div_ceil(run), (run / 2).max(32), &params) }?;
        while params.run < len {
            let entries = count * len.div_ceil(params.run) * wanted.min(params.run);
            (params.from, params.to, spare) = (params.to, spare, params.to);
            params.run *= 2;
            // SAFETY: as above.
            unsafe { launcher.launch(entries.div_ceil(THREADS), THREADS, &params) }?;
        }
        Ok(())
    }
}
