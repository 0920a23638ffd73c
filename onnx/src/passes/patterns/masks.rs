//! Turns what a model does to its attention scores into one mask that is added to them.

use super::matching::{call, scalar};
use crate::element::ElementType;
use crate::ir::{Function, Id, Op, Program, Reduction};
use crate::passes::editing::with_rank;

/// A score that is replaced by this number or less gets no weight beside an ordinary score.
const MAX_FILL: f64 = -1e4;
/// What is added in place of such a replacement. In `f32` the sum is this number again, so a row that
/// is replaced as a whole still gets equal weights.
const ABSORBING: f64 = -1e30;
/// Beside other masks, a replacement must keep its own value, since that decides which keys win in a row
/// that is hidden as a whole. From here on, adding that value absorbs an ordinary score just as well.
const MAX_KEPT_FILL: f64 = -1e9;
/// The most elements of masks that the host reads for one program.
const MAX_ELEMENTS: usize = 1 << 25;
/// The most steps through which it follows a mask.
const MAX_STEPS: usize = 8;

/// The step `id` applied to scores of this `shape`, to which it broadcasts.
pub(super) struct Mask {
    pub(super) id: Id,
    pub(super) shape: Vec<usize>,
    pub(super) masking: Masking,
}

#[derive(Clone, Copy)]
pub(super) enum Masking {
    /// The mask times `scale` is added.
    Add { scale: f64 },
    /// A score is replaced by `value` where the mask equals `when`.
    Fill { when: bool, value: f64 },
}

/// The numbers with which `masks` replace scores, where those are finite.
fn finite_fills(masks: &[Mask]) -> impl Iterator<Item = f64> {
    masks.iter().filter_map(|mask| match mask.masking {
        Masking::Fill { value, .. } if value != f64::NEG_INFINITY => Some(value),
        _ => None,
    })
}

/// Whether all `masks` only replace scores, and with no more than one finite number.
fn have_one_fill(masks: &[Mask]) -> bool {
    masks.iter().all(|mask| matches!(mask.masking, Masking::Fill { .. }))
        && finite_fills(masks).all(|value| Some(value) == finite_fills(masks).next())
}

/// Whether one sum can stand for all `masks`.
pub(super) fn can_combine(masks: &[Mask]) -> bool {
    let limit = if have_one_fill(masks) { MAX_FILL } else { MAX_KEPT_FILL };
    finite_fills(masks).all(|value| value <= limit)
}

/// Adds the mask that does the work of all `masks`, for scores with these `batch` axes.
pub(super) fn combined(program: &mut Program, masks: &[Mask], batch: &[usize]) -> Option<Id> {
    masks.iter().fold(None, |earlier, mask| {
        let own = in_batches(program, mask, batch);
        let mut apply = |function, inputs: &[Result<Id, f64>]| {
            let inputs =
                inputs.iter().map(|it| it.unwrap_or_else(|number| program.number(own, number)));
            let inputs = Vec::from_iter(inputs);
            program.applied(own, function, &inputs, ElementType::F32)
        };
        Some(match mask.masking {
            Masking::Add { scale } => {
                let term = if scale == 1.0 {
                    own
                } else {
                    apply(Function::Multiply, &[Ok(own), Err(scale)])
                };
                earlier.map_or(term, |earlier| apply(Function::Add, &[Ok(earlier), Ok(term)]))
            }
            Masking::Fill { when, value } => {
                let value = if have_one_fill(masks) { value.min(ABSORBING) } else { value };
                let (fill, kept) = (Err(value), earlier.ok_or(0.0));
                apply(
                    Function::Select,
                    &if when { [Ok(own), fill, kept] } else { [Ok(own), kept, fill] },
                )
            }
        })
    })
}

