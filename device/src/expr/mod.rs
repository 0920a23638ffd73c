//! The one element-wise expression type, with its interpreter for the CPU and its printer for CUDA.
//!
//! Users' expressions, the formulas of the built-in ops and the epilogues of convolutions and matrix
//! products are all an [`Expr`]. They differ only in what a variable stands for, which is the type
//! parameter: a tensor, or the index of an operand.

mod integer;
mod interpret;
mod node;
mod notation;
mod print;

pub(crate) use integer::is_whole;
pub(crate) use interpret::{Number, maximum, rounded};
pub use node::{Binary, Node, Unary};
pub(crate) use print::Accuracy;

/// The maximum number of distinct variables, numbers and operations in one expression.
pub const MAX_NODES: usize = 256;

/// Arithmetic on variables of the type `V`. A part that occurs twice is stored and computed once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expr<V> {
    /// Each node follows its arguments, and the last is the result. Once there are more than
    /// [`MAX_NODES`], no more are added, so building a huge expression stays cheap.
    nodes: Vec<Node<V>>,
}

impl<V: PartialEq> Expr<V> {
    /// The value of one variable.
    pub fn variable(variable: V) -> Self {
        Self { nodes: vec![Node::Variable(variable)] }
    }

    /// Applies `operation` to its arguments.
    pub fn apply(operation: Node<V, Self>) -> Self {
        let mut nodes = Vec::new();
        let last = operation.map_arguments(|argument| merge(&mut nodes, argument, MAX_NODES));
        if nodes.len() <= MAX_NODES {
            nodes.push(last);
        }
        Self { nodes }
    }

    /// Returns whether the expression has more than [`MAX_NODES`] nodes. Such an expression is
    /// incomplete and must be refused.
    pub fn is_too_large(&self) -> bool {
        self.nodes.len() > MAX_NODES
    }

    /// Returns the expression's distinct variables, in the order of their first use.
    pub fn variables(&self) -> impl Iterator<Item = &V> {
        variables(&self.nodes)
    }

    /// Replaces each variable by an expression, which may have variables of another type.
    pub fn substitute<W: PartialEq>(&self, mut replace: impl FnMut(&V) -> Expr<W>) -> Expr<W> {
        let (mut nodes, mut indices) = (Vec::new(), Vec::new());
        for node in &self.nodes {
            indices.push(match node.as_operation() {
                Ok(operation) => intern(&mut nodes, operation.map_arguments(|at| indices[at])),
                Err(variable) => merge(&mut nodes, replace(variable), usize::MAX),
            });
        }
        // Every node is an argument of a later one, so the result is still the last.
        Expr { nodes }
    }

    /// Replaces numbers by variables, and returns the numbers. `variable(i)` names the `i`th of them.
    ///
    /// Expressions that differ only in their numbers then share one kernel. Zero, one, minus one and
    /// exponents stay, because the compiler makes much shorter code when it knows those.
    pub fn extract_numbers(mut self, variable: impl Fn(usize) -> V) -> (Self, Vec<f64>) {
        let exponent = |node: &Node<V>| match *node {
            Node::Binary(Binary::Power, _, exponent) => Some(exponent),
            _ => None,
        };
        let exponents: Vec<_> = self.nodes.iter().filter_map(exponent).collect();
        let mut numbers = Vec::new();
        for (index, node) in self.nodes.iter_mut().enumerate() {
            let Node::Number(bits) = *node else { continue };
            let number = f64::from_bits(bits);
            if ![0.0, 1.0, -1.0].contains(&number) && !exponents.contains(&index) {
                *node = Node::Variable(variable(numbers.len()));
                numbers.push(number);
            }
        }
        (self, numbers)
    }

    /// Returns the names of the expression's distinct operations, in the order in which they are
    /// computed.
    pub(crate) fn operation_names(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        for name in self.nodes.iter().filter_map(Node::operation_name) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }
}

impl<V> From<f64> for Expr<V> {
    fn from(number: f64) -> Self {
        Self { nodes: vec![Node::Number(number.to_bits())] }
    }
}

/// Several expressions that are computed together, and so share their common parts.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tuple<V> {
    nodes: Vec<Node<V>>,
    /// The node of each expression's result.
    results: Vec<usize>,
}

impl<V: PartialEq> Tuple<V> {
    pub(crate) fn new(expressions: impl IntoIterator<Item = Expr<V>>) -> Self {
        let mut nodes = Vec::new();
        let add = |expression| merge(&mut nodes, expression, usize::MAX);
        let results = expressions.into_iter().map(add).collect();
        Self { nodes, results }
    }

    /// The number of expressions.
    pub(crate) fn len(&self) -> usize {
        self.results.len()
    }

    /// The number of distinct variables, numbers and operations.
    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The distinct variables of all the expressions.
    pub(crate) fn variables(&self) -> impl Iterator<Item = &V> {
        variables(&self.nodes)
    }
}

fn variables<V>(nodes: &[Node<V>]) -> impl Iterator<Item = &V> {
    nodes.iter().filter_map(|node| match node {
        Node::Variable(variable) => Some(variable),
        _ => None,
    })
}

/// Adds the nodes of `other` that `nodes` lacks, and returns the index of its result. It stops early
/// once there are more than `limit` nodes.
fn merge<V: PartialEq>(nodes: &mut Vec<Node<V>>, other: Expr<V>, limit: usize) -> usize {
    if nodes.is_empty() || other.nodes.len() > limit {
        *nodes = other.nodes;
        return nodes.len() - 1;
    }
    let mut indices = Vec::new();
    for node in other.nodes {
        if nodes.len() > limit {
            return 0;
        }
        indices.push(intern(nodes, node.map_arguments(|argument| indices[argument])));
    }
    indices[indices.len() - 1]
}

/// Returns the index of `node` among `nodes`, to which it is added unless it is there already.
fn intern<V: PartialEq>(nodes: &mut Vec<Node<V>>, node: Node<V>) -> usize {
    nodes.iter().position(|known| *known == node).unwrap_or_else(|| {
        nodes.push(node);
        nodes.len() - 1
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(expression: Expr<char>, x: f64) -> f64 {
        Tuple::new([expression]).evaluate::<f64>(1, true, |_| vec![x])[0][0]
    }

    #[test]
    fn substitution_composes_and_shares_equal_parts() {
        let [x, y] = ['x', 'y'].map(Expr::variable);
        let composed = (&x * &y + 1.0).substitute(|_| &x + 1.0);
        assert_eq!(composed.nodes.len(), 5);
        assert_eq!(value(composed, 2.0), 10.0);
    }

    #[test]
    fn expressions_that_differ_in_their_numbers_share_a_form() {
        let form = |scale: f64, shift: f64| {
            let x = Expr::variable(usize::MAX);
            (x.pow(2.0) * scale + shift).max(0.0).extract_numbers(|index| index)
        };
        let ((first, numbers), (second, _)) = (form(0.5, 3.0), form(7.0, -4.0));
        assert_eq!((first, numbers), (second, vec![0.5, 3.0]));
    }

    #[test]
    fn a_tuple_may_repeat_a_result() {
        let x = Expr::variable('x');
        let values =
            Tuple::new([&x + 1.0, x.clone(), x]).evaluate::<f64>(2, true, |_| vec![1.0, 2.0]);
        assert_eq!(values, [[2.0, 3.0], [1.0, 2.0], [1.0, 2.0]]);
    }
}
