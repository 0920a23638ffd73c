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
    Select(test, yes, no) => test.select(yes, no);
}

impl Function {
    /// The function's value in `f64`, by the runtime's interpreter.
    pub(super) fn evaluate(self, arguments: impl IntoIterator<Item = f64>) -> f64 {
        let expression = self.apply(arguments.into_iter().map(Expr::from));
        expression.to_number().expect("all of its arguments are numbers")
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
