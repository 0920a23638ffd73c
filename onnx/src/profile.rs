//! Where a model's time goes.

use gpulanes::TaskProfile;

/// One task of a model's graph, with the nodes whose work it does. See
/// [`Model::profile`](crate::Model::profile).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProfiledTask {
    /// The task's op, algorithm, kernels and time.
    pub task: TaskProfile,
    /// The nodes in the order in which they run. A task that fuses several lists them all, and one
    /// that only converts an input or an output lists none.
    pub nodes: Vec<NodeName>,
}

/// A node, as its model names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct NodeName {
    /// The node's name, or that of its first output if it has none. It can be any text.
    pub name: String,
    /// The node's operator, such as `Conv`.
    pub operator: String,
}
