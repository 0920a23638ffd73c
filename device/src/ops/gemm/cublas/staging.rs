//! Decides which operands of a product cuBLAS uses where they are, and which go through scratch memory.

use super::call::Call;
use crate::error::DeviceError;
use crate::ops::Epilogue;
use crate::ops::gemm::Product;
use crate::ops::gemm::matrices::Matrices;
use crate::ops::scratch::{Scratch, Temporary};
use crate::tensor::{Geometry, TensorDesc};

/// The 16-bit elements in 16 bytes.
const ALIGNMENT: usize = 8;

const M: usize = 0;
const N: usize = 1;
const K: usize = 2;
/// The extents that the rows and the columns of `a`, `b` and `c` have.
const EXTENTS: [[usize; 2]; 3] = [[M, K], [K, N], [M, N]];

/// A product's multiplication as cuBLAS sees it, and the temporaries that stand in for its operands.
#[derive(Clone)]
pub(super) struct Staging {
    /// The product without its bias and its epilogue, with the layouts of the whole temporaries.
    pub(super) multiplication: Product,
    /// The parts of the temporaries that correspond to `a`, `b` and `c`. Apart from padding, `c` has
    /// one if the epilogue reads it.
    pub(super) copies: [Option<Temporary>; 3],
    /// The padding along the sum, which must be zero. Any other padding reaches only the padding of the
    /// result, and so needs no value.
    pub(super) zeros: Vec<Temporary>,
    /// The number of bytes that the temporaries take.
    pub(super) bytes: usize,
    pads: bool,
}

impl Staging {
    /// If `pads` is set, each operand that cuBLAS sees has aligned rows. None may be empty then, or of
    /// rank one.
    pub(super) fn new(product: &Product, pads: bool) -> Self {
        let mut given = product.operands;
        if product.in_place {
            given[2] = dense(&given[2].geometry.dims, false);
        }
        let operands = if pads { padded(given) } else { given };
        let (mut scratch, mut zeros) = (Scratch::default(), Vec::new());
        let copies = std::array::from_fn(|index| {
            let (own, whole) = (product.operands[index].geometry.dims, operands[index].geometry);
            if operands[index] == given[index] && !(index == 2 && product.in_place) {
                return None;
            }
            let temporary = scratch.temporary(product.dtype, whole);
            let mut copy = temporary.clone();
            for axis in (0..own.len()).filter(|&axis| own[axis] < whole.dims[axis]) {
                copy = copy.narrow(axis, 0, own[axis]);
                if EXTENTS[index][axis + 2 - own.len()] == K {
                    zeros.push(temporary.narrow(axis, own[axis], whole.dims[axis] - own[axis]));
                }
            }
            Some(copy)
        });
        let multiplication = Product {
            operands,
            bias: None,
            prologue: Epilogue::identity(),
            epilogue: Epilogue::identity(),
            in_place: false,
            ..*product
        };
        Self { multiplication, copies, zeros, bytes: scratch.bytes, pads }
    }

    /// Returns the name that the tuning cache stores for `call` with this staging.
    pub(super) fn name(&self, call: &Call) -> Result<String, DeviceError> {
        Ok(format!("{}{}", if self.pads { "padded " } else { "" }, call.name()?))
    }
}

/// Returns whether each row starts and ends at a multiple of 16 bytes, or each column of a column-major
/// operand. cuBLAS looks at the extents too, so wider strides alone gain nothing.
pub(super) fn has_aligned_rows(operand: &TensorDesc) -> bool {
    let Geometry { dims, strides } = &operand.geometry;
    let axes = dims.iter().zip(strides).filter(|(extent, _)| **extent > 1);
    let mut steps = axes.map(|(&extent, &stride)| if stride == 1 { extent } else { stride });
    operand.aligned && steps.all(|step| step.is_multiple_of(ALIGNMENT))
}

