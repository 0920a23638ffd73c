//! The functions of single elements, each once for the host and once for a device.

use gpulanes::ops::Expr;

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($argument:ident),*) => $on_host:expr, $on_device:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Function {
            $($(#[$doc])* $name,)*
        }

        impl Function {
            pub(super) fn of_numbers(self, mut arguments: impl Iterator<Item = f64>) -> f64 {
                match self {
                    $(Self::$name => {
                        $(let $argument = arguments.next().expect("the builder gave it all");)*
                        $on_host
                    })*
                }
            }

            pub(crate) fn of_expressions(self, mut arguments: impl Iterator<Item = Expr>) -> Expr {
                match self {
                    $(Self::$name => {
                        $(let $argument = arguments.next().expect("the builder gave it all");)*
                        $on_device
                    })*
                }
            }
        }
    };
}

fn greatest(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

functions! {
    /// Changes the shape or the type, and need not round.
    Identity(x) => x, x;
    /// A cast that the model asks for, so it does round.
    Convert(x) => x, x;
    Negate(x) => -x, -x;
    Abs(x) => x.abs(), x.abs();
    Exp(x) => x.exp(), x.exp();
    ExpMinusOne(x) => x.exp_m1(), x.exp_m1();
    Log(x) => x.ln(), x.ln();
    LogOnePlus(x) => x.ln_1p(), x.ln_1p();
    Sqrt(x) => x.sqrt(), x.sqrt();
    Tanh(x) => x.tanh(), x.tanh();
    Sin(x) => x.sin(), x.sin();
    Cos(x) => x.cos(), x.cos();
    Atan(x) => x.atan(), x.atan();
    Erf(x) => libm::erf(x), x.erf();
    Floor(x) => x.floor(), x.floor();
    Round(x) => x.round_ties_even(), x.round_ties_even();
    Relu(x) => greatest(x, 0.0), x.max(0.0);
    Add(a, b) => a + b, a + b;
    Subtract(a, b) => a - b, a - b;
    Multiply(a, b) => a * b, a * b;
    Divide(a, b) => a / b, a / b;
    Remainder(a, b) => a % b, a % b;
    Power(a, b) => a.powf(b), a.pow(b);
    Min(a, b) => -greatest(-a, -b), a.min(b);
    Max(a, b) => greatest(a, b), a.max(b);
    Less(a, b) => (a < b).into(), a.less(b);
    Equal(a, b) => (a == b).into(), a.equals(b);
    Select(test, yes, no) => if test != 0.0 { yes } else { no }, test.select(yes, no);
}
