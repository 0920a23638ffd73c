//! Attention on the host, for a few queries at a time.

use super::{Attention, Extents};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::{Host, Real};
use crate::expr::maximum;

/// The number of queries whose scores exist at once.
const QUERIES: usize = 64;

pub(super) fn run<T: Real>(attention: &Attention, host: &mut Host<'_>) {
    let Extents { heads, queries, keys, key_size, value_size } = attention.extents();
    if attention.output.geometry.is_empty() {
        return;
    }
    let (shapes, output) = (attention.full_shapes(), host.operands().len() - 1);
    let read = |host: &Host<'_>, operand: usize, first: usize, len: usize| {
        let mut values = vec![T::zero(); len];
        host.read_broadcast(operand, &shapes[operand], first, &mut values);
        values
    };
    for head in 0..heads {
        let [k, mut v] = [(1, keys * key_size), (2, keys * value_size)]
            .map(|(operand, len)| read(host, operand, head * len, len));
        v[attention.seen_keys() * value_size..].fill(T::zero());
        for first in (0..queries).step_by(QUERIES) {
            let (rows, start) = (QUERIES.min(queries - first), head * queries + first);
            let q = read(host, 0, start * key_size, rows * key_size);
            let mut scores = match attention.mask {
                Some(_) => read(host, 3, start * keys, rows * keys),
                None => vec![T::zero(); rows * keys],
            };
            let (q, k) = (Matrix::new(&q, rows, key_size), Matrix::new(&k, keys, key_size));
            matmul(
                T::of(f64::from_bits(attention.scale)),
                q,
                k.transposed(),
                T::one(),
                &mut scores,
                keys,
            );
            for (row, scores) in scores.chunks_mut(keys).enumerate() {
                let visible = if attention.is_causal { keys.min(first + row + 1) } else { keys };
                softmax(&mut scores[..visible]);
                scores[visible..].fill(T::zero());
            }
            let mut results = vec![T::zero(); rows * value_size];
            let (weights, v) =
                (Matrix::new(&scores, rows, keys), Matrix::new(&v, keys, value_size));
            matmul(T::one(), weights, v, T::zero(), &mut results, value_size);
            host.write(output, start * value_size, &results);
        }
    }
}

fn softmax<T: Real>(scores: &mut [T]) {
    let max = scores.iter().map(|&score| score.into()).fold(f64::NEG_INFINITY, maximum);
    let weights = Vec::from_iter(scores.iter().map(|&score| (score.into() - max).exp()));
    let sum: f64 = weights.iter().sum();
    scores.iter_mut().zip(weights).for_each(|(score, weight)| *score = T::of(weight / sum));
}
