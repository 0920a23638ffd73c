//! The position of each value and gradient among the operands of a forward or backward task.

use super::{Purpose, Rnn, Role};

/// Returns whether the backward tasks read the forward task's operand in `role` again.
pub fn retains(rnn: &Rnn, role: Role) -> bool {
    role <= Role::Output && rnn.position(role).is_some() && !rnn.accumulates(role)
}

/// Indices into a task's operands. An index is `None` if the task has no such operand.
pub(super) struct OperandIndices {
    /// The values, by role.
    pub(super) values: [Option<usize>; 7],
    /// The gradients, by role.
    pub(super) gradients: [Option<usize>; 7],
    pub(super) reserve: Option<usize>,
    pub(super) dropout: Option<usize>,
}

impl OperandIndices {
    pub(super) fn of_forward(rnn: &Rnn) -> Self {
        let values = Role::ALL.map(|role| rnn.position(role));
        let reserve = (rnn.purpose != Purpose::Inference).then(|| values.iter().flatten().count());
        let dropout = rnn.dropout().and(reserve).map(|reserve| reserve + 1);
        Self { values, gradients: [None; 7], reserve, dropout }
    }

    pub(super) fn of_backward(rnn: &Rnn, gradients: [bool; 7]) -> Self {
        let mut counter = 0..;
        let mut next_index = |is_present: bool| if is_present { counter.next() } else { None };
        let values = Role::ALL.map(|role| next_index(retains(rnn, role)));
        let reserve = next_index(true);
        Self { values, reserve, gradients: gradients.map(next_index), dropout: None }
    }
}
