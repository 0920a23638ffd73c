//! Matrix products on the host.

use super::matrices::Matrices;
use super::{Factors, Product};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::{Host, Real};
use crate::ops::elementwise::add;
use crate::ops::prologue;

pub(super) fn run<T: Real>(op: &Product, Factors { alpha, beta }: Factors, host: &mut Host<'_>) {
    let output = op.output();
    let [a, b, c] = [0, 1, output].map(|index| Matrices::of(&host.operands()[index].geometry));
    if host.operands()[output].geometry.is_empty() {
        return;
    }
    let mut product = vec![T::zero(); c.rows * c.columns];
    for item in 0..c.batch {
        let [left_len, right_len] = [a, b].map(|matrices| matrices.rows * matrices.columns);
        let prologue = (&op.prologue, op.first_prologue_tensor());
        let left = prologue::load_on_cpu(host, prologue, item % a.batch * left_len, left_len);
        let right = host.load(1, item % b.batch * right_len, right_len);
        if beta != 0.0 {
            host.read(output, item * product.len(), &mut product);
        }
        let left = Matrix::new(&left, a.rows, a.columns);
        let right = Matrix::new(&right, b.rows, b.columns);
        matmul(T::of(alpha), left, right, T::of(beta), &mut product, c.columns);
        if op.bias.is_some() {
            let bias = host.load_all(2);
            product.chunks_mut(c.columns).for_each(|row| add(row, &bias));
        }
        let start = item * product.len();
        op.epilogue.apply_on_cpu(
            host,
            op.first_tensor(),
            &op.operands[2].geometry.dims,
            start,
            &mut product,
        );
        host.write(output, start, &product);
    }
}
