//! What the host does for a node that is in no graph.

#[derive(Clone)]
pub(crate) enum Control {
    If,
    Loop,
    /// The directions of the scanned inputs, which come last, and those of the scanned outputs.
    Scan([Vec<Direction>; 2]),
    Sequence(SequenceOp),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Direction {
    pub(crate) axis: i64,
    pub(crate) is_reversed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SequenceOp {
    At,
    Concat {
        axis: i64,
        is_new_axis: bool,
    },
    Construct,
    Erase,
    /// An `Identity` of a sequence.
    Identity,
    Insert,
    Length,
    Split {
        axis: i64,
        keeps_axis: bool,
    },
}
