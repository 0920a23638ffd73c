//! The inputs that a model is timed on.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use gpulanes_onnx::{Array, Dimension, Model, Port};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::inputs::{self, InputFile, NamedInput};

const MAX_RANDOM_ELEMENTS: usize = 1 << 30;

#[derive(Clone)]
pub struct Shape {
    name: String,
    extents: Vec<usize>,
}

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HINT: &str = "write a name and its extents, as in image=1,3,224,224";
        let (name, extents) = text.rsplit_once('=').ok_or(HINT)?;
        let extents = extents.split_terminator([',', 'x']).map(|extent| extent.trim().parse());
        Ok(Self { name: name.into(), extents: extents.collect::<Result<_, _>>().or(Err(HINT))? })
    }
}

/// Advice for a model that cannot run, if one of its random inputs has open extents that were taken as 1.
pub fn hint(model: &Model, files: &[InputFile], shapes: &[Shape]) -> Option<String> {
    let given = files.iter().flat_map(|file| file.split(model.inputs())).map(|(name, _)| name);
    let names = Vec::from_iter(given.chain(shapes.iter().map(|shape| &*shape.name)));
    let is_open = |it: &Dimension| !matches!(it, Dimension::Fixed(_));
    let port = model.inputs().iter().find(|port| {
        !names.contains(&port.name()) && port.shape().is_some_and(|shape| shape.iter().any(is_open))
    })?;
    Some(format!(
        "input {:?} is {port}, and each open extent was taken as 1; pass its shape with --shape",
        port.name()
    ))
}

/// Reads the inputs in `files`, and makes random ones for the model's other inputs.
pub fn read_or_generate(
    model: &Model,
    files: &[InputFile],
    shapes: &[Shape],
) -> Result<Vec<NamedInput>> {
    let (mut inputs, mut rng) = (inputs::read(model, files)?, StdRng::seed_from_u64(0));
    let is_given = |name: &str| inputs.iter().any(|(given, _)| given == name);
    let missing = Vec::from_iter(model.inputs().iter().filter(|port| !is_given(port.name())));
    for Shape { name, .. } in shapes {
        let names = Vec::from_iter(missing.iter().map(|port| port.name()));
        ensure!(
            names.contains(&&**name),
            "--shape names {name:?}, but the random inputs are {names:?}"
        );
    }
    for port in missing {
        let given = shapes.iter().rfind(|shape| shape.name == port.name());
        let array =
            random(port, given, &mut rng).with_context(|| format!("input {:?}", port.name()))?;
        inputs.push((port.name().into(), array));
    }
    Ok(inputs)
}

fn random(port: &Port, given: Option<&Shape>, rng: &mut StdRng) -> Result<Array> {
    ensure!(
        port.element_type().is_float(),
        "it is {port}, for which random numbers might make no sense; give it with --input"
    );
    let extent = |it: &Dimension| if let Dimension::Fixed(extent) = it { *extent } else { 1 };
    let shape = match (given, port.shape()) {
        (Some(given), _) => given.extents.clone(),
        (None, Some(declared)) => declared.iter().map(extent).collect(),
        (None, None) => bail!("the model leaves its shape open; give one with --shape"),
    };
    let len = shape.iter().fold(1usize, |len, &extent| len.saturating_mul(extent));
    ensure!(len <= MAX_RANDOM_ELEMENTS, "{shape:?} has more than {MAX_RANDOM_ELEMENTS} elements");
    let elements = Vec::from_iter((0..len).map(|_| rng.random_range(-1f32..1.0)));
    Ok(Array::new(elements, shape)?.cast(port.element_type()))
}
