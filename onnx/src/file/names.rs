//! Turns names into numbers, and a graph with branches into one flat list of nodes.

use std::collections::{HashMap, HashSet};

use super::graph::{Attribute, Graph, Node, ValueId};
use super::proto::{self, is_onnx_domain};
use super::tensors::ExternalData;
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Error, Problem, Result, invalid, shortened, unsupported};
use crate::port::{Dimension, Port};

struct Resolver {
    resolved: Graph,
    external: ExternalData,
    /// The names of the graph, and then those of each branch that is being read.
    scopes: Vec<HashMap<String, ValueId>>,
}

pub(super) fn resolve(mut graph: proto::Graph, external: ExternalData) -> Result<Graph, Error> {
    let mut resolver =
        Resolver { resolved: Graph::default(), external, scopes: vec![HashMap::new()] };
    // Before IR version 4, every weight was listed as an input too.
    let weights: HashSet<_> = graph.initializers.iter().map(|tensor| tensor.name.clone()).collect();
    for input in graph.inputs.drain(..).filter(|input| !weights.contains(&input.name)) {
        resolver.define(&input.name)?;
        let port = resolver.port("input", &input);
        resolver.resolved.inputs.push(port);
    }
    let ports = Vec::from_iter(graph.outputs.iter().map(|output| resolver.port("output", output)));
    let values = resolver.graph(graph)?;
    if values.is_empty() {
        return Err(Error::model("the model has no outputs"));
    }
    Ok(Graph { outputs: ports.into_iter().zip(values).collect(), ..resolver.resolved })
}

impl Resolver {
    /// Adds the constants and nodes of `graph`, and returns its outputs.
    fn graph(&mut self, graph: proto::Graph) -> Result<Vec<ValueId>, Error> {
        for tensor in graph.initializers {
            let (name, array) = (tensor.name.clone(), self.external.array(tensor));
            let value = self.define(&name)?;
            self.constant(format!("initializer {name:?}"), value, array)?;
        }
        for tensor in graph.sparse_initializers.into_iter().filter_map(|sparse| sparse.values) {
            let (label, value) =
                (format!("initializer {:?}", tensor.name), self.define(&tensor.name)?);
            self.constant(label, value, Err(unsupported!("sparse tensors are not supported")))?;
        }
        // Some tools write nodes out of order.
        for name in graph.nodes.iter().flat_map(|node| &node.outputs).filter(|it| !it.is_empty()) {
            self.define(name)?;
        }
        graph.nodes.into_iter().try_for_each(|node| self.node(node))?;
        graph.outputs.iter().map(|output| self.find(&output.name, "an output")).collect()
    }

    fn node(&mut self, node: proto::Node) -> Result<(), Error> {
        let operator = match is_onnx_domain(&node.domain) {
            true => node.operator.clone(),
            false => format!("{}.{}", node.domain, node.operator),
        };
        let mut names = [&node.name].into_iter().chain(&node.outputs);
        let name = names.find(|name| !name.is_empty()).cloned().unwrap_or_default();
        let label = shortened(&label_of(&node, &operator));
        let values = |names: &[String]| -> Result<Vec<_>, Error> {
            let find = |name: &String| (!name.is_empty()).then(|| self.find(name, &label));
            names.iter().map(|name| find(name).transpose()).collect()
        };
        let (mut inputs, outputs) = (values(&node.inputs)?, values(&node.outputs)?);
        if let ("Constant", [Some(value)]) = (&*operator, &outputs[..]) {
            let array = self.constant_of(node.attributes);
            return self.constant(label, *value, array);
        }
        let (branches, others): (Vec<_>, Vec<_>) =
            node.attributes.into_iter().partition(|attribute| attribute.graph.is_some());
        if operator == "If" {
            self.branches(&label, branches, outputs.len(), &mut inputs)?;
        }
        let (attributes, problem) = match self.attributes(others) {
            Ok(attributes) => (attributes, None),
            Err(problem) => (HashMap::new(), Some(problem)),
        };
        self.resolved.nodes.push(Node {
            name,
            label,
            operator,
            attributes,
            problem,
            inputs,
            outputs,
        });
        Ok(())
    }

    /// Adds the outputs of each branch of an `If` to its `inputs`.
    fn branches(
        &mut self,
        label: &str,
        mut branches: Vec<proto::Attribute>,
        count: usize,
        inputs: &mut Vec<Option<ValueId>>,
    ) -> Result<(), Error> {
        inputs.resize(1, None);
        for name in ["then_branch", "else_branch"] {
            let graph =
                branches.iter_mut().find(|it| it.name == name).and_then(|it| it.graph.take());
            let Some(graph) = graph.filter(|graph| graph.outputs.len() == count) else {
                return Err(Error::model(format_args!(
                    "{label} has no {name} with {count} outputs"
                )));
            };
            self.scopes.push(HashMap::new());
            inputs.extend(self.graph(*graph)?.into_iter().map(Some));
            self.scopes.pop();
        }
        Ok(())
    }

