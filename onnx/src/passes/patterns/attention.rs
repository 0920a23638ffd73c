//! Recognises `softmax(scale · queries · keysᵀ + mask) · values`.

use std::collections::BTreeSet;

use super::masks::{Mask, MaskReader, Masking, can_combine, combined, without_empty_rows};
use super::matching::{attribute, call, either_way, scalar, scaling, source, unscaled};
use crate::element::ElementType;
use crate::ir::{Attention, Function, Id, Op, Program, Settings, Step};
use crate::passes::editing::{Readers, with_rank};
use crate::passes::views::View;

/// The runtime's limits on the size of a head, on batch axes and on the elements of an operand.
const MAX_HEAD_SIZE: usize = 128;
const MAX_BATCH_AXES: usize = 3;
const MAX_ELEMENTS: usize = 1 << 30;
/// The most steps between either product and the softmax.
const MAX_STEPS: usize = 16;

/// The input of the softmax, as `scale · product` with masks applied in their order.
struct Scores {
    product: Id,
    scale: f64,
    masks: Vec<Mask>,
}

/// Adds the attention whose second product is the step `id`.
pub(super) fn of_product(
    program: &mut Program,
    id: Id,
    readers: &Readers,
    reader: &mut MaskReader,
) -> Option<Id> {
    let Op::Product { alpha: 1.0 } = program.steps[id].op else { return None };
    let Step { element, inputs, is_constant, .. } = program.steps[id].clone();
    // In other types, two products of the library are faster than the runtime's kernel. A run with
    // probes is compared step by step with one in 16 bits, so it needs the same steps.
    let Settings { float, probes_from, .. } = program.settings;
    let is_narrowed = element == ElementType::F32 && (float != element || probes_from.is_some());
    if !(element.is_half() || is_narrowed) || is_constant {
        return None;
    }
    let (softmax, is_guarded) = softmax_before(program, inputs[0], readers)?;
    let [.., rows, columns] = program.steps[softmax].shape[..] else { return None };
    let Scores { product, scale, masks } =
        scores(program, program.steps[softmax].inputs[0], readers, 1.0, MAX_STEPS)?;
    let given = [program.steps[product].inputs[0], program.steps[product].inputs[1], inputs[1]];
    let [(queries, query_scale), (keys, key_scale)] = [0, 1].map(|it| unscaled(program, given[it]));
    let (values, scale) = (given[2], scale * query_scale * key_scale);
    let [key_size, value_size] = [queries, values].map(|it| last_extent(program, it));
    // A product of two single matrices has the rows of all heads, which then share keys or values.
    let has_rows = |id: Id| {
        matches!(program.steps[id].shape[..], [_, _]) || program.steps[id].shape[1] == rows
    };
    let fits = |&id: &Id| (1..=MAX_ELEMENTS).contains(&program.steps[id].len());
    let is_supported = key_size.max(value_size) <= MAX_HEAD_SIZE
        && scale > 0.0
        && scale.is_finite()
        && [id, product].into_iter().all(has_rows)
        && [queries, keys, values, id].iter().all(fits)
        && masks.iter().all(|mask| mask.shape.ends_with(&[rows, columns]) && fits(&mask.id));
    if !is_supported {
        return None;
    }
    let count = program.steps[softmax].len() / (rows * columns);
    let batch = batch_axes(program, count, &masks, [queries, keys, values])?;
    let mask = combined(program, &masks, &batch);
    if !mask.iter().all(|&it| program.steps[it].len() <= MAX_ELEMENTS) {
        return None;
    }
    let is_causal = mask.is_some_and(|mask| reader.is_causal(program, mask, [rows, columns]));
    let mask = mask.filter(|_| !is_causal);

    let queries = in_batches(program, queries, &batch, [rows, key_size]);
    let keys = in_batches(program, keys, &batch, [key_size, columns]);
    let order = Vec::from_iter((0..batch.len()).chain([batch.len() + 1, batch.len()]));
    let keys = program.permuted(keys, &order);
    let values = in_batches(program, values, &batch, [columns, value_size]);
    let mut inputs = Vec::from([queries, keys, values].map(|it| program.converted(it, element)));
    inputs.extend(mask);
    // The runtime broadcasts the batch axes, and all three inputs may have been broadcast along one.
    let extent = |axis: usize| inputs[..3].iter().map(|&it| program.steps[it].shape[axis]).max();
    if (0..batch.len()).any(|axis| extent(axis) != Some(batch[axis])) {
        return None;
    }
    let shape = [&batch[..], &[rows, value_size]].concat();
    let found =
        program.add(id, Op::Attention(Attention { scale, is_causal }), &inputs, element, &shape);
    attribute(program, found, id, &Vec::from_iter(masks.iter().map(|it| it.id).chain(given)));
    Some(match mask.filter(|&mask| is_guarded && reader.may_hide_a_row(program, mask)) {
        Some(mask) => without_empty_rows(program, found, mask),
        None => found,
    })
}

fn last_extent(program: &Program, id: Id) -> usize {
    program.steps[id].shape.last().copied().unwrap_or(1)
}

/// The input of a step that changes only the float type of rows, or how they are grouped.
fn same_rows(program: &Program, id: Id) -> Option<Id> {
    let step = &program.steps[id];
    let input = &program.steps[*step.inputs.first()?];
    let keeps_rows = match step.op {
        Op::Reshape => input.shape.last() == step.shape.last(),
        Op::Apply(Function::Identity | Function::Convert) => {
            input.shape == step.shape && input.element.is_float() && step.element.is_float()
        }
        _ => false,
    };
    keeps_rows.then_some(step.inputs[0])
}

