//! The functions that a recurrent node may name for its gates.

use crate::error::{Result, require, unsupported};
use crate::ir::{Function, Value};
use crate::operators::activations as f;
use crate::operators::call::Call;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Softsign,
    Softplus,
    LeakyRelu(f64),
    ThresholdedRelu(f64),
    Elu(f64),
    Affine(f64, f64),
    ScaledTanh(f64, f64),
    HardSigmoid(f64, f64),
}

impl Activation {
    /// The node's activations. Each direction has as many as there are `defaults`. An activation with
    /// parameters takes the next alpha and beta from the node's lists.
    pub(super) fn list(call: &Call<'_>, defaults: &[Self], directions: usize) -> Result<Vec<Self>> {
        let (Some(names), count) = (call.strings("activations")?, defaults.len() * directions)
        else {
            return Ok(defaults.repeat(directions));
        };
        require!(names.len() >= count, "it names {} activation(s), but needs {count}", names.len());
        let parameters = |name| -> Result<_> {
            let mut given = call.floats(name)?.unwrap_or_default().iter();
            Ok(move |default: f64| given.next().map_or(default, |&value| value.into()))
        };
        let (mut alpha, mut beta) =
            (parameters("activation_alpha")?, parameters("activation_beta")?);
        let named = |name: &String| {
            Ok(match &*name.to_lowercase() {
                "relu" => Self::Relu,
                "tanh" => Self::Tanh,
                "sigmoid" => Self::Sigmoid,
                "softsign" => Self::Softsign,
                "softplus" => Self::Softplus,
                "leakyrelu" => Self::LeakyRelu(alpha(0.01)),
                "thresholdedrelu" => Self::ThresholdedRelu(alpha(1.0)),
                "elu" => Self::Elu(alpha(1.0)),
                "affine" => Self::Affine(alpha(1.0), beta(0.0)),
                "scaledtanh" => Self::ScaledTanh(alpha(1.0), beta(1.0)),
                "hardsigmoid" => Self::HardSigmoid(alpha(0.2), beta(0.5)),
                _ => return Err(unsupported!("the activation {name:?} is not supported")),
            })
        };
        names[..count].iter().map(named).collect()
    }

    pub(super) fn of(self, x: Value<'_>) -> Value<'_> {
        match self {
            Self::Relu => x.map(Function::Relu),
            Self::Tanh => x.map(Function::Tanh),
            Self::Sigmoid => f::sigmoid(x),
            Self::Softsign => f::softsign(x),
            Self::Softplus => f::softplus(x),
            Self::LeakyRelu(alpha) => f::leaky_relu(x, alpha),
            Self::ThresholdedRelu(alpha) => f::thresholded_relu(x, alpha),
            Self::Elu(alpha) => f::elu(x, alpha),
            Self::Affine(alpha, beta) => alpha * x + beta,
            Self::ScaledTanh(alpha, beta) => alpha * (beta * x).map(Function::Tanh),
            Self::HardSigmoid(alpha, beta) => f::hard_sigmoid(x, alpha, beta),
        }
    }
}
