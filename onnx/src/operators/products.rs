//! Matrix products.

use super::call::Call;
use super::operator::{Operator, one};
use crate::error::{Result, require};
use crate::ir::{Value, broadcast};

pub(super) const OPERATORS: &[Operator] =
    &[one("Gemm", gemm), one("MatMul", |c| matmul(c.x()?, c.input(1)?))];

fn gemm<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let factor =
        |index, flag| call.input(index)?.permute(if call.flag(flag)? { &[1, 0] } else { &[0, 1] });
    let (a, b) = (factor(0, "transA")?, factor(1, "transB")?);
    let (alpha, beta) = (call.float("alpha", 1.0)?, call.float("beta", 1.0)?);
    let shape = [a.shape()[0], b.shape()[1]];
    match call.optional(2).filter(|_| beta != 0.0) {
        None => a.product(b, alpha),
        Some(c)
            if [alpha, beta] == [1.0; 2]
                && c.element().is_float()
                && [&shape[1..], &[1, shape[1]]].contains(&&*c.shape()) =>
        {
            let weight = if call.flag("transB")? { call.input(1)? } else { b.permute(&[1, 0])? };
            a.linear(weight, c.reshape(&shape[1..])?)
        }
        Some(c) => (a.product(b, alpha)? + c * beta).expand(&shape),
    }
}

/// NumPy's `matmul`: a vector counts as one row or one column, and the leading axes broadcast.
pub(super) fn matmul<'a>(a: Value<'a>, b: Value<'a>) -> Result<Value<'a>> {
    let (left, right) = (a.shape(), b.shape());
    require!(!left.is_empty() && !right.is_empty(), "a matrix product cannot take a scalar");
    let (a_batch, a_matrix) = left.split_at(left.len().saturating_sub(2));
    let (b_batch, b_matrix) = right.split_at(right.len().saturating_sub(2));
    let ((rows, &[k]), (&[inner], columns)) =
        (a_matrix.split_at(a_matrix.len() - 1), b_matrix.split_at(1))
    else {
        unreachable!("each was split at one extent");
    };
    require!(k == inner, "{left:?} cannot be multiplied by {right:?}");
    let count = |extents: &[usize]| extents.iter().product::<usize>();
    let (batch, m, n) = (broadcast(a_batch, b_batch)?, count(rows), count(columns));
    let shape = [&batch, rows, columns].concat();
    if count(b_batch) == 1 {
        let all_rows = a.reshape(&[count(a_batch) * m, k])?;
        return all_rows.product(b.reshape(&[k, n])?, 1.0)?.reshape(&shape);
    }
    let batched = |factor: Value<'a>, own_batch: &[usize], matrix: [usize; 2]| {
        let full = if count(own_batch) == 1 { own_batch } else { &batch };
        let expanded =
            factor.reshape(&[own_batch, &matrix].concat())?.expand(&[full, &matrix].concat())?;
        expanded.reshape(&[count(full), matrix[0], matrix[1]])
    };
    batched(a, a_batch, [m, k])?.product(batched(b, b_batch, [k, n])?, 1.0)?.reshape(&shape)
}
