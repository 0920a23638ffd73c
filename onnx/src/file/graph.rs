//! A model's nodes and values, as its file gives them but with numbers in place of names.

use std::collections::HashMap;

use crate::array::Array;
use crate::error::Problem;
use crate::metadata::Metadata;
use crate::port::Port;

/// The number of a value. The inputs come first, then the constants and the nodes' outputs.
pub(crate) type ValueId = usize;

#[derive(Default)]
pub(crate) struct Graph {
    /// The version of ONNX's own operator set.
    pub(crate) opset: i64,
    pub(crate) metadata: Metadata,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<(Port, ValueId)>,
    pub(crate) constants: Vec<(ValueId, Array)>,
    /// Once the graph is sorted, no node is dead and each comes after those whose outputs it reads.
    pub(crate) nodes: Vec<Node>,
    pub(crate) value_count: usize,
    /// A line for each unsupported input, output or constant. A constant has its number too,
    /// because it matters only if something reads it.
    pub(crate) unsupported: Vec<(Option<ValueId>, String)>,
}

/// The nodes inside the branches of an `If` are listed like any others. The inputs of the `If`
/// itself are its condition, and then the outputs of each branch.
pub(crate) struct Node {
    /// The node's name in the file, or that of its first output if it has none.
    pub(crate) name: String,
    /// The description of the node in error messages.
    pub(crate) label: String,
    /// The operator's name, which starts with its domain unless that is ONNX's own.
    pub(crate) operator: String,
    pub(crate) attributes: HashMap<String, Attribute>,
    /// Why the attributes could not be read. If the operator is unknown too, only that is reported.
    pub(crate) problem: Option<Problem>,
    pub(crate) inputs: Vec<Option<ValueId>>,
    /// Once the graph is sorted, an output that nothing reads is `None`.
    pub(crate) outputs: Vec<Option<ValueId>>,
}

/// The value of a node's attribute. A single value is stored as a list of one.
pub(crate) enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Tensor(Array),
}
