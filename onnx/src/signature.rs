//! Checks the inputs of a run against what the model declares.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use gpulanes::Tensor;

use crate::array::Array;
use crate::element::ElementType;
use crate::error::Error;
use crate::ir::MAX_HOST_FLOATS;
use crate::plan::{Plan, Plans};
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

    pub(crate) fn element(&self) -> ElementType {
        match self {
            Self::Host(array) => array.element_type(),
            Self::Device(tensor) => tensor.dtype().into(),
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Self::Host(array) => array.shape(),
            Self::Device(tensor) => tensor.shape(),
        }
    }
}

/// The inputs of a call in the model's order, followed by any optional ones.
pub(crate) struct Bound {
    pub(crate) sources: Vec<Source>,
    /// If the call feeds optional inputs, their plan and their types.
    pub(crate) optional: Option<(Arc<Plan>, Vec<ElementType>)>,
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

pub(crate) struct Signature {
    pub(crate) inputs: Vec<Port>,
    pub(crate) optional_inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) plans: Plans,
    /// The optional inputs count on from the others.
    positions: HashMap<String, usize>,
    /// Whether a symbolic dimension occurs twice among the inputs, and its extents must be compared.
    has_repeated_symbols: bool,
    /// What `float32` is computed in.
    float: ElementType,
}

impl Signature {
    pub(crate) fn new(plans: Plans, float: ElementType, match_named_dimensions: bool) -> Self {
        let network = plans.network.clone();
        let optional_inputs =
            Vec::from_iter(network.graph.optional_inputs.iter().map(|it| it.0.clone()));
        let names =
            network.graph.inputs.iter().chain(&optional_inputs).map(|port| port.name.clone());
        let mut seen = HashSet::new();
        let mut dimensions =
            network.graph.inputs.iter().flat_map(|port| port.shape.iter().flatten());
        Self {
            has_repeated_symbols: match_named_dimensions
                && dimensions.any(|it| matches!(it, Dimension::Named(name) if !seen.insert(name))),
            inputs: (network.graph.inputs.iter().cloned().zip(plans.nodes_shaped_by_inputs()))
                .map(|(port, node)| Port {
                    needed_on_host_by: node.map(|it| network.label(it).into()),
                    ..port
                })
                .collect(),
            outputs: network.graph.outputs.clone(),
            positions: names.zip(0..).collect(),
            optional_inputs,
            plans,
            float,
        }
    }

    /// The port at a position that [`Self::input`] has returned.
    pub(crate) fn port(&self, position: usize) -> &Port {
        self.inputs
            .get(position)
            .unwrap_or_else(|| &self.optional_inputs[position - self.inputs.len()])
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
        self.check_source(
            self.port(position),
            &Source::Host(array.clone()),
            Some(&mut HashMap::new()),
        )
    }

    /// Checks a call's inputs, and puts them in the model's order.
    pub(crate) fn bind(
        &self,
        given: impl Iterator<Item = (impl AsRef<str>, Source)>,
    ) -> Result<Bound, Error> {
        let (mut required, mut optional) = (vec![None; self.inputs.len()], BTreeMap::new());
        for (name, source) in given {
            let (name, position) = (name.as_ref(), self.input(name.as_ref())?);
            let earlier = match position.checked_sub(required.len()) {
                None => required[position].replace(source),
                Some(position) => optional.insert(position, source),
            };
            if earlier.is_some() {
                return Err(Error::input(name, "is given twice"));
            }
        }
        let mut extents = self.has_repeated_symbols.then(HashMap::new);
        let check = |(source, port): (Option<Source>, _)| {
            let missing =
                |port: &Port| Error::input(&port.name, format_args!("is missing; it is {port}"));
            let source = source.ok_or_else(|| missing(port))?;
            self.check_source(port, &source, extents.as_mut()).map(|()| source)
        };
        let mut sources =
            required.into_iter().zip(&self.inputs).map(check).collect::<Result<Vec<_>, _>>()?;
        if optional.is_empty() {
            return Ok(Bound { sources, optional: None });
        }
        let (plan, mut elements) =
            (self.plans.with_inputs(optional.keys().copied().collect())?, Vec::new());
        for (position, source) in optional {
            self.check_source(&self.optional_inputs[position], &source, None)?;
            elements.push(self.optional_inputs[position].element);
            sources.push(source);
        }
        Ok(Bound { sources, optional: Some((plan, elements)) })
    }

    fn check_source<'a>(
        &self,
        port: &'a Port,
        source: &Source,
        extents: Option<&mut Extents<'a>>,
    ) -> Result<(), Error> {
        let (element, declared) = (source.element(), port.element);
        let is_widened = source.tensor().is_some_and(|tensor| tensor.dtype() == declared.dtype());
        let refuse = |problem| Error::input(&port.name, problem);
        if element != declared
            && !is_widened
            && (declared, element) != (ElementType::F32, self.float)
        {
            return Err(refuse(format!("is {element}, but the model takes {declared}")));
        }
        if let Some(node) = &port.needed_on_host_by
            && source.shape().iter().product::<usize>() > MAX_HOST_FLOATS
        {
            return Err(refuse(format!(
                "must have at most {MAX_HOST_FLOATS} elements, because {node} needs their values on the host"
            )));
        }
        check_shape(port, source.shape(), extents).map_err(refuse)
    }
}

/// Maps each symbolic dimension seen so far to its value and to the input that set it.
type Extents<'a> = HashMap<&'a str, (usize, &'a str)>;

fn names(ports: &[Port]) -> String {
    let names = Vec::from_iter(ports.iter().take(MAX_NAMES_SHOWN).map(Port::name));
    format!("{names:?}{}", if ports.len() > MAX_NAMES_SHOWN { " and more" } else { "" })
}

/// Checks `shape` against the port's.
fn check_shape<'a>(
    port: &'a Port,
    shape: &[usize],
    mut extents: Option<&mut Extents<'a>>,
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