    fn attributes(&mut self, stored: Vec<proto::Attribute>) -> Result<HashMap<String, Attribute>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let read = |stored: proto::Attribute| {
            let attribute = match (stored.kind, stored.tensor) {
                (_, Some(tensor)) => Attribute::Tensor(self.external.array(*tensor)?),
                (proto::Attribute::FLOAT, _) => Attribute::Floats(vec![stored.float]),
                (proto::Attribute::INT, _) => Attribute::Ints(vec![stored.int]),
                (proto::Attribute::STRING, _) => Attribute::Strings(vec![text(&stored.string)]),
                (proto::Attribute::FLOATS, _) => Attribute::Floats(stored.floats),
                (proto::Attribute::INTS, _) => Attribute::Ints(stored.ints),
                (proto::Attribute::STRINGS, _) => {
                    Attribute::Strings(stored.strings.iter().map(|bytes| text(bytes)).collect())
                }
                _ => {
                    return Err(unsupported!(
                        "the attribute {} has an unsupported type",
                        stored.name
                    ));
                }
            };
            Ok((stored.name, attribute))
        };
        stored.into_iter().map(read).collect()
    }

    fn constant_of(&mut self, stored: Vec<proto::Attribute>) -> Result<Array> {
        let Ok([(name, value)]) = <[_; 1]>::try_from(Vec::from_iter(self.attributes(stored)?))
        else {
            return Err(invalid!("it needs exactly one attribute"));
        };
        let list = |element, bytes: &[u8], len| {
            let shape = if name.ends_with('s') { &[len][..] } else { &[] };
            Array::checked(element, bytes.to_vec().into(), shape)
        };
        match value {
            Attribute::Tensor(array) => Ok(array),
            Attribute::Ints(all) => list(ElementType::I64, bytemuck::cast_slice(&all), all.len()),
            Attribute::Floats(all) => list(ElementType::F32, bytemuck::cast_slice(&all), all.len()),
            Attribute::Strings(_) => Err(unsupported!("the type string is not supported")),
        }
    }

    /// An invalid constant ends the load at once, while unsupported ones are listed together later.
    fn constant(
        &mut self,
        label: String,
        value: ValueId,
        array: Result<Array>,
    ) -> Result<(), Error> {
        match array {
            Ok(array) => self.resolved.constants.push((value, array)),
            Err(Problem::Unsupported(what)) => {
                self.resolved.unsupported.push((Some(value), format!("{label}: {what}")));
            }
            Err(Problem::Invalid(problem)) => {
                return Err(Error::model(format_args!("{label}: {problem}")));
            }
        }
        Ok(())
    }

    fn port(&mut self, role: &str, info: &proto::ValueInfo) -> Port {
        let tensor = info.kind.as_ref().and_then(|kind| kind.tensor.as_ref());
        let element = match tensor {
            Some(tensor) => ElementType::from_code(tensor.element.into()),
            None => Err(unsupported!("only tensors with a declared type are supported")),
        };
        let element = element.unwrap_or_else(|problem| {
            let item = format!("{role} {:?}: {}", info.name, problem.into_text());
            self.resolved.unsupported.push((None, item));
            ElementType::F32
        });
        let dimension = |stored: &proto::Dimension| match (stored.value, &*stored.name) {
            (Some(extent @ 0..), _) => Dimension::Fixed(extent as usize),
            (_, "" | "?" | "-1" | "None") => Dimension::Any,
            (_, name) => Dimension::Named(name.into()),
        };
        let shape = tensor.and_then(|tensor| tensor.shape.as_ref());
        let shape = shape.map(|shape| shape.dims.iter().map(dimension).collect());
        Port { name: info.name.clone(), element, shape, needed_on_host_by: None }
    }

    fn define(&mut self, name: &str) -> Result<ValueId, Error> {
        let (value, innermost) = (self.resolved.value_count, self.scopes.len() - 1);
        self.resolved.value_count += 1;
        match self.scopes[innermost].insert(name.into(), value) {
            None => Ok(value),
            Some(_) => Err(Error::model(format_args!("the model defines {name:?} twice"))),
        }
    }

    fn find(&self, name: &str, reader: &str) -> Result<ValueId, Error> {
        let found = self.scopes.iter().rev().find_map(|scope| scope.get(name).copied());
        found.ok_or_else(|| {
            Error::model(format_args!("{reader} reads {name:?}, which nothing defines"))
        })
    }
}

fn label_of(node: &proto::Node, operator: &str) -> String {
    match (&*node.name, node.outputs.iter().find(|name| !name.is_empty())) {
        ("", Some(output)) => format!("the {operator} node that makes {output:?}"),
        (name, _) => format!("the {operator} node {name:?}"),
    }
}
