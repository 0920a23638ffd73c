//! Elementwise ops on the host, a cache-sized piece at a time.

use super::Combine;
use crate::cpu::{Host, Real};
use crate::tensor::Geometry;
use crate::tensor::Walk;

const PIECE: usize = 8 << 10;

/// The start and length of each piece of `len` elements.
fn pieces(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(PIECE).map(move |first| (first, PIECE.min(len - first)))
}

pub(super) fn copy(host: &mut Host<'_>) {
    let output = &host.operands()[1];
    let mut bytes = Vec::new();
    for (first, count) in pieces(output.geometry.len()) {
        bytes.resize(count * output.dtype.size(), 0);
        host.gather(0, first, &mut bytes);
        host.scatter(1, first, &bytes);
    }
}

/// An input that is smaller than the output, held whole.
struct Broadcast<T> {
    values: Vec<T>,
    walk: Walk<1>,
}

impl<T: Real> Broadcast<T> {
    fn of(host: &Host<'_>, input: usize, dims: &[usize]) -> Option<Self> {
        let own_dims = host.operands()[input].dims();
        (own_dims != dims).then(|| Self {
            values: host.load_all(input).into_owned(),
            walk: Walk::logical([&Geometry::contiguous(own_dims).broadcast(dims)]),
        })
    }

    fn read(&self, first: usize, values: &mut [T]) {
        let offsets = (self.walk.runs(first, values.len()))
            .flat_map(|([at], run)| (0..run.extent).map(move |step| at + step * run.strides[0]));
        for (value, offset) in values.iter_mut().zip(offsets) {
            *value = self.values[offset];
        }
    }
}

pub(super) fn combine<T: Real>(op: &Combine, host: &mut Host<'_>) {
    let output = host.operands().len() - 1;
    let geometry = &host.operands()[output].geometry;
    let inputs = (0..output).map(|input| Broadcast::of(host, input, &geometry.dims));
    let inputs: Vec<_> = inputs.collect();
    let start = T::of(op.start(inputs.len()));
    let (mut sums, mut terms) = (Vec::new(), Vec::new());
    for (first, count) in pieces(geometry.len()) {
        sums.clear();
        sums.resize(count, start);
        terms.resize(count, T::zero());
        for (input, broadcast) in inputs.iter().enumerate() {
            match broadcast {
                Some(broadcast) => broadcast.read(first, &mut terms),
                None => host.read(input, first, &mut terms),
            }
            add(&mut sums, &terms);
        }
        if op.relu {
            relu(&mut sums);
        }
        if op.accumulate {
            host.read(output, first, &mut terms);
            add(&mut sums, &terms);
        }
        host.write(output, first, &sums);
    }
}

pub(crate) fn add<T: Real>(sums: &mut [T], terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += *term);
}

/// NaN stays NaN, which `f32::max` would hide.
pub(crate) fn relu<T: Real>(values: &mut [T]) {
    for value in values {
        *value = if *value < T::zero() { T::zero() } else { *value };
    }
}
