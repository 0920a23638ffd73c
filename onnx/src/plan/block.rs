//! What a network is cut into.

use std::sync::Arc;

use crate::file::ValueId;
use crate::operators::{Control, Piece};

pub(crate) enum Plan {
    /// The model is one graph.
    Whole(Arc<Piece>),
    /// The model's body, and the values that it reads but is not given, which are constants.
    Cut(Block, Vec<ValueId>),
}

/// The model's own graph or a node's body, as instructions.
pub(crate) struct Block {
    pub(crate) inputs: Vec<ValueId>,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) outputs: Vec<ValueId>,
    /// The block's own values that are left after its last instruction.
    pub(crate) left_over: Vec<ValueId>,
}

pub(crate) struct Instruction {
    pub(crate) action: Action,
    /// The block's values that no later instruction reads.
    pub(crate) last_reads: Vec<ValueId>,
}

pub(crate) enum Action {
    Piece(Arc<Piece>),
    /// The node with this index, and its bodies.
    Control(usize, Control, Vec<Block>),
}

impl Block {
    pub(super) fn for_each_piece(&self, visit: &mut impl FnMut(&Piece)) {
        for instruction in &self.instructions {
            match &instruction.action {
                Action::Piece(piece) => visit(piece),
                Action::Control(.., bodies) => {
                    bodies.iter().for_each(|it| it.for_each_piece(visit))
                }
            }
        }
    }
}
