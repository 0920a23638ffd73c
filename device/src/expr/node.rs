//! The operations that an expression is made of.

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

impl Unary {
    /// Returns the function's name in CUDA C. The prelude of every kernel defines the functions
    /// that C lacks.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Negate => "neg",
            Self::Abs => "fabs",
            Self::Exp => "exp",
            Self::ExpMinusOne => "expm1",
            Self::Log => "log",
            Self::LogOnePlus => "log1p",
            Self::Sqrt => "sqrt",
            Self::Tanh => "tanh",
            Self::Sin => "sin",
            Self::Cos => "cos",
            Self::Atan => "atan",
            Self::Erf => "erf",
            Self::Floor => "floor",
            Self::RoundToEven => "rint",
        }
    }
}

/// A function of two numbers. A comparison gives one or zero. `Min` and `Max` give NaN if either
/// argument is NaN.
#[allow(missing_docs, reason = "the names say it all")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Power,
    Min,
    Max,
    Less,
    Equal,
    BitAnd,
    BitOr,
    BitXor,
    ShiftLeft,
    ShiftRight,
}

impl Binary {
    fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Subtract => "sub",
            Self::Multiply => "mul",
            Self::Divide => "div",
            Self::Remainder => "mod",
            Self::Power => "pow",
            Self::Min => "min",
            Self::Max => "max",
            Self::Less => "less",
            Self::Equal => "equal",
            Self::BitAnd => "and",
            Self::BitOr => "or",
            Self::BitXor => "xor",
            Self::ShiftLeft => "shl",
            Self::ShiftRight => "shr",
        }
    }
}

/// One step of an expression. `A` refers to an argument: inside an expression, it is the index of an
/// earlier node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node<V, A = usize> {
    /// A value that the expression's user supplies.
    Variable(V),
    /// The bits of an `f64`.
    Number(u64),
    /// A function of one argument.
    Unary(Unary, A),
    /// A function of two arguments.
    Binary(Binary, A, A),
    /// The second argument if the first is not zero, and otherwise the third.
    Select([A; 3]),
}

impl<V, A> Node<V, A> {
    /// Returns the same operation on other arguments.
    pub fn map_arguments<B>(self, mut replace: impl FnMut(A) -> B) -> Node<V, B> {
        match self {
            Self::Variable(variable) => Node::Variable(variable),
            Self::Number(bits) => Node::Number(bits),
            Self::Unary(function, a) => Node::Unary(function, replace(a)),
            Self::Binary(function, a, b) => Node::Binary(function, replace(a), replace(b)),
            Self::Select(arguments) => Node::Select(arguments.map(replace)),
        }
    }
}

impl<V> Node<V> {
    /// Returns the same node for any other type of variable, or the variable if the node is one.
    pub(super) fn as_operation<W>(&self) -> Result<Node<W>, &V> {
        match *self {
            Self::Variable(ref variable) => Err(variable),
            Self::Number(bits) => Ok(Node::Number(bits)),
            Self::Unary(function, a) => Ok(Node::Unary(function, a)),
            Self::Binary(function, a, b) => Ok(Node::Binary(function, a, b)),
            Self::Select(arguments) => Ok(Node::Select(arguments)),
        }
    }

    /// Returns a short word for use in a kernel's name, unless the node is a variable or a number.
    pub(super) fn operation_name(&self) -> Option<&'static str> {
        match *self {
            Self::Variable(_) | Self::Number(_) => None,
            Self::Unary(function, _) => Some(function.name()),
            Self::Binary(function, ..) => Some(function.name()),
            Self::Select(_) => Some("select"),
        }
    }
}

/// Returns for each node whether a discontinuous function depends on it. There the last bit
/// can decide the result, as in the floor of 6 / 3.
pub(super) fn feeds_a_step<V>(nodes: &[Node<V>]) -> Vec<bool> {
    let mut feeds = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        let Ok(operation) = node.as_operation::<()>() else { continue };
        match operation {
            Node::Unary(Unary::Floor | Unary::RoundToEven, _)
            | Node::Binary(
                Binary::Remainder
                | Binary::Less
                | Binary::Equal
                | Binary::Power
                | Binary::BitAnd
                | Binary::BitOr
                | Binary::BitXor
                | Binary::ShiftLeft
                | Binary::ShiftRight,
                ..,
            ) => {}
            _ if feeds[index] => {}
            Node::Select([test, ..]) => {
                feeds[test] = true;
                continue;
            }
            _ => continue,
        }
        operation.map_arguments(|argument| feeds[argument] = true);
    }
    feeds
}