/// Splits the mask's leading axes into those of `batch`.
fn in_batches(program: &mut Program, mask: &Mask, batch: &[usize]) -> Id {
    let (own, leading) =
        (with_rank(&program.steps[mask.id].shape, mask.shape.len()), mask.shape.len() - 2);
    let (mut shape, mut extents) = (Vec::new(), batch.iter());
    for (&full, &own) in mask.shape[..leading].iter().zip(&own) {
        let mut covered = 1;
        while let Some(&extent) = (covered < full).then(|| extents.next()).flatten() {
            covered *= extent;
            shape.push(if own == 1 { 1 } else { extent });
        }
    }
    let tensor = match program.steps[mask.id].op {
        Op::Number(_) => program.copied(mask.id, ElementType::F32),
        _ => mask.id,
    };
    program.reshaped(tensor, &[&shape, &own[leading..]].concat())
}

/// Adds the steps that make `attention` zero for each query whose scores `mask` hides completely. A
/// softmax gives NaN there, which PyTorch's exporters replace by zero.
pub(super) fn without_empty_rows(program: &mut Program, attention: Id, mask: Id) -> Id {
    let (mut shape, element) = (program.steps[mask].shape.clone(), program.steps[mask].element);
    let last = shape.len() - 1;
    shape[last] = 1;
    let greatest =
        program.add(attention, Op::Reduce(Reduction::Max, vec![last]), &[mask], element, &shape);
    let [hidden, zero] = [f64::NEG_INFINITY, 0.0].map(|number| program.number(attention, number));
    // The test is kept as a float, because a kernel that reads a boolean tensor computes in `f64`.
    let is_empty = program.applied(attention, Function::Equal, &[greatest, hidden], element);
    let element = program.steps[attention].element;
    program.applied(attention, Function::Select, &[is_empty, zero, attention], element)
}

/// Reads constant masks on the host, up to a total size.
#[derive(Default)]
pub(super) struct MaskReader {
    elements: usize,
}

impl MaskReader {
    /// Whether `mask` hides from each query exactly the keys after it.
    pub(super) fn is_causal(&mut self, program: &Program, mask: Id, matrix: [usize; 2]) -> bool {
        let is_expected = |(index, &number): (usize, &f64)| {
            let (query, key) = (index / matrix[1] % matrix[0], index % matrix[1]);
            if key <= query { number == 0.0 } else { number <= ABSORBING }
        };
        program.steps[mask].shape.ends_with(&matrix)
            && self
                .numbers(program, mask)
                .is_some_and(|all| all.iter().enumerate().all(is_expected))
    }

    pub(super) fn may_hide_a_row(&mut self, program: &Program, mask: Id) -> bool {
        let columns = program.steps[mask].shape.last().copied().unwrap_or(1);
        let is_hidden = |row: &[f64]| row.iter().all(|&number| number == f64::NEG_INFINITY);
        self.numbers(program, mask).is_none_or(|all| all.chunks(columns).any(is_hidden))
    }

    /// The elements of a known tensor, or of a choice between two numbers by one.
    fn numbers(&mut self, program: &Program, mut id: Id) -> Option<Vec<f64>> {
        let (len, mut choices) = (program.steps[id].len(), Vec::new());
        for _ in 0..MAX_STEPS {
            let step =
                Some(&program.steps[id]).filter(|step| step.is_constant && step.len() == len)?;
            if let Some(array) = step.known() {
                self.elements = self.elements.saturating_add(len);
                let choose = |test: f64, &[yes, no]: &[f64; 2]| if test != 0.0 { yes } else { no };
                let chosen = |number| choices.iter().rev().fold(number, choose);
                return (self.elements <= MAX_ELEMENTS)
                    .then(|| array.numbers().into_iter().map(chosen).collect());
            }
            id = match (&step.op, call(program, id, Function::Select)) {
                (Op::Reshape | Op::Apply(Function::Identity), _) => step.inputs[0],
                (_, Some([test, yes, no])) => {
                    choices.push([scalar(program, yes)?, scalar(program, no)?]);
                    test
                }
                _ => return None,
            };
        }
        None
    }
}
