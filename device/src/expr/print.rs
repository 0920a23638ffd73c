//! Writes expressions as CUDA C.

use super::node::feeds_a_step;
use super::{Binary, Node, Tuple, Unary};

/// How exact the printed functions have to be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Accuracy {
    Full,
    /// The results are rounded to 16 bits, so the `fast_` functions of `common.cuh` are enough.
    SixteenBits,
    /// The type `real` is an integer of 64 bits, and the expressions keep integers.
    Integers,
}

impl<V> Tuple<V> {
    /// Returns statements that compute the expressions in the type `real`, which the kernel
    /// defines.
    ///
    /// `variable` returns the C expression for a variable. `destination(i)` returns where the `i`th
    /// result is stored, or `None` to discard it.
    pub(crate) fn to_cuda(
        &self,
        accuracy: Accuracy,
        variable: impl Fn(&V) -> String,
        destination: impl Fn(usize) -> Option<String>,
    ) -> String {
        let must_be_exact = feeds_a_step(&self.nodes);
        let definitions = self.nodes.iter().enumerate().map(|(index, node)| {
            let may_be_fast = accuracy == Accuracy::SixteenBits && !must_be_exact[index];
            let special = match accuracy {
                Accuracy::Integers => print_for_integers(node),
                _ => may_be_fast.then(|| self.print_fast(node)).flatten(),
            };
            format!("real n{index} = {};\n", special.unwrap_or_else(|| print(node, &variable)))
        });
        let stores = (self.results.iter().enumerate())
            .filter_map(|(index, node)| Some(format!("{} = n{node};\n", destination(index)?)));
        definitions.chain(stores).collect()
    }

    /// Returns roughly how many instructions the expressions take in 16 bits.
    pub(crate) fn instructions(&self) -> usize {
        let instructions = |node: &Node<V>| match node {
            Node::Variable(_) | Node::Number(_) | Node::Unary(Unary::Negate | Unary::Abs, _) => 0,
            Node::Unary(Unary::Exp, _) | Node::Binary(Binary::Divide, ..) => 4,
            Node::Unary(..) | Node::Binary(Binary::Power | Binary::Remainder, ..) => 12,
            Node::Binary(..) | Node::Select(_) => 1,
        };
        self.nodes.iter().map(instructions).sum()
    }

    /// Returns the approximate form of `node`, if it has one.
    fn print_fast(&self, node: &Node<V>) -> Option<String> {
        Some(match *node {
            Node::Unary(Unary::Exp, a) => format!("fast_exp(n{a})"),
            Node::Unary(Unary::Erf, a) => format!("fast_erf(n{a})"),
            Node::Binary(Binary::Max, a, b) => format!("fast_maximum(n{a}, n{b})"),
            Node::Binary(Binary::Min, a, b) => format!("-fast_maximum(-n{a}, -n{b})"),
            Node::Binary(Binary::Divide, a, b) => match self.as_one_plus_exp(b) {
                Some(exponent) => format!("n{a} * fast_logistic(n{exponent})"),
                None => format!("fast_divide(n{a}, n{b})"),
            },
            _ => return None,
        })
    }

    /// Returns `x` if the node is `1 + exp(x)`, the denominator of a sigmoid.
    fn as_one_plus_exp(&self, node: usize) -> Option<usize> {
        let Node::Binary(Binary::Add, a, b) = self.nodes[node] else { return None };
        [(a, b), (b, a)].into_iter().find_map(|(a, b)| match (&self.nodes[a], &self.nodes[b]) {
            (&Node::Number(one), &Node::Unary(Unary::Exp, x)) if one == 1f64.to_bits() => Some(x),
            _ => None,
        })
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
            Binary::BitAnd => format!("bits_of(n{a}) & bits_of(n{b})"),
            Binary::BitOr => format!("bits_of(n{a}) | bits_of(n{b})"),
            Binary::BitXor => format!("bits_of(n{a}) ^ bits_of(n{b})"),
            Binary::ShiftLeft => format!("shift_left(n{a}, n{b})"),
            Binary::ShiftRight => format!("shift_right(n{a}, n{b})"),
        },
        Node::Select([test, yes, no]) => format!("n{test} != 0 ? n{yes} : n{no}"),
    }
}

/// Returns the form of `node` for integers, if that is another. A signed overflow is undefined in C, so what may
/// wrap is unsigned.
fn print_for_integers<V>(node: &Node<V>) -> Option<String> {
    Some(match *node {
        Node::Number(bits) => format!("{:#x}ull", f64::from_bits(bits) as i64),
        Node::Unary(Unary::Negate, a) => format!("0 - (u64)n{a}"),
        Node::Unary(Unary::Abs, a) => format!("n{a} > 0 ? n{a} : 0 - (u64)n{a}"),
        Node::Unary(_, a) => format!("n{a}"),
        Node::Binary(Binary::Add, a, b) => format!("(u64)n{a} + n{b}"),
        Node::Binary(Binary::Subtract, a, b) => format!("(u64)n{a} - n{b}"),
        Node::Binary(Binary::Multiply, a, b) => format!("(u64)n{a} * n{b}"),
        Node::Binary(Binary::Divide, a, b) => format!("whole_quotient(n{a}, n{b})"),
        Node::Binary(Binary::Remainder, a, b) => format!("whole_remainder(n{a}, n{b})"),
        Node::Binary(Binary::Power, a, b) => format!("whole_power(n{a}, n{b})"),
        Node::Binary(Binary::Min, a, b) => format!("min(n{a}, n{b})"),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::super::Expr;
    use super::*;

    fn fast_calls(expression: Expr<char>) -> Vec<String> {
        let code =
            Tuple::new([expression]).to_cuda(Accuracy::SixteenBits, char::to_string, |_| None);
        code.split("fast_")
            .skip(1)
            .flat_map(|call| call.split('(').next())
            .map(Into::into)
            .collect()
    }

    #[test]
    fn what_feeds_a_discontinuous_function_stays_exact() {
        let x = Expr::variable('x');
        assert_eq!(fast_calls(&x / (1.0 + x.negated().exp())), ["exp", "logistic"]);
        assert_eq!(fast_calls((&x / 3.0 + 1.0).less(2.0).select(x.exp(), 0.0)), ["exp"]);
        assert!(fast_calls(Expr::apply(Node::Unary(Unary::Floor, x / 3.0))).is_empty());
    }
}
