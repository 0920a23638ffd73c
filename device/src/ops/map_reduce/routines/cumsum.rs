//! Running sums. Floats are added in `f64`, and integers wrap.

use super::super::stored::{Stored, exactly};
use super::super::{MapReduce, Place};
use super::lines::{Lines, line_len};
use super::{Kind, Launcher, Places, Routine, Spec};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::expr::Binary;
use crate::tensor::{DType, Geometry, View};

const THREADS: usize = 256;
/// A long line is divided among blocks, each of which adds up the totals of the parts before its own.
const MIN_PART_LEN: usize = 4096;
const MAX_PARTS: usize = 1024;
/// A thread takes a whole line if lines are short, or if there are many side by side in memory.
const MAX_SHORT_LEN: usize = 32;
const MANY_LINES: usize = 4096;

struct Cumsum {
    x: Place,
    output: Place,
    /// The sum of each part of each line.
    totals: Place,
}

#[repr(usize)]
enum Phase {
    Serial,
    Totals,
    Scan,
}

/// `Params` in `cumsum.cu` has the same layout.
#[repr(C)]
struct Params {
    lines: Lines<2>,
    totals: usize,
    phase: Phase,
    len: usize,
    parts: usize,
    part_len: usize,
}

fn part_len(len: usize) -> usize {
    len.div_ceil(MAX_PARTS).max(MIN_PART_LEN)
}

impl MapReduce {
    /// Writes the running sums of `x` along `axis`. The output has its shape and dtype, and may be `x`.
    pub fn cumsum(&mut self, x: Place, axis: usize, output: Place) {
        let (len, count) = (x.geometry().dims[axis], x.geometry().len());
        if count > 0 {
            let parts = count / len * len.div_ceil(part_len(len));
            let totals = self.temporary(DType::I64, Geometry::contiguous(&[parts]));
            let [x, output] = [x, output].map(|place| place.with_last(axis));
            self.push_routine(Cumsum { x, output, totals }, count);
        }
    }
}

impl Cumsum {
    fn run_in<N: Stored>(&self, mut host: Host<'_>) {
        let mut values = N::load_all(&host, 0);
        for line in values.chunks_mut(line_len(self.x.geometry())) {
            (1..line.len())
                .for_each(|at| line[at] = N::binary(Binary::Add, line[at - 1], line[at]));
        }
        N::store(&mut host, 1, 0, &values);
    }
}

impl Routine for Cumsum {
    fn places(&self) -> (Places, usize) {
        ([self.x, self.output, self.totals][..].into(), 1)
    }

    fn spec(&self) -> Spec {
        Spec(Kind::Cumsum, self.x.dtype(), self.x.dtype())
    }

    fn run(&self, host: Host<'_>) {
        exactly!(self.x.dtype(), self.run_in(host));
    }

    unsafe fn issue(&self, launcher: Launcher<'_>, views: &[View]) -> Result<(), DeviceError> {
        let (lines, len) = (Lines::of([&views[0], &views[1]]), line_len(self.x.geometry()));
        let (count, part_len) = (lines.count, part_len(len));
        let is_serial = len <= MAX_SHORT_LEN || (count >= MANY_LINES && lines.steps[0] != 1);
        let (totals, parts) = (views[2].address, len.div_ceil(part_len));
        let mut params = Params { lines, totals, phase: Phase::Serial, len, parts, part_len };
        let mut launch = |phase, blocks| {
            params.phase = phase;
            // SAFETY: the caller meets this function's contract, and there is a total for each part.
            unsafe { launcher.launch(blocks, THREADS, &params) }
        };
        if is_serial {
            return launch(Phase::Serial, count.div_ceil(THREADS));
        }
        if parts > 1 {
            launch(Phase::Totals, count * parts)?;
        }
        launch(Phase::Scan, count * parts)
    }
}
