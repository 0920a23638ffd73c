//! A model's inputs, from the files that `--input` names.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use gpulanes_onnx::{Array, ElementType, Model, Port};

use crate::npy;

pub type NamedInput = (String, Array);

/// `NAME=FILE`, where either may contain an equals sign, or only `FILE` for a model's one input.
#[derive(Clone)]
pub struct InputFile(String);

impl FromStr for InputFile {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_whole = !text.is_empty() && !text.starts_with('=') && !text.ends_with('=');
        is_whole.then(|| Self(text.into())).ok_or("write a name and a file, as in image=cat.npy")
    }
}

impl InputFile {
    pub fn split<'a>(&'a self, ports: &'a [Port]) -> Result<(&'a str, PathBuf)> {
        let names = || ports.iter().map(Port::name);
        let known =
            names().filter_map(|name| Some((name, self.0.strip_prefix(name)?.strip_prefix('=')?)));
        let only = || (ports.len() == 1).then(|| (ports[0].name(), &*self.0));
        let split =
            known.max_by_key(|(name, _)| name.len()).or(self.0.split_once('=')).or_else(only);
        let (name, path) = split.with_context(|| {
            format!("write --input NAME={}; the model takes {:?}", self.0, Vec::from_iter(names()))
        })?;
        // A shell does not expand a tilde that follows an equals sign, so that is done here.
        let in_home = path.strip_prefix("~/").zip(std::env::home_dir());
        Ok((name, in_home.map_or(path.into(), |(rest, home)| home.join(rest))))
    }
}

pub fn read(model: &Model, files: &[InputFile]) -> Result<Vec<NamedInput>> {
    let read_one = |file: &InputFile| {
        let mut ports = model.inputs().iter().chain(model.optional_inputs());
        let (name, path) = file.split(model.inputs())?;
        let declared = ports.find(|port| port.name() == name).map(Port::element_type);
        let decode = || {
            let bytes = fs::read(&path)?;
            let is_proto = path.extension().is_some_and(|extension| extension == "pb");
            let array = if is_proto { Array::from_proto(&bytes)? } else { npy::decode(bytes)? };
            declared.map_or(Ok(array.clone()), |declared| converted(array, declared))
        };
        let array = decode().with_context(|| format!("input {name:?} from {}", path.display()))?;
        Ok((name.into(), array))
    };
    files.iter().map(read_one).collect()
}

/// Converts `array` to the declared type. NumPy defaults to `float64` and `int64`, so any float type is
/// accepted for a float, and any integers that fit for an integer. The model refuses other mismatches.
fn converted(array: Array, declared: ElementType) -> Result<Array> {
    let found = array.element_type();
    if found.is_float() != declared.is_float() || [found, declared].contains(&ElementType::Bool) {
        return Ok(array);
    }
    let converted = array.cast(declared);
    // The floats show a change of sign, which the bits of 64-bit integers do not.
    let is_same = |wide| array.cast(wide).as_bytes() == converted.cast(wide).as_bytes();
    ensure!(
        found.is_float() || [ElementType::I64, ElementType::F64].into_iter().all(is_same),
        "it is {found}, with values that do not fit the model's {declared}"
    );
    Ok(converted)
}
