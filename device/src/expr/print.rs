//! Writes expressions as CUDA C.

use super::{Binary, Node, Tuple};

impl<V> Tuple<V> {
    /// Returns statements that compute the expressions in the type `real`, which the kernel
    /// defines.
    ///
    /// `variable` returns the C expression for a variable. `destination(i)` returns where the `i`th
    /// result is stored, or `None` to discard it.
    pub(crate) fn to_cuda(
        &self,
        variable: impl Fn(&V) -> String,
        destination: impl Fn(usize) -> Option<String>,
    ) -> String {
        let nodes = self.nodes.iter().enumerate();
        let definitions =
            nodes.map(|(index, node)| format!("real n{index} = {};\n", print(node, &variable)));
        let stores = (self.results.iter().enumerate())
            .filter_map(|(index, node)| Some(format!("{} = n{node};\n", destination(index)?)));
        definitions.chain(stores).collect()
    }
}

fn print<V>(node: &Node<V>, variable: impl Fn(&V) -> String) -> String {
    match *node {
        Node::Variable(ref name) => variable(name),
        Node::Number(bits) => format!("__longlong_as_double({bits:#x}ull)"),
        Node::Unary(function, a) => format!("{}(n{a})", function.name()),
        Node::Binary(function, a, b) => match function {
            Binary::Add => format!("n{a} + n{b}"),
            Binary::Subtract => format!("n{a} - n{b}"),
            Binary::Multiply => format!("n{a} * n{b}"),
            Binary::Divide => format!("n{a} / n{b}"),
            Binary::Remainder => format!("fmod(n{a}, n{b})"),
            Binary::Power => format!("pow(n{a}, n{b})"),
            Binary::Min => format!("-maximum(-n{a}, -n{b})"),
            Binary::Max => format!("maximum(n{a}, n{b})"),
            Binary::Less => format!("n{a} < n{b}"),
            Binary::Equal => format!("n{a} == n{b}"),
        },
        Node::Select([test, yes, no]) => format!("n{test} != 0 ? n{yes} : n{no}"),
    }
}
