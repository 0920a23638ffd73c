//! Checks the inputs of a run against what the model declares.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use gpulanes::Tensor;

use crate::array::Array;
use crate::element::ElementType;
use crate::error::Error;
use crate::ir::MAX_HOST_FLOATS;
use crate::operators::{InputSpec, Network};
use crate::port::{Dimension, Port};

/// A message names this many of a model's inputs or outputs.
const MAX_NAMES_SHOWN: usize = 16;

/// What a run is given for one input. Pass an [`Array`] or a [`Tensor`] where one is asked for.
#[derive(Clone, Debug)]
pub struct Input(pub(crate) Source);

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Host(Array),
    Device(Tensor),
}

impl Source {
    pub(crate) fn array(&self) -> Option<&Array> {
        if let Self::Host(array) = self { Some(array) } else { None }
    }

    pub(crate) fn tensor(&self) -> Option<&Tensor> {
        if let Self::Device(tensor) = self { Some(tensor) } else { None }
    }
}

/// The inputs of a call in the model's order, and what its graph may assume about them.
pub(crate) type Bound = (Vec<InputSpec>, Vec<Source>);

macro_rules! conversions {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Input {
            fn from(value: $from) -> Self {
                Self(Source::$variant(value))
            }
        }

        impl From<&$from> for Input {
            fn from(value: &$from) -> Self {
                value.clone().into()
            }
        }
    )*};
}
conversions!(Array => Host, Tensor => Device);

pub(crate) struct Signature {
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    positions: HashMap<String, usize>,
    /// Whether a symbolic dimension occurs twice among the inputs, so that extents must be compared.
    has_repeated_symbols: bool,
    /// What `float32` is computed in.
    float: ElementType,
}

impl Signature {
    pub(crate) fn new(network: &Network, float: ElementType) -> Self {
        let names = network.graph.inputs.iter().map(|port| port.name.clone());
        let mut seen = HashSet::new();
        let mut dimensions =
            network.graph.inputs.iter().flat_map(|port| port.shape.iter().flatten());
        Self {
            has_repeated_symbols: dimensions
                .any(|it| matches!(it, Dimension::Named(name) if !seen.insert(name))),
            inputs: (network.graph.inputs.iter().cloned().zip(network.nodes_shaped_by_inputs()))
                .map(|(port, needed_on_host_by)| Port { needed_on_host_by, ..port })
                .collect(),
            outputs: network.graph.outputs.iter().map(|(port, _)| port.clone()).collect(),
            positions: names.zip(0..).collect(),
            float,
        }
    }

    /// The position of the input with this name.
    pub(crate) fn input(&self, name: &str) -> Result<usize, Error> {
        self.positions.get(name).copied().ok_or_else(|| {
            Error::input(name, format_args!("is unknown; the model takes {}", names(&self.inputs)))
        })
    }

    /// The position of the output with this name.
    pub(crate) fn output(&self, name: &str) -> Result<usize, Error> {
        self.outputs.iter().position(|port| port.name == name).ok_or_else(|| {
            let names = names(&self.outputs);
            Error::argument(format_args!("output {name:?} is unknown; the model has {names}"))
        })
    }

    /// Checks the input at `position` by itself.
    pub(crate) fn check(&self, position: usize, array: &Array) -> Result<(), Error> {
        let (port, spec) =
            (&self.inputs[position], self.spec(position, &Source::Host(array.clone())));
        spec.and_then(|spec| check_shape(port, &spec.shape, Some(&mut HashMap::new())))
            .map_err(|problem| Error::input(&port.name, problem))
    }

    /// Checks a call's inputs, and puts them in the model's order.
    pub(crate) fn bind(
        &self,
        given: impl Iterator<Item = (impl AsRef<str>, Source)>,
    ) -> Result<Bound, Error> {
        let mut sources = vec![None; self.inputs.len()];
        for (name, source) in given {
            let name = name.as_ref();
            if sources[self.input(name)?].replace(source).is_some() {
                return Err(Error::input(name, "is given twice"));
            }
        }
        let mut extents = self.has_repeated_symbols.then(HashMap::new);
        let check = |(position, source): (usize, Option<Source>)| {
            let port = &self.inputs[position];
            let refuse = |problem| Error::input(&port.name, problem);
            let source = source.ok_or_else(|| refuse(format!("is missing; it is {port}")))?;
            let spec = self.spec(position, &source).map_err(refuse)?;
            check_shape(port, &spec.shape, extents.as_mut()).map_err(refuse)?;
            Ok((spec, source))
        };
        sources.into_iter().enumerate().map(check).collect()
    }

    fn spec(&self, position: usize, source: &Source) -> Result<InputSpec, String> {
        let declared = self.inputs[position].element;
        let (element, shape) = match source {
            Source::Host(array) => (array.element_type(), array.shape()),
            Source::Device(tensor) if tensor.dtype() == declared.dtype() => {
                (declared, tensor.shape())
            }
            Source::Device(tensor) => (ElementType::from(tensor.dtype()), tensor.shape()),
        };
        if element != declared && (declared, element) != (ElementType::F32, self.float) {
            return Err(format!("is {element}, but the model takes {declared}"));
        }
        let elements = match (&self.inputs[position].needed_on_host_by, source) {
            (None, _) => None,
            // The elements are copied, so that the cache of graphs keeps no larger buffer alive.
            (Some(_), Source::Host(array)) if array.len() <= MAX_HOST_FLOATS => {
                Some(Bytes::copy_from_slice(array.as_bytes()))
            }
            (Some(node), _) => {
                return Err(format!(
                    "must be an array on the host with at most {MAX_HOST_FLOATS} elements, because \
                     {node} needs their values there"
                ));
            }
        };
        Ok(InputSpec { element, shape: shape.into(), elements })
    }
}

fn names(ports: &[Port]) -> String {
    let names = Vec::from_iter(ports.iter().take(MAX_NAMES_SHOWN).map(Port::name));
    format!("{names:?}{}", if ports.len() > MAX_NAMES_SHOWN { " and more" } else { "" })
}

/// Checks `shape` against the port's. `extents` maps each symbolic dimension seen so far to its value
/// and to the input that set it.
fn check_shape<'a>(
    port: &'a Port,
    shape: &[usize],
    mut extents: Option<&mut HashMap<&'a str, (usize, &'a str)>>,
) -> Result<(), String> {
    let Some(declared) = &port.shape else { return Ok(()) };
    let mismatch = || format!("has the shape {shape:?}, but the model takes {port}");
    if declared.len() != shape.len() {
        return Err(mismatch());
    }
    for (dimension, &extent) in declared.iter().zip(shape) {
        match (dimension, &mut extents) {
            (Dimension::Fixed(fixed), _) if *fixed != extent => return Err(mismatch()),
            (Dimension::Named(name), Some(extents)) => {
                let (earlier, input) = *extents.entry(name).or_insert((extent, &port.name));
                if earlier != extent {
                    return Err(format!("{}, and {name} is {earlier} in {input:?}", mismatch()));
                }
            }
            _ => {}
        }
    }
    Ok(())
}
