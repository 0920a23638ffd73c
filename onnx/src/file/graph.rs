//! A model's nodes and values, as its file gives them but with numbers in place of names.

use std::collections::HashMap;

use crate::array::Array;
use crate::error::Problem;
use crate::metadata::Metadata;
use crate::port::Port;

/// The number of a value, which is unique among all bodies of a model.
pub(crate) type ValueId = usize;

#[derive(Default)]
pub(crate) struct Graph {
    /// The version of ONNX's own operator set.
    pub(crate) opset: i64,
    pub(crate) metadata: Metadata,
    /// The ports of the inputs and the outputs of `body`.
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    /// The inputs that have an initializer, and so are constants unless a run feeds them.
    pub(crate) optional_inputs: Vec<(Port, ValueId)>,
    pub(crate) constants: HashMap<ValueId, Array>,
    /// The nodes of all bodies. Once the graph is sorted, none is dead, and each comes after those whose
    /// outputs it reads and after those of its own bodies.
    pub(crate) nodes: Vec<Node>,
    pub(crate) body: Body,
    pub(crate) value_count: usize,
    pub(crate) unsupported: Vec<Unsupported>,
}

/// An input, an output or a constant that is not supported.
pub(crate) struct Unsupported {
    /// A constant has its number, because it matters only if something reads it.
    pub(crate) value: Option<ValueId>,
    pub(crate) label: String,
    pub(crate) reason: String,
}

/// The model's own graph, a branch of an `If`, or the body of a loop. Its nodes may also read the values of
/// the bodies around it.
#[derive(Clone, Default)]
pub(crate) struct Body {
    pub(crate) inputs: Vec<ValueId>,
    /// The indices of its nodes. Once the graph is sorted, each comes after those whose outputs it reads.
    pub(crate) nodes: Vec<usize>,
    pub(crate) outputs: Vec<ValueId>,
    /// The declared rank of each input, or zero if it has none.
    pub(crate) input_ranks: Vec<usize>,
    /// What an inner body declares of each output, if it declares a type that is supported.
    pub(crate) declared: Vec<Option<Port>>,
}

#[derive(Clone, Default)]
pub(crate) struct Node {
    /// The node's name in the file, or that of its first output if it has none.
    pub(crate) name: String,
    /// The description of the node in error messages.
    pub(crate) label: String,
    /// The operator's name, which starts with its domain unless that is ONNX's own.
    pub(crate) operator: String,
    /// The version of ONNX's own operator set, which a function may choose for its nodes.
    pub(crate) opset: i64,
    pub(crate) attributes: HashMap<String, Attribute>,
    /// Why the attributes could not be read. If the operator is unknown too, only that is reported.
    pub(crate) problem: Option<Problem>,
    pub(crate) inputs: Vec<Option<ValueId>>,
    /// Once the graph is sorted, an output that nothing reads is `None`.
    pub(crate) outputs: Vec<Option<ValueId>>,
    /// How many outputs have a name in the file.
    pub(crate) named_outputs: usize,
    /// The `then_branch` and the `else_branch` of an `If`, or the `body` of a `Loop` or a `Scan`.
    pub(crate) bodies: Vec<Body>,
}

/// The value of a node's attribute. A single value is stored as a list of one.
#[derive(Clone)]
pub(crate) enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Tensor(Array),
}
