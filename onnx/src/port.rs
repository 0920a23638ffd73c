//! The name, type and shape that a model declares for each input and output.

use std::fmt;

use crate::element::ElementType;

/// An input or an output, as its model declares it.
#[derive(Clone, Debug)]
pub struct Port {
    pub(crate) name: String,
    pub(crate) element: ElementType,
    pub(crate) shape: Option<Vec<Dimension>>,
    /// The label of a node whose shapes depend on this input's elements.
    pub(crate) needed_on_host_by: Option<String>,
}

impl Port {
    /// The name of the input or output.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ElementType {
        self.element
    }

    /// The declared shape, or `None` if the model does not even declare the rank.
    pub fn shape(&self) -> Option<&[Dimension]> {
        self.shape.as_deref()
    }

    /// Whether shapes depend on this input's elements, as on the shape given to a `Reshape`. Each set of its values
    /// then has a graph of its own. Pass an [`Array`](crate::Array), because a run first has to read a tensor.
    pub fn is_needed_on_host(&self) -> bool {
        self.needed_on_host_by.is_some()
    }
}

/// A port is displayed as in `float32 [batch, 3, 224, 224]`.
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
    /// The extent is always this number.
    Fixed(usize),
    /// The extent can vary, but is the same wherever the name appears in one run.
    Named(String),
    /// The extent can have any value.
    Any,
}