/// Returns operands with aligned rows. One that has them already stays, unless it shares an extent that
/// another must pad.
fn padded(operands: [TensorDesc; 3]) -> [TensorDesc; 3] {
    let is_column_major =
        operands.map(|it| Matrices::of(&it.geometry).transposed().column_pitch().is_none());
    let innermost: [_; 3] =
        std::array::from_fn(|index| EXTENTS[index][usize::from(!is_column_major[index])]);
    std::array::from_fn(|index| {
        let (operand, mut dims) = (operands[index], operands[index].geometry.dims);
        for (dim, extent) in dims.iter_mut().rev().zip(EXTENTS[index].iter().rev()) {
            if innermost.contains(extent) {
                *dim = dim.next_multiple_of(ALIGNMENT);
            }
        }
        match dims == operand.geometry.dims && has_aligned_rows(&operand) {
            true => operand,
            false => dense(&dims, is_column_major[index]),
        }
    })
}

fn dense(dims: &[usize], is_column_major: bool) -> TensorDesc {
    let mut geometry = Geometry::contiguous(dims);
    if is_column_major {
        let row = dims.len() - 2;
        geometry.strides[row..].copy_from_slice(&[1, dims[row]]);
    }
    TensorDesc { geometry, aligned: true }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::Numerics;
    use crate::tensor::{DType, View};

    fn product(operands: [TensorDesc; 3], in_place: bool) -> Product {
        Product {
            name: "gemm",
            dtype: DType::F16,
            operands,
            bias: None,
            prologue: Epilogue::identity(),
            epilogue: Epilogue::identity(),
            in_place,
            numerics: Numerics { tf32: false, deterministic: false },
        }
    }

    /// Returns the address of each element, in row-major order.
    fn addresses(view: View) -> Vec<usize> {
        let axes = view.geometry.dims.iter().zip(&view.geometry.strides);
        axes.fold(vec![view.address], |starts, (&extent, &stride)| {
            let along = |start| (0..extent).map(move |at| start + 2 * at * stride);
            starts.into_iter().flat_map(along).collect()
        })
    }

    #[test]
    fn padding_aligns_every_operand_and_zeroes_the_rest_of_the_sum() {
        for case in 0..1 << 8 {
            let flag = |bit: usize| case >> bit & 1 == 1;
            let extents = [M, N, K].map(|bit| if flag(bit) { 16 } else { [11, 12, 14][bit] });
            let operands = std::array::from_fn(|index| {
                let [rows, columns] = EXTENTS[index].map(|extent| extents[extent]);
                let desc = dense(&[2, rows, columns][usize::from(index == 1)..], flag(3 + index));
                TensorDesc { aligned: flag(6), ..desc }
            });
            let staging = Staging::new(&product(operands, flag(7)), true);
            let seen = staging.multiplication.operands;
            assert!(seen.iter().all(has_aligned_rows), "{operands:?}");
            let [a, b, c] = seen.map(|operand| Matrices::of(&operand.geometry));
            assert_eq!([a.rows, a.columns, b.columns], [c.rows, b.rows, c.columns]);

            for (index, copy) in staging.copies.iter().enumerate() {
                match copy {
                    Some(copy) => {
                        assert_eq!(copy.geometry().dims, operands[index].geometry.dims);
                        assert_eq!(copy.geometry().strides, seen[index].geometry.strides);
                    }
                    None => assert_eq!(seen[index], operands[index]),
                }
            }
            let zeros: usize = staging.zeros.iter().map(|it| it.geometry().len()).sum();
            assert_eq!(zeros, (a.columns - extents[K]) * (a.batch * a.rows + b.columns));
            let parts = staging.copies.iter().flatten().chain(&staging.zeros);
            let mut used = Vec::from_iter(parts.flat_map(|part| addresses(part.at(0))));
            used.sort_unstable();
            assert!(used.is_sorted_by(|a, b| a < b) && used.last() < Some(&staging.bytes));
        }
    }

    #[test]
    fn an_odd_width_leaves_the_left_factor_in_place() {
        let operands = [[5, 16], [16, 9], [5, 9]].map(|dims| dense(&dims, false));
        let copied =
            |pads| Staging::new(&product(operands, false), pads).copies.map(|it| it.is_some());
        assert_eq!([copied(true), copied(false)], [[false, true, true], [false; 3]]);
    }
}
