//! What a model's file says about the model.

use std::collections::BTreeMap;

/// The descriptions in a model's file. Whatever the file leaves out is empty or zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The tool that wrote the file.
    pub producer_name: String,
    /// That tool's version.
    pub producer_version: String,
    /// The name of the main graph.
    pub graph_name: String,
    /// The model's namespace, such as `org.example`.
    pub domain: String,
    /// The model's own version.
    pub version: i64,
    /// The model's documentation.
    pub description: String,
    /// The author's own entries, such as the alphabet of a recogniser.
    pub properties: BTreeMap<String, String>,
}