/// The softmax along rows that only `weights` reads, and whether its NaNs are replaced by zeros.
fn softmax_before(program: &Program, mut weights: Id, readers: &Readers) -> Option<(Id, bool)> {
    for _ in 0..MAX_STEPS {
        let Some(input) = same_rows(program, weights).filter(|_| readers.has_one(weights)) else {
            break;
        };
        weights = input;
    }
    let guarded = call(program, weights, Function::Select).filter(|&[is_nan, zero, softmax]| {
        let negated = call(program, is_nan, Function::Equal)
            .filter(|&[_, it]| scalar(program, it) == Some(0.0));
        negated.and_then(|[it, _]| call(program, it, Function::Equal)) == Some([softmax; 2])
            && scalar(program, zero) == Some(0.0)
            && program.steps[softmax].shape == program.steps[weights].shape
            && readers.count(softmax) == 3
    });
    let softmax = guarded.map_or(weights, |[.., softmax]| softmax);
    let step = &program.steps[softmax];
    let is_along_rows =
        matches!(step.op, Op::Softmax { axis, log: false } if axis + 1 == step.shape.len());
    (is_along_rows && readers.has_one(weights) && step.len() > 0)
        .then_some((softmax, guarded.is_some()))
}

/// Follows `id`, which is later multiplied by `scale`, back to a product in at most `steps`.
fn scores(
    program: &Program,
    id: Id,
    readers: &Readers,
    scale: f64,
    steps: usize,
) -> Option<Scores> {
    let (step, steps) = (&program.steps[id], steps.checked_sub(1).filter(|_| readers.has_one(id))?);
    if let Op::Product { alpha } = step.op {
        return Some(Scores { product: id, scale: scale * alpha, masks: Vec::new() });
    }
    if let Some(input) = same_rows(program, id) {
        return scores(program, input, readers, scale, steps);
    }
    let before = |input: Id, scale: f64| {
        let is_alike = source(program, id) == id && program.steps[input].shape == step.shape;
        is_alike.then(|| scores(program, input, readers, scale, steps))?
    };
    if let Some((input, factor)) = scaling(program, id) {
        return before(input, scale * factor);
    }
    let masked = |input: Id, mask: Id, masking: Masking| {
        let mut scores = before(input, scale)?;
        scores.masks.push(Mask { id: mask, shape: step.shape.clone(), masking });
        can_combine(&scores.masks).then_some(scores)
    };
    match call(program, id, Function::Select) {
        Some([test, yes, no]) => {
            [(no, yes, true), (yes, no, false)].into_iter().find_map(|(input, fill, when)| {
                masked(input, test, Masking::Fill { when, value: scale * scalar(program, fill)? })
            })
        }
        None => either_way(program, id, Function::Add)
            .find_map(|[input, mask]| masked(input, mask, Masking::Add { scale })),
    }
}

/// Splits a batch of `count` matrices into axes along each of which a mask either varies or does not.
/// As far as there are axes left, it also undoes the merges that would make one of `inputs` a copy.
fn batch_axes(
    program: &Program,
    count: usize,
    masks: &[Mask],
    inputs: [Id; 3],
) -> Option<Vec<usize>> {
    // Each axis is known by the number of matrices that it and the axes inside it hold.
    let with = |sizes: &BTreeSet<usize>, extents: &[usize]| {
        let mut sizes = sizes.clone();
        sizes.extend((0..extents.len()).map(|axis| extents[axis..].iter().product::<usize>()));
        let divide = sizes.iter().zip(sizes.iter().skip(1)).all(|(&a, b)| b.is_multiple_of(a));
        (divide && sizes.len() <= 1 + MAX_BATCH_AXES).then_some(sizes)
    };
    let mut sizes = BTreeSet::from([1, count]);
    for mask in masks {
        sizes = with(&sizes, &mask.shape[..mask.shape.len() - 2])?;
    }
    for lengths in inputs.map(|input| View::of(program, input).lengths()) {
        if let [extents, _, _] = &lengths[..] {
            sizes = with(&sizes, extents).unwrap_or(sizes);
        }
    }
    Some(
        sizes
            .iter()
            .rev()
            .zip(sizes.iter().rev().skip(1))
            .map(|(outer, inner)| outer / inner)
            .collect(),
    )
}

/// Gives the `matrix`es in `id` the axes of `batch`. Where they were only repeated, as for heads that
/// share their keys, the axis gets an extent of one.
fn in_batches(program: &mut Program, id: Id, batch: &[usize], matrix: [usize; 2]) -> Id {
    if program.steps[id].len() == matrix[0] * matrix[1] {
        return program.reshaped(id, &[&vec![1; batch.len()], &matrix[..]].concat());
    }
    let full = program.reshaped(id, &[batch, &matrix].concat());
    let view = View::of(program, full);
    let repeated = source(program, view.base);
    let forth = view.regrouping().filter(|forth| {
        let stages = forth.stages(&program.steps[repeated].shape);
        program.steps[repeated].len() < program.steps[full].len()
            && program.steps[repeated].shape.len() > 1
            && stages.is_some_and(|stages| stages.merged.ends_with(&matrix))
    });
    let Some(forth) = forth else { return full };
    let regrouped = forth.apply(program, repeated);
    program.reshaped(regrouped, &with_rank(&program.steps[regrouped].shape, batch.len() + 2))
}
