//! Arithmetic on one element of each input, as data that can be interpreted or compiled.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

/// A function of one number, as C defines it.
#[allow(missing_docs, reason = "the names say it all")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Negate,
    Abs,
    Exp,
    ExpMinusOne,
    Log,
    LogOnePlus,
    Sqrt,
    Tanh,
    Sin,
    Cos,
    Atan,
    Erf,
    Floor,
    RoundToEven,
}

/// A comparison gives one or zero. The least and the greatest are NaN if either term is.
#[allow(missing_docs, reason = "the names say it all")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Power,
    Least,
    Greatest,
    Less,
    Equal,
}

/// One operation. `T` names another node: in a [`Formula`], an earlier one by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node<T = usize> {
    /// An element of the input with this index.
    Input(usize),
    /// What the term with this index was folded to.
    Total(usize),
    /// The bits of an `f64`.
    Constant(u64),
    /// One of two independent multiples of 2⁻²⁴ below one. Inputs 0 and 1 are a generator's
    /// seed and counter, and input 2 is each element's position.
    Uniform(u32),
    /// A function of one.
    Unary(Unary, T),
    /// A function of two.
    Binary(Binary, T, T),
    /// The second if the first is not zero, and otherwise the third.
    Select([T; 3]),
}

impl<T> Node<T> {
    /// The same operation on other arguments.
    pub fn map<U>(self, mut rename: impl FnMut(T) -> U) -> Node<U> {
        match self {
            Self::Input(index) => Node::Input(index),
            Self::Total(index) => Node::Total(index),
            Self::Constant(bits) => Node::Constant(bits),
            Self::Uniform(which) => Node::Uniform(which),
            Self::Unary(function, a) => Node::Unary(function, rename(a)),
            Self::Binary(function, a, b) => Node::Binary(function, rename(a), rename(b)),
            Self::Select(parts) => Node::Select(parts.map(rename)),
        }
    }
}

impl Node {
    /// Its index among `nodes`, where it is added unless it is there already.
    pub fn join(self, nodes: &mut Vec<Self>) -> usize {
        nodes.iter().position(|known| *known == self).unwrap_or_else(|| {
            nodes.push(self);
            nodes.len() - 1
        })
    }
}

/// How the terms of a reduction are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fold {
    Sum,
    Product,
    Greatest,
    /// Of two terms, the pair whose first is greatest or NaN, and among those whose second is least.
    Best,
}

/// What a [`Formula`] is made of.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Parts {
    pub(super) name: &'static str,
    pub(super) inputs: usize,
    pub(super) nodes: Vec<Node>,
    pub(super) fold: Fold,
    /// Empty if nothing is reduced.
    pub(super) terms: Vec<usize>,
    pub(super) outputs: Vec<usize>,
    /// An integer input may be too large for `f32`.
    pub(super) reads_large_integers: bool,
}

/// Outputs from inputs, perhaps by way of a reduction. [`formulas`](super::formulas) has those of the
/// built-in ops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formula {
    /// Of the parts. Every submit looks its kernel up by this.
    hash: u64,
    parts: Arc<Parts>,
}

impl Formula {
    /// The most inputs of [`Formula::of_elements`].
    pub const MAX_INPUTS: usize = super::sweep::MAX_OPERANDS - 1;

    pub(super) fn new(parts: Parts) -> Self {
        let mut hasher = DefaultHasher::new();
        parts.hash(&mut hasher);
        Self { hash: hasher.finish(), parts: Arc::new(parts) }
    }

    /// One whose only output is the node `output`. It neither reduces nor draws.
    pub fn of_elements(inputs: usize, nodes: Vec<Node>, output: usize) -> Self {
        let is_plain = |node: &Node| match *node {
            Node::Input(index) => index < inputs,
            other => !matches!(other, Node::Total(_) | Node::Uniform(_)),
        };
        assert!(inputs <= Self::MAX_INPUTS && nodes.iter().all(is_plain));
        Self::new(Parts {
            name: "an expression",
            inputs,
            nodes,
            fold: Fold::Sum,
            terms: Vec::new(),
            outputs: vec![output],
            reads_large_integers: true,
        })
    }

    /// Whether it uses random numbers.
    pub(super) fn draws(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node, Node::Uniform(_)))
    }

    /// The nodes that `results` depend on and those themselves, in order and with their indices.
    pub(super) fn needed_for(&self, results: impl Iterator<Item = usize>) -> Vec<(usize, Node)> {
        let mut is_needed = vec![false; self.nodes.len()];
        results.for_each(|result| is_needed[result] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if is_needed[index] {
                node.map(|argument| is_needed[argument] = true);
            }
        }
        self.nodes.iter().copied().enumerate().filter(|&(index, _)| is_needed[index]).collect()
    }
}

impl Deref for Formula {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

impl Hash for Formula {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.hash);
    }
}
