//! Element-wise functions, and formulas of several. The runtime's [`Expr`] gives them their meaning,
//! on a device and on the host alike.

use gpulanes::ops::Expr;

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($argument:ident),*) => $expression:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Function {
            $($(#[$doc])* $name,)*
        }

        impl Function {
            fn apply(self, mut arguments: impl Iterator<Item = Expr>) -> Expr {
                match self {
                    $(Self::$name => {
                        $(let $argument = arguments.next().expect("the builder passes every argument");)*
                        $expression
                    })*
                }
            }
        }
    };
}

functions! {
    /// Broadcasts or converts. When it is fused, it need not round to the new type.
    Identity(x) => x;
    /// A cast that the model asks for, which must round to the new type.
    Convert(x) => x;
    Negate(x) => -x;
    Abs(x) => x.abs();
    Exp(x) => x.exp();
    ExpMinusOne(x) => x.exp_m1();
    Log(x) => x.ln();
    LogOnePlus(x) => x.ln_1p();
    Sqrt(x) => x.sqrt();
    Tanh(x) => x.tanh();
    Sin(x) => x.sin();
    Cos(x) => x.cos();
    Atan(x) => x.atan();
    Erf(x) => x.erf();
    Floor(x) => x.floor();
    Round(x) => x.round_ties_even();
    Relu(x) => x.max(0.0);
    Add(a, b) => a + b;
    Subtract(a, b) => a - b;
    Multiply(a, b) => a * b;
    Divide(a, b) => a / b;
    Remainder(a, b) => a % b;
    Power(a, b) => a.pow(b);
    Min(a, b) => a.min(b);
    Max(a, b) => a.max(b);
    Less(a, b) => a.less(b);
    Equal(a, b) => a.equals(b);
    BitAnd(a, b) => a & b;
    BitOr(a, b) => a | b;
    BitXor(a, b) => a ^ b;
    ShiftLeft(a, b) => a << b;
    ShiftRight(a, b) => a >> b;
    Select(test, yes, no) => test.select(yes, no);
}

impl Function {
    /// The function's value in `f64`, by the runtime's interpreter.
    pub(super) fn evaluate(self, arguments: impl IntoIterator<Item = f64>) -> f64 {
        let expression = self.apply(arguments.into_iter().map(Expr::from));
        expression.to_number().expect("all of its arguments are numbers")
    }

    /// Whether the runtime computes it exactly if its arguments and its result are integers.
    pub(crate) fn takes_integers(self) -> bool {
        self.evaluate_integers(&[1; 3]).is_some()
    }

    /// The function's exact value, of which the lowest 64 bits are right. The arguments have at most 64 bits.
    pub(super) fn evaluate_integers(self, arguments: &[i128]) -> Option<i128> {
        let [a, b, c] = [0, 1, 2].map(|index| arguments.get(index).copied().unwrap_or(0));
        let shift = (b as u64).min(64);
        Some(match self {
            Self::Identity | Self::Convert | Self::Floor | Self::Round => a,
            Self::Negate => -a,
            Self::Abs => a.abs(),
            Self::Relu => a.max(0),
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a.wrapping_mul(b),
            Self::Divide => a.checked_div(b).unwrap_or((a as f64 / 0.0) as i64 as i128),
            Self::Remainder => a.checked_rem(b).unwrap_or(0),
            Self::Power if b < 0 && a.abs() != 1 => (a as f64).powi(-1) as i64 as i128,
            Self::Power => (0..64).rev().fold(1i128, |result, bit| {
                result.wrapping_mul(result).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
            }),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Less => (a < b).into(),
            Self::Equal => (a == b).into(),
            Self::BitAnd => a & b,
            Self::BitOr => a | b,
            Self::BitXor => a ^ b,
            Self::ShiftLeft => a << shift,
            Self::ShiftRight => a >> shift,
            Self::Select => {
                if a != 0 {
                    b
                } else {
                    c
                }
            }
            _ => return None,
        })
    }
}

/// One part of a [`Formula`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Term {
    /// In an epilogue, the layer's result with any bias and residual. In a prologue, the layer's input.
    Accumulator,
    /// The step's input with this index.
    Operand(usize),
    Number(f64),
    /// A function of the earlier terms with these indices.
    Call(Function, Vec<usize>),
}

/// Element-wise arithmetic on a step's inputs. The last term is the result.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Formula {
    pub(crate) terms: Vec<Term>,
}

impl Formula {
    /// The epilogue that applies `function` to the accumulator.
    pub(crate) fn epilogue(function: Function) -> Self {
        Self { terms: vec![Term::Accumulator, Term::Call(function, vec![0])] }
    }

    /// Builds the expression. `variable` is called for each operand and for the accumulator.
    pub(crate) fn to_expr(&self, variable: impl Fn(&Term) -> Expr) -> Expr {
        let mut results = Vec::<Expr>::new();
        for term in &self.terms {
            results.push(match term {
                Term::Accumulator | Term::Operand(_) => variable(term),
                Term::Number(number) => (*number).into(),
                Term::Call(function, arguments) => {
                    function.apply(arguments.iter().map(|&earlier| results[earlier].clone()))
                }
            });
        }
        results.pop().expect("a formula has a result")
    }
}
