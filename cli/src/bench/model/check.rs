//! `--check` for a model: compares its outputs with the CPU device's in `f32`, and finds where they part.

use std::fmt;
use std::path::Path;

use anyhow::{Result, bail};
use gpulanes::{DType, DeviceKind, Runtime};
use gpulanes_onnx::{Array, ElementType, Model, NodeName};
use serde::Serialize;

use crate::compute::Precision;
use crate::inputs::NamedInput;

/// The field names are part of the JSON output.
#[derive(Serialize)]
pub struct Check {
    pub passed: bool,
    pub error: f64,
    pub tolerance: f64,
    pub first_mismatch: Option<Node>,
}

#[derive(Serialize)]
pub struct Node {
    name: String,
    operator: String,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.operator, self.name)
    }
}

impl Check {
    pub fn require_passed(&self, precision: Precision) -> Result<()> {
        let Self { passed, error, tolerance, first_mismatch } = self;
        let summary =
            format!("the outputs are off by {error:.1e}, where {tolerance:.1e} is allowed");
        match first_mismatch {
            _ if *passed => Ok(()),
            None => bail!("{summary}"),
            Some(node) if precision.dtype() == DType::F32 => {
                bail!("{summary}\nthe first node that goes astray is {node}")
            }
            Some(node) => bail!(
                "{summary}\nthe first node that goes astray is {node}\nkeep it in f32 with \
                 --keep-f32 {:?}, and the nodes that feed it if that is not enough",
                node.name
            ),
        }
    }
}

/// The model in `f32` on the CPU device, with its outputs.
pub struct Reference {
    model: Model,
    inputs: Vec<NamedInput>,
    outputs: Vec<Array>,
    _runtime: Runtime,
}

impl Reference {
    pub fn new(path: &Path, inputs: &[NamedInput]) -> Result<Self> {
        let runtime = Runtime::builder().device(DeviceKind::Cpu).build()?;
        let model = Model::load(&runtime, path)?;
        let outputs = model.run(inputs.iter().cloned()).wait()?;
        Ok(Self { model, inputs: inputs.into(), outputs, _runtime: runtime })
    }

    pub fn check(&self, model: &Model, precision: Precision) -> Result<Check> {
        let outputs = model.run(self.inputs.iter().cloned()).wait()?;
        let errors = outputs.iter().zip(&self.outputs).map(|(a, b)| relative_error(a, b));
        // Rounding adds up over the layers.
        let (error, tolerance) = (errors.fold(0.0, f64::max), 10.0 * precision.tolerance());
        let passed = error <= tolerance;
        let first_mismatch = if passed { None } else { self.first_mismatch(model, tolerance) };
        Ok(Check { passed, error, tolerance, first_mismatch })
    }

    /// The search needs more memory than a run, and its failure must not hide the mismatch itself.
    fn first_mismatch(&self, model: &Model, tolerance: f64) -> Option<Node> {
        let agree = move |a: &Array, b: &Array| relative_error(a, b) <= tolerance;
        let search = model.first_mismatch(&self.model, self.inputs.iter().cloned(), agree);
        let outcome = search.wait();
        let outcome =
            outcome.inspect_err(|error| eprintln!("the nodes were not compared: {error}"));
        outcome.ok()?.map(|NodeName { name, operator, .. }| Node { name, operator })
    }
}

/// The largest difference, relative to the largest finite magnitude in `expected`.
fn relative_error(found: &Array, expected: &Array) -> f64 {
    let [found, expected] = [found, expected]
        .map(|it| it.cast(ElementType::F64).to_vec::<f64>().expect("it was cast to this type"));
    let finite = expected.iter().filter(|value| value.is_finite());
    let largest = finite.fold(f64::MIN_POSITIVE, |max, value| max.max(value.abs()));
    let differs = |(a, b): &(f64, f64)| a != b && !(a.is_nan() && b.is_nan());
    // `min` turns NaN into its other operand.
    let errors = found.into_iter().zip(expected).filter(differs);
    errors.map(|(a, b)| ((a - b).abs() / largest).min(f64::MAX)).fold(0.0, f64::max)
}
