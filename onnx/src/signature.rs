//! What a model declares of its inputs and outputs, and the checks of a call against that.

use std::collections::HashMap;
use std::fmt;

use bytes::Bytes;
use gpulanes::Tensor;

use crate::network::Network;
use crate::plan::MAX_HOST_FLOATS;
use crate::{Array, ElementType, Error};

/// A message names this many of a model's inputs.
const NAMES_SHOWN: usize = 16;

/// An input or an output, as its model declares it.
#[derive(Clone, Debug)]
pub struct Port {
    pub(crate) name: String,
    pub(crate) element: ElementType,
    pub(crate) shape: Option<Vec<Dimension>>,
    /// A node whose shapes depend on this input's elements.
    pub(crate) shaped_node: Option<String>,
}

impl Port {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ElementType {
        self.element
    }

    /// Its extents, unless the model leaves even their number open.
    pub fn shape(&self) -> Option<&[Dimension]> {
        self.shape.as_deref()
    }

    /// Whether shapes depend on this input's elements, as on those of `sequence_lens`. It must then be
    /// an [`Array`], and each set of its values has a graph of its own.
    pub fn is_needed_on_host(&self) -> bool {
        self.shaped_node.is_some()
    }
}

/// As in `float32 [batch, 3, 224, 224]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extent = |dimension: &Dimension| match dimension {
            Dimension::Fixed(extent) => extent.to_string(),
            Dimension::Named(name) => name.clone(),
            Dimension::Any => "?".into(),
        };
        match &self.shape {
            Some(shape) => {
                write!(
                    f,
                    "{} [{}]",
                    self.element,
                    Vec::from_iter(shape.iter().map(extent)).join(", ")
                )
            }
            None => write!(f, "{} of any shape", self.element),
        }
    }
}

/// One extent of a [`Port`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dimension {
    /// Always this.
    Fixed(usize),
    /// Any, but the same wherever the name appears in one run.
    Named(String),
    /// Any.
    Any,
}

/// What a run is given for one input. Pass an [`Array`] or a [`Tensor`] where one is asked for.
#[derive(Clone, Debug)]
pub struct Input(pub(crate) Source);

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Host(Array),
    Device(Tensor),
}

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

/// All that a graph assumes of one input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Assumption {
    pub(crate) element: ElementType,
    pub(crate) shape: Vec<usize>,
    /// If shapes depend on them.
    pub(crate) elements: Option<Bytes>,
}

pub(crate) struct Signature {
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    positions: HashMap<String, usize>,
    /// What `float32` is computed in.
    float: ElementType,
}

impl Signature {
    pub(crate) fn new(network: &Network, float: ElementType) -> Self {
        let names = network.inputs.iter().map(|port| port.name.clone());
        Self {
            inputs: (network.inputs.iter().cloned().zip(network.nodes_shaped_by_inputs()))
                .map(|(port, shaped_node)| Port { shaped_node, ..port })
                .collect(),
            outputs: network.outputs.iter().map(|(port, _)| port.clone()).collect(),
            positions: names.zip(0..).collect(),
            float,
        }
    }

    /// Checks a call's inputs, and puts them in the model's order.
    pub(crate) fn bind(
        &self,
        given: impl Iterator<Item = (impl AsRef<str>, Source)>,
    ) -> Result<(Vec<Assumption>, Vec<Source>), Error> {
        let mut sources = vec![None; self.inputs.len()];
        for (name, source) in given {
            let name = name.as_ref();
            let position = self.positions.get(name).ok_or_else(|| self.unknown(name))?;
            if sources[*position].replace(source).is_some() {
                return Err(Error::input(name, "is given twice"));
            }
        }
        let mut extents = HashMap::new();
        let check = |(position, source): (usize, Option<Source>)| {
            let port = &self.inputs[position];
            let refuse = |problem| Error::input(&port.name, problem);
            let source = source.ok_or_else(|| refuse(format!("is missing; it is {port}")))?;
            let assumption = self.assumption(position, &source).map_err(refuse)?;
            check_shape(port, &assumption.shape, &mut extents).map_err(refuse)?;
            Ok((assumption, source))
        };
        sources.into_iter().enumerate().map(check).collect()
    }

    fn assumption(&self, position: usize, source: &Source) -> Result<Assumption, String> {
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
        let elements = match (&self.inputs[position].shaped_node, source) {
            (None, _) => None,
            // A copy, so that the cache of graphs keeps no larger buffer alive.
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
        Ok(Assumption { element, shape: shape.into(), elements })
    }

    fn unknown(&self, name: &str) -> Error {
        let names = Vec::from_iter(self.inputs.iter().take(NAMES_SHOWN).map(Port::name));
        let more = if self.inputs.len() > NAMES_SHOWN { " and more" } else { "" };
        Error::input(name, format_args!("is unknown; the model takes {names:?}{more}"))
    }
}

/// `extents` has each name's extent so far, with the input that gave it.
fn check_shape<'a>(
    port: &'a Port,
    shape: &[usize],
    extents: &mut HashMap<&'a str, (usize, &'a str)>,
) -> Result<(), String> {
    let Some(declared) = &port.shape else { return Ok(()) };
    let mismatch = || format!("has the shape {shape:?}, but the model takes {port}");
    if declared.len() != shape.len() {
        return Err(mismatch());
    }
    for (dimension, &extent) in declared.iter().zip(shape) {
        match dimension {
            Dimension::Fixed(fixed) if *fixed != extent => return Err(mismatch()),
            Dimension::Named(name) => {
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
