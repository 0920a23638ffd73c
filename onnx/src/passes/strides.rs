//! The strides that the runtime gives to new tensors and to their views.
//!
//! An *order* lists a tensor's axes from the outermost in memory to the innermost. Where an axis of
//! extent one stands in it makes no difference.

use std::cmp::Reverse;

use gpulanes::Layout;

pub(super) fn layout_order(layout: Layout, rank: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..rank);
    if layout == Layout::ChannelsLast && rank > 2 {
        order[1..].rotate_left(1);
    }
    order
}

/// The strides of a tensor that has this `order` and no gaps.
pub(super) fn dense(shape: &[usize], order: &[usize]) -> Vec<usize> {
    let (mut strides, mut stride) = (vec![0; shape.len()], 1);
    for &axis in order.iter().rev() {
        strides[axis] = stride;
        stride *= shape[axis].max(1);
    }
    strides
}

pub(super) fn order_of(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..shape.len());
    order.sort_by_key(|&axis| Reverse((strides[axis], shape[axis])));
    order
}

pub(super) fn is_same_order(shape: &[usize], a: &[usize], b: &[usize]) -> bool {
    let matters = |axis: &&usize| shape[**axis] > 1;
    a.iter().filter(matters).eq(b.iter().filter(matters))
}

/// Whether the strides follow `order` and end in one. There may be gaps along the outer axes.
pub(super) fn follows(shape: &[usize], strides: &[usize], order: &[usize]) -> bool {
    let innermost = order.last().filter(|&&axis| shape[axis] > 1);
    is_same_order(shape, &order_of(shape, strides), order)
        && innermost.is_none_or(|&axis| strides[axis] == 1)
}

/// The entries of `list` in this `order`.
pub(crate) fn permuted<T: Copy>(list: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| list[axis]).collect()
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut axes = Vec::from_iter(0..order.len());
    axes.sort_by_key(|&axis| order[axis]);
    axes
}

/// The strides of the view that has the shape `new`, unless the reshape needs a copy.
pub(super) fn reshaped(shape: &[usize], strides: &[usize], new: &[usize]) -> Option<Vec<usize>> {
    if shape.contains(&0) {
        return Some(dense(new, &Vec::from_iter(0..new.len())));
    }
    // Each new axis must lie within one evenly spaced run of the old ones.
    let mut runs = Vec::<(usize, usize)>::new();
    for (&extent, &stride) in shape.iter().zip(strides).filter(|(extent, _)| **extent > 1) {
        match runs.last_mut() {
            Some(outer) if outer.1 == extent * stride => *outer = (outer.0 * extent, stride),
            _ => runs.push((extent, stride)),
        }
    }
    let ((mut left, mut stride), mut result) = (runs.pop().unwrap_or((1, 1)), vec![0; new.len()]);
    for (axis, &extent) in new.iter().enumerate().rev() {
        if left == 1 && extent > 1 {
            (left, stride) = runs.pop()?;
        }
        if !left.is_multiple_of(extent) {
            return None;
        }
        result[axis] = stride;
        (left, stride) = (left / extent, stride * extent);
    }
    Some(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_channels_last_image_can_merge_its_pixels_but_not_its_channels_with_them() {
        let shape = [2, 6, 4, 5];
        let strides = dense(&shape, &layout_order(Layout::ChannelsLast, 4));
        assert_eq!(strides, [120, 1, 30, 6]);
        assert_eq!(reshaped(&shape, &strides, &[2, 2, 3, 20]), Some(vec![120, 3, 1, 6]));
        assert_eq!(reshaped(&shape, &strides, &[2, 120]), None);
    }
}
