//! Works out, from the outputs back, the order in which each step's readers would like to find it.

use gpulanes::Layout;

use crate::ir::{Conv, Op, Program, Step};
use crate::passes::strides::{dense, inverse, layout_order, order_of, permuted, reshaped};

/// A grouped convolution with fewer input channels than this in each group reads the taps of
/// neighbouring filters together.
const MIN_CHANNELS_FOR_TENSOR_CORES: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct Preference {
    pub(super) order: Vec<usize>,
    /// For each axis, whether a reader needs a copy unless the same axis as in `order` comes next
    /// inside it. For the innermost axis that means that it must stay innermost.
    is_required: Vec<bool>,
}

impl Preference {
    fn required(order: Vec<usize>) -> Self {
        Self { is_required: vec![true; order.len()], order }
    }

    fn optional(order: Vec<usize>) -> Self {
        Self { is_required: vec![false; order.len()], order }
    }

    pub(super) fn is_met_by(&self, shape: &[usize], order: &[usize]) -> bool {
        let next_inside = |order: &[usize], axis| {
            order.iter().copied().skip_while(|&it| it != axis).skip(1).find(|&it| shape[it] > 1)
        };
        (0..shape.len())
            .filter(|&axis| self.is_required[axis] && shape[axis] > 1)
            .all(|axis| next_inside(order, axis) == next_inside(&self.order, axis))
    }

    fn strength(&self) -> usize {
        self.is_required.iter().filter(|&&is_required| is_required).count()
    }
}

pub(super) fn preferences(program: &Program) -> Vec<Option<Preference>> {
    let mut preferences = vec![None::<Preference>; program.steps.len()];
    for (id, step) in program.steps.iter().enumerate().rev() {
        for (position, &input) in step.inputs.iter().enumerate() {
            let new = for_input(program, step, position, preferences[id].as_ref());
            let strength = |it: &Option<Preference>| it.as_ref().map(Preference::strength);
            if strength(&new) >= strength(&preferences[input]) {
                preferences[input] = new;
            }
        }
    }
    preferences
}

/// What `step` prefers for its input at `position`, given what its `own` readers prefer.
fn for_input(
    program: &Program,
    step: &Step,
    position: usize,
    own: Option<&Preference>,
) -> Option<Preference> {
    let input = &program.steps[step.inputs[position]];
    let (rank, has_same_rank) = (input.shape.len(), input.shape.len() == step.shape.len());
    let row_major = layout_order(Layout::RowMajor, rank);
    match step.op {
        Op::Reshape => before_reshape(&input.shape, &step.shape, own),
        Op::Permute(ref axes) => own.map(|own| Preference {
            order: permuted(axes, &own.order),
            is_required: permuted(&own.is_required, &inverse(axes)),
        }),
        Op::Slice { axis, .. } => own.cloned().map(|mut own| {
            if step.shape[axis] == 1 {
                own.order.sort_by_key(|&other| other != axis);
                own.is_required[axis] = false;
            }
            own
        }),
        Op::Concat(_) => own.cloned(),
        Op::Conv(ref conv) if has_same_rank => {
            let layout = program.settings.conv_layout(step.element);
            let mut order = layout_order(layout, rank);
            if position == 1 && layout == Layout::ChannelsLast && is_depthwise(conv, &input.shape) {
                order.rotate_left(1);
            }
            let is_required = position <= 1 || conv.residual() == Some(position);
            Some(if is_required {
                Preference::required(order)
            } else {
                Preference::optional(order)
            })
        }
        Op::Linear { .. } if position <= 1 && step.element.is_half() => {
            Some(Preference::required(row_major))
        }
        Op::Attention(_) if position <= 2 => {
            let is_required = (0..rank).map(|axis| axis == rank - 1).collect();
            Some(Preference { order: row_major, is_required })
        }
        Op::Linear { .. } | Op::Product { .. } | Op::Rnn { .. } => {
            Some(Preference::optional(row_major))
        }
        _ => own.filter(|_| has_same_rank).map(|own| Preference::optional(own.order.clone())),
    }
}

fn is_depthwise(conv: &Conv, filter: &[usize]) -> bool {
    conv.groups > 1
        && conv.output_padding.is_none()
        && filter.len() <= 4
        && filter[1] < MIN_CHANNELS_FOR_TENSOR_CORES
}

/// What a reshape prefers for its input. It is a view only if the axes that it merges are neighbours.
fn before_reshape(from: &[usize], to: &[usize], own: Option<&Preference>) -> Option<Preference> {
    let order = own.map_or_else(|| Vec::from_iter(0..to.len()), |own| own.order.clone());
    let after = dense(to, &order);
    let before = reshaped(to, &after, from)?;
    let is_required = |axis: usize| {
        let ends_with_it = (0..to.len()).find(|&it| to[it] > 1 && after[it] == before[axis]);
        from[axis] > 1 && ends_with_it.is_none_or(|it| own.is_some_and(|own| own.is_required[it]))
    };
    let is_required = (0..from.len()).map(is_required).collect();
    let preference = Preference { order: order_of(from, &before), is_required };
    (own.is_some() || preference.strength() > 0).then_some(preference)
}
